/* The entry points for int8-static: rounding the input, gathering patches, blocking and threads. */
#include "static.h"

#if defined(__x86_64__) || defined(__aarch64__)
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "elementwise.h"

static MultiplyStatic *const TILE_KERNELS[INSTRUCTION_SETS] = {
#if defined(__x86_64__)
    [AVX2_SET] = multiply_static_avx2,
    [AVX_VNNI_SET] = multiply_static_avx_vnni,
    [AVX512_VNNI_SET] = multiply_static_avx512_vnni,
#else
    [NEON_DOT_SET] = multiply_static_neon_dot,
#endif
};

enum { BLOCK_BYTES = 192 << 10, MAX_PANELS = 16, FEW_TOKENS = 2 };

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

VECTORISED static inline uint32_t to_byte(float x, float gain, float zero) {
    float value = x * gain;
    value = value > -zero ? value : -zero; /* a NaN too */
    value = value < 255 - zero ? value : 255 - zero;
    return (int32_t)(nearest_integer(value) + zero);
}

VECTORISED static void round_token(const Product *p, const float *x, int64_t token) {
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
VECTORISED static void round_planes(const Product *p, const float *x, int64_t image, int64_t word) {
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
VECTORISED static void gather_patches(const Product *p, int64_t first, int lanes, Quad *panel) {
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
                    uint32_t *to = (uint32_t *)panel + runs[r].lane;
                    if (step > 1)
                        for (int k = 0; k < runs[r].length; k++) to[k] = from[k * step];
                    else
                        UNROLL for (int k = 0; k < LANES; k += 8)
                            if (k < runs[r].length) memcpy(to + k, from + k, 32);
                }
            }
}

static void gather_tokens(const Product *p, int64_t first, int lanes, Quad *panel) {
    const int64_t words = p->words;
    for (int lane = 0; lane < lanes; lane++) {
        const uint32_t *token = p->input + (first + lane) * words;
        for (int64_t word = 0; word < words; word++) panel[word].words[lane] = token[word];
    }
}

/* ---- Outputs ---- */

VECTORISED static inline float to_float(const StaticMatrix *w, int64_t row, uint32_t sum) {
    return (int32_t)(sum - (uint32_t)w->code_sums[row] * *w->input_zero) * w->scale[row] + (w->bias ? w->bias[row] : 0);
}

/* One row of a block's tiles, to the planes of the images that the block spans. */
VECTORISED static void store_pixels(const Product *p, int64_t row, const int32_t *sums, int64_t first, int64_t count) {
    const StaticMatrix *w = p->w;
    const int64_t plane = p->down->output * p->across->output;
    const uint32_t zero = (uint32_t)w->code_sums[row] * *w->input_zero;
    const float scale = w->scale[row], bias = w->bias ? w->bias[row] : 0;
    for (int64_t image = first / plane, at = first % plane; count; image++, at = 0) {
        int64_t length = smaller(count, plane - at);
        float *y = p->epilogue.y + (image * w->rows + row) * plane + at, added = p->has_nan[image] ? NAN : bias;
        for (int64_t i = 0; i < length; i++) y[i] = (int32_t)(sums[i] - zero) * scale + added;
        apply_epilogue(&p->epilogue, y, length);
        sums += length, count -= length;
    }
}

VECTORISED static void store_tokens(const Product *p, int64_t row, const int32_t *sums, int64_t first, int64_t count) {
    const StaticMatrix w = *p->w; /* a copy that the stores cannot alias */
    float *restrict y = p->epilogue.y + first * w.rows + row;
    for (int64_t i = 0; i < count; i++) y[i * w.rows] = p->has_nan[first + i] ? NAN : to_float(&w, row, sums[i]);
}

/* ---- The product ---- */

VECTORISED static void multiply_few(const Product *p, int64_t first_row, int64_t end_row) {
    const int64_t columns = 4 * p->words;
    for (int64_t row = first_row; row < end_row; row++)
        for (int64_t token = 0; token < p->pixels; token++) {
            const uint8_t *bytes = (const uint8_t *)p->input + token * columns;
            const int8_t *codes = p->codes + row * columns;
            uint32_t sum = 0;
            for (int64_t k = 0; k < columns; k++) sum += (int16_t)bytes[k] * (int16_t)codes[k];
            store_tokens(p, row, (int32_t *)&sum, token, 1);
        }
}

VECTORISED static void multiply_block(const Product *p, int64_t first, int64_t count, int64_t first_row, int64_t end_row, Quad *panels, MultiplyStatic *multiply) {
    const int64_t quads = p->w->taps * p->words;
    for (int64_t at = 0; at < count; at += LANES)
        (p->down ? gather_patches : gather_tokens)(p, first + at, smaller(LANES, count - at), panels + at / LANES * quads);

    for (int64_t row = first_row; row < end_row; row += TILE_ROWS) {
        _Alignas(64) int32_t sums[TILE_ROWS][MAX_PANELS * LANES];
        const int8_t *rows[TILE_ROWS]; /* past the last row, the last row again */
        for (int r = 0; r < TILE_ROWS; r++) rows[r] = p->codes + smaller(row + r, end_row - 1) * 4 * quads;
        for (int64_t at = 0; at < count; at += LANES) {
            StaticTile tile;
            multiply(panels + at / LANES * quads, rows, quads, smaller(LANES, count - at), &tile);
            UNROLL for (int r = 0; r < TILE_ROWS; r++) memcpy(sums[r] + at, tile.sums[r], sizeof tile.sums[r]);
        }
        for (int r = 0; r < smaller(TILE_ROWS, end_row - row); r++) (p->down ? store_pixels : store_tokens)(p, row + r, sums[r], first, count);
    }
}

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
        for (int64_t i = 0; i < (windows ? count * p.words : count); i++) {
            if (windows) round_planes(&p, x, i / p.words, i % p.words);
            else round_token(&p, x + i * w->channels, i);
        }
        Quad *panels = aligned_alloc(64, panel_quads * sizeof *panels);
        failed = !panels;
#pragma omp for schedule(guided) nowait
        for (int64_t i = 0; i < blocks * shares; i++) {
            int64_t first = i / shares * block, pixels = smaller(block, p.pixels - first), row = i % shares * share, end = smaller(row + share, w->rows);
            if (!windows && count <= FEW_TOKENS) multiply_few(&p, row, end);
            else if (panels) multiply_block(&p, first, pixels, row, end, panels, TILE_KERNELS[instruction_set]);
            for (int64_t t = first; !windows && t < first + pixels; t++) apply_epilogue(&p.epilogue, y + t * w->rows + row, end - row);
        }
        free(panels);
    }
    free(padded_codes), free(p.input), free(p.has_nan);
    return failed;
}

#endif
