/* The product of float tokens with a matrix that is float, or whose format multiplies in float. A strip of rows is
 * decoded and transposed in the cache, so no float copy of the matrix ever exists. */
#ifndef HFQUANT_FLOAT_PRODUCT_H
#define HFQUANT_FLOAT_PRODUCT_H

enum { FLOAT_BLOCK = 16 * PANEL }; /* tokens in a task */

/* Fills packed[columns][STRIP]. Rows past the last are zeros. */
TARGET static void pack_floats(const Matrix *w, int64_t row, float *packed, float *decoded) {
    const int64_t padded = round_up(w->columns, WIDTH);
    for (int first = 0; first < STRIP; first += WIDTH) {
        const float *rows[WIDTH];
        for (int r = 0; r < WIDTH; r++) {
            const int64_t at = row + first + r;
            rows[r] = decoded + r * padded;
            if (at >= w->rows) memset(decoded + r * padded, 0, padded * sizeof(float));
            else if (w->format == FLOAT32) rows[r] = (const float *)(w->codes + at * w->row_bytes);
            else decode_plain_row(w, at, decoded + r * padded);
        }
        for (int64_t k = 0; k < w->columns; k += WIDTH) {
            Floats v[WIDTH];
            UNROLL for (int r = 0; r < WIDTH; r++) v[r] = load_up_to(rows[r] + k, w->columns - k);
            transpose(v);
            UNROLL for (int i = 0; i < WIDTH; i++) store(packed + (k + i) * STRIP + first, v[i]);
        }
    }
}

INLINE void multiply_float_tile(int tokens, const float *x, const float *packed, int64_t columns,
                                float (*tile)[STRIP]) {
    enum { VECTORS = FLOAT_VECTORS * WIDTH < STRIP ? FLOAT_VECTORS : STRIP / WIDTH };
    const float *inputs[FLOAT_ROWS];
    UNROLL for (int t = 0; t < tokens; t++) inputs[t] = x + t * columns;
    for (int first = 0; first < STRIP; first += VECTORS * WIDTH) {
        FloatSums sums = {0};
        Vectors weights = consecutive_vectors(packed + first, 32, STRIP * sizeof(float));
        multiply_floats(tokens, VECTORS, inputs, (Range){0, columns}, &weights, sums);
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int j = 0; j < VECTORS; j++) store(tile[t] + first + j * WIDTH, sums[t][j]);
    }
}

TARGET static void float_product(const void *arguments, const Thread *thread) {
    const Product *p = arguments;
    const Matrix *w = p->w;
    const float *x = data_of(thread, p->x);
    const int64_t tokens = tokens_in(thread->tensors + p->x), strips = ceil_div(w->rows, STRIP);
    float *packed = thread->scratch;
    for (int64_t task; (task = take_task(thread)) < ceil_div(tokens, FLOAT_BLOCK) * strips;) {
        const int64_t row = task % strips * STRIP, first = task / strips * FLOAT_BLOCK;
        pack_floats(w, row, packed, packed + groups_in(w) * GROUP * STRIP);
        for (int64_t t = first; t < smaller(first + FLOAT_BLOCK, tokens); t += FLOAT_ROWS) {
            const int count = smaller(FLOAT_ROWS, tokens - t);
            Tile tile;
#define FLOAT_TILE(n) multiply_float_tile(n, x + t * w->columns, packed, w->columns, tile.sums)
            WITH_CONSTANT_UP_TO_6(count, FLOAT_TILE)
            store_tile(p, thread, &tile, t, count, row);
        }
    }
}

#endif
