/* Unpacks a row of the pq format: each code names a centroid, which is copied to its block. */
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

/* Unpacks a row whose 64 centroids of two weights fit in registers. Returns how many blocks it decoded: 16 at a time,
 * for as long as its wide loads stay within the `available` bytes. */
TARGET static int64_t unpack_small_codebook(const Matrix *w, const uint8_t *codes, int64_t available, int8_t *buffer) {
    enum { BITS = 6 };
    if (w->block != 2 || w->centroids != 1 << BITS) return 0;
    uint16_t offsets[16], powers[16]; /* each lane takes the two bytes that its code lies in, shifted to the top */
    UNROLL for (int i = 0; i < 16; i++)
        offsets[i] = i * BITS / 8 * 0x101 + 0x100, powers[i] = 1 << (16 - BITS - i * BITS % 8);
    const __m256i places = _mm256_loadu_si256((__m256i *)offsets), to_top = _mm256_loadu_si256((__m256i *)powers);
    const uint8_t *codebook = w->codebook;
    const int64_t blocks = w->columns / 2;
    int64_t done = 0;
    for (; done + 16 <= blocks && (done + 16) * BITS / 8 + 16 <= available; done += 16, codes += 2 * BITS) {
        prefetch(codes, 2048);
        const __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)codes));
        const __m256i raised = _mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, places), to_top);
        /* The two bytes of centroid c are entries 2c and 2c + 1 of 128. */
        const __m256i doubled = _mm256_mullo_epi16(_mm256_srli_epi16(raised, 16 - BITS), _mm256_set1_epi16(0x202));
        const Words indices = (Words)doubled + 0x01000100;
        const Words low = look_up_levels(codebook, 64, indices), high = look_up_levels(codebook + 64, 64, indices);
        _mm256_storeu_si256((__m256i *)(buffer + 2 * done), (__m256i)choose_bytes(indices << 1, high, low));
    }
    return done;
}
#else
#define unpack_small_codebook(...) 0
#endif

void unpack_pq(const Matrix *w, int64_t row, int8_t *buffer) {
    const int64_t block = w->block, blocks = ceil_div(w->columns, block), last = w->centroids - 1;
    const int bits = pq_bits(w);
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
