/* What AVX2 and AVX-VNNI share: the float primitives, which avx512.h documents, and some of the integer ones. */
#ifndef HFQUANT_AVX2_H
#define HFQUANT_AVX2_H

#include <immintrin.h>

#include "../common.h"

#define TARGET VECTORISED
#define INLINE TARGET static inline __attribute__((always_inline))

enum { WIDTH = 8, FLOAT_VECTORS = 2, WEIGHT_BIAS = 128, TILE_TOKENS = 6, TILE_VECTORS = 2, STATIC_TOKENS = 3 };
typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }

INLINE Floats swap_lanes(Floats v, int span) {
    if (span == 4) return _mm256_permute2f128_ps(v, v, 1);
    return span == 1 ? _mm256_shuffle_ps(v, v, 0xB1) : _mm256_shuffle_ps(v, v, 0x4E);
}

INLINE __m256i first_lanes(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
INLINE Floats load_some(const float *address, int count) { return _mm256_maskload_ps(address, first_lanes(count)); }
INLINE void store_some(float *address, Floats v, int count) { _mm256_maskstore_ps(address, first_lanes(count), v); }

/* Gathers with scalar loads, which are faster than the gather instruction on AMD's CPUs. */
INLINE Floats gather(const float *values, Words at) {
    return (Floats){values[at[0]], values[at[1]], values[at[2]], values[at[3]],
                    values[at[4]], values[at[5]], values[at[6]], values[at[7]]};
}

INLINE Floats bytes_as_floats(const int8_t *bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes)));
}

INLINE Floats shorts_as_floats(const int16_t *shorts) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)shorts)));
}

INLINE Words as_bytes(Floats a, Floats b, Floats c, Floats d) {
    const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
    const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(c), _mm256_cvtps_epi32(d));
    return (Words)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE Words as_input_bytes(Floats a, Floats b, Floats c, Floats d, int zero) {
    const __m256i low = _mm256_adds_epi16(_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)),
                                          _mm256_set1_epi16(zero));
    const __m256i high = _mm256_adds_epi16(_mm256_packs_epi32(_mm256_cvtps_epi32(c), _mm256_cvtps_epi32(d)),
                                           _mm256_set1_epi16(zero));
    return (Words)_mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high),
                                              _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE Words larger_bytes(Words a, Words b) { return (Words)_mm256_max_epu8((__m256i)a, (__m256i)b); }

INLINE void transpose(Floats v[WIDTH]) {
    Floats pairs[8], fours[8];
    UNROLL for (int i = 0; i < 8; i += 2)
        pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]), pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
    UNROLL for (int i = 0; i < 8; i += 2) {
        const int from = (i & 4) + (i & 2) / 2;
        fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
}

INLINE Words add_neighbours(Words a, Words b) {
    return (Words)_mm256_shuffle_ps((Floats)a, (Floats)b, 0x88) + (Words)_mm256_shuffle_ps((Floats)a, (Floats)b, 0xDD);
}

INLINE Words sum_runs(const Words v[8]) {
    const __m256i low = (__m256i)add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3]));
    const __m256i high = (__m256i)add_neighbours(add_neighbours(v[4], v[5]), add_neighbours(v[6], v[7]));
    return (Words)_mm256_blend_epi32(low, high, 0xF0) + (Words)_mm256_permute2x128_si256(low, high, 0x21);
}

INLINE void transpose_runs(Words v[8]) { transpose((Floats *)v); }

/* A grid of 16 levels fits a register, so one byte shuffle decodes a run. */
INLINE Words look_up_bytes(const uint8_t *grid, Words nibbles) {
    const __m256i levels = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)grid));
    return (Words)_mm256_shuffle_epi8(levels, (__m256i)(nibbles & 0x0F0F0F0F));
}

INLINE Words load_run(const uint8_t *run, size_t apart) { return (Words)_mm256_loadu_si256((const __m256i *)run); }
INLINE Words look_up_run(const uint8_t *a, const uint8_t *b, Words nibbles) { return look_up_bytes(a, nibbles); }

INLINE Words gather_bytes(const uint8_t *const addresses[2], Words places) {
    const __m256i bytes = _mm256_loadu2_m128i((const __m128i *)addresses[1], (const __m128i *)addresses[0]);
    return (Words)_mm256_shuffle_epi8(bytes, (__m256i)places);
}

INLINE Words choose_bytes(Words selectors, Words if_set, Words if_clear) {
    return (Words)_mm256_blendv_epi8((__m256i)if_clear, (__m256i)if_set, (__m256i)selectors);
}

/* A shuffle reads 16 entries. Bits 4 and 5 of an index choose among four of them. */
INLINE Words look_up_levels(const uint8_t *table, int entries, Words indices) {
    Words found[4];
    UNROLL for (int i = 0; i < entries / 16; i++) {
        const __m256i levels = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + i));
        found[i] = (Words)_mm256_shuffle_epi8(levels, (__m256i)indices);
    }
    UNROLL for (int i = 0; i < entries / 16; i += 2) found[i] = choose_bytes(indices << 3, found[i + 1], found[i]);
    return entries == 32 ? found[0] : choose_bytes(indices << 2, found[2], found[0]);
}

#endif
