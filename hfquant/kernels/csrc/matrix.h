/* A weight matrix in any format, read where it is stored. Nothing is repacked at load, so a model takes the memory of
 * its file, and a change to its tensors takes effect at once. */
#ifndef HFQUANT_MATRIX_H
#define HFQUANT_MATRIX_H

#include "common.h"

/* Numbered as FORMATS in kernels/cpu/matrix.py. */
enum {
    INT8, INT4, PQ, TRELLIS, /* the rotated formats, which ops/rotated_product.h multiplies */
    STATIC_INT8,
    FLOAT32, TRANSPOSED_FLOAT32, PLAIN_PQ, UNIFORM_INT4, ROW_INT8, FP8_E4M3, FP8_E5M2 /* ops/float_product.h */
};

enum {
    GROUP = 64, /* the columns that the rotated formats rotate, and round, together: two runs of 32 */
    LEVELS = 16, /* in one of int4's 16 grids */
    TRELLIS_ROWS = 16 /* that are stored interleaved, a word of four bytes at a time */
};

/* A format's parts and settings under their names in formats/, and the layer's bias. What it lacks is zero. */
typedef struct {
    int64_t format, rows, columns;
    int64_t row_bytes; /* from one row of `codes` to the next, or for TRANSPOSED_FLOAT32 from one column to the next */
    const uint8_t *codes;
    const float *scale; /* [rows], or for int4-uniform [rows, groups] */
    const float *bias;  /* [rows] */

    const float *column_scale, *offset; /* [columns] */
    const uint8_t *choices;             /* int4: [rows, groups] */
    const int8_t *grids;                /* int4: [16, LEVELS] */
    const int8_t *levels;               /* trellis: [2 ** bits] */

    const void *codebook; /* [centroids, block]: int8 for pq, float for pq-plain */
    const int32_t *outlier_columns;
    const float *outlier_values; /* both [rows, outliers] */

    const float *input_gain;   /* [columns / taps] */
    const uint8_t *input_zero; /* [1] */
    const int32_t *code_sums;  /* [rows] */

    int64_t block, centroids, outliers, group, taps, bits;
} Matrix;

static inline int is_rotated(const Matrix *w) { return w->format <= TRELLIS; }
static inline int64_t groups_in(const Matrix *w) { return ceil_div(w->columns, GROUP); }
static inline int pq_bits(const Matrix *w) { return 64 - __builtin_clzll(w->centroids - 1); }

/* The loader refuses a column that is out of range. This only keeps one that was set later inside the row. */
static inline int64_t outlier_column(const Matrix *w, int64_t i) {
    return smaller((uint32_t)w->outlier_columns[i], w->columns - 1);
}

/* A trellis row begins with a plane of 2 or 4 bits a weight. These are its words in a group. */
static inline int plane_words(int bits) { return bits >= 4 ? 8 : 4; }

/* The column at each place in a trellis group. A word has two columns of each run, as AVX2's 16-bit sums need. */
static inline int trellis_column(int place) { return place / 2 % 2 * (GROUP / 2) + place / 4 * 2 + place % 2; }

/* The integers of one row of a rotated format, into a buffer of whole groups. */
void unpack_row(const Matrix *w, int64_t row, int8_t *integers);
void unpack_pq(const Matrix *w, int64_t row, int8_t *integers);

/* The float values of one row of a format that is not rotated. */
void decode_plain_row(const Matrix *w, int64_t row, float *weights);

#endif
