/* The entry points for int8-static: rounding the input, gathering patches, blocking and threads. */
#include "static.h"

#if defined(__x86_64__) || defined(__aarch64__)
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "elementwise.h"
#include "transpose.h"

static MultiplyStatic *const TILE_KERNELS[INSTRUCTION_SETS] = {
#if defined(__x86_64__)
    [AVX2_SET] = multiply_static_avx2,
    [AVX_VNNI_SET] = multiply_static_avx_vnni,
    [AVX512_VNNI_SET] = multiply_static_avx512_vnni,
#else
    [NEON_DOT_SET] = multiply_static_neon_dot,
#endif
};

enum { BLOCK_BYTES = 192 << 10, MAX_PANELS = 16, SLAB = 8 * TILE_ROWS, FEW_TOKENS = 2 };

/* Both layers, as a product over `pixels` places of the rounded input. A linear layer's are its tokens. */
typedef struct {
    const StaticMatrix *w;
    const int8_t *codes; /* with each tap padded to whole words */
    int64_t words;       /* in a tap */
    uint32_t *input;
    uint8_t *has_nan; /* for each image or token */
    int64_t pixels;
    const Window *down, *across; /* NULL for a linear layer */
    Epilogue epilogue;
} Product;

static int64_t padded(const Window *axis) { return axis->size + 2 * axis->padding; }

/* ---- Rounding ---- */

WIDENED uint32_t to_byte(float x, float gain, float zero) {
    float value = x * gain;
    value = value > -zero ? value : -zero; /* a NaN too */
    value = value < 255 - zero ? value : 255 - zero;
    return (int32_t)(nearest_integer(value) + zero);
}

WIDENED void round_token(const Product *p, const float *x, int64_t token) {
    const int64_t channels = p->w->channels;
    const float *gain = p->w->input_gain, zero = *p->w->input_zero;
    uint8_t *restrict bytes = (uint8_t *)(p->input + token * p->words);
    int has_nan = 0;
    p->input[(token + 1) * p->words - 1] = 0;
    for (int64_t c = 0; c < channels; c++) {
        bytes[c] = to_byte(x[c], gain[c], zero);
        has_nan |= x[c] != x[c];
    }
    p->has_nan[token] = has_nan;
}

/* Four planes of one image to a padded plane of words. Past the last channel, any byte will do: it meets a zero. */
WIDENED void round_planes(const Product *p, const float *x, int64_t image, int64_t word) {
    const int64_t channels = p->w->channels, top = p->down->padding, left = p->across->padding, pitch = padded(p->across);
    const float zero = *p->w->input_zero, *planes[4];
    int64_t height = p->down->size, width = p->across->size;
    float gains[4];
    for (int j = 0; j < 4; j++) {
        int64_t c = smaller(4 * word + j, channels - 1);
        planes[j] = x + (image * channels + c) * height * width;
        gains[j] = p->w->input_gain[c];
    }
    uint32_t *plane = p->input + (image * p->words + word) * padded(p->down) * pitch;
    if (top || left) memset(plane, *p->w->input_zero, padded(p->down) * pitch * sizeof *plane);
    if (!left) width *= height, height = 1; /* the rows are adjacent, so they make one long loop */
    int has_nan = 0;
    for (int64_t row = 0; row < height; row++) {
        uint32_t *restrict words = plane + (top + row) * pitch + left;
        for (int64_t i = 0, at = row * width; i < width; i++, at++) {
            uint32_t packed = 0;
            UNROLL for (int j = 0; j < 4; j++) {
                packed |= to_byte(planes[j][at], gains[j], zero) << 8 * j;
                has_nan |= planes[j][at] != planes[j][at];
            }
            words[i] = packed;
        }
    }
    if (has_nan) __atomic_store_n(p->has_nan + image, 1, __ATOMIC_RELAXED);
}

/* ---- Patches ---- */

/* A panel's pixels lie in a few runs, one for each row of the output that it touches. Each copy moves eight words,
 * so it may read and write up to seven too many: the next copy covers them, and both buffers have slack. */
