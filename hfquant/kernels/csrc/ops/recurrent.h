/* The ops that carry a state from token to token: a short causal convolution, and the gated delta rule.
 *
 * Both go token by token even in prefill, so a text has the same bits however it is divided into calls. Their parallel
 * work is across channels: no channel of the convolution reads another, and no column of the delta rule's state.
 */
#ifndef HFQUANT_RECURRENT_H
#define HFQUANT_RECURRENT_H

enum { CHANNEL_SPAN = 512, TOKEN_SPAN = 32 }; /* of one piece of a convolution */
typedef float TapRows[MOST_TAPS][CHANNEL_SPAN];

/* These two turn torch's [channels, taps] into a row for each tap, and back. The compiler vectorises them. */
INLINE void split_taps(int taps, const float *restrict x, int64_t count, float (*restrict rows)[CHANNEL_SPAN]) {
    for (int64_t c = 0; c < count; c++)
        UNROLL for (int j = 0; j < taps; j++) rows[j][c] = x[c * taps + j];
}

INLINE void join_taps(int taps, const float *const rows[], int64_t count, float *restrict y) {
    for (int64_t c = 0; c < count; c++)
        UNROLL for (int j = 0; j < taps; j++) y[c * taps + j] = rows[j][c];
}

INLINE void load_filters(int taps, const Matrix *w, const Thread *thread, int64_t channel, TapRows filters) {
    const int64_t count = smaller(CHANNEL_SPAN, w->rows - channel);
    if (w->format == FLOAT32) return split_taps(taps, (const float *)w->codes + channel * taps, count, filters);
    for (int64_t c = 0; c < count; c++) {
        const float *filter = decoded_row(w, channel + c, thread);
        UNROLL for (int j = 0; j < taps; j++) filters[j][c] = filter[j];
    }
}

INLINE void convolve(int taps, const CausalConvolution *op, const Thread *thread, TapRows filters, int64_t channel,
                     int64_t item, Range tokens) {
    const int64_t length = thread->tensors[op->x].length, width = thread->tensors[op->x].width;
    const int64_t count = smaller(CHANNEL_SPAN, width - channel), in_state = (item * width + channel) * taps;
    const float *x = token_of(thread, op->x, item * length) + channel, *before = data_of(thread, op->state.before);
    float *y = token_of(thread, op->y, item * length) + channel, *after = data_of(thread, op->state.after);
    _Alignas(64) TapRows earlier;
    if (!tokens.first && before) split_taps(taps, before + in_state, count, earlier);
    else if (!tokens.first) memset(earlier, 0, taps * sizeof *earlier);

    const float *window[MOST_TAPS] = {0}, *bias = op->w->bias;
    for (int64_t t = tokens.first; t < tokens.end; t++) {
        UNROLL for (int j = 0; j < taps; j++) {
            const int64_t source = t - (taps - 1) + j;
            window[j] = source < 0 ? earlier[taps + source] : x + source * width;
        }
        for (int64_t c = 0; c < count; c += WIDTH) {
            Floats sum = bias ? load_up_to(bias + channel + c, count - c) : spread(0);
            UNROLL for (int j = 0; j < taps; j++)
                sum = multiply_add(load_up_to(window[j] + c, count - c), load_up_to(filters[j] + c, count - c), sum);
            store_up_to(y + t * width + c, activate(sum, op->activation), count - c);
            prefetch(x + t * width + c, 2 * width * sizeof(float));
            prefetch_to_write(y + t * width + c, 2 * width * sizeof(float));
        }
    }
    if (after && tokens.end == length) join_taps(taps, window, count, after + in_state);
}

TARGET static void causal_convolution(const void *arguments, const Thread *thread) {
    const CausalConvolution op = *(const CausalConvolution *)arguments;
    const Tensor *x = thread->tensors + op.x;
    const int64_t across = ceil_div(x->width, CHANNEL_SPAN), along = ceil_div(x->length, TOKEN_SPAN);
    const int64_t per_channel = x->batch * along;
    const Range mine = share_of(thread, across * per_channel);
    _Alignas(64) TapRows filters;
    for (int64_t piece = mine.first; piece < mine.end; piece++) {
        const int64_t channel = piece / per_channel * CHANNEL_SPAN, first = piece % along * TOKEN_SPAN;
        const Range tokens = {first, smaller(first + TOKEN_SPAN, x->length)};
#define LOAD_FILTERS(taps) load_filters(taps, op.w, thread, channel, filters)
#define CONVOLVE(taps) convolve(taps, &op, thread, filters, channel, piece % per_channel / along, tokens)
        if (piece == mine.first || piece % per_channel == 0) WITH_CONSTANT_UP_TO_6(op.w->columns, LOAD_FILTERS)
        WITH_CONSTANT_UP_TO_6(op.w->columns, CONVOLVE)
    }
}

/* A band is the columns of one head's state that are updated together. It stays in L1 while the tokens pass. */
enum { BAND = FLOAT_VECTORS * WIDTH };
typedef Floats BandRow[FLOAT_VECTORS];

