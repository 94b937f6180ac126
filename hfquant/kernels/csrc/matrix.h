/* A weight matrix in any format, read where it is stored. Nothing is repacked at load, so a model takes the memory of
 * its file, and a change to its tensors takes effect at once. */
#ifndef HFQUANT_MATRIX_H
#define HFQUANT_MATRIX_H

#include "common.h"

/* Numbered as FORMATS in kernels/cpu/matrix.py. */
enum {
    INT8, INT4, PQ, ADDITIVE_PQ, TRELLIS, /* the rotated formats, which ops/rotated_product.h multiplies */
    STATIC_INT8,
    FLOAT32, TRANSPOSED_FLOAT32, PLAIN_PQ, UNIFORM_INT4, ROW_INT8, FP8_E4M3, FP8_E5M2 /* ops/float_product.h */
};

enum {
    GROUP = 64, /* the columns that the rotated formats rotate, and round, together: two runs of 32 */
    LEVELS = 16, /* levels in one of int4's 16 grids */
    LINE_ROWS = 16 /* rows that are stored interleaved, a word of four bytes at a time */
};

/* Holds a format's parts and settings, under their names in formats/, and the layer's bias. Unused fields are zero. */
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

    const void *codebook; /* [centroids, block], int8 for pq and float for pq-plain. pq-additive: [block, 2, LEVELS] */
    const int32_t *outlier_columns;
    const float *outlier_values; /* both [rows, outliers] */

    const float *input_gain;   /* [columns / taps] */
    const uint8_t *input_zero; /* [1] */
    const int32_t *code_sums;  /* [rows] */

    int64_t block, centroids, outliers, group, taps, bits;
} Matrix;

static inline int is_rotated(const Matrix *w) { return w->format <= TRELLIS; }
static inline int is_interleaved(const Matrix *w) { return w->format == ADDITIVE_PQ || w->format == TRELLIS; }
static inline int64_t groups_in(const Matrix *w) { return ceil_div(w->columns, GROUP); }
static inline int pq_bits(const Matrix *w) { return 64 - __builtin_clzll(w->centroids - 1); }

/* Returns outlier i's column. The loader refuses one out of range, so the clamp only guards against later edits. */
static inline int64_t outlier_column(const Matrix *w, int64_t i) {
    return smaller((uint32_t)w->outlier_columns[i], w->columns - 1);
}

/* Returns the 32-bit words in a group of an interleaved row's first bit plane, which has 2 or 4 bits a weight. */
static inline int plane_words(int bits) { return bits >= 4 ? 8 : 4; }

/* Returns the column at a place in such a group. A word has two columns of each run, for AVX2's 16-bit sums. */
static inline int interleaved_column(int place) { return place / 2 % 2 * (GROUP / 2) + place / 4 * 2 + place % 2; }

/* These unpack the integers of one row of a rotated format, into a buffer of whole groups. */
void unpack_row(const Matrix *w, int64_t row, int8_t *integers);
void unpack_pq(const Matrix *w, int64_t row, int8_t *integers);

/* Decodes one row of a format that is not rotated, to floats. */
void decode_plain_row(const Matrix *w, int64_t row, float *weights);

#endif
