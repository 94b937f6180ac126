/* Makes int8 matrices quickly, so that calibration's large products can run in the integer kernels. */
#include <math.h>
#include <string.h>

#include "matrix.h"
#include "threads.h"

enum { RUN = GROUP / 2, RUN_LIMIT = 253 }; /* methods/int8.py says where the limit comes from */
enum { TILE = 16, BAND = 16 * TILE };

/* `_Rows` in kernels/cpu/stand_in.py mirrors this struct. */
typedef struct {
    int64_t rows, columns;
    const float *values;        /* [rows, columns] */
    const float *offset, *gain; /* [columns]: a row becomes (values - offset) * gain, and is then rotated */
    float *rotated;             /* [threads, whole groups]: scratch */
    int8_t *codes;              /* [rows, columns] */
    float *scale;               /* [rows] */
} Rows;

/* Eight times the Walsh-Hadamard transform, in Pease's form: its six stages are all the same, and so vectorise. */
VECTORISED static inline void hadamard(float *restrict group) {
    float other[GROUP];
    UNROLL for (int stage = 0; stage < 6; stage++) {
        const float *from = stage % 2 ? other : group;
        float *to = stage % 2 ? group : other;
        for (int i = 0; i < RUN; i++) to[i] = from[2 * i] + from[2 * i + 1], to[RUN + i] = from[2 * i] - from[2 * i + 1];
    }
}

/* Returns the least scale that keeps a row's codes within 127, and each run's norm within RUN_LIMIT. */
VECTORISED static inline float least_scale(const float *row, int64_t length) {
    uint32_t peak_bits = 0; /* magnitudes order as their bits do, and integers vectorise */
    for (int64_t k = 0; k < length; k++) {
        uint32_t bits;
        memcpy(&bits, row + k, sizeof bits);
        peak_bits = (bits &= 0x7FFFFFFF) > peak_bits ? bits : peak_bits;
    }
    float peak, longest = 0;
    memcpy(&peak, &peak_bits, sizeof peak);
    if (peak < 1e-30f) return 1e-30f;
    const float gain = 1 / peak; /* so that no square overflows */
    for (int64_t k = 0; k < length; k += RUN) {
        float squares[RUN];
        for (int i = 0; i < RUN; i++) squares[i] = row[k + i] * gain * (row[k + i] * gain);
        UNROLL for (int span = RUN / 2; span; span /= 2)
            for (int i = 0; i < span; i++) squares[i] += squares[i + span];
        longest = squares[0] > longest ? squares[0] : longest;
    }
    return peak * fmaxf(1.f / 127, sqrtf(longest) / RUN_LIMIT);
}

VECTORISED static void round_rows(void *context, int index, int threads) {
    const Rows s = *(Rows *)context;
    const int64_t length = round_up(s.columns, GROUP), whole = s.columns / GROUP * GROUP;
    float *restrict row = s.rotated + index * length;
    memset(row, 0, length * sizeof(float));
    for (int64_t r = s.rows * index / threads; r < s.rows * (index + 1) / threads; r++) {
        const float *values = s.values + r * s.columns;
        for (int64_t k = 0; k < s.columns; k++) row[k] = (values[k] - s.offset[k]) * s.gain[k];
        for (int64_t k = 0; k < whole; k++) row[k] *= 0.125f;
        for (int64_t k = 0; k < whole; k += GROUP) hadamard(row + k);
        const float gain = 1 / (s.scale[r] = least_scale(row, length));
        int8_t *restrict codes = s.codes + r * s.columns;
        for (int64_t k = 0; k < s.columns; k++) { /* adding 1.5 * 2^23 leaves the nearest integer in the low bits */
            const float shifted = row[k] * gain + 0x1.8p23f;
            uint32_t bits;
            memcpy(&bits, &shifted, sizeof bits);
            codes[k] = (int8_t)bits;
        }
    }
}

/* Rounds rows to the int8 format. */
EXPORT void hfquant_round_int8(const Rows *rows, int threads) { run_on_threads(round_rows, (void *)rows, threads); }

typedef struct {
    const float *from, *gains;
    float *to;
    int64_t rows, columns, stride;
} Transposition;

/* Goes through a tile on the stack, since rows that are a power of two apart would evict each other from the cache. */
VECTORISED static inline void transpose_tile(Transposition t, int64_t row, int64_t column, int height, int width) {
    float tile[TILE][TILE];
    for (int r = 0; r < height; r++) {
        const float *from = t.from + (row + r) * t.columns + column;
        prefetch(from, 4 * TILE * sizeof(float));
        for (int c = 0; c < width; c++) tile[r][c] = from[c] * t.gains[row + r];
    }
    for (int c = 0; c < width; c++) {
        float *to = t.to + (column + c) * t.stride + row;
        prefetch_to_write(to, TILE * sizeof(float));
        for (int r = 0; r < height; r++) to[r] = tile[r][c];
    }
}

VECTORISED static void transpose_tiles(void *context, int index, int threads) {
    const Transposition t = *(Transposition *)context;
    const int64_t bands = ceil_div(t.columns, BAND);
    for (int64_t band = bands * index / threads; band < bands * (index + 1) / threads; band++)
        for (int64_t row = 0; row < t.rows; row += TILE)
            for (int64_t column = band * BAND; column < smaller(t.columns, (band + 1) * BAND); column += TILE) {
                const int height = smaller(TILE, t.rows - row), width = smaller(TILE, t.columns - column);
                if (height == TILE && width == TILE) transpose_tile(t, row, column, TILE, TILE);
                else transpose_tile(t, row, column, height, width);
            }
}

/* Writes (from[rows, columns] * gains[rows, None]).T to `to`, whose rows are `stride` floats apart. */
EXPORT void hfquant_transpose(const float *from, const float *gains, float *to, int64_t rows, int64_t columns,
                              int64_t stride, int threads) {
    run_on_threads(transpose_tiles, &(Transposition){from, gains, to, rows, columns, stride}, threads);
}
