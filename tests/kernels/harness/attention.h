/* Attention through the KV cache, against doubles. The cache starts as NaNs, and is filled in two calls. Keys and
 * values lie on the cache's own grid, so that storing them loses nothing. */

typedef struct {
    int64_t batch, length, heads, kv_heads, head_dim;
    float *queries, *keys, *values; /* [batch, length, heads or kv_heads, head_dim] */
    int64_t *mask;                  /* [batch, length] or NULL */
    float *bias;                    /* [heads, 2 * length - 1] or NULL */
    Attention op;
} AttentionCase;

/* Tokens `first` to `end` of each sequence, in an array of their own. */
static void *copy_tokens(const AttentionCase *c, const void *all, int64_t token_bytes, int64_t first, int64_t end) {
    const int64_t bytes = (end - first) * token_bytes;
    ARRAY(char, copy, c->batch * bytes, ((const char *)all)[(i / bytes * c->length + first) * token_bytes + i % bytes]);
    return copy;
}

/* One query's result, when there are `keys` keys so far. */
static void attend_plainly(const AttentionCase *c, int64_t item, int64_t position, int64_t head, int64_t keys, double *y) {
    const float *query = c->queries + ((item * c->length + position) * c->heads + head) * c->head_dim;
    double total = c->op.sinks ? exp(c->op.sinks[head]) : 0;
    memset(y, 0, c->head_dim * sizeof *y);
    for (int averages = 0; averages <= (c->op.averages_unseen && !total); averages++)
        for (int64_t key = 0; key < keys; key++) {
            const int is_masked = c->mask && !c->mask[item * c->length + key];
            if (!averages && (is_masked || key < position - c->op.before || key > position + c->op.after)) continue;
            const int64_t at = ((item * c->length + key) * c->kv_heads + head / (c->heads / c->kv_heads)) * c->head_dim;
            double score = 0;
            for (int64_t d = 0; d < c->head_dim; d++) score += (double)c->op.scale * query[d] * c->keys[at + d];
            if (c->op.softcap) score = c->op.softcap * tanh(score / c->op.softcap);
            if (c->bias) score += c->bias[head * (2 * c->length - 1) + c->length - 1 + key - position];
            const double share = averages ? 1 : exp(score);
            for (int64_t d = 0; d < c->head_dim; d++) y[d] += share * c->values[at + d];
            total += share;
        }
    for (int64_t d = 0; total && d < c->head_dim; d++) y[d] /= total;
}

enum { QUERIES_SLOT, KEYS_SLOT, VALUES_SLOT, MASK_SLOT, CACHE_SLOT, BIAS_SLOT, ATTENDED_SLOT };

static void check_appending(int set, const AttentionCase *c, Tensor cache, int64_t first, int64_t end) {
    const int64_t count = end - first, width = c->heads * c->head_dim, key_width = c->kv_heads * c->head_dim;
    ARRAY(float, y, c->batch * count * width, NAN);
    ARRAY(double, expected, c->head_dim, 0);
    const Tensor tensors[] = {
        {copy_tokens(c, c->queries, 4 * width, first, end), c->batch, count, width},
        {copy_tokens(c, c->keys, 4 * key_width, first, end), c->batch, count, key_width},
        {copy_tokens(c, c->values, 4 * key_width, first, end), c->batch, count, key_width},
        {c->mask ? copy_tokens(c, c->mask, 8, 0, end) : NULL, c->batch, end, 1},
        cache,
        {c->bias, c->heads, 2 * c->length - 1, 1},
        {y, c->batch, count, width},
    };
    const StoreKV store = {.kv = c->op.kv, .keys = KEYS_SLOT, .values = VALUES_SLOT};
    EXPECT(!run_steps(set, (Step[]){{store_kv_op, 0, &store}, {attention_op, 1, &c->op}}, 2, tensors, COUNT(tensors), 0));
    for (int64_t i = 0; i < c->batch * count * c->heads; i++) {
        attend_plainly(c, i / c->heads / count, first + i / c->heads % count, i % c->heads, end, expected);
        for (int64_t d = 0; d < c->head_dim; d++) EXPECT(is_near(y[i * c->head_dim + d], expected[d], 1e-5));
    }
}

static void check_attention_case(int set, int64_t batch, int64_t length, int64_t head_dim) {
    const int64_t kv_heads = between(1, 2), heads = kv_heads * between(1, 3), layer = between(0, 1), everything = 1 << 30;
    const int64_t left_padding = rand() % 2 * between(0, length), right_padding = rand() % 2 * between(0, length / 2), has_holes = rand() % 2;
    ARRAY(float, queries, batch * length * heads * head_dim, within(2));
    const int bits = 8 << between(0, 2), limit = bits == 8 ? 127 : 32767;
#define ON_GRID ((i % head_dim ? between(-limit, limit) : limit) * (1 + i / head_dim % 3) / (2.0 * limit))
    ARRAY(float, keys, batch * length * kv_heads * head_dim, ON_GRID);
    ARRAY(float, values, batch * length * kv_heads * head_dim, ON_GRID);
    ARRAY(float, sinks, heads, within(3));
    ARRAY(int64_t, mask, batch * length, i < left_padding || i >= batch * length - right_padding ? 0 : !has_holes || rand() % 3);
    ARRAY(float, bias, heads * (2 * length - 1), within(2));
    AttentionCase c = {batch, length, heads, kv_heads, head_dim, queries, keys, values, rand() % 3 ? mask : NULL, rand() % 3 ? NULL : bias};
    c.op = (Attention){.kv = {.cache = CACHE_SLOT, .mask = MASK_SLOT, .layer = layer, .kv_heads = kv_heads, .head_dim = head_dim, .bits = bits},
                       .queries = QUERIES_SLOT, .y = ATTENDED_SLOT, .bias = c.bias ? BIAS_SLOT : NONE, .scale = 1 / sqrt(head_dim)};
    c.op.before = rand() % 2 ? everything : between(0, 40);
    c.op.after = rand() % 2 ? 0 : rand() % 2 ? everything : between(1, 40);
    c.op.averages_unseen = rand() % 2, c.op.softcap = rand() % 3 ? 0 : 2, c.op.sinks = rand() % 3 ? NULL : sinks;

    ARRAY(float, cache_data, (layer + 1) * 2 * batch * kv_heads * round_up(length, KEY_BLOCK) * ((bits < 32) + round_up(head_dim, KEY_BLOCK) * bits / 32), NAN);
    const Tensor cache = {cache_data, batch, length, 1};
    const int64_t past = rand() % 2 ? length - 1 : rand() % 2 * between(0, length - 1);
    if (past) check_appending(set, &c, cache, 0, past);
    check_appending(set, &c, cache, past, length);
}

static void check_attention(int set) {
    REPEAT(50, check_attention_case(set, between(1, 3), between(1, 36), between(1, 84)));
    REPEAT(6, check_attention_case(set, 1, between(65, 150), between(1, 20)));
}
