/* Attention over the KV cache, in float32.
 *
 * Keys lie in the lanes of a vector, at a lane that their position alone decides, and a key that a query cannot see
 * adds an exact zero. So a query's result does not depend on padding after it, nor on the queries beside it, and one
 * loop serves prefill and decode with the same bits.
 *
 * Integer keys and values are converted in registers for one tile of queries, as in decode, which memory bounds. For
 * more, a span of them is widened to floats in L1 first. The conversion is exact, so both ways give the same bits.
 */
#ifndef HFQUANT_ATTENTION_H
#define HFQUANT_ATTENTION_H

#include "kv_cache.h"

enum { BLOCK_VECTORS = KEY_BLOCK / WIDTH };

/* Up to QUERY_BLOCK queries that share one KV head, ordered by position and then by query head. */
typedef struct {
    int count;
    const float *queries[QUERY_BLOCK];
    float *scores[QUERY_BLOCK]; /* by key; then their exponentials */
    float *results[QUERY_BLOCK];
    float totals[QUERY_BLOCK];
    Range seen[QUERY_BLOCK];
    float *widened; /* room for KEY_SPAN keys or values */
} Queries;

/* The blocks of keys or of values that hold a span of positions. */
typedef struct {
    const char *first;
    int64_t bytes; /* from one to the next */
} Blocks;

INLINE Blocks blocks_of(const char *all, Head head, Range span) {
    return (Blocks){all + span.first / KEY_BLOCK * head.block_bytes, head.block_bytes};
}

/* Returns a span's blocks as floats, in `widened`. */
INLINE Blocks widen(Blocks blocks, Head head, Range span, int bits, float *widened) {
    if (bits == 32) return blocks;
    const int64_t numbers = KEY_BLOCK * head.padded_dim, count = ceil_div(span.end, KEY_BLOCK) - span.first / KEY_BLOCK;
    for (int64_t b = 0; b < count; b++)
        for (int64_t i = 0; i < numbers; i += 2 * KEY_BLOCK) {
            const char *line = blocks.first + b * blocks.bytes + step_bytes(bits) + i * bits / 8;
            prefetch(line, KEY_SPAN / KEY_BLOCK * blocks.bytes);
            UNROLL for (int j = 0; j < 2 * KEY_BLOCK; j += WIDTH)
                store(widened + b * numbers + i + j, load_numbers(line + j * bits / 8, bits));
        }
    return (Blocks){(char *)widened, numbers * sizeof(float)};
}

/* Returns the steps of the keys or values from position k on, where `all` is their first block. */
INLINE const float *steps_at(const char *all, Head head, uint64_t k) {
    return (const float *)(all + k / KEY_BLOCK * head.block_bytes) + k % KEY_BLOCK;
}

INLINE void score_tile(int rows, int width, int bits, const Queries *q, int first, Blocks blocks, Head head,
                       int64_t key) {
    Vectors keys = {blocks.first + step_bytes(bits), bits, KEY_BLOCK * bits / 8};
    keys.upcoming = blocks.first + KEY_SPAN / KEY_BLOCK * blocks.bytes;
    UNROLL for (int j = 0; j < width; j++)
        keys.places[j] = j / BLOCK_VECTORS * blocks.bytes + j % BLOCK_VECTORS * WIDTH * bits / 8;
    FloatSums sums = {0};
    multiply_floats(rows, width, q->queries + first, (Range){0, head.head_dim}, &keys, sums);
    UNROLL for (int j = 0; j < width; j++) {
        const Floats steps = head.has_steps ? load(steps_at(head.keys, head, key + j * WIDTH)) : spread(1);
        UNROLL for (int r = 0; r < rows; r++) store(q->scores[first + r] + key + j * WIDTH, sums[r][j] * steps);
    }
}

INLINE void score_span(const Queries *q, Blocks blocks, Head head, Range span, int bits) {
    for (int first = 0; first < q->count; first += FLOAT_ROWS) {
#define SCORE_WIDEST(n) score_tile(n, tile_width(n), bits, q, first, blocks, head, span.first)
#define SCORE_BLOCK(n) score_tile(n, BLOCK_VECTORS, bits, q, first, blocks, head, span.first)
        if (span.end - span.first > KEY_BLOCK) WITH_CONSTANT_UP_TO_6(q->count - first, SCORE_WIDEST)
        else WITH_CONSTANT_UP_TO_6(q->count - first, SCORE_BLOCK)
    }
}

