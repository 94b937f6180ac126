/* Each code names a centroid, which is copied to its block. */
#include <string.h>

#include "matrix.h"

/* A constant `block` turns each copy into one move. */
static inline __attribute__((always_inline)) void copy_centroids(const int8_t *codebook, const uint8_t *codes,
                                                                 int64_t blocks, int block, int8_t *buffer) {
    _Pragma("GCC unroll 8") for (int64_t i = 0; i < blocks; i++)
        memcpy(buffer + i * block, codebook + codes[i] * block, block);
}

#if defined(__x86_64__)
#include "x86/avx2.h"

/* Sixteen codes of up to 6 bits, a word each.
 * Each word takes the two bytes that its code lies in, shifted to the top. */
INLINE __m256i spread_codes(const uint8_t *codes, __m256i places, __m256i shifts, int bits) {
    __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)codes));
    return _mm256_srli_epi16(_mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, places), shifts), 16 - bits);
}

/* A shuffle reads 16 entries. Bits 4 and 5 of an index choose among four of them. */
INLINE __m256i look_up(const int8_t *table, __m256i indices, int entries) {
    __m256i found[4];
    UNROLL for (int i = 0; i < entries / 16; i++)
        found[i] = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + i)),
                                       indices);
    UNROLL for (int i = 0; i < entries / 16; i += 2)
        found[i] = _mm256_blendv_epi8(found[i], found[i + 1], _mm256_slli_epi16(indices, 3));
    return entries == 32 ? found[0] : _mm256_blendv_epi8(found[0], found[2], _mm256_slli_epi16(indices, 2));
}

/* Codebooks of up to 128 bytes fit in registers. Returns how many blocks it decoded: whole runs of 32 weights,
 * for as long as its wide loads stay within the `available` bytes. */
INLINE int64_t shuffle_centroids(const int8_t *codebook, const uint8_t *codes, int64_t available, int64_t columns,
                                 int block, int bits, int8_t *buffer) {
    uint16_t offsets[16], powers[16];
    UNROLL for (int i = 0; i < 16; i++)
        offsets[i] = i * bits / 8 * 0x101 + 0x100, powers[i] = 1 << (16 - bits - i * bits % 8);
    const __m256i places = _mm256_loadu_si256((__m256i *)offsets), shifts = _mm256_loadu_si256((__m256i *)powers);
    int64_t k = 0;
    for (; k + 32 <= columns && (k + 32) / block * bits / 8 + 16 <= available; k += 32, codes += 4 * bits / block) {
        __m256i words = spread_codes(codes, places, shifts, bits);
        prefetch(codes, 2048);
        if (block == 1) {
            __m256i indices = _mm256_packus_epi16(words, spread_codes(codes + 2 * bits, places, shifts, bits));
            _mm256_storeu_si256((__m256i *)(buffer + k),
                                look_up(codebook, _mm256_permute4x64_epi64(indices, 0xD8), 1 << bits));
        } else { /* the two bytes of centroid c are entries 2c and 2c + 1 of 128 */
            __m256i doubled = _mm256_mullo_epi16(words, _mm256_set1_epi16(0x202));
            __m256i indices = _mm256_add_epi16(doubled, _mm256_set1_epi16(0x100));
            __m256i low = look_up(codebook, indices, 64), high = look_up(codebook + 64, indices, 64);
            _mm256_storeu_si256((__m256i *)(buffer + k), _mm256_blendv_epi8(low, high, _mm256_slli_epi16(indices, 1)));
        }
    }
    return k / block;
}

TARGET static int64_t unpack_small_codebook(const Matrix *w, const uint8_t *codes, int64_t available, int8_t *buffer) {
    if (w->block == 1 && w->centroids == 32)
        return shuffle_centroids(w->codebook, codes, available, w->columns, 1, 5, buffer);
    if (w->block == 1 && w->centroids == 64)
        return shuffle_centroids(w->codebook, codes, available, w->columns, 1, 6, buffer);
    if (w->block == 2 && w->centroids == 64)
        return shuffle_centroids(w->codebook, codes, available, w->columns, 2, 6, buffer);
    return 0;
}
#else
#define unpack_small_codebook(...) 0
#endif

void unpack_pq(const Matrix *w, int64_t row, int8_t *buffer) {
    const int64_t block = w->block, blocks = ceil_div(w->columns, block), last = w->centroids - 1;
    const int bits = 64 - __builtin_clzll(last);
    const int64_t row_bytes = w->row_bytes;
    const uint8_t *codes = w->codes + row * row_bytes;
    const int8_t *codebook = w->codebook;

    if (w->centroids == 256 && block == 2) copy_centroids(codebook, codes, blocks, 2, buffer);
    else if (w->centroids == 256 && block == 4) copy_centroids(codebook, codes, blocks, 4, buffer);
    else if (w->centroids == 256 && block == 8) copy_centroids(codebook, codes, blocks, 8, buffer);
    else {
        uint32_t window = 0;
        int64_t done = unpack_small_codebook(w, codes, (w->rows - row) * row_bytes, buffer);
        codes += done * bits / 8;
        for (int64_t i = done, held = 0; i < blocks; i++, held -= bits, window >>= bits) {
            for (; held < bits; held += 8) window |= (uint32_t)*codes++ << held;
            /* The loader refuses a code that is out of range. This clamps one written after loading. */
            const int8_t *centroid = codebook + smaller(window & ((1u << bits) - 1), last) * block;
            for (int64_t j = 0; j < smaller(block, w->columns - i * block); j++) buffer[i * block + j] = centroid[j];
        }
    }
}
