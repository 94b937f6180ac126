/* Attention in float32, and the KV cache.
 *
 * Keys lie in the lanes of a vector, at a lane that their position alone decides, and a key that a query cannot see
 * adds an exact zero. So a query's result does not depend on padding after it, nor on the queries beside it, and one
 * loop serves prefill and decode with the same bits.
 */
#ifndef HFQUANT_ATTENTION_H
#define HFQUANT_ATTENTION_H

enum { BLOCK_VECTORS = KEY_BLOCK / WIDTH };

typedef struct {
    float *keys, *values;
    int64_t head_dim, padded_dim;
    int64_t next; /* bytes to the next head */
} Head;

INLINE Head head_in_cache(const KVCacheLayer *kv, const Thread *thread, int64_t item, int64_t head) {
    const Tensor *cache = thread->tensors + kv->cache;
    const int64_t padded_dim = round_up(kv->head_dim, KEY_BLOCK);
    const int64_t size = round_up(cache->length, KEY_BLOCK) * padded_dim;
    const int64_t all_heads = cache->batch * kv->kv_heads;
    float *keys = (float *)cache->data + (2 * kv->layer * all_heads + item * kv->kv_heads + head) * size;
    return (Head){keys, keys + all_heads * size, kv->head_dim, padded_dim, size * sizeof(float)};
}

/* ---- Storing ---- */

/* Stores `count` tokens of one head at `position`, all within one block. `stride` leads from one token to the next. */
INLINE void store_block(Head head, int64_t position, int count, const float *keys, const float *values,
                        int64_t stride) {
    const int lane = position % KEY_BLOCK;
    float *block = head.keys + (position - lane) * head.padded_dim;
    for (int t = 0; t < count; t++)
        for (int64_t d = 0; d < head.padded_dim; d += WIDTH) {
            const Floats v = d < head.head_dim ? load_up_to(values + t * stride + d, head.head_dim - d) : spread(0);
            store(head.values + (position + t) * head.padded_dim + d, v);
            /* The next task is usually the next head. */
            prefetch_to_write(head.values + (position + t) * head.padded_dim + d, head.next);
            prefetch_to_write(block + t * head.padded_dim + d, head.next);
            prefetch(values + t * stride + d, head.head_dim * sizeof(float));
            prefetch(keys + t * stride + d, head.head_dim * sizeof(float));
        }
    if (lane) { /* the block holds earlier keys */
        for (int t = 0; t < count; t++)
            for (int64_t d = 0; d < head.head_dim; d++) block[d * KEY_BLOCK + lane + t] = keys[t * stride + d];
        return;
    }
    for (int first = 0; first < KEY_BLOCK; first += WIDTH)
        for (int64_t d = 0; d < head.head_dim; d += WIDTH) {
            Floats v[WIDTH];
            UNROLL for (int t = 0; t < WIDTH; t++)
                v[t] = first + t < count ? load_up_to(keys + (first + t) * stride + d, head.head_dim - d) : spread(0);
            transpose(v);
            UNROLL for (int i = 0; i < WIDTH; i++) store(block + (d + i) * KEY_BLOCK + first, v[i]);
        }
}

TARGET static void store_kv(const void *arguments, const Thread *thread) {
    const StoreKV *op = arguments;
    const Tensor *keys = thread->tensors + op->keys;
    const int64_t end = thread->tensors[op->kv.mask].length, past = end - keys->length, heads = op->kv.kv_heads;
    const int64_t blocks = ceil_div(end, KEY_BLOCK) - past / KEY_BLOCK;
    const Range mine = share_of(thread, keys->batch * blocks * heads);
    for (int64_t task = mine.first; task < mine.end; task++) {
        const int64_t item = task / heads / blocks, head = task % heads;
        const int64_t block = past / KEY_BLOCK + task / heads % blocks;
        const int64_t first = larger(past, block * KEY_BLOCK), count = smaller(end, (block + 1) * KEY_BLOCK) - first;
        const int64_t at = (item * keys->length + first - past) * keys->width + head * op->kv.head_dim;
        store_block(head_in_cache(&op->kv, thread, item, head), first, count, (float *)keys->data + at,
                    (float *)data_of(thread, op->values) + at, keys->width);
    }
}

/* ---- Attending ---- */

/* Up to QUERY_BLOCK queries that share one KV head, ordered by position and then by query head. */
typedef struct {
    int count;
    const float *queries[QUERY_BLOCK];
    float *scores[QUERY_BLOCK]; /* by key; then their exponentials */
    float *results[QUERY_BLOCK];
    float totals[QUERY_BLOCK];
    Range seen[QUERY_BLOCK];
} Queries;

INLINE void score_tile(int rows, int vectors, const Queries *q, int first, Head head, int64_t key) {
    int64_t places[FLOAT_VECTORS];
    Floats sums[FLOAT_ROWS][FLOAT_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++)
        places[j] = j / BLOCK_VECTORS * KEY_BLOCK * head.padded_dim + j % BLOCK_VECTORS * WIDTH;
    multiply_floats(rows, vectors, q->queries + first, head.keys + key * head.padded_dim, KEY_BLOCK, places,
                    head.head_dim, sums);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < vectors; j++) store(q->scores[first + r] + key + j * WIDTH, sums[r][j]);
}