/* Both take the first `count` columns of a band's row. */
INLINE void load_band_row(BandRow row, const float *x, int64_t count) {
    UNROLL for (int j = 0; j < FLOAT_VECTORS; j++)
        row[j] = j * WIDTH < count ? load_up_to(x + j * WIDTH, count - j * WIDTH) : spread(0);
}

INLINE void store_band_row(float *y, const BandRow row, int64_t count) {
    UNROLL for (int j = 0; j < FLOAT_VECTORS; j++)
        if (j * WIDTH < count) store_up_to(y + j * WIDTH, row[j], count - j * WIDTH);
}

INLINE float inverse_length(const float *x, int64_t count) {
    return 1 / sqrtf(mean_of(x, count, 0, 1) * count + 1e-6f);
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

/* Takes one band through a sequence. A token is one pass over the band, which updates it, reads it with the query, and
 * reads it with the next token's key. The lengths of queries and keys are divided out of the results. */
TARGET static void run_band(const DeltaRule *op, const Thread *thread, int64_t item, int64_t head, int64_t column) {
    const int64_t length = thread->tensors[op->x].length, width = thread->tensors[op->x].width;
    const int64_t heads = thread->tensors[op->decays].width, key_dim = op->key_dim, value_dim = op->value_dim;
    const int64_t count = value_dim - column, in_state = (item * heads + head) * key_dim * value_dim + column;
    const float *x = token_of(thread, op->x, item * length);
    const float *queries = x + head / (heads / op->key_heads) * key_dim, *keys = queries + op->key_heads * key_dim;
    const float *values = x + 2 * op->key_heads * key_dim + head * value_dim + column;
    const float *before = data_of(thread, op->state.before), rate = expf(op->log_rates[head]);
    float *after = data_of(thread, op->state.after);

    BandRow *band = thread->scratch, recalled = {0};
    if (!before) memset(band, 0, key_dim * sizeof *band);
    for (int64_t i = 0; before && i < key_dim; i++) {
        load_band_row(band[i], before + in_state + i * value_dim, count);
        UNROLL for (int line = 0; line < sizeof *band; line += 64) { /* this band's share of the next head, in order */
            const int64_t ahead = (key_dim * (value_dim + column) - column + i * BAND) * sizeof(float) + line;
            prefetch_to_l2((uintptr_t)(before + in_state) + ahead), prefetch_to_l2((uintptr_t)(after + in_state) + ahead);
        }
        UNROLL for (int j = 0; j < FLOAT_VECTORS; j++)
            recalled[j] = multiply_add(spread(keys[i]), band[i][j], recalled[j]);
    }
    for (int64_t t = 0; t < length; t++, queries += width, keys += width, values += width) {
        if (t % 1024 == 1023 && is_interrupted(thread)) return;
        const float *next_keys = t + 1 < length ? keys + width : keys;
        for (int64_t i = 0; i < key_dim; i += 64 / sizeof(float)) {
            prefetch(queries + i, 2 * width * sizeof(float)), prefetch(keys + i, 3 * width * sizeof(float));
            if (i < BAND) prefetch(values + i, 2 * width * sizeof(float));
        }
        const int64_t token = item * length + t;
        const float decay = expf(-rate * softplus(token_of(thread, op->decays, token)[head] + op->decay_biases[head]));
        const float key_gain = inverse_length(keys, key_dim);
        const float strength = key_gain / (1 + expf(-token_of(thread, op->strengths, token)[head]));
        BandRow change, y = {0};
        load_band_row(change, values, count);
        UNROLL for (int j = 0; j < FLOAT_VECTORS; j++)
            change[j] = (change[j] - recalled[j] * (decay * key_gain)) * strength, recalled[j] = spread(0);
        for (int64_t i = 0; i < key_dim; i++) {
            const Floats key = spread(keys[i]), query = spread(queries[i]), next_key = spread(next_keys[i]);
            UNROLL for (int j = 0; j < FLOAT_VECTORS; j++) {
                const Floats updated = band[i][j] = multiply_add(key, change[j], band[i][j] * decay);
                y[j] = multiply_add(query, updated, y[j]), recalled[j] = multiply_add(next_key, updated, recalled[j]);
            }
        }
        const float query_gain = inverse_length(queries, key_dim) / sqrtf(key_dim);
        UNROLL for (int j = 0; j < FLOAT_VECTORS; j++) y[j] *= query_gain;
        store_band_row(token_of(thread, op->y, token) + head * value_dim + column, y, count);
    }
    for (int64_t i = 0; after && i < key_dim; i++) store_band_row(after + in_state + i * value_dim, band[i], count);
}

TARGET static void delta_rule(const void *arguments, const Thread *thread) {
    const DeltaRule *op = arguments;
    const Tensor *decays = thread->tensors + op->decays;
    const int64_t heads = decays->width, bands = ceil_div(op->value_dim, BAND), tasks = decays->batch * heads * bands;
    const int is_short = decays->length < 16; /* then the states' memory is the cost, and is best read in order */
    const Range mine = is_short ? share_of(thread, tasks) : (Range){take_task(thread), tasks};
    for (int64_t task = mine.first; task < mine.end; task = is_short ? task + 1 : take_task(thread))
        run_band(op, thread, task / bands / heads, task / bands % heads, task % bands * BAND);
}

#endif
