/* The float primitives for AVX-512.
 * Only functions marked TARGET may use them: the library is built for the baseline CPU. */
#ifndef HFQUANT_AVX512_H
#define HFQUANT_AVX512_H

#include <immintrin.h>

#include "../common.h"

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vnni,avx2,fma,prfchw")))
#define INLINE TARGET static inline __attribute__((always_inline))

enum { WIDTH = 16, FLOAT_VECTORS = 4 };
typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));

/* a * b + c, rounded once. */
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

/* Both give a NaN if b is one. If only a is, they may give either. */
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }

/* Lane i of the result is lane i ^ span, for a constant power of two. */
INLINE Floats swap_lanes(Floats v, int span) {
    if (span <= 2) return span == 1 ? _mm512_permute_ps(v, 0xB1) : _mm512_permute_ps(v, 0x4E);
    return span == 4 ? _mm512_shuffle_f32x4(v, v, 0xB1) : _mm512_shuffle_f32x4(v, v, 0x4E);
}

/* These load and store fewer than WIDTH floats, touching no memory beyond them. The other lanes load as zeros. */
INLINE Floats load_some(const float *address, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, address); }
INLINE void store_some(float *address, Floats v, int count) { _mm512_mask_storeu_ps(address, (1u << count) - 1, v); }

INLINE Floats gather(const float *values, Words places) { return _mm512_i32gather_ps((__m512i)places, values, 4); }

INLINE Floats bytes_as_floats(const int8_t *bytes) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes)));
}

INLINE Floats shorts_as_floats(const int16_t *shorts) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *)shorts)));
}

/* The nearest integers of four vectors, ties to even, as signed bytes in order. */
INLINE Words as_bytes(Floats a, Floats b, Floats c, Floats d) {
    const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
    const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(c), _mm512_cvtps_epi32(d));
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (Words)_mm512_permutexvar_epi32(order, _mm512_packs_epi16(low, high));
}

/* Transposes a WIDTH x WIDTH matrix of 32-bit values. Their bits are unchanged, so they may also be integers. */
INLINE void transpose(Floats v[WIDTH]) {
    Floats t[WIDTH];
    UNROLL for (int i = 0; i < 16; i += 2)
        t[i] = _mm512_unpacklo_ps(v[i], v[i + 1]), t[i + 1] = _mm512_unpackhi_ps(v[i], v[i + 1]);
    UNROLL for (int i = 0; i < 16; i += 2) {
        const int from = (i & 12) + (i & 2) / 2;
        v[i] = _mm512_shuffle_ps(t[from], t[from + 2], 0x44), v[i + 1] = _mm512_shuffle_ps(t[from], t[from + 2], 0xEE);
    }
    UNROLL for (int i = 0; i < 16; i++)
        if (!(i & 4))
            t[i] = _mm512_shuffle_f32x4(v[i], v[i + 4], 0x88), t[i + 4] = _mm512_shuffle_f32x4(v[i], v[i + 4], 0xDD);
    UNROLL for (int i = 0; i < 8; i++)
        v[i] = _mm512_shuffle_f32x4(t[i], t[i + 8], 0x88), v[i + 8] = _mm512_shuffle_f32x4(t[i], t[i + 8], 0xDD);
}

#endif
