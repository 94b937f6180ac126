/* The ops that treat each token by itself: embedding lookups, elementwise arithmetic, norms and rotary positions. */
#ifndef HFQUANT_TOKENWISE_H
#define HFQUANT_TOKENWISE_H

/* Returns token t of an operand, which repeats if it is shorter, or NULL if the operand is left out. */
INLINE float *token_of(const Thread *thread, Slot slot, int64_t t) {
    if (slot == NONE) return NULL;
    const Tensor *tensor = thread->tensors + slot;
    return (float *)tensor->data + (t < tokens_in(tensor) ? t : t % tokens_in(tensor)) * tensor->width;
}

/* Returns token t's id. An id outside [0, limit) fails the run, and reads as zero. */
INLINE int64_t id_of(const Thread *thread, Slot slot, int64_t t, int64_t limit) {
    const Tensor *ids = thread->tensors + slot;
    const int64_t id = ((const int64_t *)ids->data)[t % tokens_in(ids)];
    if (id >= 0 && id < limit) return id;
    *thread->failed = 1;
    return 0;
}

/* Decodes one row of a rotated format to `weights`, which must have room for whole groups. */
INLINE void decode_rotated_row(const Matrix *w, int64_t row, int8_t *integers, float *weights) {
    unpack_row(w, row, integers);
    for (int64_t k = 0; k < w->columns; k += GROUP) {
        const int is_whole = k + GROUP <= w->columns;
        Floats v[GROUP_VECTORS];
        UNROLL for (int i = 0; i < GROUP_VECTORS; i++) v[i] = bytes_as_floats(integers + k + i * WIDTH);
        if (is_whole) hadamard(v);
        UNROLL for (int i = 0; i < GROUP_VECTORS; i++) {
            const int64_t at = smaller(k + i * WIDTH, w->columns), count = w->columns - at;
            const Floats scaled = v[i] * (is_whole ? 0.125f : 1) * w->scale[row];
            store(weights + k + i * WIDTH,
                  multiply_add(scaled, load_up_to(w->column_scale + at, count), load_up_to(w->offset + at, count)));
        }
    }
    for (int64_t j = row * w->outliers; j < (row + 1) * w->outliers; j++)
        weights[outlier_column(w, j)] += w->outlier_values[j];
}

/* Returns one row of any matrix, decoded to the thread's scratch. */
TARGET static const float *decoded_row(const Matrix *w, int64_t row, const Thread *thread) {
    float *weights = thread->scratch;
    if (is_rotated(w)) decode_rotated_row(w, row, (int8_t *)(weights + groups_in(w) * GROUP), weights);
    else decode_plain_row(w, row, weights);
    return weights;
}

TARGET static void lookup(const void *arguments, const Thread *thread) {
    const Lookup *op = arguments;
    const Matrix *w = op->w;
    const Range mine = share_of(thread, tokens_in(thread->tensors + op->y));
    for (int64_t t = mine.first; t < mine.end; t++) {
        const float *weights = decoded_row(w, id_of(thread, op->ids, t, w->rows), thread);
        const float *addend = token_of(thread, op->addend, t);
        float *y = token_of(thread, op->y, t);
        for (int64_t k = 0; k < w->columns; k++)
            y[k] = addend ? weights[k] * op->gain + addend[k] : weights[k] * op->gain;
    }
}

TARGET static void elementwise(const void *arguments, const Thread *thread) {
    const Elementwise op = *(const Elementwise *)arguments;
    const int64_t width = thread->tensors[op.y].width;
    const float gain = op.learned_gain ? op.gain * *op.learned_gain : op.gain;
    const Range mine = share_of(thread, tokens_in(thread->tensors + op.y));
    for (int64_t t = mine.first; t < mine.end; t++) {
        const float *x = token_of(thread, op.x, t), *residual = token_of(thread, op.epilogue.residual, t);
        const float *factor = token_of(thread, op.epilogue.factor, t);
        float *y = token_of(thread, op.y, t);
        for (int64_t k = 0; k < width; k += WIDTH) {
            Floats v = load_up_to(x + k, width - k) * gain;
            if (op.scale) v *= load_up_to(op.scale + k, width - k);
            if (op.bias) v += load_up_to(op.bias + k, width - k);
            if (residual) v += load_up_to(residual + k, width - k);
            v = activate(v, op.epilogue.activation);
            store_up_to(y + k, factor ? v * load_up_to(factor + k, width - k) : v, width - k);
        }
    }
}

