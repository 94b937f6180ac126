/* Writes keys and values to the KV cache, whose layout ops.h gives.
 *
 * At 16 and 8 bits, each head of each key and value is rounded to integers, with a step of its own. Sixteen bits are
 * then finer than float16 for the large channels that decide a score, and have float32's range.
 */
#ifndef HFQUANT_KV_CACHE_H
#define HFQUANT_KV_CACHE_H

/* One KV head of one sequence: its blocks of keys, and its blocks of values. */
typedef struct {
    char *keys, *values;
    int64_t head_dim, padded_dim, block_bytes;
    int64_t next; /* bytes to the next head */
    int has_steps;
} Head;

/* Returns where a block's numbers start. */
INLINE int step_bytes(int bits) { return bits == 32 ? 0 : KEY_BLOCK * sizeof(float); }

#define WITH_CONSTANT_KV_BITS(bits, call) ((bits) == 16 ? call(16) : (bits) == 8 ? call(8) : call(32))

INLINE Head head_in_cache(const KVCacheLayer *kv, const Thread *thread, int64_t item, int64_t head) {
    const Tensor *cache = thread->tensors + kv->cache;
    const int64_t padded_dim = round_up(kv->head_dim, KEY_BLOCK), all_heads = cache->batch * kv->kv_heads;
    const int64_t block_bytes = step_bytes(kv->bits) + KEY_BLOCK * padded_dim * kv->bits / 8;
    const int64_t size = ceil_div(cache->length, KEY_BLOCK) * block_bytes;
    char *keys = (char *)cache->data + (2 * kv->layer * all_heads + item * kv->kv_heads + head) * size;
    return (Head){keys, keys + all_heads * size, kv->head_dim, padded_dim, block_bytes, size, kv->bits < 32};
}

/* Returns the step that takes x's peak to the largest integer, or NaN if x is not finite. It is rounded to 20 bits, so
 * that x decoded and stored again, as when a cache is copied, gets the same step and the same integers. */
INLINE float step_for(const float *x, int64_t count, int bits) {
    Floats peaks = spread(1e-30f), faults = spread(0);
    for (int64_t d = 0; d < count; d += WIDTH) {
        const Floats v = load_up_to(x + d, count - d);
        peaks = maximum(magnitude(v), peaks), faults = multiply_add(v, spread(0), faults);
    }
    const Floats step = spread(max_lanes(peaks) / ((1 << (bits - 1)) - 1));
    return ((Floats)(((Words)step + 8) & ~15u))[0] + sum_lanes(faults);
}

/* Stores x's step in a lane of its block, and returns the gain that takes x to its numbers. */
INLINE float store_step(char *block, int lane, const float *x, int64_t count, int bits) {
    return bits == 32 ? 1 : 1 / (((float *)block)[lane] = step_for(x, count, bits));
}

/* Tokens that go to one block of one head. */
typedef struct {
    const float *x;
    int64_t stride; /* floats from one token to the next */
    int lane, count;
} Arrivals;

INLINE void store_values(Head head, char *block, Arrivals in, int bits) {
    if (!in.lane) memset(block, 0, step_bytes(bits));
    for (int t = 0; t < in.count; t++, in.x += in.stride) {
        const float gain = store_step(block, in.lane + t, in.x, head.head_dim, bits);
        for (int64_t d = 0; d < head.padded_dim; d += WIDTH) {
            char *place = block + step_bytes(bits) + ((in.lane + t) * head.padded_dim + d) * bits / 8;
            store_numbers(place, d < head.head_dim ? load_up_to(in.x + d, head.head_dim - d) * gain : spread(0), bits);
            /* The next task is usually the next head. */
            prefetch_to_write(place, head.next), prefetch(in.x + d, head.head_dim * sizeof(float));
        }
    }
}

INLINE void store_keys(Head head, char *block, Arrivals in, int bits) {
    const int size = bits / 8;
    float gains[KEY_BLOCK];
    if (!in.lane) memset(block, 0, step_bytes(bits));
    for (int t = 0; t < in.count; t++)
        gains[t] = store_step(block, in.lane + t, in.x + t * in.stride, head.head_dim, bits);
    for (int64_t d = 0; d < head.head_dim; d += WIDTH) {
        char *rows = block + step_bytes(bits) + d * KEY_BLOCK * size;
        if (in.lane) { /* the block holds earlier keys */
            for (int t = 0; t < in.count; t++) {
                char numbers[sizeof(Floats)];
                store_numbers(numbers, load_up_to(in.x + t * in.stride + d, head.head_dim - d) * gains[t], bits);
                for (int i = 0; i < WIDTH; i++)
                    memcpy(rows + (i * KEY_BLOCK + in.lane + t) * size, numbers + i * size, size);
            }
            continue;
        }
        for (int first = 0; first < KEY_BLOCK; first += WIDTH) {
            Floats v[WIDTH];
            UNROLL for (int i = 0, t = first; i < WIDTH; i++, t++) {
                v[i] = t < in.count ? load_up_to(in.x + t * in.stride + d, head.head_dim - d) * gains[t] : spread(0);
                prefetch(in.x, (t * in.stride + d + head.head_dim) * sizeof(float));
            }
            transpose(v);
            UNROLL for (int i = 0; i < WIDTH; i++) {
                store_numbers(rows + (i * KEY_BLOCK + first) * size, v[i], bits);
                prefetch_to_write(rows + (i * KEY_BLOCK + first) * size, head.next);
            }
        }
    }
}

TARGET static void store_kv(const void *arguments, const Thread *thread) {
    const StoreKV *op = arguments;
    const Tensor *keys = thread->tensors + op->keys;
    const int64_t end = thread->tensors[op->kv.mask].length, past = end - keys->length, heads = op->kv.kv_heads;
    const int64_t blocks = ceil_div(end, KEY_BLOCK) - past / KEY_BLOCK;
    const Range mine = share_of(thread, keys->batch * blocks * heads);
    for (int64_t task = mine.first; task < mine.end; task++) {
        const int64_t item = task / heads / blocks, block = past / KEY_BLOCK + task / heads % blocks;
        const int64_t first = larger(past, block * KEY_BLOCK), count = smaller(end, (block + 1) * KEY_BLOCK) - first;
        const int64_t at = (item * keys->length + first - past) * keys->width + task % heads * op->kv.head_dim;
        const Head head = head_in_cache(&op->kv, thread, item, task % heads);
        const Arrivals new_keys = {(float *)keys->data + at, keys->width, first % KEY_BLOCK, count};
        const Arrivals new_values = {(float *)data_of(thread, op->values) + at, keys->width, first % KEY_BLOCK, count};
        char *key_block = head.keys + block * head.block_bytes, *value_block = head.values + block * head.block_bytes;
#define STORE_BOTH(bits) (store_keys(head, key_block, new_keys, bits), store_values(head, value_block, new_values, bits))
        WITH_CONSTANT_KV_BITS(op->kv.bits, STORE_BOTH);
    }
}

#endif
