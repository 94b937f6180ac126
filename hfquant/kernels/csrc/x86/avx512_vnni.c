/* The ops for AVX-512 VNNI. ops/rotated_tiles.h describes the integer primitives. */
#if defined(__x86_64__)
#include "avx512.h"

enum { WEIGHT_BIAS = 128, TILE_TOKENS = 12, TILE_VECTORS = 2, STATIC_TOKENS = 6 };

/* This is in assembly because GCC copies the accumulator before and after each use of the intrinsic. */
INLINE Words add_dots(Words sums, Words unsigned_bytes, Words signed_bytes) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sums;
}

INLINE Words add_sums(Words a, Words b) { return a + b; }
INLINE Words widen_sums(Words sums) { return sums; }
INLINE void order_for_tiles(Words group[1]) {}

/* Adds neighbouring lanes of two vectors. Any part of a run's dot product fits 16 bits, so packing loses nothing. */
INLINE __m512i add_neighbours(__m512i a, __m512i b) {
    return _mm512_madd_epi16(_mm512_packs_epi32(a, b), _mm512_set1_epi16(1));
}

INLINE __m512i add_quarters(__m512i a, __m512i b) {
    return _mm512_add_epi32(_mm512_shuffle_i32x4(a, b, 0x88), _mm512_shuffle_i32x4(a, b, 0xDD));
}

INLINE Words sum_each(const Words vectors[16]) {
    __m512i fours[4];
    UNROLL for (int i = 0; i < 4; i++) {
        const Words *v = vectors + 4 * i;
        fours[i] = add_neighbours(add_neighbours((__m512i)v[0], (__m512i)v[1]),
                                  add_neighbours((__m512i)v[2], (__m512i)v[3]));
    }
    return (Words)add_quarters(add_quarters(fours[0], fours[1]), add_quarters(fours[2], fours[3]));
}

/* The 32 bytes go to both halves of a vector, which then look up their low and their high nibbles. */
INLINE void look_up_int4(const uint8_t *codes, const uint8_t *low_grid, const uint8_t *high_grid, Words group[1]) {
    const Words bytes = (Words)_mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i *)codes));
    const Words nibbles = bytes >> (Words){0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4} & 0x0F0F0F0F;
    __m512i grids = _mm512_broadcast_i32x4(_mm_load_si128((const __m128i *)low_grid));
    grids = _mm512_mask_broadcast_i32x4(grids, 0xFF00, _mm_load_si128((const __m128i *)high_grid));
    group[0] = (Words)_mm512_shuffle_epi8(grids, (__m512i)nibbles);
}

INLINE Words look_up_bytes(const uint8_t *grid, Words nibbles) {
    const __m512i levels = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)grid));
    return (Words)_mm512_shuffle_epi8(levels, (__m512i)(nibbles & 0x0F0F0F0F));
}

INLINE Words choose_bytes(Words selectors, Words if_set, Words if_clear) {
    return (Words)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)selectors), (__m512i)if_clear, (__m512i)if_set);
}

INLINE Words gather_bytes(const uint8_t *const addresses[4], Words places) {
    __m512i bytes = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)addresses[0]));
    UNROLL for (int i = 1; i < 4; i++)
        bytes = _mm512_mask_broadcast_i32x4(bytes, 15 << 4 * i, _mm_loadu_si128((const __m128i *)addresses[i]));
    return (Words)_mm512_shuffle_epi8(bytes, (__m512i)places);
}

/* A shuffle reads 16 entries, and a later 16 overwrite what it found for the indices that reach them. */
INLINE Words look_up_levels(const uint8_t *table, int entries, Words indices) {
    __m512i found = (__m512i)look_up_bytes(table, indices);
    UNROLL for (int first = 16; first < entries; first += 16) {
        const __m512i levels = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(table + first)));
        const __mmask64 reaches = _mm512_cmpge_epu8_mask((__m512i)indices, _mm512_set1_epi8(first));
        found = _mm512_mask_shuffle_epi8(found, reaches, levels, (__m512i)indices);
    }
    return (Words)found;
}

INLINE Words add_static_dots(Words sums, Words inputs, const Words *weights) {
    return add_dots(sums, inputs, *weights);
}
INLINE Words larger_bytes(Words a, Words b) { return (Words)_mm512_max_epu8((__m512i)a, (__m512i)b); }

INLINE Words as_input_bytes(Floats a, Floats b, Floats c, Floats d, int zero) {
    const __m512i low = _mm512_adds_epi16(_mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b)),
                                          _mm512_set1_epi16(zero));
    const __m512i high = _mm512_adds_epi16(_mm512_packs_epi32(_mm512_cvtps_epi32(c), _mm512_cvtps_epi32(d)),
                                           _mm512_set1_epi16(zero));
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (Words)_mm512_permutexvar_epi32(order, _mm512_packus_epi16(low, high));
}

#define OP_TABLE ops_avx512_vnni
#include "../ops/all.h"
#endif
