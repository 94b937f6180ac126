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

#define OP_TABLE ops_avx2
#include "../ops/all.h"
#endif