TARGET NOINLINE static void score_floats(const Queries *q, Blocks blocks, Head head, Range span) {
    score_span(q, blocks, head, span, 32);
}

/* Computes queries @ keys.T, with each span of keys kept in L1 for all queries. `keys` covers whole blocks. */
INLINE void score(const Queries *q, Head head, Range keys, int bits) {
    const int widest = tile_width(q->count) * WIDTH;
    for (Range span = {keys.first, keys.first}; span.end < keys.end;) {
        span = (Range){span.end, span.end + (keys.end - span.end >= widest ? widest : KEY_BLOCK)};
        const Blocks blocks = blocks_of(head.keys, head, span);
        if (bits < 32 && q->count <= FLOAT_ROWS) score_span(q, blocks, head, span, bits);
        else score_floats(q, widen(blocks, head, span, bits, q->widened), head, span);
        for (int64_t k = span.first; bits < 32 && k < span.end; k += KEY_BLOCK)
            prefetch(steps_at(head.values, head, k), 0);
    }
}

/* Turns one query's scores, over all of `keys`, into exponentials, and returns their sum. Each is stored times its
 * value's step. `holes` is the mask if it hides keys between the first and the last that it shows, and `bias` is indexed
 * by key. A sink's exponential may overflow, and then rightly leaves the keys nothing. */
INLINE float exponentiate(const Attention *op, Head head, float *scores, Range keys, Range seen, const int64_t *holes,
                          const float *bias, const float *sink) {
    float scale = op->scale;
    if (op->softcap || bias) {
        for (int64_t k = keys.first; k < keys.end; k += WIDTH) {
            const Floats v = load(scores + k) * scale;
            store(scores + k, op->softcap ? hyperbolic_tangent(v / op->softcap) * op->softcap : v);
        }
        for (int64_t k = seen.first; bias && k < seen.end; k++) scores[k] += bias[k];
        scale = 1;
    }
    for (int64_t k = seen.first; holes && k < seen.end; k++) scores[k] = holes[k] ? scores[k] : -INFINITY;

    Floats peaks = spread(-FLT_MAX), totals = spread(0);
    for (int64_t k = keys.first; k < keys.end; k += WIDTH) {
        Floats v = load(scores + k);
        if (k < seen.first || k + WIDTH > seen.end) {
            const Integers key = lane_numbers() + (int32_t)k;
            const Integers is_seen = (key >= (int32_t)seen.first) & (key < (int32_t)seen.end);
            v = choose(is_seen, v, spread(-INFINITY));
            store(scores + k, v);
        }
        peaks = maximum(v, peaks);
    }
    const float peak = max_lanes(peaks);
    for (int64_t k = keys.first; k < keys.end; k += WIDTH) {
        const Floats v = exponential((load(scores + k) - peak) * scale);
        store(scores + k, head.has_steps ? v * load(steps_at(head.values, head, k)) : v), totals += v;
    }
    return sum_lanes(totals) + (sink ? expf(*sink - peak * scale) : 0);
}

