/* Each code names a centroid, which is copied to its block. */
#include <string.h>

#include "rotated.h"

/* A constant `block` turns each copy into one move. */
static inline __attribute__((always_inline)) void copy_centroids(const int8_t *codebook, const uint8_t *codes, int64_t blocks, int block, int8_t *buffer) {
    _Pragma("GCC unroll 8") for (int64_t i = 0; i < blocks; i++) memcpy(buffer + i * block, codebook + codes[i] * block, block);
}

const int8_t *unpack_pq(const Matrix *w, int64_t row, int8_t *buffer) {
    const int64_t block = w->block, blocks = ceil_div(w->columns, block), last = w->centroids - 1;
    const int bits = 64 - __builtin_clzll(last);
    const uint8_t *codes = w->codes + row * ceil_div(blocks * bits, 8);
    const int8_t *codebook = w->codebook;
    memset(buffer + w->columns, 0, round_up(w->columns, GROUP) - w->columns);

    if (w->centroids == 256 && block == 2) copy_centroids(codebook, codes, blocks, 2, buffer);
    else if (w->centroids == 256 && block == 4) copy_centroids(codebook, codes, blocks, 4, buffer);
    else if (w->centroids == 256 && block == 8) copy_centroids(codebook, codes, blocks, 8, buffer);
    else {
        uint32_t window = 0;
        for (int64_t i = 0, held = 0; i < blocks; i++, held -= bits, window >>= bits) {
            for (; held < bits; held += 8) window |= (uint32_t)*codes++ << held;
            /* The loader refuses a code that is out of range. This only keeps one that was set later inside the codebook. */
            const int8_t *centroid = codebook + smaller(window & ((1u << bits) - 1), last) * block;
            for (int64_t j = 0; j < smaller(block, w->columns - i * block); j++) buffer[i * block + j] = centroid[j];
        }
    }
    return buffer;
}
