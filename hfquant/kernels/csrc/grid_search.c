/* Rounds one block of each row on 16 candidate grids at once, with GPTQ's feedback inside the block, and keeps the best.
 *
 * A candidate is a lane, and works in units of its own scale. A few rows are taken together, so that the chain from one
 * column to the next has other work to overlap with. methods/grid_search.py has the same search in torch.
 */
#include <math.h>
#include <string.h>

#include "threads.h"

enum { CANDIDATES = 16, ROWS_AT_ONCE = 4, LANES = CANDIDATES * ROWS_AT_ONCE, LONGEST_BLOCK = 128, VECTOR = 8 };
typedef float Vector __attribute__((vector_size(VECTOR * sizeof(float)), aligned(4)));

/* `_Search` in kernels/cpu/grid_search.py mirrors this struct. */
typedef struct {
    int64_t rows, width;
    int64_t lowest, bins; /* levels are integers, so bins of half a unit, from the lowest level up, round exactly */
    int64_t table_stride; /* from one candidate's table to the next, or 0 if all have the same levels */
    int64_t is_uniform;   /* whether every integer in the range is a level */
    const float *values;         /* [width, rows] */
    const float *scale, *offset; /* [rows, CANDIDATES]: a value is scale * level + offset. NULL for 1 and 0 */
    const float *feedback;       /* [width, width]: how far column k's error moves a later column, or NULL */
    const float *importance;     /* [width]: the cost of a squared error of one */
    const float *level_of_bin;
    const uint8_t *code_of_bin;
    uint8_t *codes; /* [rows, width] */
    int64_t *best;  /* [rows] */
    float *rounded; /* [width, rows] */
} GridSearch;

static inline float clamped(float x, float low, float high) { return x > low ? x < high ? x : high : low; }
static inline int bin_of(const GridSearch *s, float x) { return (int)clamped(2 * (x - s->lowest), 0, s->bins - 1); }

VECTORISED static inline void nearest_levels(const GridSearch *s, const float *restrict x, float *restrict levels) {
    if (s->is_uniform) {
        const float low = s->lowest, high = s->lowest + s->bins / 2;
        for (int l = 0; l < LANES; l++) levels[l] = clamped(x[l], low, high) + 0x1.8p23f - 0x1.8p23f;
        return;
    }
    int places[LANES];
    for (int l = 0; l < LANES; l++) places[l] = bin_of(s, x[l]) + l % CANDIDATES * (int)s->table_stride;
    for (int l = 0; l < LANES; l++) levels[l] = s->level_of_bin[places[l]];
}

/* Subtracts from column i what the errors of the columns before it call for. */
VECTORISED static inline void feed_back(const GridSearch *s, float errors[][LANES], int i) {
    Vector sums[LANES / VECTOR];
    UNROLL for (int v = 0; v < LANES / VECTOR; v++) sums[v] = ((Vector *)errors[i])[v];
    for (int k = 0; k < i; k++) {
        const float factor = s->feedback[k * s->width + i];
        UNROLL for (int v = 0; v < LANES / VECTOR; v++) sums[v] -= factor * ((Vector *)errors[k])[v];
    }
    UNROLL for (int v = 0; v < LANES / VECTOR; v++) ((Vector *)errors[i])[v] = sums[v];
}

VECTORISED static void search_some_rows(const GridSearch *s, int64_t first, int count) {
    _Alignas(64) float scale[LANES], offset[LANES], unit[LANES], gain[LANES], cost[LANES] = {0};
    _Alignas(64) float errors[LONGEST_BLOCK][LANES], levels[LONGEST_BLOCK][LANES];
    for (int l = 0; l < LANES; l++) scale[l] = 1, offset[l] = 0;
    if (s->scale) memcpy(scale, s->scale + first * CANDIDATES, count * CANDIDATES * sizeof(float));
    if (s->offset) memcpy(offset, s->offset + first * CANDIDATES, count * CANDIDATES * sizeof(float));
    /* A scale of zero takes a tiny unit, to keep its cost right. */
    for (int l = 0; l < LANES; l++) unit[l] = scale[l] == 0 ? 0x1p-32f : scale[l], gain[l] = 1 / unit[l];

    for (int i = 0; i < s->width; i++) {
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
            const float value = s->values[i * s->rows + first + smaller(r, count - 1)];
            for (int l = r * CANDIDATES; l < (r + 1) * CANDIDATES; l++) errors[i][l] = (value - offset[l]) * gain[l];
        }
        if (s->feedback) feed_back(s, errors, i);
        nearest_levels(s, errors[i], levels[i]);
        const float importance = s->importance[i];
        for (int l = 0; l < LANES; l++) {
            const float error = (errors[i][l] -= levels[i][l]) * unit[l];
            cost[l] += error * error * importance;
        }
    }
    for (int r = 0; r < count; r++) {
        int won = r * CANDIDATES;
        for (int l = won + 1; l < (r + 1) * CANDIDATES; l++) won = cost[l] < cost[won] ? l : won;
        const uint8_t *code_of_bin = s->code_of_bin + (s->best[first + r] = won % CANDIDATES) * s->table_stride;
        for (int i = 0; i < s->width; i++) {
            s->codes[(first + r) * s->width + i] = code_of_bin[bin_of(s, levels[i][won])];
            s->rounded[i * s->rows + first + r] = levels[i][won] * scale[won] + offset[won];
        }
    }
}

static void search_rows(void *context, int index, int threads) {
    const GridSearch s = *(GridSearch *)context;
    const int64_t groups = ceil_div(s.rows, ROWS_AT_ONCE);
    for (int64_t g = groups * index / threads; g < groups * (index + 1) / threads; g++)
        search_some_rows(&s, g * ROWS_AT_ONCE, smaller(ROWS_AT_ONCE, s.rows - g * ROWS_AT_ONCE));
}

/* Returns 0, or -1 for a block that is too wide. */
EXPORT int64_t hfquant_search_grids(const GridSearch *search, int threads) {
    if (search->width > LONGEST_BLOCK) return -1;
    run_on_threads(search_rows, (void *)search, threads);
    return 0;
}