WIDENED void gather_patches(const Product *p, int64_t first, int lanes, Quad *panel) {
    const Window *down = p->down, *across = p->across;
    const int64_t pitch = padded(across), plane = padded(down) * pitch, step = across->stride, words = p->words;
    struct { int64_t start; int lane, length; } runs[LANES];
    int count = 0;
    for (int lane = 0; lane < lanes;) {
        int64_t line = (first + lane) / across->output, column = (first + lane) % across->output;
        int64_t start = line / down->output * words * plane + line % down->output * down->stride * pitch + column * step;
        int length = smaller(lanes - lane, across->output - column);
        if (count && start == runs[count - 1].start + runs[count - 1].length * step) runs[count - 1].length += length;
        else runs[count].start = start, runs[count].lane = lane, runs[count++].length = length;
        lane += length;
    }
    for (int64_t i = 0; i < down->kernel; i++)
        for (int64_t j = 0; j < across->kernel; j++)
            for (int64_t word = 0; word < words; word++, panel++) {
                const uint32_t *tap = p->input + word * plane + i * down->dilation * pitch + j * across->dilation;
                for (int r = 0; r < count; r++) {
                    const uint32_t *from = tap + runs[r].start;
                    uint32_t *restrict to = (uint32_t *)panel + runs[r].lane;
                    if (step == 2) /* as a constant, it vectorises */
                        for (int k = 0; k < runs[r].length; k++) to[k] = from[k * 2];
                    else if (step > 1)
                        for (int k = 0; k < runs[r].length; k++) to[k] = from[k * step];
                    else
                        UNROLL for (int k = 0; k < LANES; k += 8)
                            if (k < runs[r].length) memcpy(to + k, from + k, 32);
                }
            }
}

VECTORISED static void gather_tokens(const Product *p, int64_t first, int lanes, Quad *panel) {
    const int64_t words = p->words;
    for (int lane = 0; lane < lanes; lane += 8)
        for (int64_t word = 0; word < words; word += 8)
            transpose_words(p->input + (first + lane) * words + word, words, (uint32_t *)(panel + word) + lane, LANES, smaller(8, lanes - lane), smaller(8, words - word));
}

/* ---- Outputs ---- */

/* Asks for the lines that a tile's outputs and residuals lie in, so that they arrive while it is multiplied. */
static inline void fetch_outputs(const Product *p, int64_t row, int64_t pixel) {
    const int64_t plane = p->down->output * p->across->output, start = (pixel / plane * p->w->rows + row) * plane + pixel % plane;
    UNROLL for (int line = 0; line < 2 * TILE_ROWS; line++) {
        int64_t ahead = (start + line / 2 * plane + line % 2 * 16) * sizeof(float);
        prefetch(p->epilogue.y, ahead);
        if (p->epilogue.residual) prefetch(p->epilogue.residual, ahead);
    }
}

/* One row of a block's tiles, to the planes of the images that the block spans. A residual and a ReLU, which nearly
 * every convolution has, are applied on the way. */
WIDENED void store_pixels(const Product *p, int64_t row, const int32_t *sums, int64_t first, int64_t count) {
    const StaticMatrix *w = p->w;
    const int64_t plane = p->down->output * p->across->output;
    const uint32_t zero = (uint32_t)w->code_sums[row] * *w->input_zero;
    const float *residual = p->epilogue.residual, floor = p->epilogue.activation == RELU ? 0 : -INFINITY;
    const float scale = w->scale[row], bias = w->bias ? w->bias[row] : 0;
    const Epilogue rest = {p->epilogue.y, NULL, p->epilogue.factor, floor ? p->epilogue.activation : NO_ACTIVATION, p->epilogue.instruction_set};

    for (int64_t image = first / plane, at = first % plane; count; image++, at = 0) {
        int64_t length = smaller(count, plane - at), start = (image * w->rows + row) * plane + at;
        float *restrict y = p->epilogue.y + start, added = p->has_nan[image] ? NAN : bias;
        for (int64_t i = 0; i < length; i++) {
            float value = (int32_t)(sums[i] - zero) * scale + added + (residual ? residual[start + i] : 0);
            y[i] = floor > value ? floor : value;
        }
        if (rest.activation || rest.factor) apply_epilogue(&rest, y, length);
        sums += length, count -= length;
    }
}

