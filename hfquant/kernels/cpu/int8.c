/* The library's entry points: choice of instruction set, blocking and threads. */
#include "int8.h"

#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

#if defined(__x86_64__)

/* Numbered as INSTRUCTION_SETS in __init__.py. */
static MultiplyTile *const TILE_KERNELS[] = {multiply_tile_avx2, multiply_tile_avx512_vnni};

EXPORT int hfquant_instruction_set_count(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni") ? 2 : 1;
}

enum {
    FEW_TOKENS = 3,          /* up to here, reading the weights in place beats packing them */
    SLAB = 4 * STRIP,        /* weight rows packed at a time; a panel stays in L1 across them */
    BLOCK_BYTES = 256 << 10, /* a block of rounded tokens stays in L2 */
    MAX_BLOCK = 256,
    MIN_BLOCK = 2 * PANEL,   /* below this, threads divide the weight rows instead */
    WORK_PER_THREAD = 1 << 16 /* multiplications that pay for waking a thread */
};

/* A rectangle of the output, computed by one thread with no help from another. */
typedef struct {
    const float *x;
    float *y;
    int64_t tokens, first_row, end_row;
} Task;

static int multiply_few(const Matrix *w, Task task) {
    int64_t groups = ceil_div(w->columns, GROUP);
    float shifts[FEW_TOKENS];
    TokenGroup *rounded = malloc(task.tokens * groups * sizeof *rounded);
    if (!rounded) return 1;

    for (int t = 0; t < task.tokens; t++) shifts[t] = round_token(w, task.x + t * w->columns, rounded + t * groups);
    for (int64_t row = task.first_row; row < task.end_row; row += STRIP)
        for (int t = 0; t < task.tokens; t++)
            multiply_token(w, row, rounded + t * groups, shifts[t], task.y + t * w->rows);
    free(rounded);
    return 0;
}

static int multiply_many(const Matrix *w, Task task, MultiplyTile *multiply_tile) {
    int64_t groups = ceil_div(w->columns, GROUP), panel_count = ceil_div(task.tokens, PANEL);
    float shifts[MAX_BLOCK];
    size_t group_bytes = panel_count * sizeof(PanelGroup) + SLAB / STRIP * sizeof(StripGroup) + sizeof(TokenGroup);
    PanelGroup *panels = aligned_alloc(64, ceil_div(groups * group_bytes, 64) * 64);
    if (!panels) return 1;
    StripGroup *strips = (StripGroup *)(panels + panel_count * groups);
    TokenGroup *rounded = (TokenGroup *)(strips + SLAB / STRIP * groups);

    if (task.tokens % PANEL) memset(panels + (panel_count - 1) * groups, 0, groups * sizeof *panels);
    for (int t = 0; t < task.tokens; t++) {
        shifts[t] = round_token(w, task.x + t * w->columns, rounded);
        place_token(rounded, groups, panels + t / PANEL * groups, t % PANEL);
    }
    for (int64_t slab = task.first_row; slab < task.end_row; slab += SLAB)
        for (int t = 0; t < task.tokens; t += PANEL)
            for (int64_t row = slab; row < smaller(slab + SLAB, task.end_row); row += STRIP) {
                StripGroup *strip = strips + (row - slab) / STRIP * groups;
                int tokens = smaller(PANEL, task.tokens - t);
                Tile tile;
                if (t == 0) pack_strip(w, row, strip);
                multiply_tile(panels + t / PANEL * groups, strip, groups, tokens, &tile);
                store_tile(w, row, &tile, shifts + t, tokens, task.y + t * w->rows);
            }
    free(panels);
    return 0;
}

/* Tokens per task: within the cache, and dividing evenly among the threads. */
static int64_t block_size(int64_t tokens, int64_t columns, int threads) {
    int64_t largest = smaller(MAX_BLOCK, BLOCK_BYTES / columns / PANEL * PANEL);
    if (largest < MIN_BLOCK) largest = MIN_BLOCK;
    int64_t blocks = ceil_div(ceil_div(tokens, largest), threads) * threads;
    int64_t block = ceil_div(ceil_div(tokens, blocks), PANEL) * PANEL;
    return block > MIN_BLOCK ? block : smaller(largest, 2 * MIN_BLOCK);
}

/* y[tokens, rows] = x[tokens, columns] times the matrix, transposed. Every size is positive.
 * Returns nonzero if memory ran out. */
EXPORT int hfquant_int8_linear(const float *x, const int8_t *codes, const float *scale, const float *column_scale,
                               const float *offset, const float *bias, float *y, int64_t tokens, int64_t rows,
                               int64_t columns, int instruction_set, int threads) {
    const Matrix w = {codes, scale, column_scale, offset, bias, rows, columns};
    if (tokens * rows * columns < WORK_PER_THREAD) threads = 1;
    int64_t block = block_size(tokens, columns, threads), blocks = ceil_div(tokens, block);
    int64_t share = ceil_div(ceil_div(rows, blocks % threads ? ceil_div(threads, smaller(blocks, threads)) : 1), STRIP) * STRIP;
    int64_t shares = ceil_div(rows, share);
    int failed = 0;

#pragma omp parallel for num_threads(threads) schedule(static) reduction(| : failed)
    for (int64_t i = 0; i < blocks * shares; i++) {
        int64_t token = i / shares * block, row = i % shares * share;
        Task task = {x + token * columns, y + token * rows, smaller(block, tokens - token), row, smaller(row + share, rows)};
        failed |= tokens <= FEW_TOKENS ? multiply_few(&w, task) : multiply_many(&w, task, TILE_KERNELS[instruction_set]);
    }
    return failed;
}

#else

EXPORT int hfquant_instruction_set_count(void) { return 0; }

#endif