/* Adds a span of the values, from channel d, to some queries' results. The last span also divides by their totals. */
INLINE void mix_tile(int rows, int width, int bits, const Queries *q, int first, Blocks blocks, Head head, Range keys,
                     Range span, int64_t d) {
    const int64_t along = head.padded_dim * bits / 8, start = span.first % KEY_BLOCK * along + d * bits / 8;
    Vectors values = consecutive_vectors(blocks.first + step_bytes(bits) + start, bits, along);
    values.upcoming = blocks.first + KEY_SPAN / KEY_BLOCK * blocks.bytes + d * KEY_SPAN * bits / 8;
    FloatSums sums = {0};
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < width; j++)
            if (span.first > keys.first && d + j * WIDTH < head.head_dim)
                sums[r][j] = load_up_to(q->results[first + r] + d + j * WIDTH, head.head_dim - d - j * WIDTH);
    for (Range run = {span.first, span.first}; run.end < span.end; values.numbers += step_bytes(bits)) {
        run = (Range){run.end, bits == 32 ? span.end : smaller(span.end, round_up(run.end + 1, KEY_BLOCK))};
        multiply_floats(rows, width, (const float *const *)q->scores + first, run, &values, sums);
    }
    UNROLL for (int r = 0; r < rows; r++) {
        const float total = q->totals[first + r], gain = span.end < keys.end ? 1 : total == 0 ? 0 : 1 / total;
        UNROLL for (int j = 0; j < width; j++)
            if (d + j * WIDTH < head.head_dim)
                store_up_to(q->results[first + r] + d + j * WIDTH, sums[r][j] * gain, head.head_dim - d - j * WIDTH);
    }
}

INLINE void mix_span(const Queries *q, Blocks blocks, Head head, Range keys, Range span, int bits) {
    const int widest = tile_width(q->count) * WIDTH;
    for (int64_t d = 0, channels; d < head.head_dim; d += channels) {
        const int64_t left = head.padded_dim - d;
        channels = left >= widest ? widest : left >= 2 * WIDTH ? 2 * WIDTH : WIDTH;
        for (int first = 0; first < q->count; first += FLOAT_ROWS) {
#define MIX_WIDEST(n) mix_tile(n, tile_width(n), bits, q, first, blocks, head, keys, span, d)
#define MIX_TWO(n) mix_tile(n, 2, bits, q, first, blocks, head, keys, span, d)
#define MIX_ONE(n) mix_tile(n, 1, bits, q, first, blocks, head, keys, span, d)
            if (channels > 2 * WIDTH) WITH_CONSTANT_UP_TO_6(q->count - first, MIX_WIDEST)
            else if (channels > WIDTH || BLOCK_VECTORS > 1) WITH_CONSTANT_UP_TO_6(q->count - first, MIX_TWO)
            else WITH_CONSTANT_UP_TO_6(q->count - first, MIX_ONE)
        }
    }
}

TARGET NOINLINE static void mix_floats(const Queries *q, Blocks blocks, Head head, Range keys, Range span) {
    mix_span(q, blocks, head, keys, span, 32);
}

/* Computes exponentials @ values / totals, with each span of values kept in L1 for all queries. */
INLINE void mix_values(const Queries *q, Head head, Range keys, int bits) {
    Range span = {keys.first, keys.first};
    do {
        span = (Range){span.end, bits == 32 ? keys.end : smaller(keys.end, round_up(span.end + 1, KEY_SPAN))};
        const Blocks blocks = blocks_of(head.values, head, span);
        if (bits < 32 && q->count <= FLOAT_ROWS) mix_span(q, blocks, head, keys, span, bits);
        else mix_floats(q, widen(blocks, head, span, bits, q->widened), head, keys, span);
    } while (span.end < keys.end);
}

TARGET NOINLINE static void score_keys(const Queries *q, Head head, Range keys, int bits) {
#define SCORE(bits) score(q, head, keys, bits)
    WITH_CONSTANT_KV_BITS(bits, SCORE);
}

TARGET NOINLINE static void weigh_values(const Queries *q, Head head, Range keys, int bits) {
#define MIX(bits) mix_values(q, head, keys, bits)
    WITH_CONSTANT_KV_BITS(bits, MIX);
}

/* Returns the range from a sequence's first unmasked key to its last. Sets `holes` to the mask if it hides any key
 * between those. */
INLINE Range unmasked(const Tensor *mask, int64_t item, const int64_t **holes) {
    Range range = {0, mask->length};
    *holes = NULL;
    if (!mask->data) return range;
    const int64_t *shown = (const int64_t *)mask->data + item * mask->length;
    while (range.end > 0 && !shown[range.end - 1]) range.end--;
    while (range.first < range.end && !shown[range.first]) range.first++;
    int64_t hidden = 0;
    for (int64_t k = range.first; k < range.end; k++) hidden += !shown[k];
    if (hidden) *holes = shown;
    return range;
}