/* `rows` consecutive outputs of one token. */
WIDENED void store_token(const Product *p, int64_t row, int rows, const uint32_t *sums, int64_t token) {
    const StaticMatrix *w = p->w;
    const uint32_t zero = *w->input_zero;
    float *restrict y = p->epilogue.y + token * w->rows + row, added = p->has_nan[token] ? NAN : 0;
    for (int r = 0; r < rows; r++) y[r] = (int32_t)(sums[r] - w->code_sums[row + r] * zero) * w->scale[row + r] + added;
    for (int r = 0; w->bias && r < rows; r++) y[r] += w->bias[row + r];
}

/* ---- The product ---- */

WIDENED void multiply_few(const Product *p, int64_t first_row, int64_t end_row) {
    const int64_t columns = 4 * p->words;
    for (int64_t row = first_row; row < end_row; row++)
        for (int64_t token = 0; token < p->pixels; token++) {
            const uint8_t *bytes = (const uint8_t *)p->input + token * columns;
            const int8_t *codes = p->codes + row * columns;
            uint32_t sum = 0;
            for (int64_t k = 0; k < columns; k++) sum += (int16_t)bytes[k] * (int16_t)codes[k];
            store_token(p, row, 1, &sum, token);
        }
}

/* A rectangle of the output, computed by one thread with no help from another. */
typedef struct {
    int64_t first, count, first_row, end_row;
    Quad *panels;
} Task;

VECTORISED static void multiply_tile(const Product *p, Task task, int64_t row, int64_t at, StaticTile *tile) {
    const int64_t quads = p->w->taps * p->words;
    const int8_t *rows[TILE_ROWS]; /* past the last row, the last row again */
    for (int r = 0; r < TILE_ROWS; r++) rows[r] = p->codes + smaller(row + r, task.end_row - 1) * 4 * quads;
    TILE_KERNELS[p->epilogue.instruction_set](task.panels + at / LANES * quads, rows, quads, smaller(LANES, task.count - at), tile);
}

WIDENED void multiply_pixels(const Product *p, Task task) {
    for (int64_t at = 0; at < task.count; at += LANES)
        gather_patches(p, task.first + at, smaller(LANES, task.count - at), task.panels + at / LANES * p->w->taps * p->words);

    for (int64_t row = task.first_row; row < task.end_row; row += TILE_ROWS) {
        _Alignas(64) int32_t sums[TILE_ROWS][MAX_PANELS * LANES];
        for (int64_t at = 0; at < task.count; at += LANES) {
            StaticTile tile;
            fetch_outputs(p, row, task.first + at);
            multiply_tile(p, task, row, at, &tile);
            UNROLL for (int r = 0; r < TILE_ROWS; r++) memcpy(sums[r] + at, tile.sums[r], sizeof tile.sums[r]);
        }
        for (int r = 0; r < smaller(TILE_ROWS, task.end_row - row); r++) store_pixels(p, row + r, sums[r], task.first, task.count);
    }
}

/* A slab of rows at a time, so that each token's outputs fill whole cache lines. */
WIDENED void multiply_tokens(const Product *p, Task task) {
    for (int64_t at = 0; at < task.count; at += LANES)
        gather_tokens(p, task.first + at, smaller(LANES, task.count - at), task.panels + at / LANES * p->words);

    for (int64_t slab = task.first_row; slab < task.end_row; slab += SLAB)
        for (int64_t at = 0; at < task.count; at += LANES) {
            const int rows = smaller(SLAB, task.end_row - slab), lanes = smaller(LANES, task.count - at);
            _Alignas(64) uint32_t sums[LANES][SLAB];
            for (int r = 0; r < rows; r += TILE_ROWS) {
                StaticTile tile;
                multiply_tile(p, task, slab + r, at, &tile);
                for (int lane = 0; lane < lanes; lane += 8) transpose_words((uint32_t *)tile.sums + lane, LANES, (uint32_t *)sums + lane * SLAB + r, SLAB, 8, 8);
            }
            for (int lane = 0; lane < lanes; lane++) store_token(p, slab, rows, sums[lane], task.first + at + lane);
        }
}

