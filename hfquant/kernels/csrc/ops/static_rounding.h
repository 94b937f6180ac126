/* Rounds activations for int8-static: clamp(round(x * input_gain) + input_zero, 0, 255).
 *
 * A token's bytes fill whole words. The spare bytes hold anything, since their weights are zeros. Where the dot product
 * takes two signed operands, every byte is stored 128 lower, and so is the zero. An instruction set defines:
 *
 *   as_input_bytes(a, b, c, d, zero)   the stored bytes, in order, of four vectors whose values are below 2^31
 */
#ifndef HFQUANT_STATIC_ROUNDING_H
#define HFQUANT_STATIC_ROUNDING_H

enum {
    LANES = 4 * WIDTH,             /* the floats whose bytes fill a vector */
    INPUT_DROP = 128 - WEIGHT_BIAS /* by how much a stored byte is lower than the format's */
};

/* Loads the first `count` of LANES floats, and zeros for the others. */
INLINE void load_lanes(const float *address, int64_t count, Floats v[4]) {
    UNROLL for (int j = 0; j < 4; j++)
        v[j] = j * WIDTH < count ? load_up_to(address + j * WIDTH, count - j * WIDTH) : spread(0);
}

INLINE void store_lanes(float *address, const Floats v[4], int64_t count) {
    UNROLL for (int j = 0; j < 4; j++)
        if (j * WIDTH < count) store_up_to(address + j * WIDTH, v[j], count - j * WIDTH);
}

INLINE void store_rounded(float *words, const Floats scaled[4], int zero, int64_t count) {
    store_up_to(words, (Floats)as_input_bytes(scaled[0], scaled[1], scaled[2], scaled[3], zero), ceil_div(count, 4));
}

/* Rounds one token, and returns whether it holds a NaN: nothing else makes the sum of its capped values NaN. */
INLINE int round_static_token(const Matrix *w, const float *x, int64_t width, float *words) {
    const int64_t channels = channels_of(w);
    Floats witness = spread(0), v[4], gain[4];
    for (int64_t first = 0; first < width; first += channels, words += words_per_tap(w))
        for (int64_t k = 0; k < channels; k += LANES) {
            load_lanes(x + first + k, channels - k, v), load_lanes(w->input_gain + k, channels - k, gain);
            UNROLL for (int j = 0; j < 4; j++) v[j] = minimum(spread(256), v[j] * gain[j]);
            witness += (v[0] + v[1]) + (v[2] + v[3]);
            store_rounded(words + k / 4, v, *w->input_zero, channels - k);
        }
    return isnan(sum_lanes(witness));
}

/* Returns a word for each of `count` pixels: the bytes of the four channels from `channel`, whose planes are `plane`
 * floats apart. Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
INLINE Floats round_four_planes(const Matrix *w, const float *x, int64_t plane, int64_t channel, int64_t channels,
                                int count, Floats *witness) {
    const int zero = *w->input_zero;
    Words words = {0};
    UNROLL for (int i = 0; i < 4; i++) {
        if (channel + i >= channels) break;
        prefetch(x + (channel + i) * plane, 128);
        const Floats v = load_up_to(x + (channel + i) * plane, count) * w->input_gain[channel + i];
        const Floats clamped = minimum(spread(255 - zero), maximum(spread(-zero), v));
        *witness += clamped;
        words |= (((Words)(clamped + 0x1.8p23f) + (zero - INPUT_DROP)) & 255) << 8 * i;
    }
    return (Floats)words;
}

/* Rounds this thread's share of NCHW images to NHWC bytes, and returns whether it holds a NaN. */
INLINE int round_planes(const Matrix *w, const Tensor *x, float *rounded, const Thread *thread) {
    const int64_t channels = x->width, words = words_per_tap(w), runs = ceil_div(x->length, WIDTH);
    const Range mine = share_in_order(thread, x->batch * runs);
    Floats witness = spread(0);
    for (int64_t image = mine.first / runs; image * runs < mine.end; image++)
        for (int64_t word = 0; word < words; word += WIDTH)
            for (int64_t run = larger(0, mine.first - image * runs); run < smaller(runs, mine.end - image * runs);
                 run++) {
                const int count = smaller(WIDTH, x->length - run * WIDTH);
                const float *from = (float *)x->data + image * channels * x->length + run * WIDTH;
                float *to = rounded + (image * x->length + run * WIDTH) * words + word;
                if (words == 1) {
                    store_up_to(to, round_four_planes(w, from, x->length, 0, channels, count, &witness), count);
                    continue;
                }
                Floats v[WIDTH];
                for (int i = 0; i < WIDTH; i++)
                    v[i] = round_four_planes(w, from, x->length, 4 * (word + i), channels, count, &witness);
                transpose(v);
                for (int i = 0; i < count; i++) store_up_to(to + i * words, v[i], words - word);
            }
    return isnan(sum_lanes(witness));
}

TARGET static void round_static(const void *arguments, const Thread *thread) {
    const StaticRounding *op = arguments;
    const Matrix w = *op->w;
    const Tensor *x = thread->tensors + op->x, *rounded = thread->tensors + op->rounded;
    if (op->layout == PLANES) {
        if (round_planes(&w, x, rounded->data, thread)) *thread->failed = 1;
        return;
    }
    const Range mine = op->layout == TOKENS ? share_of(thread, tokens_in(x)) : share_in_order(thread, tokens_in(x));
    for (int64_t t = mine.first; t < mine.end; t++) {
        float *words = (float *)rounded->data + t * rounded->width;
        const int has_nan = round_static_token(&w, (float *)x->data + t * x->width, x->width, words);
        if (op->layout == TOKENS) words[rounded->width - 1] = has_nan ? NAN : 0;
        else if (has_nan) *thread->failed = 1;
    }
}

#endif
