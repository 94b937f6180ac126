/* A mixture of experts: routing, the experts' products, and the weighted sum of their outputs.
 *
 * A product groups its tokens by expert, so that an expert's weights are read once for all its tokens. Each group goes
 * through the dense layers' own ops, on one thread, and so gets the same bits whichever other tokens chose that expert.
 */
#ifndef HFQUANT_EXPERTS_H
#define HFQUANT_EXPERTS_H

/* Puts the indices of the top_k logits in `chosen`, largest first. Of equal logits, the earlier one wins. */
static inline void choose_top(const float *logits, int64_t experts, int64_t top_k, int64_t *chosen) {
    for (int64_t expert = 0; expert < experts; expert++) {
        int64_t place = smaller(expert, top_k);
        for (; place && logits[expert] > logits[chosen[place - 1]]; place--)
            if (place < top_k) chosen[place] = chosen[place - 1];
        if (place < top_k) chosen[place] = expert;
    }
}

TARGET static void route(const void *arguments, const Thread *thread) {
    const Route *op = arguments;
    const int64_t experts = thread->tensors[op->logits].width;
    const Range mine = share_of(thread, tokens_in(thread->tensors + op->logits));
    for (int64_t t = mine.first; t < mine.end; t++) {
        const float *logits = token_of(thread, op->logits, t);
        int64_t *chosen = (int64_t *)data_of(thread, op->chosen) + t * op->top_k;
        float *weights = token_of(thread, op->weights, t), total = 0;
        choose_top(logits, experts, op->top_k, chosen);
        for (int64_t j = 0; j < op->top_k; j++) weights[j] = expf(logits[chosen[j]] - logits[chosen[0]]);
        for (int64_t j = 0; j < (op->renormalizes ? op->top_k : experts); j++)
            total += op->renormalizes ? weights[j] : expf(logits[j] - logits[chosen[0]]);
        for (int64_t j = 0; j < op->top_k; j++) weights[j] = weights[j] / total * (op->scales ? op->scales[chosen[j]] : 1);
    }
}

/* Counting sort. Expert e's choices are then order[starts[e]] up to order[starts[e + 1]], and the invalid ones last. */
static inline void sort_by_expert(const int64_t *chosen, int64_t count, int64_t experts, int64_t *starts,
                                  int64_t *order) {
#define BUCKET(i) (chosen[i] >= 0 && chosen[i] < experts ? chosen[i] : experts)
    memset(starts, 0, (experts + 2) * sizeof *starts);
    for (int64_t i = 0; i < count; i++) starts[BUCKET(i)]++;
    for (int64_t e = 0; e <= experts; e++) starts[e + 1] += starts[e];
    for (int64_t i = count - 1; i >= 0; i--) order[--starts[BUCKET(i)]] = i;
}

/* Returns `count` rows of one expert, from `row`, as a matrix. */
static inline Matrix expert_rows(const RoutedProduct *op, int64_t expert, int64_t row, int64_t count) {
    const int64_t first = expert * (op->w->rows / op->experts) + row;
    Matrix w = *op->w;
    w.rows = count;
    w.codes += w.format == TRANSPOSED_FLOAT32 ? expert * w.columns * w.row_bytes + row * sizeof(float)
                                              : first * w.row_bytes;
    if (w.scale) w.scale += w.format == UNIFORM_INT4 ? first * ceil_div(w.columns, w.group) : first;
    if (w.bias) w.bias += first;
    if (w.choices) w.choices += first * groups_in(&w);
    if (w.outliers) w.outlier_columns += first * w.outliers, w.outlier_values += first * w.outliers;
    return w;
}

/* Runs an op on this thread alone, over tensors in its scratch. */
INLINE void run_alone(Op *op, const void *arguments, const Tensor *tensors, const Thread *thread) {
    atomic_int_least64_t next_task = 0;
    Thread alone = *thread;
    alone.tensors = tensors, alone.index = 0, alone.count = 1, alone.next_task = &next_task;
    op(arguments, &alone);
}

/* Computes `count` hidden values from twice as many that alternate between gate and up. */
INLINE void clamped_swiglu(const RoutedProduct *op, const float *pairs, float *y, int64_t count) {
    for (int64_t k = 0; k < count; k += WIDTH) {
        const Words evens = (Words)((lane_numbers() < (int32_t)(count - k)) & lane_numbers() * 2);
        const Floats gate = minimum(spread(op->limit), gather(pairs + 2 * k, evens));
        const Floats up = maximum(spread(-op->limit), minimum(spread(op->limit), gather(pairs + 2 * k + 1, evens)));
        store_up_to(y + k, times_sigmoid(gate, gate * op->alpha) * (up + 1), count - k);
    }
}

