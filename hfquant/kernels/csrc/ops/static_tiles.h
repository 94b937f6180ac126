/* The inner loops of static_product.h: packing a strip of weights, multiplying a tile, and the epilogue that runs while
 * the tile's sums are still in registers.
 *
 * A strip of LANES rows is transposed in the cache so that each lane is one row, and four bytes of a token are
 * broadcast to all lanes. For decode, rows are instead multiplied as they are stored. An instruction set defines:
 *
 *   STATIC_TOKENS                   the tokens of a tile, which with four vectors each fill its registers
 *   add_static_dots(sums, x, &w)    adds the products of each word's four bytes to that word's 32-bit sum
 */
#ifndef HFQUANT_STATIC_TILES_H
#define HFQUANT_STATIC_TILES_H

/* A strip as the tiles read it. Rows past the matrix's last repeat that one, and are never stored. */
typedef struct {
    Words start[4]; /* the sums' initial values, which cancel the input's zero point */
    Floats scale[4], bias[4], reader_gain[READERS][4];
    Words quads[][4];
} StaticStrip;

/* What a thread's tiles share. */
typedef struct {
    const StaticProduct *op;
    const Matrix *w;
    int64_t runs, run_quads, strip_bytes, activation;
    const float *residual, *factor;
    float *y, *rounded[READERS];
    int zeros[READERS];
    const uint8_t *zero_run; /* the padding above and below an image, if its bytes are zeros and so can be skipped */
    uintptr_t ahead; /* the next weights to prefetch, which moves on by `pace` bytes with each quad of each tile */
    int64_t pace;
    uint16_t *norms;   /* [a block's tiles, chunks], or NULL unless the tiles try short sums */
    int64_t lead;      /* how many more chunks have fitted those than have not */
    Floats squares[2]; /* the sum of the squares of the rounded outputs, which shows a NaN or an overflow */
} StaticWork;

/* ---- Weights ---- */

TARGET static void describe_strip(const StaticProduct *op, int64_t row, StaticStrip *strip) {
    const Matrix *w = op->product.w;
    Floats sums[4];
    load_lanes((const float *)w->code_sums + row, w->rows - row, sums);
    UNROLL for (int j = 0; j < 4; j++) strip->start[j] = (Words)sums[j] * (uint32_t)(INPUT_DROP - *w->input_zero);
    load_lanes(w->scale + row, w->rows - row, strip->scale);
    if (w->bias) load_lanes(w->bias + row, w->rows - row, strip->bias);
    else memset(strip->bias, 0, sizeof strip->bias);
    for (int i = 0; i < READERS && op->readers[i].w; i++)
        load_lanes(op->readers[i].w->input_gain + row, w->rows - row, strip->reader_gain[i]);
}

/* Returns a row's codes with each tap in whole words: in place if they are stored so, and else in `buffer`. */
INLINE const float *row_of_quads(const Matrix *w, int64_t row, int64_t channels, float *buffer) {
    const uint8_t *codes = w->codes + smaller(row, w->rows - 1) * w->row_bytes;
    if (channels % 4 == 0) return (const float *)codes;
    for (int64_t tap = 0, words = ceil_div(channels, 4); tap < w->taps; tap++) {
        buffer[(tap + 1) * words - 1] = 0;
        for (int64_t k = 0; k < channels; k++) ((uint8_t *)(buffer + tap * words))[k] = codes[tap * channels + k];
    }
    return buffer;
}

TARGET static void pack_static_strip(const Matrix *w, int64_t row, float *buffer, StaticStrip *strip) {
    const int64_t channels = channels_of(w), quads = quads_in(w);
    for (int j = 0; j < 4; j++) {
        const float *rows[WIDTH];
        for (int r = 0; r < WIDTH; r++) rows[r] = row_of_quads(w, row + j * WIDTH + r, channels, buffer + r * quads);
        for (int64_t q = 0; q < quads; q += WIDTH) {
            Floats v[WIDTH];
            if (q + WIDTH <= quads) UNROLL for (int r = 0; r < WIDTH; r++) v[r] = load(rows[r] + q);
            else UNROLL for (int r = 0; r < WIDTH; r++) v[r] = load_some(rows[r] + q, quads - q);
            UNROLL for (int i = 0; i < WIDTH; i++) prefetch(&strip->quads[q + i][j], WIDTH * sizeof(Words[4]));
            transpose(v);
            UNROLL for (int i = 0; i < WIDTH; i++) strip->quads[q + i][j] = (Words)v[i];
        }
    }
}