/* Computes queries @ keys.T, with each span of keys kept in L1 for all queries. `keys` covers whole blocks. */
TARGET static void score(const Queries *q, Head head, Range keys) {
    for (int64_t key = keys.first, span; key < keys.end; key += span) {
        span = keys.end - key >= FLOAT_VECTORS * WIDTH ? FLOAT_VECTORS * WIDTH : KEY_BLOCK;
        for (int first = 0; first < q->count; first += FLOAT_ROWS) {
#define SCORE_SPAN(n) score_tile(n, FLOAT_VECTORS, q, first, head, key)
#define SCORE_BLOCK(n) score_tile(n, BLOCK_VECTORS, q, first, head, key)
            if (span > KEY_BLOCK) WITH_CONSTANT_UP_TO_6(q->count - first, SCORE_SPAN)
            else WITH_CONSTANT_UP_TO_6(q->count - first, SCORE_BLOCK)
        }
    }
}

/* Turns one query's scores, over all of `keys`, into exponentials, and returns their sum. `holes` is the mask if it
 * hides keys between the first and the last that it shows, and `bias` is indexed by key. */
INLINE float exponentiate(const Attention *op, float *scores, Range keys, Range seen, const int64_t *holes,
                          const float *bias) {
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
        store(scores + k, v), totals += v;
    }
    return sum_lanes(totals);
}

INLINE void mix_tile(int rows, int vectors, const Queries *q, int first, Head head, Range keys, int64_t d) {
    const int64_t places[] = {0, WIDTH, 2 * WIDTH, 3 * WIDTH};
    const float *weights[FLOAT_ROWS];
    Floats sums[FLOAT_ROWS][FLOAT_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) weights[r] = q->scores[first + r] + keys.first;
    multiply_floats(rows, vectors, weights, head.values + keys.first * head.padded_dim + d, head.padded_dim, places,
                    keys.end - keys.first, sums);
    UNROLL for (int r = 0; r < rows; r++) {
        const float gain = q->totals[first + r] == 0 ? 0 : 1 / q->totals[first + r];
        UNROLL for (int j = 0; j < vectors; j++)
            if (d + j * WIDTH < head.head_dim)
                store_up_to(q->results[first + r] + d + j * WIDTH, sums[r][j] * gain, head.head_dim - d - j * WIDTH);
    }
}

TARGET static void mix_values(const Queries *q, Head head, Range keys) {
    for (int first = 0; first < q->count; first += FLOAT_ROWS)
        for (int64_t d = 0, span; d < head.head_dim; d += span) {
            const int64_t left = head.padded_dim - d;
            span = left >= FLOAT_VECTORS * WIDTH ? FLOAT_VECTORS * WIDTH : left >= 2 * WIDTH ? 2 * WIDTH : WIDTH;
#define MIX_WIDE(n) mix_tile(n, FLOAT_VECTORS, q, first, head, keys, d)
#define MIX_TWO(n) mix_tile(n, 2, q, first, head, keys, d)
#define MIX_ONE(n) mix_tile(n, 1, q, first, head, keys, d)
            if (span > 2 * WIDTH) WITH_CONSTANT_UP_TO_6(q->count - first, MIX_WIDE)
            else if (span > WIDTH) WITH_CONSTANT_UP_TO_6(q->count - first, MIX_TWO)
            else WITH_CONSTANT_UP_TO_6(q->count - first, MIX_ONE)
        }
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
    const float *biases[QUERY_BLOCK];
    Range keys = {mask->length, 0}; /* the keys that any of the queries sees */
    q.count = rows.end - rows.first;
    for (int r = 0, token = rows.first / group_size, member = rows.first % group_size; r < q.count; r++) {
        const int64_t query_head = kv_head * group_size + member, position = mask->length - queries->length + token;
        const int64_t at = (item * queries->length + token) * queries->width + query_head * head.head_dim;
        q.queries[r] = (float *)queries->data + at, q.results[r] = (float *)data_of(thread, op->y) + at;
        q.scores[r] = (float *)thread->scratch + r * round_up(mask->length, KEY_BLOCK);
        q.seen[r] = (Range){larger(shown.first, position - op->before), smaller(shown.end, position + op->after + 1)};
        if (q.seen[r].first < q.seen[r].end)
            keys = (Range){smaller(keys.first, q.seen[r].first), larger(keys.end, q.seen[r].end)};
        const int64_t span = op->bias == NONE ? 0 : thread->tensors[op->bias].length;
        biases[r] = span ? (float *)data_of(thread, op->bias) + query_head * span + span / 2 - position : NULL;
        if (++member == group_size) member = 0, token++;
    }
    if (keys.first >= keys.end) keys = (Range){0, 0};
    const Range blocks = {keys.first / KEY_BLOCK * KEY_BLOCK, round_up(keys.end, KEY_BLOCK)};
    score(&q, head, blocks);
    for (int r = 0; r < q.count; r++) q.totals[r] = exponentiate(op, q.scores[r], blocks, q.seen[r], holes, biases[r]);
    mix_values(&q, head, keys);

    for (int r = 0; op->averages_unseen && r < q.count; r++)
        if (q.totals[r] == 0) {
            const Queries alone = {1, .scores = {q.scores[r]}, .results = {q.results[r]}, .totals = {mask->length}};
            for (int64_t k = 0; k < mask->length; k++) q.scores[r][k] = 1;
            mix_values(&alone, head, (Range){0, mask->length});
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
