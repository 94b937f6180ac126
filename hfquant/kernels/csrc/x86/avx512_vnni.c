/* The ops for AVX-512 VNNI. ops/rotated_*.h describe the integer primitives. */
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
INLINE void order_for_tiles(Words *group) {}

INLINE Words add_neighbours(Words a, Words b) {
    return (Words)_mm512_shuffle_ps((Floats)a, (Floats)b, 0x88) + (Words)_mm512_shuffle_ps((Floats)a, (Floats)b, 0xDD);
}

/* Each of a and b has a word from both halves of eight runs. Its quarters are the even runs' first halves, their second
 * halves, and the same for the odd runs. Returns the words of one half of all 16 runs, in order. */
INLINE Words halves_of_runs(Words a, Words b, uint32_t half) {
    const Words places = {0, 8, 1, 9, 2, 10, 3, 11, 16, 24, 17, 25, 18, 26, 19, 27};
    return (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(places + 4 * half), (__m512i)b);
}

INLINE Words sum_runs(const Words v[8]) {
    const Words low = add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3]));
    const Words high = add_neighbours(add_neighbours(v[4], v[5]), add_neighbours(v[6], v[7]));
    return halves_of_runs(low, high, 0) + halves_of_runs(low, high, 1);
}

INLINE void transpose_runs(Words v[8]) {
    Floats pairs[8], fours[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm512_unpacklo_ps((Floats)v[i], (Floats)v[i + 1]);
        pairs[i + 1] = _mm512_unpackhi_ps((Floats)v[i], (Floats)v[i + 1]);
    }
    UNROLL for (int i = 0; i < 8; i += 2) {
        const int from = (i & 4) + (i & 2) / 2;
        fours[i] = _mm512_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[i + 1] = _mm512_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
    }
    UNROLL for (int i = 0; i < 8; i++) v[i] = halves_of_runs((Words)fours[i % 4], (Words)fours[i % 4 + 4], i / 4);
}

INLINE Words load_run(const uint8_t *run, size_t apart) {
    if (__builtin_constant_p(apart) && apart == 32) return (Words)_mm512_loadu_si512(run);
    const __m512i first = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)run));
    return (Words)_mm512_inserti64x4(first, _mm256_loadu_si256((const __m256i *)(run + apart)), 1);
}

INLINE Words look_up_run(const uint8_t *a, const uint8_t *b, Words nibbles) {
    __m512i grids = _mm512_broadcast_i32x4(_mm_load_si128((const __m128i *)a));
    grids = _mm512_mask_broadcast_i32x4(grids, 0xFF00, _mm_load_si128((const __m128i *)b));
    return (Words)_mm512_shuffle_epi8(grids, (__m512i)(nibbles & 0x0F0F0F0F));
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