WIDENED void round_part(const Product *p, const float *x, int64_t part) {
    if (p->down) round_planes(p, x, part / p->words, part % p->words);
    else round_token(p, x + part * p->w->channels, part);
}

WIDENED void run_task(const Product *p, Task task) {
    if (p->down) return multiply_pixels(p, task);
    if (p->pixels <= FEW_TOKENS) multiply_few(p, task.first_row, task.end_row);
    else multiply_tokens(p, task);
    for (int64_t t = task.first; t < task.first + task.count; t++)
        apply_epilogue(&p->epilogue, p->epilogue.y + t * p->w->rows + task.first_row, task.end_row - task.first_row);
}

IN_BOTH_WIDTHS(round_part, (const Product *p, const float *x, int64_t part), (p, x, part))
IN_BOTH_WIDTHS(run_task, (const Product *p, Task task), (p, task))

static int8_t *pad_taps(const StaticMatrix *w, int64_t words) {
    int8_t *codes = calloc(w->rows * w->taps, 4 * words);
    for (int64_t i = 0; codes && i < w->rows * w->taps; i++) memcpy(codes + i * 4 * words, w->codes + i * w->channels, w->channels);
    return codes;
}

/* Without windows, y[count, rows] from x[count, channels]. With them, a convolution of `count` NCHW images, whose
 * windows agree with the matrix's taps. Every size is positive. Returns nonzero if memory ran out. */
EXPORT int hfquant_static_product(const StaticMatrix *w, const float *x, float *y, int64_t count, int instruction_set, int threads,
                                  int activation, const float *residual, const float *factor, const Window *windows) {
    Product p = {.w = w, .words = ceil_div(w->channels, 4), .pixels = count, .epilogue = {y, residual, factor, activation, instruction_set}};
    int64_t plane = 1, quads = w->taps * p.words;
    if (windows) {
        p.down = windows, p.across = windows + 1;
        p.pixels *= p.down->output * p.across->output;
        plane = padded(p.down) * padded(p.across);
    }
    if (p.pixels * w->rows * 4 * quads < WORK_PER_THREAD) threads = 1;

    /* A task is a block of panels by a share of the rows. Rows are shared out only if there are few panels. */
    int64_t panel_count = ceil_div(p.pixels, LANES), fitting = smaller(MAX_PANELS, BLOCK_BYTES / (quads * sizeof(Quad)) + 1);
    int64_t blocks = panel_count < 4 * threads ? ceil_div(panel_count, fitting) : round_up(ceil_div(panel_count, fitting), threads);
    int64_t block = ceil_div(panel_count, blocks) * LANES, panel_quads = block / LANES * quads + 1;
    blocks = ceil_div(p.pixels, block);
    int64_t share = round_up(ceil_div(w->rows, panel_count < 4 * threads ? threads : 1), TILE_ROWS), shares = ceil_div(w->rows, share);

    int8_t *padded_codes = w->channels % 4 ? pad_taps(w, p.words) : NULL;
    p.codes = w->channels % 4 ? padded_codes : w->codes;
    p.input = malloc((count * p.words * plane + 8) * sizeof *p.input);
    p.has_nan = calloc(count, 1);
    int failed = !(p.codes && p.input && p.has_nan);

    if (!failed)
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
#pragma omp for schedule(static)
        for (int64_t i = 0; i < (windows ? count * p.words : count); i++) WIDEST(round_part, instruction_set)(&p, x, i);
        Quad *panels = aligned_alloc(64, panel_quads * sizeof *panels);
        failed = !panels;
#pragma omp for schedule(guided) nowait
        for (int64_t i = 0; i < blocks * shares; i++) {
            int64_t first = i / shares * block, pixels = smaller(block, p.pixels - first), row = i % shares * share, end = smaller(row + share, w->rows);
            if (panels) WIDEST(run_task, instruction_set)(&p, (Task){first, pixels, row, end, panels});
        }
        free(panels);
    }
    free(padded_codes), free(p.input), free(p.has_nan);
    return failed;
}

#endif
