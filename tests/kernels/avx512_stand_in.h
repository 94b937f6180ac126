/* Included before x86/avx512_vnni.c, so that a CPU with only AVX2 runs that file as it is: SIMDe gives the intrinsics,
 * and those that it lacks are written out below from Intel's definitions. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE /* or the unrolled loops take minutes to compile */
#include <simde/x86/avx512.h>

#include <math.h>
#include <string.h>

typedef int32_t StandInIntegers __attribute__((vector_size(64)));

#define LANE_BY_LANE(type, name, parameters, value)          \
    static __attribute__((noinline, unused)) type name parameters { \
        type result;                                         \
        for (int i = 0; i < 16; i++) result[i] = (value);    \
        return result;                                       \
    }

LANE_BY_LANE(__m512, stand_in_masked_load, (unsigned mask, const float *from), mask >> i & 1 ? from[i] : 0)
LANE_BY_LANE(__m512, stand_in_gather, (StandInIntegers at, const float *from), from[at[i]])
LANE_BY_LANE(__m512, stand_in_shuffle, (__m512 a, __m512 b, int order), (i & 2 ? b : a)[(i & 12) + (order >> i % 4 * 2 & 3)])
LANE_BY_LANE(__m512, stand_in_quarters, (__m512 a, __m512 b, int order), (i & 8 ? b : a)[(order >> i / 4 * 2 & 3) * 4 + i % 4])
LANE_BY_LANE(__m512, stand_in_fused, (__m512 a, __m512 b, __m512 c), fmaf(a[i], b[i], c[i]))
LANE_BY_LANE(StandInIntegers, stand_in_widen, (__v16qs bytes), bytes[i])
LANE_BY_LANE(StandInIntegers, stand_in_widen_shorts, (__v16hi shorts), shorts[i])
LANE_BY_LANE(StandInIntegers, stand_in_round, (__m512 v), _mm_cvtss_si32(_mm_set_ss(v[i])))

static __attribute__((noinline, unused)) void stand_in_masked_store(float *to, unsigned mask, __m512 v) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) to[i] = v[i];
}

#undef _mm512_madd_epi16 /* SIMDe 0.7 gives this alias four arguments */
#undef _mm512_fmadd_ps   /* and rounds this one twice */
#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
#undef _mm512_i32gather_ps
#undef _mm512_shuffle_ps
#undef _mm512_shuffle_f32x4
#undef _mm512_shuffle_i32x4
#undef _mm512_permute_ps
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi16_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_fmadd_ps stand_in_fused
#define _mm512_maskz_loadu_ps stand_in_masked_load
#define _mm512_mask_storeu_ps stand_in_masked_store
#define _mm512_i32gather_ps(at, from, four) stand_in_gather((StandInIntegers)(at), from)
#define _mm512_shuffle_ps stand_in_shuffle
#define _mm512_shuffle_f32x4 stand_in_quarters
#define _mm512_shuffle_i32x4(a, b, order) (__m512i) stand_in_quarters((__m512)(a), (__m512)(b), order)
#define _mm512_permute_ps(v, order) stand_in_shuffle(v, v, order)
#define _mm512_cvtepi8_epi32(bytes) (__m512i) stand_in_widen((__v16qs)(bytes))
#define _mm512_cvtepi16_epi32(shorts) (__m512i) stand_in_widen_shorts((__v16hi)(shorts))
#define _mm512_cvtepi32_ps(v) __builtin_convertvector((StandInIntegers)(v), __m512)
#define _mm512_cvtps_epi32(v) (__m512i) stand_in_round(v)

/* The compiler must not emit AVX-512 of its own accord. */
#define target(features) target("avx2,fma")

/* The file's only assembly is the vpdpbusd in `add_dots`, whose parameters these are. */
#define __asm__(...) sums = (Words)simde_mm512_dpbusd_epi32((__m512i)sums, (__m512i)unsigned_bytes, (__m512i)signed_bytes)
