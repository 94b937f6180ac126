/* AVX-512 VNNI: the tile loop, with a whole panel in one register. Its results equal AVX2's bit for bit. */
#include "rotated.h"

#if defined(__x86_64__)
#include <string.h>

#ifdef HFQUANT_EMULATE /* the tests run this file through SIMDe on CPUs that lack the instructions */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#define VNNI
#else
#include <immintrin.h>
#define VNNI __attribute__((target("avx512f,avx512bw,avx512vnni")))
#endif

VNNI void multiply_tile_avx512_vnni(const PanelGroup *panel, const StripGroup *strip, int64_t groups, int tokens, Tile *tile) {
    (void)tokens;
    __m512 sums[STRIP];
    UNROLL for (int r = 0; r < STRIP; r++) sums[r] = _mm512_setzero_ps();

    for (int64_t g = 0; g < groups; g++) {
        /* Each lane starts at minus what the weights' added 128 will contribute. */
        __m512i dots[STRIP], start = _mm512_madd_epi16(_mm512_loadu_si512(panel[g].run_sums), _mm512_set1_epi16(-128));
        UNROLL for (int r = 0; r < STRIP; r++) dots[r] = start;
        UNROLL for (int q = 0; q < QUADS; q++) {
            __m512i activations = _mm512_loadu_si512(panel[g].codes[q]);
            UNROLL for (int r = 0; r < STRIP; r++) {
                int32_t weights;
                memcpy(&weights, strip[g].codes[r][q], 4);
                dots[r] = _mm512_dpbusd_epi32(dots[r], _mm512_set1_epi32(weights), activations);
            }
        }
        __m512 steps = _mm512_loadu_ps(panel[g].steps);
        UNROLL for (int r = 0; r < STRIP; r++) sums[r] = _mm512_fmadd_ps(_mm512_cvtepi32_ps(dots[r]), steps, sums[r]);
    }
    UNROLL for (int r = 0; r < STRIP; r++) _mm512_storeu_ps(tile->sums[r], sums[r]);
}

#endif