/* Computes attention for some queries of one KV head. `rows` counts positions and, within each, the query heads. */
TARGET static void attend(const Attention *op, const Thread *thread, int64_t item, int64_t kv_head, Range rows) {
    const Tensor *queries = thread->tensors + op->queries, *mask = thread->tensors + op->kv.mask;
    const Head head = head_in_cache(&op->kv, thread, item, kv_head);
    const int group_size = queries->width / head.head_dim / op->kv.kv_heads;
    const int64_t *holes;
    const Range shown = unmasked(mask, item, &holes);

    Queries q;
    const float *biases[QUERY_BLOCK], *sinks[QUERY_BLOCK];
    Range keys = {mask->length, 0}; /* the keys that any of the queries sees */
    q.count = rows.end - rows.first;
    q.widened = (float *)thread->scratch + QUERY_BLOCK * score_stride(mask->length);
    for (int r = 0, token = rows.first / group_size, member = rows.first % group_size; r < q.count; r++) {
        const int64_t query_head = kv_head * group_size + member, position = mask->length - queries->length + token;
        const int64_t at = (item * queries->length + token) * queries->width + query_head * head.head_dim;
        q.queries[r] = (float *)queries->data + at, q.results[r] = (float *)data_of(thread, op->y) + at;
        q.scores[r] = (float *)thread->scratch + r * score_stride(mask->length);
        q.seen[r] = (Range){larger(shown.first, position - op->before), smaller(shown.end, position + op->after + 1)};
        if (q.seen[r].first < q.seen[r].end)
            keys = (Range){smaller(keys.first, q.seen[r].first), larger(keys.end, q.seen[r].end)};
        const int64_t span = op->bias == NONE ? 0 : thread->tensors[op->bias].length;
        biases[r] = span ? (float *)data_of(thread, op->bias) + query_head * span + span / 2 - position : NULL;
        sinks[r] = op->sinks ? op->sinks + query_head : NULL;
        if (++member == group_size) member = 0, token++;
    }
    if (keys.first >= keys.end) keys = (Range){0, 0};
    const Range blocks = {keys.first / KEY_BLOCK * KEY_BLOCK, round_up(keys.end, KEY_BLOCK)};
    score_keys(&q, head, blocks, op->kv.bits);
    for (int r = 0; r < q.count; r++)
        q.totals[r] = exponentiate(op, head, q.scores[r], blocks, q.seen[r], holes, biases[r], sinks[r]);
    weigh_values(&q, head, keys, op->kv.bits);

    for (int r = 0; op->averages_unseen && r < q.count; r++)
        if (q.totals[r] == 0) {
            const Queries alone = {1, .scores = {q.scores[r]}, .results = {q.results[r]}, .totals = {mask->length}};
            for (int64_t k = 0; k < mask->length; k++) q.scores[r][k] = head.has_steps ? *steps_at(head.values, head, k) : 1;
            weigh_values(&alone, head, (Range){0, mask->length}, op->kv.bits);
        }
}

TARGET static void attention(const void *arguments, const Thread *thread) {
    const Attention *op = arguments;
    const Tensor *queries = thread->tensors + op->queries;
    const int64_t heads = op->kv.kv_heads, rows = queries->length * queries->width / op->kv.head_dim / heads;
    /* With more threads than KV heads, as in decode, the query heads of one group are divided among threads too. */
    const int64_t block = smaller(QUERY_BLOCK, ceil_div(rows, larger(1, thread->count / (queries->batch * heads))));
    const int64_t blocks = ceil_div(rows, block), tasks = queries->batch * heads * blocks;
    const int is_small = rows * thread->tensors[op->kv.mask].length < 4096; /* too small to pay for take_task */
    const Range mine = is_small ? share_of(thread, tasks) : (Range){take_task(thread), tasks};
    for (int64_t task = mine.first; task < mine.end; task = is_small ? task + 1 : take_task(thread)) {
        const int64_t first = (blocks - 1 - task % blocks) * block; /* under a causal mask, the longest first */
        attend(op, thread, task / blocks / heads, task / blocks % heads, (Range){first, smaller(first + block, rows)});
    }
}

#endif
