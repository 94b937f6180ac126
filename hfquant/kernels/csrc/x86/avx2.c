/* The ops for AVX2, which has no dot product of bytes. Its sums are pairs of 16 bits, which may wrap on the way and end
 * exact: ops/rounding.h says why. ops/rotated_*.h describe the integer primitives. */
#if defined(__x86_64__)
#include "avx2.h"

INLINE Words add_sums(Words a, Words b) { return (Words)_mm256_add_epi16((__m256i)a, (__m256i)b); }
INLINE Words widen_sums(Words sums) { return (Words)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

INLINE Words add_dots(Words sums, Words unsigned_bytes, Words signed_bytes) {
    sums = add_sums(sums, (Words)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes));
    __asm__("" : "+x"(sums)); /* or the compiler regroups the additions and spills */
    return sums;
}

/* Each word gets two codes of the first run and two of the second, so that each half of a sum belongs to one run. */
INLINE void order_for_tiles(Words group[2]) {
    const __m256i first = (__m256i)group[0], second = (__m256i)group[1];
    group[0] = (Words)_mm256_unpacklo_epi16(first, second), group[1] = (Words)_mm256_unpackhi_epi16(first, second);
}

/* int8-static's PAIR_LIMIT keeps the 16-bit sums of pairs from saturating. In assembly, so that the weights stay a
 * memory operand: the tile leaves no register for them. */
INLINE Words add_static_dots(Words sums, Words inputs, const Words *weights) {
    Words pairs;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(pairs)
            : "x"(inputs), "m"(*weights), "x"(_mm256_set1_epi16(1)));
    return sums;
}

#define SHORT_SUMS /* ops/static_short_sums.h describes these primitives */

INLINE Words add_short_dots(Words sums, Words inputs, const Words *weights) {
    Words pairs;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=&x"(pairs) : "x"(inputs), "m"(*weights));
    return sums;
}

INLINE uint32_t larger_half(uint32_t word) { return larger(word & 0xFFFF, word >> 16); }

/* x * ceil(x / 4) is at least x * x / 4, and has a factor that fits a signed byte. */
INLINE uint32_t squared_input_norm(const uint8_t *bytes) {
    const __m256i zeros = _mm256_setzero_si256();
    __m256i squares[2];
    UNROLL for (int i = 0; i < 2; i++) {
        const __m256i x = _mm256_loadu_si256((const __m256i *)bytes + i);
        squares[i] = _mm256_maddubs_epi16(x, _mm256_avg_epu8(_mm256_avg_epu8(x, zeros), zeros));
    }
    __m256i sums = _mm256_adds_epu16(squares[0], squares[1]);
    UNROLL for (int span = 4; span; span /= 2) sums = _mm256_adds_epu16(sums, (__m256i)swap_lanes((Floats)sums, span));
    return larger_half(((Words)sums)[0]);
}

INLINE uint32_t squared_weight_norm(const Words quads[16][4]) {
    const __m256i zeros = _mm256_setzero_si256();
    __m256i most = zeros;
    for (int j = 0; j < 4; j++) {
        __m256i positive = zeros, negative = zeros;
        UNROLL for (int q = 0; q < 16; q++) {
            const __m256i w = (__m256i)quads[q][j], above = _mm256_max_epi8(w, zeros);
            const __m256i below = _mm256_sub_epi8(above, w); /* unsigned, so -128 is no trouble */
            positive = _mm256_adds_epu16(positive, _mm256_maddubs_epi16(above, w));
            negative = _mm256_adds_epu16(negative, _mm256_abs_epi16(_mm256_maddubs_epi16(below, w)));
        }
        most = _mm256_max_epu16(most, _mm256_max_epu16(positive, negative));
    }
    UNROLL for (int span = 4; span; span /= 2) most = _mm256_max_epu16(most, (__m256i)swap_lanes((Floats)most, span));
    const uint32_t norm = larger_half(((Words)most)[0]);
    return norm < UINT16_MAX ? norm : 32 * 128 * 128; /* unless the sum saturated */
}

#define OP_TABLE ops_avx2
#include "../ops/all.h"
#endif
