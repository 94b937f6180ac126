/* The float primitives for Arm NEON, which x86/avx512.h documents. */
#ifndef HFQUANT_NEON_H
#define HFQUANT_NEON_H

#include <arm_neon.h>
#include <string.h>

#include "../common.h"

#if defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define INLINE TARGET static inline __attribute__((always_inline))

enum { WIDTH = 4, FLOAT_VECTORS = 4 };
typedef float Floats __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Floats swap_lanes(Floats v, int span) { return span == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2); }

INLINE Floats load_some(const float *address, int count) {
    return (Floats){count > 0 ? address[0] : 0, count > 1 ? address[1] : 0, count > 2 ? address[2] : 0, 0};
}

INLINE void store_some(float *address, Floats v, int count) {
    for (int i = 0; i < count; i++) address[i] = v[i];
}

INLINE Floats gather(const float *values, Words at) {
    return (Floats){values[at[0]], values[at[1]], values[at[2]], values[at[3]]};
}
INLINE Floats bytes_as_floats(const int8_t *bytes) { return (Floats){bytes[0], bytes[1], bytes[2], bytes[3]}; }
INLINE Floats shorts_as_floats(const int16_t *shorts) { return vcvtq_f32_s32(vmovl_s16(vld1_s16(shorts))); }

INLINE int8x8_t half_as_bytes(Floats a, Floats b) {
    return vqmovn_s16(vcombine_s16(vqmovn_s32(vcvtnq_s32_f32(a)), vqmovn_s32(vcvtnq_s32_f32(b))));
}

INLINE Words as_bytes(Floats a, Floats b, Floats c, Floats d) {
    return (Words)vcombine_s8(half_as_bytes(a, b), half_as_bytes(c, d));
}

INLINE void transpose(Floats v[WIDTH]) {
    const Floats low[2] = {vzip1q_f32(v[0], v[2]), vzip1q_f32(v[1], v[3])};
    const Floats high[2] = {vzip2q_f32(v[0], v[2]), vzip2q_f32(v[1], v[3])};
    v[0] = vzip1q_f32(low[0], low[1]), v[1] = vzip2q_f32(low[0], low[1]);
    v[2] = vzip1q_f32(high[0], high[1]), v[3] = vzip2q_f32(high[0], high[1]);
}

#endif
