/* Small vector operations that are the same on every instruction set. */
#ifndef HFQUANT_VECTORS_H
#define HFQUANT_VECTORS_H

#include <float.h>
#include <math.h>
#include <string.h>

typedef int32_t Integers __attribute__((vector_size(sizeof(Floats))));
typedef int8_t Bytes __attribute__((vector_size(sizeof(Floats))));

INLINE Floats spread(float value) { return value - (Floats){0}; }
INLINE Floats magnitude(Floats v) { return (Floats)((Words)v & 0x7FFFFFFF); }
INLINE Floats choose(Integers condition, Floats yes, Floats no) {
    return (Floats)(((Integers)yes & condition) | ((Integers)no & ~condition));
}

INLINE Floats load(const void *address) {
    Floats v;
    memcpy(&v, address, sizeof v);
    return v;
}

INLINE void store(void *address, Floats v) { memcpy(address, &v, sizeof v); }

INLINE Words spread_word(const void *address) {
    uint32_t word;
    memcpy(&word, address, sizeof word);
    return word + (Words){0};
}

/* Loads the first `count` floats, or a whole vector if `count` is WIDTH or more. The other lanes are zeros. */
INLINE Floats load_up_to(const float *address, int64_t count) {
    return count >= WIDTH ? load(address) : load_some(address, count);
}

INLINE void store_up_to(float *address, Floats v, int64_t count) {
    if (count >= WIDTH) store(address, v);
    else store_some(address, v, count);
}

INLINE Integers lane_numbers(void) {
    static const int32_t NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Integers)load(NUMBERS);
}

INLINE float sum_lanes(Floats v) {
    UNROLL for (int span = WIDTH / 2; span; span /= 2) v += swap_lanes(v, span);
    return v[0];
}

INLINE float max_lanes(Floats v) {
    UNROLL for (int span = WIDTH / 2; span; span /= 2) v = maximum(v, swap_lanes(v, span));
    return v[0];
}

/* Expands to `call(n)` with n as a constant, so that the loops over n unroll and their sums stay in registers. */
#define WITH_CONSTANT_UP_TO_6(n, call) \
    switch (n) {                       \
    case 1: call(1); break;            \
    case 2: call(2); break;            \
    case 3: call(3); break;            \
    case 4: call(4); break;            \
    case 5: call(5); break;            \
    default: call(6);                  \
    }

/* sums[r][j] = the sum over k, in order, of scalars[r][k] * vectors[k * along + places[j]].
 * Every float product is made of these tiles: a linear layer's, and both of attention's. */
INLINE void multiply_floats(int rows, int width, const float *const scalars[], const float *vectors, int64_t along,
                            const int64_t places[], int64_t count, Floats sums[FLOAT_ROWS][FLOAT_VECTORS]) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < width; j++) sums[r][j] = spread(0);
    for (int64_t k = 0; k < count; k++, vectors += along) {
        Floats loaded[FLOAT_VECTORS];
        UNROLL for (int j = 0; j < width; j++) loaded[j] = load(vectors + places[j]);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < width; j++)
                sums[r][j] = multiply_add(spread(scalars[r][k]), loaded[j], sums[r][j]);
    }
}

#endif
