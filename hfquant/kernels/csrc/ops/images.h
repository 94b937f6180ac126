/* The ops on NHWC images other than convolution: patches (im2col), batch norm and pooling. */
#ifndef HFQUANT_IMAGES_H
#define HFQUANT_IMAGES_H

/* Returns this thread's share of `count` items. Its place is the same in every op, so its pixels stay in its cache. */
INLINE Range share_in_order(const Thread *thread, int64_t count) {
    return (Range){count * thread->index / thread->count, count * (thread->index + 1) / thread->count};
}

/* Walks over the outputs of a sliding window. */
typedef struct {
    int64_t height, width; /* of the input */
    int64_t downs, acrosses;
    int64_t image, down, across;
} Cursor;

INLINE Cursor cursor_at(const Sliding *sliding, const Thread *thread, int64_t pixel) {
    const Tensor *grid = thread->tensors + sliding->grid;
    const int64_t downs = outputs_of(sliding->down, grid->batch), acrosses = outputs_of(sliding->across, grid->length);
    const int64_t line = pixel / acrosses; /* counted through all the images */
    return (Cursor){grid->batch, grid->length, downs, acrosses, line / downs, line % downs, pixel % acrosses};
}

INLINE void advance(Cursor *at) {
    if (++at->across < at->acrosses) return;
    at->across = 0;
    if (++at->down == at->downs) at->down = 0, at->image++;
}

/* The number of the input pixel under tap (i, j) of the window, or -1 for padding. */
INLINE int64_t pixel_under(const Sliding *sliding, const Cursor *at, int64_t i, int64_t j) {
    const int64_t y = at->down * sliding->down.stride - sliding->down.padding + i * sliding->down.dilation;
    const int64_t x = at->across * sliding->across.stride - sliding->across.padding + j * sliding->across.dilation;
    return y < 0 || y >= at->height || x < 0 || x >= at->width ? -1 : (at->image * at->height + y) * at->width + x;
}

TARGET static void patches(const void *arguments, const Thread *thread) {
    const Patches op = *(const Patches *)arguments;
    const int64_t channels = thread->tensors[op.x].width, taps = op.sliding.down.kernel * op.sliding.across.kernel;
    const Range mine = share_in_order(thread, tokens_in(thread->tensors + op.y));
    const float *x = data_of(thread, op.x);
    Cursor at = cursor_at(&op.sliding, thread, mine.first);
    for (int64_t t = mine.first; t < mine.end; t++, advance(&at)) {
        float *y = (float *)data_of(thread, op.y) + t * taps * channels;
        for (int64_t i = 0, tap = 0; i < op.sliding.down.kernel; i++)
            for (int64_t j = 0; j < op.sliding.across.kernel; j++, tap++) {
                const int64_t pixel = pixel_under(&op.sliding, &at, i, j);
                if (op.taps_last) {
                    for (int64_t k = 0; k < channels; k++) y[k * taps + tap] = pixel < 0 ? 0 : x[pixel * channels + k];
                    continue;
                }
                for (int64_t k = 0; k < channels; k += WIDTH) {
                    const Floats v = pixel < 0 ? spread(0) : load_up_to(x + pixel * channels + k, channels - k);
                    store_up_to(y + tap * channels + k, v, channels - k);
                }
            }
    }
}

TARGET static void batch_norm(const void *arguments, const Thread *thread) {
    const BatchNorm op = *(const BatchNorm *)arguments;
    const int64_t channels = thread->tensors[op.x].width;
    float *scale = thread->scratch, *shift = scale + channels, *y = data_of(thread, op.y);
    for (int64_t k = 0; k < channels; k++) {
        scale[k] = op.weight[k] / sqrtf(op.variance[k] + op.epsilon);
        shift[k] = op.bias[k] - op.mean[k] * scale[k];
    }
    const float *x = data_of(thread, op.x), *residual = data_of(thread, op.residual);
    const Range mine = share_in_order(thread, tokens_in(thread->tensors + op.y));
    for (int64_t t = mine.first; t < mine.end; t++)
        for (int64_t k = 0, at = t * channels; k < channels; k += WIDTH, at += WIDTH) {
            const int64_t count = channels - k;
            Floats v = load_up_to(x + at, count);
            v = multiply_add(v, load_up_to(scale + k, count), load_up_to(shift + k, count));
            if (residual) v += load_up_to(residual + at, count);
            store_up_to(y + at, activate(v, op.activation), count);
        }
}

/* An instruction set defines larger_bytes(a, b), for the bytes that ops/static_rounding.h stores. */
TARGET static void max_pool(const void *arguments, const Thread *thread) {
    const MaxPool op = *(const MaxPool *)arguments;
    const Window down = op.sliding.down, across = op.sliding.across;
    const int64_t width = thread->tensors[op.x].width;
    const Range mine = share_in_order(thread, tokens_in(thread->tensors + op.y));
    Cursor at = cursor_at(&op.sliding, thread, mine.first);
    for (int64_t t = mine.first; t < mine.end; t++, advance(&at)) {
        const int64_t top = at.down * down.stride - down.padding, left = at.across * across.stride - across.padding;
        const int64_t lines = smaller(top + down.kernel, at.height) - larger(top, 0);
        const int64_t pixels = smaller(left + across.kernel, at.width) - larger(left, 0);
        const int64_t first_pixel = (at.image * at.height + larger(top, 0)) * at.width + larger(left, 0);
        const float *corner = (float *)data_of(thread, op.x) + first_pixel * width;
        for (int64_t k = 0; k < width; k += WIDTH) {
            Floats best = load_up_to(corner + k, width - k);
            for (int64_t i = 0; i < lines; i++)
                for (int64_t j = 0; j < pixels; j++) {
                    const Floats v = load_up_to(corner + (i * at.width + j) * width + k, width - k);
                    if (op.is_rounded) best = (Floats)larger_bytes((Words)best, (Words)v);
                    else best = choose(best != best, best, maximum(best, v)); /* a NaN stays */
                }
            store_up_to((float *)data_of(thread, op.y) + t * width + k, best, width - k);
        }
    }
}

TARGET static void average_pool(const void *arguments, const Thread *thread) {
    const AveragePool *op = arguments;
    const Tensor x = thread->tensors[op->x];
    const int64_t vectors = ceil_div(x.width, WIDTH);
    const Range mine = share_in_order(thread, x.batch * vectors);
    for (int64_t i = mine.first; i < mine.end; i++) {
        const int64_t image = i / vectors, k = i % vectors * WIDTH;
        Floats sum = spread(0);
        for (int64_t t = 0; t < x.length; t++)
            sum += load_up_to((float *)x.data + (image * x.length + t) * x.width + k, x.width - k);
        store_up_to((float *)data_of(thread, op->y) + image * x.width + k, sum / (float)x.length, x.width - k);
    }
}

#endif
