/* int8-static's tiles for an instruction set whose dot products are sums of 16 bits, as AVX2's are.
 *
 * Widening every sum takes as many multiplications as the products do. But after a ReLU most inputs are small, and a
 * chunk of 16 quads can then be summed in 16 bits and widened once. Each half of a word gets 32 products. Inputs are
 * never negative, so by Cauchy-Schwarz their sum is at most the inputs' norm times that of the positive weights, and at
 * least minus the same for the negative weights. A chunk that this does not prove to fit is widened at every quad, so
 * the sums are exact either way.
 *
 * Such a set defines SHORT_SUMS, add_short_dots(sums, x, &w), and upper bounds on two squared norms of a chunk, each
 * for whichever half of the words has the larger:
 *
 *   squared_input_norm(bytes)     of a token, in units of 4. UINT16_MAX stands for that or more
 *   squared_weight_norm(quads)    of the positive or of the negative weights, in any row of a strip
 */
#ifndef HFQUANT_STATIC_SHORT_SUMS_H
#define HFQUANT_STATIC_SHORT_SUMS_H

enum {
    CHUNK_QUADS = CHUNK_BYTES / 4,
    PATIENCE = 256 /* a thread gives up on a layer once this many more chunks have failed than have fitted */
};

/* Whether to try short sums. A large zero point makes every input large, and small products do not repay the norms. */
INLINE int suits_short_sums(const StaticWork *work, int64_t tokens) {
    const int is_large = tokens >= 16 && work->w->columns > CHUNK_BYTES;
    return is_large && work->run_quads % CHUNK_QUADS == 0 && *work->w->input_zero < 16;
}

INLINE int has_norms(const Place *place) { return place->norms != NULL; }

/* Writes each chunk's largest squared norm among a tile's tokens. */
TARGET static void measure_inputs(const StaticWork *work, const uint8_t *const *runs, int tokens, uint16_t *norms) {
    for (int64_t run = 0; run < work->runs; run++)
        for (int64_t k = 0; k < 4 * work->run_quads; k += CHUNK_BYTES) {
            int64_t most = 0;
            for (int t = 0; t < tokens; t++) most = larger(most, squared_input_norm(runs[t * work->runs + run] + k));
            *norms++ = most;
        }
}

/* A packed strip is followed by each chunk's limit: input norms below it give sums that fit 16 bits. */
INLINE uint16_t *limits_of(const StaticStrip *strip, int64_t quads) { return (uint16_t *)(strip->quads + quads); }
INLINE int64_t bytes_of_limits(int64_t quads) { return round_up(quads / CHUNK_QUADS * sizeof(uint16_t), 64); }

TARGET static void measure_strip(StaticStrip *strip, int64_t quads) {
    for (int64_t q = 0; q < quads; q += CHUNK_QUADS) {
        const uint32_t limit = INT16_MAX * INT16_MAX / 4 / (squared_weight_norm(strip->quads + q) + 1);
        limits_of(strip, quads)[q / CHUNK_QUADS] = smaller(limit, UINT16_MAX);
    }
}

INLINE void add_chunk(int tokens, int is_short, const uint8_t *const inputs[], int64_t first, const Words *weights,
                      uintptr_t ahead, int64_t pace, Words totals[][4]) {
    Words sums[STATIC_TOKENS][4] = {0};
    _Pragma("GCC unroll 1") for (int64_t q = first; q < first + CHUNK_QUADS; q++, weights += 4) {
        prefetch_to_l2(ahead += pace);
        UNROLL for (int t = 0; t < tokens; t++) {
            const Words bytes = spread_word(inputs[t] + 4 * q);
            UNROLL for (int j = 0; j < 4; j++)
                sums[t][j] = is_short ? add_short_dots(sums[t][j], bytes, weights + j)
                                      : add_static_dots(sums[t][j], bytes, weights + j);
        }
    }
    EACH_VECTOR totals[t][j] += is_short ? widen_sums(sums[t][j]) : sums[t][j];
    __asm__ volatile("" : : "r"(totals) : "memory"); /* a chunk's sums fill the registers */
}

/* Adds a tile's dot products to `totals`. */
INLINE void add_chunks(int tokens, StaticWork *work, const Place *place, const uint8_t *const *runs,
                       Words totals[][4]) {
    const uint16_t *norm = place->norms, *limit = limits_of(place->strip, work->runs * work->run_quads);
    const Words *weights = place->strip->quads[0];
    for (int64_t run = 0; run < work->runs; run++) {
        const uint8_t *inputs[STATIC_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) inputs[t] = runs[t * work->runs + run];
        for (int64_t q = 0; q < work->run_quads; q += CHUNK_QUADS, weights += 4 * CHUNK_QUADS, norm++, limit++) {
            const int fits = *norm < *limit;
            if (!fits) add_chunk(tokens, 0, inputs, q, weights, work->ahead, work->pace, totals);
            else if (*norm) add_chunk(tokens, 1, inputs, q, weights, work->ahead, work->pace, totals);
            work->ahead += CHUNK_QUADS * work->pace, work->lead += fits ? 1 : -1;
        }
    }
    if (work->lead < -PATIENCE) work->norms = NULL;
}

#endif
