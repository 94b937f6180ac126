/* Transposes up to 8 x 8 words, on any CPU. Pitches are in words. */
#ifndef HFQUANT_TRANSPOSE_H
#define HFQUANT_TRANSPOSE_H

#include "common.h"

#if defined(__x86_64__)
#include "avx2.h"
#endif

VECTORISED static inline void transpose_words(const uint32_t *from, int64_t from_pitch, uint32_t *to,
                                              int64_t to_pitch, int rows, int columns) {
#if defined(__x86_64__)
    if (rows == 8 && columns == 8) {
        __m256 v[8];
        UNROLL for (int i = 0; i < 8; i++) v[i] = (__m256)load(from + i * from_pitch);
        transpose(v);
        UNROLL for (int i = 0; i < 8; i++) store(to + i * to_pitch, (__m256i)v[i]);
        return;
    }
#endif
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) to[j * to_pitch + i] = from[i * from_pitch + j];
}

#endif
