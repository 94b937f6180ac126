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

/* Loads WIDTH numbers of that many bits: float32, or signed integers of 16 or 8 bits. */
INLINE Floats load_numbers(const void *address, int bits) {
    return bits == 32 ? load(address) : bits == 16 ? shorts_as_floats(address) : bytes_as_floats(address);
}

/* Stores numbers as load_numbers reads them. Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits. */
INLINE void store_numbers(void *address, Floats v, int bits) {
    typedef uint16_t Halves __attribute__((vector_size(2 * WIDTH)));
    typedef uint8_t Quarters __attribute__((vector_size(WIDTH)));
    const Halves halves = __builtin_convertvector((Words)(v + 0x1.8p23f), Halves);
    const Quarters quarters = __builtin_convertvector(halves, Quarters);
    memcpy(address, bits == 32 ? (void *)&v : bits == 16 ? (void *)&halves : (void *)&quarters, WIDTH * bits / 8);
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

enum { MOST_VECTORS = 4 };
typedef Floats FloatSums[FLOAT_ROWS][MOST_VECTORS];

/* Returns the vectors across a tile of float products. One or two rows leave registers for the most. */
INLINE int tile_width(int rows) { return rows <= 2 ? MOST_VECTORS : FLOAT_VECTORS; }

/* The vectors of a tile: at step k, vector j is the numbers of `bits` bits at byte k * along + places[j]. */
typedef struct {
    const char *numbers;
    int bits;
    int64_t along, places[MOST_VECTORS];
    const char *upcoming; /* integers only: as many bytes as the tile reads are prefetched from here on */
} Vectors;

INLINE Vectors consecutive_vectors(const void *numbers, int bits, int64_t along) {
    const int bytes = WIDTH * bits / 8;
    return (Vectors){numbers, bits, along, {0, bytes, 2 * bytes, 3 * bytes}, numbers};
}

/* Adds scalars[r][k] times vector j to sums[r][j], for each k of the range in order.
 * Every float product is made of these tiles: a linear layer's, and both of attention's. */
INLINE void multiply_floats(int rows, int width, const float *const scalars[], Range steps, Vectors *vectors,
                            FloatSums sums) {
    const int bytes = width * WIDTH * vectors->bits / 8;
    for (int64_t k = steps.first; k < steps.end; k++, vectors->numbers += vectors->along, vectors->upcoming += bytes) {
        if (vectors->bits < 32) UNROLL for (int line = 0; line < bytes; line += 64) prefetch(vectors->upcoming, line);
        Floats loaded[MOST_VECTORS];
        UNROLL for (int j = 0; j < width; j++)
            loaded[j] = load_numbers(vectors->numbers + vectors->places[j], vectors->bits);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < width; j++)
                sums[r][j] = multiply_add(spread(scalars[r][k]), loaded[j], sums[r][j]);
    }
}

#endif
