/* Single layers, for the plain quantized modules. Every size is positive.
 * Each returns 0, BAD_INPUT, OUT_OF_MEMORY or INTERRUPTED. */
#ifndef HFQUANT_LAYERS_H
#define HFQUANT_LAYERS_H

#include "ops.h"

/* y[tokens, rows] = x[tokens, columns] @ w.T + bias */
EXPORT int64_t hfquant_linear(const Matrix *w, const float *x, float *y, int64_t tokens, int instruction_set,
                              int threads);

/* y[t, j] = x[t] @ expert.T + bias for the expert chosen[t, j], where w has `experts` matrices one above another. */
EXPORT int64_t hfquant_routed_linear(const Matrix *w, const float *x, float *y, int64_t tokens, const int64_t *chosen,
                                     int64_t top_k, int64_t experts, int instruction_set, int threads);

/* Convolves `count` images with an int8-static matrix whose taps are those of the two windows. x and y are both NCHW,
 * or both NHWC. A NaN in x is BAD_INPUT. */
EXPORT int64_t hfquant_convolve(const Matrix *w, const float *x, float *y, int64_t count, int64_t height, int64_t width,
                                const Window windows[2], int is_nchw, int instruction_set, int threads);

/* y[count, columns] = w[ids] */
EXPORT int64_t hfquant_lookup(const Matrix *w, const int64_t *ids, float *y, int64_t count, int instruction_set,
                              int threads);

#endif