/* ---- Outputs ---- */

/* A tile's place in the output. */
typedef struct {
    const StaticStrip *strip;
    int64_t token, row;
    float *y; /* where its floats go, or NULL if nothing reads them */
    int64_t y_stride;
    const uint16_t *norms; /* of its inputs, if static_short_sums.h multiplies them */
    const float *marks; /* for a linear layer: its first token's last word, which carries any NaN to the outputs */
} Place;

#define EACH_VECTOR UNROLL for (int j = 0; j < 4; j++) UNROLL for (int t = 0; t < tokens; t++)

TARGET __attribute__((noinline)) static void activate_vectors(Floats *v, int count, int activation) {
    for (int i = 0; i < count; i++) v[i] = activate(v[i], activation);
}

/* Applies the epilogue to `count` rows and stores them. Each step covers the whole tile, so it branches once. */
INLINE void store_static_tile(int tokens, int64_t count, StaticWork *work, const Place *place, Words sums[][4]) {
    const StaticStrip *strip = place->strip;
    const int64_t rows = work->w->rows, words = ceil_div(rows, 4), at = place->token * rows + place->row;
    Floats v[STATIC_TOKENS][4], operand[4];
    EACH_VECTOR {
        const Floats sum = __builtin_convertvector((Integers)sums[t][j], Floats);
        v[t][j] = multiply_add(sum, strip->scale[j], strip->bias[j]);
    }
    if (place->marks) EACH_VECTOR v[t][j] += place->marks[t * (work->run_quads + 1)];
    if (work->residual)
        UNROLL for (int t = 0; t < tokens; t++) {
            load_lanes(work->residual + at + t * rows, count, operand);
            UNROLL for (int j = 0; j < 4; j++) v[t][j] += operand[j];
        }
    if (work->activation == RELU) {
        EACH_VECTOR v[t][j] = activate(v[t][j], RELU);
    } else if (work->activation != IDENTITY) {
        Floats spilled[STATIC_TOKENS][4];
        EACH_VECTOR spilled[t][j] = v[t][j];
        activate_vectors((Floats *)spilled, 4 * tokens, work->activation);
        EACH_VECTOR v[t][j] = spilled[t][j];
    }
    if (work->factor)
        UNROLL for (int t = 0; t < tokens; t++) {
            load_lanes(work->factor + at + t * rows, count, operand);
            UNROLL for (int j = 0; j < 4; j++) v[t][j] *= operand[j];
        }
    float *const y = place->y;
    const int64_t y_stride = place->y_stride;
    if (y) UNROLL for (int t = 0; t < tokens; t++) store_lanes(y + t * y_stride, v[t], count);

    for (int i = 0; i < READERS && work->rounded[i]; i++) {
        float *bytes = work->rounded[i] + place->token * words + place->row / 4;
        const int zero = work->zeros[i];
        Floats squares[2] = {work->squares[0], work->squares[1]};
        UNROLL for (int t = 0; t < tokens; t++) {
            UNROLL for (int j = 0; j < 4; j++) {
                operand[j] = v[t][j] * strip->reader_gain[i][j];
                squares[j % 2] = multiply_add(operand[j], operand[j], squares[j % 2]);
            }
            prefetch(bytes + t * words, 2 * STATIC_TOKENS * words * sizeof(float));
            store_rounded(bytes + t * words, operand, zero, count);
        }
        work->squares[0] = squares[0], work->squares[1] = squares[1];
    }
}

/* Stores a tile one token at a time, for a short strip and for decode. */
TARGET __attribute__((noinline)) static void store_static_tokens(StaticWork *work, Place place, int tokens,
                                                                 Words sums[][4]) {
    const int64_t count = work->w->rows - place.row;
    for (int t = 0; t < tokens; t++, place.token++) {
        store_static_tile(1, count, work, &place, sums + t);
        if (place.y) place.y += place.y_stride;
        if (place.marks) place.marks += work->run_quads + 1;
    }
}

/* ---- Tiles ---- */

