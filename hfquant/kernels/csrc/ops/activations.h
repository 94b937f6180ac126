/* The exponential, the activations, and the epilogue of a product. Each is within 1e-6 of its exact value. */
#ifndef HFQUANT_ACTIVATIONS_H
#define HFQUANT_ACTIVATIONS_H

#define LOG2_E 1.44269504f

/* Horner's rule, from the highest coefficient down. */
INLINE Floats polynomial(Floats x, const float coefficients[], int count) {
    Floats sum = spread(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) sum = multiply_add(sum, x, spread(coefficients[i]));
    return sum;
}

/* 2^x for x within +-100. Adding 1.5 * 2^23 leaves the nearest integer in the low bits, which become the exponent. The
 * rest is within +-1/2, and goes through a minimax polynomial. A NaN stays a NaN. */
INLINE Floats power_of_two(Floats x) {
    static const float MINIMAX[] = {0.00132764862f, 0.0096755619f, 0.0555071341f, 0.240221194f,
                                    0.693146967f, 1.00000007f};
    const Floats shifted = x + 0x1.8p23f, rest = x - (shifted - 0x1.8p23f);
    return polynomial(rest, MINIMAX, 6) * (Floats)(((Words)shifted + 127) << 23);
}

/* e^x for x up to 0. For very negative x the result is exactly zero, since subnormal numbers are slow. */
INLINE Floats exponential(Floats x) { return choose(x < -60, spread(0), power_of_two(x * LOG2_E)); }

/* x * sigmoid(of) */
INLINE Floats times_sigmoid(Floats x, Floats of) {
    const Floats exponent = maximum(spread(-80), of * -LOG2_E);
    return x * choose(exponent > 80, spread(0), 1 / (1 + power_of_two(exponent)));
}

/* The logarithm of the normal distribution's tail is nearly a polynomial. This is the minimax one, up to 7. */
INLINE Floats gelu(Floats x) {
    static const float MINIMAX[] = {2.50307315e-05f, -0.00069913541f, 0.00785371126f, -0.0530701834f,
                                    -0.459014152f,   -1.15112882f,    -0.99999955f};
    const Floats a = minimum(spread(7), magnitude(x));
    return multiply_add(-a, power_of_two(polynomial(a, MINIMAX, 7)), maximum(spread(0), x));
}

/* Near zero the form with a sigmoid would lose its relative precision, so there it is Taylor's series. */
INLINE Floats hyperbolic_tangent(Floats x) {
    static const float TAYLOR[] = {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1};
    return choose(magnitude(x) < 0.3f, x * polynomial(x * x, TAYLOR, 5), times_sigmoid(spread(2), x + x) - 1);
}

INLINE Floats activate(Floats x, int activation) {
    switch (activation) {
    case RELU: return maximum(spread(0), x);
    case GELU: return gelu(x);
    case GELU_TANH: return times_sigmoid(x, x * multiply_add(x * x, spread(0.0713548163f), spread(1.59576912f)));
    case SILU: return times_sigmoid(x, x);
    case TANH: return hyperbolic_tangent(x);
    case SIGMOID: return times_sigmoid(spread(1), x);
    default: return x;
    }
}

/* The results of one panel of tokens with one strip of weight rows. */
typedef struct {
    _Alignas(64) float sums[PANEL][STRIP];
} Tile;

INLINE void store_activated(const Product *p, const Thread *thread, const Tile *tile, int64_t token, int tokens,
                            int64_t row, int activation) {
    const float *residual = data_of(thread, p->epilogue.residual), *factor = data_of(thread, p->epilogue.factor);
    float *y = data_of(thread, p->y);
    const int64_t rows = p->w->rows;
    for (int r = 0; r < STRIP && row + r < rows; r += WIDTH) {
        const int64_t count = rows - row - r;
        const Floats bias = p->w->bias ? load_up_to(p->w->bias + row + r, count) : spread(0);
        for (int64_t t = 0, at = token * rows + row + r; t < tokens; t++, at += rows) {
            Floats v = load(tile->sums[t] + r) + bias;
            if (residual) v += load_up_to(residual + at, count);
            v = activate(v, activation);
            store_up_to(y + at, factor ? v * load_up_to(factor + at, count) : v, count);
        }
    }
}

/* Adds the bias, applies the epilogue, and stores the tile at y[token, row]. */
TARGET static void store_tile(const Product *p, const Thread *thread, const Tile *tile, int64_t token, int tokens,
                              int64_t row) {
    switch (p->epilogue.activation) {
    case IDENTITY: return store_activated(p, thread, tile, token, tokens, row, IDENTITY);
    case GELU: return store_activated(p, thread, tile, token, tokens, row, GELU);
    default: return store_activated(p, thread, tile, token, tokens, row, p->epilogue.activation);
    }
}

/* The cache lines that store_tile will touch. Prefetching them all at once would stall the core, so the loop that
 * multiplies the tile prefetches the lines of a few tokens in each of its `turns`. */
typedef struct {
    const void *y, *residual, *factor;
    int64_t at, stride; /* in bytes */
    int left, pace;     /* in tokens */
} Lines;

INLINE Lines lines_of_tile(const Product *p, const Thread *thread, int64_t token, int tokens, int64_t row,
                           int64_t turns) {
    const int64_t stride = p->w->rows * sizeof(float);
    return (Lines){data_of(thread, p->y), data_of(thread, p->epilogue.residual), data_of(thread, p->epilogue.factor),
                   token * stride + row * sizeof(float), stride, tokens, turns < PANEL ? 2 : 1};
}

INLINE void prefetch_some(Lines *lines) {
    for (int t = 0; t < lines->pace && lines->left; t++, lines->left--, lines->at += lines->stride)
        UNROLL for (int64_t line = 0; line < STRIP * sizeof(float); line += 64) {
            prefetch_to_write(lines->y, lines->at + line);
            if (lines->residual) prefetch(lines->residual, lines->at + line);
            if (lines->factor) prefetch(lines->factor, lines->at + line);
        }
}

#endif