/* The mean of (x - center), or of its squares. Four sums hide the latency of an addition. */
INLINE float mean_of(const float *x, int64_t count, float center, int squared) {
    Floats sums[4] = {0};
    int64_t k = 0;
    for (; k + 4 * WIDTH <= count; k += 4 * WIDTH)
        UNROLL for (int i = 0; i < 4; i++) {
            const Floats v = load(x + k + i * WIDTH) - center;
            sums[i] = squared ? multiply_add(v, v, sums[i]) : sums[i] + v;
        }
    for (; k < count; k += WIDTH) {
        const Floats centered = load_up_to(x + k, count - k) - center;
        const Floats v = choose(lane_numbers() < (int32_t)(count - k), centered, spread(0));
        sums[0] = squared ? multiply_add(v, v, sums[0]) : sums[0] + v;
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / count;
}

TARGET static void norm(const void *arguments, const Thread *thread) {
    const Norm op = *(const Norm *)arguments;
    const Tensor *input = thread->tensors + op.x;
    const float *residual = data_of(thread, op.residual);
    float *y = data_of(thread, op.y);
    const Range mine = share_of(thread, tokens_in(input) * input->width / op.columns);
    for (int64_t start = mine.first * op.columns; start < mine.end * op.columns; start += op.columns) {
        const float *x = (float *)input->data + start;
        const float center = op.centers ? mean_of(x, op.columns, 0, 0) : 0;
        const float gain = 1 / sqrtf(mean_of(x, op.columns, center, 1) + op.epsilon);
        for (int64_t k = 0; k < op.columns; k += WIDTH) {
            const int64_t count = op.columns - k;
            prefetch(x + k, op.columns * sizeof(float));
            Floats v = (load_up_to(x + k, count) - center) * gain;
            if (op.weight) v *= load_up_to(op.weight + k, count) + op.weight_offset;
            if (op.bias) v += load_up_to(op.bias + k, count);
            store_up_to(y + start + k, residual ? v + load_up_to(residual + start + k, count) : v, count);
        }
    }
}

TARGET static void take_tokens(const void *arguments, const Thread *thread) {
    const TakeTokens *op = arguments;
    const Tensor *x = thread->tensors + op->x, *y = thread->tensors + op->y;
    const Range mine = share_of(thread, tokens_in(y));
    for (int64_t t = mine.first; t < mine.end; t++) {
        const int64_t from = t / y->length * x->length + t % y->length + (op->from_end ? x->length - y->length : 0);
        memcpy(token_of(thread, op->y, t), token_of(thread, op->x, from), y->width * sizeof(float));
    }
}

TARGET static void take_columns(const void *arguments, const Thread *thread) {
    const TakeColumns *op = arguments;
    const Tensor *x = thread->tensors + op->x;
    const int64_t count = op->end - op->first;
    float *y = data_of(thread, op->y);
    const Range mine = share_of(thread, tokens_in(x) * x->width / op->columns);
    for (int64_t run = mine.first; run < mine.end; run++)
        memcpy(y + run * count, (float *)x->data + run * op->columns + op->first, count * sizeof(float));
}

TARGET static void angles(const void *arguments, const Thread *thread) {
    const Angles *op = arguments;
    const int64_t half = thread->tensors[op->y].width / 2, *positions = data_of(thread, op->positions);
    const Range mine = share_of(thread, tokens_in(thread->tensors + op->y));
    for (int64_t t = mine.first; t < mine.end; t++) {
        float *y = token_of(thread, op->y, t);
        for (int64_t i = 0; i < half; i++) {
            const int64_t position = positions[t * thread->tensors[op->positions].width + (op->axes ? op->axes[i] : 0)];
            const float angle = (float)position * op->frequencies[i];
            y[i] = cosf(angle) * op->gain, y[half + i] = sinf(angle) * op->gain;
        }
    }
}

TARGET static void rope(const void *arguments, const Thread *thread) {
    const Rope *op = arguments;
    const int64_t half = thread->tensors[op->angles].width / 2, width = thread->tensors[op->x].width;
    const int64_t head_dim = op->head_dim;
    const Range mine = share_of(thread, tokens_in(thread->tensors + op->x));
    for (int64_t t = mine.first; t < mine.end; t++) {
        const float *cosines = token_of(thread, op->angles, t);
        const float *x = token_of(thread, op->x, t);
        float *y = token_of(thread, op->y, t);
        for (int64_t head = 0; head < width; head += head_dim, x += head_dim, y += head_dim) {
            for (int64_t i = 0; i < half; i += WIDTH) {
                const Floats a = load_up_to(x + i, half - i), b = load_up_to(x + half + i, half - i);
                const Floats cosine = load_up_to(cosines + i, half - i);
                const Floats sine = load_up_to(cosines + half + i, half - i);
                store_up_to(y + i, a * cosine - b * sine, half - i);
                store_up_to(y + half + i, b * cosine + a * sine, half - i);
            }
            for (int64_t i = 2 * half; i < head_dim; i++) y[i] = x[i];
        }
    }
}

#endif
