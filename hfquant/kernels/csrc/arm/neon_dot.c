/* The ops for Arm NEON with the dot product, which multiplies signed bytes and so needs no bias on the weights.
 * ops/rotated_*.h describe the integer primitives. */
#if defined(__aarch64__)
#include "neon.h"

enum { WEIGHT_BIAS = 0, TILE_TOKENS = 6, TILE_VECTORS = 4, STATIC_TOKENS = 5 };

INLINE Words add_dots(Words sums, Words weights, Words codes) {
    return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)codes);
}

INLINE Words add_sums(Words a, Words b) { return a + b; }
INLINE Words widen_sums(Words sums) { return sums; }
INLINE void order_for_tiles(Words *group) {}

INLINE Words sum_runs(const Words v[8]) {
    return vpaddq_u32(vpaddq_u32(v[0] + v[1], v[2] + v[3]), vpaddq_u32(v[4] + v[5], v[6] + v[7]));
}

INLINE void transpose_runs(Words v[8]) {
    Floats halves[2][4];
    UNROLL for (int i = 0; i < 8; i++) halves[i % 2][i / 2] = (Floats)v[i];
    transpose(halves[0]), transpose(halves[1]);
    UNROLL for (int i = 0; i < 8; i++) v[i] = (Words)halves[i / 4][i % 4];
}

INLINE Words look_up_bytes(const uint8_t *grid, Words nibbles) {
    return (Words)vqtbl1q_u8(vld1q_u8(grid), (uint8x16_t)(nibbles & 0x0F0F0F0F));
}

INLINE Words load_run(const uint8_t *run, size_t apart) { return (Words)vld1q_u8(run); }
INLINE Words look_up_run(const uint8_t *a, const uint8_t *b, Words nibbles) { return look_up_bytes(a, nibbles); }

INLINE Words choose_bytes(Words selectors, Words if_set, Words if_clear) {
    return (Words)vbslq_u8(vcltzq_s8((int8x16_t)selectors), (uint8x16_t)if_set, (uint8x16_t)if_clear);
}

INLINE Words gather_bytes(const uint8_t *const addresses[1], Words places) {
    return (Words)vqtbl1q_u8(vld1q_u8(addresses[0]), (uint8x16_t)places);
}

INLINE Words look_up_levels(const uint8_t *table, int entries, Words indices) {
    if (entries == 32) return (Words)vqtbl2q_u8(vld1q_u8_x2(table), (uint8x16_t)indices);
    return (Words)vqtbl4q_u8(vld1q_u8_x4(table), (uint8x16_t)indices);
}

INLINE Words add_static_dots(Words sums, Words inputs, const Words *weights) {
    return add_dots(sums, *weights, inputs);
}
INLINE Words larger_bytes(Words a, Words b) { return (Words)vmaxq_s8((int8x16_t)a, (int8x16_t)b); }

INLINE int8x8_t half_as_input_bytes(Floats a, Floats b, int zero) {
    const int16x8_t rounded = vcombine_s16(vqmovn_s32(vcvtnq_s32_f32(a)), vqmovn_s32(vcvtnq_s32_f32(b)));
    return vqmovn_s16(vqaddq_s16(rounded, vdupq_n_s16(zero - 128)));
}

INLINE Words as_input_bytes(Floats a, Floats b, Floats c, Floats d, int zero) {
    return (Words)vcombine_s8(half_as_input_bytes(a, b, zero), half_as_input_bytes(c, d, zero));
}

#define OP_TABLE ops_neon_dot
#include "../ops/all.h"
#endif