#ifdef SHORT_SUMS
#include "static_short_sums.h"
#else
#define suits_short_sums(...) 0
#define has_norms(place) 0
#define measure_inputs(...) (void)0
#define bytes_of_limits(quads) 0
#define measure_strip(...) (void)0
#define add_chunks(...) (void)0
#endif

/* Adds the dot products of a tile of tokens with the first `vectors` vectors of a strip. */
INLINE void add_runs(int tokens, int vectors, StaticWork *work, const StaticStrip *strip, const uint8_t *const *runs,
                     Words sums[][4]) {
    const Words *weights = strip->quads[0];
    const int64_t run_count = work->runs, run_bytes = 4 * work->run_quads, pace = work->pace;
    uintptr_t ahead = work->ahead;
    int64_t run = 0;
    do {
        const uint8_t *inputs[STATIC_TOKENS];
        int is_idle = 1;
        UNROLL for (int t = 0; t < tokens; t++)
            inputs[t] = runs[t * run_count + run], is_idle &= inputs[t] == work->zero_run;
        if (is_idle) {
            weights += 4 * work->run_quads;
            continue;
        }
        int64_t k = 0;
        do {
            prefetch_to_l2(ahead += pace);
            UNROLL for (int t = 0; t < tokens; t++) {
                const Words bytes = spread_word(inputs[t] + k);
                UNROLL for (int j = 0; j < vectors; j++) sums[t][j] = add_static_dots(sums[t][j], bytes, weights + j);
            }
            weights += 4;
        } while ((k += 4) < run_bytes);
    } while (++run < run_count);
    work->ahead = ahead;
}

/* Multiplies a tile of tokens by the first `vectors` vectors of a strip, and stores the result. */
INLINE void multiply_static_tile(int tokens, int vectors, StaticWork *work, const Place *place,
                                 const uint8_t *const *runs) {
    Words sums[STATIC_TOKENS][4], spilled[STATIC_TOKENS][4];
    if (vectors == 4 && has_norms(place)) {
        EACH_VECTOR spilled[t][j] = place->strip->start[j];
        add_chunks(tokens, work, place, runs, spilled);
        EACH_VECTOR sums[t][j] = spilled[t][j];
    } else {
        EACH_VECTOR sums[t][j] = place->strip->start[j];
        add_runs(tokens, vectors, work, place->strip, runs, sums);
    }
    if (vectors == 4 && place->row + LANES <= work->w->rows) return store_static_tile(tokens, LANES, work, place, sums);
    EACH_VECTOR spilled[t][j] = sums[t][j];
    store_static_tokens(work, *place, tokens, spilled);
}

TARGET __attribute__((noinline)) static void multiply_static(StaticWork *work, const Place *place,
                                                             const uint8_t *const *runs, int tokens) {
#define WHOLE_TILE(n) multiply_static_tile(smaller(n, STATIC_TOKENS), 4, work, place, runs)
    if (tokens == STATIC_TOKENS && place->row + 2 * WIDTH >= work->w->rows)
        multiply_static_tile(STATIC_TOKENS, 2, work, place, runs);
    else WITH_CONSTANT_UP_TO_6(smaller(tokens, STATIC_TOKENS), WHOLE_TILE)
}

/* Multiplies one token by rows as they are stored, then sums each row's lanes. This suits memory-bound decode. */
TARGET static void multiply_stored_rows(const Matrix *w, int64_t row, const StaticStrip *strip, const uint8_t *token,
                                        Words sums[4]) {
    for (int j = 0; j < 4; j++) {
        Floats dots[WIDTH];
        for (int r = 0; r < WIDTH; r++) {
            const uint8_t *codes = w->codes + smaller(row + j * WIDTH + r, w->rows - 1) * w->row_bytes;
            Words dot = {0};
            for (int64_t k = 0; k < w->columns; k += sizeof(Words)) {
                const Words weights = (Words)load(codes + k);
                prefetch_to_l2((uintptr_t)codes + k + 4096);
                dot = add_static_dots(dot, (Words)load(token + k), &weights);
            }
            dots[r] = (Floats)dot;
        }
        transpose(dots);
        sums[j] = strip->start[j];
        UNROLL for (int r = 0; r < WIDTH; r++) sums[j] += (Words)dots[r];
    }
}

#endif
