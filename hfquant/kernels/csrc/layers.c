/* Entry points for a single quantized layer. Each is a tiny program, so a layer computes just what the engine does. */
#include "layers.h"

static const Epilogue NO_EPILOGUE = {IDENTITY, NONE, NONE};

/* Returns the threads to use for `work` multiplications. Small work is not worth waking a second thread. */
static int threads_for(int64_t work, int threads) { return work < 1 << 16 ? 1 : threads; }

EXPORT int64_t hfquant_linear(const Matrix *w, const float *x, float *y, int64_t tokens, int instruction_set,
                              int threads) {
    enum { X, Y, ROUNDED };
    const int is_static = w->format == STATIC_INT8;
    const int64_t group_words = sizeof(TokenGroup) / sizeof(float);
    const int64_t rounded_width = is_static ? quads_in(w) + 1 : groups_in(w) * group_words;
    const Value values[] = {{0, w->columns, X, 1, 0}, {0, w->rows, Y, 1, 0}, {0, rounded_width, ROUNDED, 1, PANEL}};
    const Rounding rounding = {w, X, ROUNDED};
    const Product product = {w, NULL, X, ROUNDED, Y, NO_EPILOGUE};
    const Step in_integers[] = {{round_tokens_op, 0, &rounding}, {rotated_product_op, 1, &product}};
    const Step in_floats[] = {{float_product_op, 0, &product}};
    const StaticRounding static_rounding = {w, X, ROUNDED, TOKENS};
    const StaticProduct static_product = {product, .sliding.grid = NONE, .outputs = Y};
    const Step in_bytes[] = {{round_static_op, 0, &static_rounding}, {static_product_op, 1, &static_product}};
    const Program program = is_rotated(w) || is_static
                                ? (Program){is_static ? in_bytes : in_integers, values, 2, 3, 2, 3}
                                : (Program){in_floats, values, 1, 2, 2, 2};
    threads = threads_for(tokens * w->rows * w->columns, threads);
    return run_in_fresh_arena(&program, (int64_t[]){1, tokens}, (void *[]){(void *)x, y}, instruction_set, threads);
}

EXPORT int64_t hfquant_routed_linear(const Matrix *w, const float *x, float *y, int64_t tokens, const int64_t *chosen,
                                     int64_t top_k, int64_t experts, int instruction_set, int threads) {
    enum { X, Y, CHOSEN };
    const int64_t width = top_k * (w->rows / experts);
    const Value values[] = {{0, w->columns, X, 1, 0}, {0, width, Y, 1, 0}, {0, 2 * top_k, CHOSEN, 1, 0}};
    const RoutedProduct product = {w, X, CHOSEN, Y, experts, top_k, UNGATED, IDENTITY};
    const Program program = {&(Step){routed_product_op, 0, &product}, values, 1, 3, 3, 3};
    void *const externals[] = {(void *)x, y, (void *)chosen};
    threads = threads_for(tokens * width * w->columns, threads);
    return run_in_fresh_arena(&program, (int64_t[]){1, tokens}, externals, instruction_set, threads);
}

EXPORT int64_t hfquant_convolve(const Matrix *w, const float *x, float *y, int64_t count, int64_t height, int64_t width,
                                const Window windows[2], int is_nchw, int instruction_set, int threads) {
    enum { X, Y, GRID, ROUNDED };
    const int64_t outputs = outputs_of(windows[0], height) * outputs_of(windows[1], width);
    const int64_t extents[] = {count, height * width, count, outputs, height, width};
    const Value values[] = {{X, channels_of(w), X, 1, 0}, {Y, w->rows, Y, 1, 0}, {GRID, 1, GRID, 1, 0},
                            {X, words_per_tap(w), ROUNDED, 1, 0}};
    const StaticRounding rounding = {w, X, ROUNDED, is_nchw ? PLANES : PIXELS};
    const StaticProduct product = {{w, NULL, X, ROUNDED, Y, NO_EPILOGUE}, {windows[0], windows[1], GRID},
                                   .outputs = Y, .writes_planes = is_nchw};
    const Step steps[] = {{round_static_op, 0, &rounding}, {static_product_op, 1, &product}};
    const Program program = {steps, values, 2, 4, 3, 4};
    threads = threads_for(count * outputs * w->rows * w->columns, threads);
    return run_in_fresh_arena(&program, extents, (void *[]){(void *)x, y, NULL}, instruction_set, threads);
}

EXPORT int64_t hfquant_lookup(const Matrix *w, const int64_t *ids, float *y, int64_t count, int instruction_set,
                              int threads) {
    enum { IDS, Y };
    const Value values[] = {{0, 1, IDS, 1, 0}, {0, w->columns, Y, 1, 0}};
    const Lookup lookup = {w, IDS, NONE, Y, 1};
    const Program program = {&(Step){lookup_op, 0, &lookup}, values, 1, 2, 2, 2};
    threads = threads_for(count * w->columns, threads);
    return run_in_fresh_arena(&program, (int64_t[]){1, count}, (void *[]){(void *)ids, y}, instruction_set, threads);
}