/* Computes a range of one expert's outputs, for up to EXPERT_TOKENS of the choices. */
TARGET static void run_expert(const RoutedProduct *op, const Thread *thread, const RoutedScratch *at, int64_t expert,
                              const int64_t *choices, int64_t tokens, Range outputs) {
    enum { X, ROUNDED, Y, GATE };
    const Tensor *x = thread->tensors + op->x, *y = thread->tensors + op->y;
    const int64_t columns = op->w->columns, width = y->width / op->top_k, sharing = x->width == columns ? op->top_k : 1;
    const int rows_per_output = op->gating == CLAMPED_SWIGLU ? 2 : 1;
    char *scratch = thread->scratch;
    float *inputs = (float *)(scratch + at->x), *results = (float *)(scratch + at->y);
    const Tensor tensors[] = {{inputs, 1, tokens, columns}, {scratch + at->rounded}, {results},
                              {results + tokens * EXPERT_ROWS}};
    for (int64_t t = 0; t < tokens; t++)
        memcpy(inputs + t * columns, (float *)x->data + choices[t] / sharing * columns, columns * sizeof(float));
    if (is_rotated(op->w)) run_alone(round_tokens, &(Rounding){op->w, X, ROUNDED}, tensors, thread);

    Op *multiply = is_rotated(op->w) ? rotated_product : float_product;
    for (int64_t first = outputs.first, count; first < outputs.end; first += count) {
        count = smaller(outputs.end - first, EXPERT_ROWS / rows_per_output);
        const Matrix w = expert_rows(op, expert, first * rows_per_output, count * rows_per_output);
        if (op->gating == GATE_THEN_UP) {
            const Matrix up = expert_rows(op, expert, width + first, count);
            run_alone(multiply, &(Product){&w, &up, X, ROUNDED, GATE, {op->activation, NONE, NONE}}, tensors, thread);
            run_alone(multiply, &(Product){&up, NULL, X, ROUNDED, Y, {IDENTITY, NONE, GATE}}, tensors, thread);
        } else {
            run_alone(multiply, &(Product){&w, NULL, X, ROUNDED, Y, {op->activation, NONE, NONE}}, tensors, thread);
        }
        for (int64_t t = 0; t < tokens; t++) {
            float *place = (float *)y->data + choices[t] * width + first;
            if (op->gating == CLAMPED_SWIGLU) clamped_swiglu(op, results + t * w.rows, place, count);
            else memcpy(place, results + t * count, count * sizeof(float));
        }
    }
}

/* A task is some tokens of one expert. With few of those, as in decode, each expert's outputs are divided too. */
TARGET static void routed_product(const void *arguments, const Thread *thread) {
    const RoutedProduct *op = arguments;
    const Tensor *y = thread->tensors + op->y;
    const int64_t choices = tokens_in(y) * op->top_k, width = y->width / op->top_k;
    const RoutedScratch at = routed_scratch(op, choices);
    int64_t *starts = (int64_t *)((char *)thread->scratch + at.starts), blocks = 0;
    int64_t *order = (int64_t *)((char *)thread->scratch + at.order);
    sort_by_expert(data_of(thread, op->chosen), choices, op->experts, starts, order); /* each thread for itself */
    for (int64_t i = starts[op->experts]; thread->index == 0 && i < choices; i++)
        memset((float *)y->data + order[i] * width, 0, width * sizeof(float));

    for (int64_t e = 0; e < op->experts; e++) blocks += ceil_div(starts[e + 1] - starts[e], EXPERT_TOKENS);
    const int64_t span = round_up(ceil_div(width, ceil_div(4 * thread->count, larger(1, blocks))), STRIP);
    int64_t task = 0, mine = take_task(thread);
    for (int64_t e = 0; e < op->experts; e++) {
        const int64_t tokens = starts[e + 1] - starts[e];
        const int64_t block = tokens ? round_up(ceil_div(tokens, ceil_div(tokens, EXPERT_TOKENS)), PANEL) : 0;
        for (int64_t t = 0; t < tokens; t += block)
            for (int64_t first = 0; first < width; first += span) {
                if (task++ != mine) continue;
                const Range outputs = {first, smaller(first + span, width)};
                run_expert(op, thread, &at, e, order + starts[e] + t, smaller(block, tokens - t), outputs);
                mine = take_task(thread);
            }
    }
}

TARGET static void mix_experts(const void *arguments, const Thread *thread) {
    const MixExperts *op = arguments;
    const int64_t width = thread->tensors[op->y].width, top_k = thread->tensors[op->weights].width;
    const Range mine = share_of(thread, tokens_in(thread->tensors + op->y));
    for (int64_t t = mine.first; t < mine.end; t++) {
        const float *outputs = token_of(thread, op->outputs, t), *weights = token_of(thread, op->weights, t);
        const float *shared = token_of(thread, op->shared, t), *gate = token_of(thread, op->shared_gate, t);
        const Floats share = gate ? times_sigmoid(spread(1), spread(*gate)) : spread(1);
        float *y = token_of(thread, op->y, t);
        for (int64_t k = 0; k < width; k += WIDTH) {
            Floats sum = shared ? load_up_to(shared + k, width - k) * share : spread(0);
            for (int64_t j = 0; j < top_k; j++)
                sum = multiply_add(load_up_to(outputs + j * width + k, width - k), spread(weights[j]), sum);
            store_up_to(y + k, sum, width - k);
        }
    }
}

#endif
