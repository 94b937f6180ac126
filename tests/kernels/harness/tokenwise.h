/* Lookups with an addend, elementwise arithmetic, norms, taking tokens and rotary positions, against doubles. */

static double activated(double x, int activation) {
    switch (activation) {
    case RELU: return fmax(0, x);
    case GELU: return x * erfc(-x / sqrt(2)) / 2;
    case GELU_TANH: return x * (1 + tanh(sqrt(2 / acos(-1)) * (x + 0.044715 * x * x * x))) / 2;
    case SILU: return x / (1 + exp(-x));
    case TANH: return tanh(x);
    case SIGMOID: return 1 / (1 + exp(-x));
    default: return x;
    }
}

/* One sequence of ids serves the whole batch. */
static void check_lookup(int set, int64_t batch, int64_t length, int64_t width) {
    enum { IDS, ADDEND, Y };
    const int64_t rows = between(1, 9), count = batch * length * width;
    ARRAY(float, table, rows * width, between(-99, 99));
    ARRAY(int64_t, ids, length, between(0, rows - 1));
    ARRAY(float, addend, count, between(-9, 9));
    ARRAY(float, y, count, NAN);
    const Matrix w = {.format = FLOAT32, .rows = rows, .columns = width, .row_bytes = 4 * width, .codes = (uint8_t *)table};
    const Tensor tensors[] = {{ids, 1, length, 1}, {addend, batch, length, width}, {y, batch, length, width}};
    const Lookup op = {.w = &w, .ids = IDS, .addend = ADDEND, .y = Y, .gain = 3};
    EXPECT(!run_op(set, lookup_op, &op, tensors, COUNT(tensors)));
    for (int64_t i = 0; i < count; i++) EXPECT(y[i] == 3 * table[ids[i / width % length] * width + i % width] + addend[i]);
    ids[between(0, length - 1)] = rand() % 2 ? INT64_MIN : (int64_t)1 << 32;
    EXPECT(run_op(set, lookup_op, &op, tensors, COUNT(tensors)) == BAD_INPUT);
}

/* The inputs are eighths, so that only the activation is inexact. One sequence of residuals serves the whole batch. */
static void check_elementwise(int set, int64_t batch, int64_t length, int64_t width, int activation) {
    enum { X, RESIDUAL, FACTOR, Y };
    const int64_t count = batch * length * width;
    ARRAY(float, x, count, between(-40, 40) / 8.f);
    ARRAY(float, scale, width, between(-2, 2));
    ARRAY(float, bias, width, between(-9, 9) / 8.f);
    ARRAY(float, residual, length * width, between(-9, 9) / 8.f);
    ARRAY(float, factor, count, rand() % 2 ? -1 : 0.5);
    ARRAY(float, y, count, NAN);
    const Tensor tensors[] = {{x, batch, length, width}, {residual, 1, length, width}, {factor, batch, length, width}, {y, batch, length, width}};
    const Elementwise op = {.scale = scale, .bias = bias, .x = X, .y = Y, .epilogue = {activation, RESIDUAL, FACTOR}, .gain = 4,
                            .learned_gain = &(float){0.5}};
    EXPECT(!run_op(set, elementwise_op, &op, tensors, COUNT(tensors)));
    for (int64_t i = 0; i < count; i++) {
        const double sum = 2 * x[i] * scale[i % width] + bias[i % width] + residual[i % (length * width)];
        EXPECT(is_near(y[i], activated(sum, activation) * factor[i], 1e-6));
    }
}

static void check_norm(int set, int64_t tokens, int64_t heads, int64_t columns) {
    enum { X, RESIDUAL, Y };
    const int64_t width = heads * columns, centers = rand() % 2, weight_offset = rand() % 2;
    ARRAY(float, x, tokens * width, 1 + within(3));
    ARRAY(float, weight, columns, within(1));
    ARRAY(float, bias, columns, within(1));
    ARRAY(float, residual, tokens * width, within(1));
    ARRAY(float, y, tokens * width, NAN);
    const Tensor tensors[] = {{x, 1, tokens, width}, {residual, 1, tokens, width}, {y, 1, tokens, width}};
    const Norm op = {.weight = weight, .bias = bias, .x = X, .residual = RESIDUAL, .y = Y, .columns = columns,
                     .centers = centers, .epsilon = 0.25, .weight_offset = weight_offset};
    EXPECT(!run_op(set, norm_op, &op, tensors, COUNT(tensors)));
    for (int64_t start = 0; start < tokens * width; start += columns) {
        double mean = 0, variance = 0;
        for (int64_t k = 0; centers && k < columns; k++) mean += (double)x[start + k] / columns;
        for (int64_t k = 0; k < columns; k++) variance += pow(x[start + k] - mean, 2) / columns;
        for (int64_t k = 0; k < columns; k++) {
            const double normalised = (x[start + k] - mean) / sqrt(variance + 0.25);
            EXPECT(is_near(y[start + k], normalised * (weight[k] + weight_offset) + bias[k] + residual[start + k], 1e-5));
        }
    }
}

static void check_take_tokens(int set, int64_t batch, int64_t length, int64_t width) {
    const int64_t kept = between(1, length), from_end = rand() % 2;
    ARRAY(float, x, batch * length * width, i);
    ARRAY(float, y, batch * kept * width, NAN);
    const Tensor tensors[] = {{x, batch, length, width}, {y, batch, kept, width}};
    EXPECT(!run_op(set, take_tokens_op, &(TakeTokens){.x = 0, .y = 1, .from_end = from_end}, tensors, COUNT(tensors)));
    for (int64_t i = 0; i < batch * kept * width; i++)
        EXPECT(y[i] == (i / width / kept * length + from_end * (length - kept)) * width + i % (kept * width));
}

static void check_take_columns(int set, int64_t tokens, int64_t runs, int64_t columns) {
    const int64_t first = between(0, columns - 1), count = between(1, columns - first);
    ARRAY(float, x, tokens * runs * columns, i);
    ARRAY(float, y, tokens * runs * count, NAN);
    const Tensor tensors[] = {{x, 1, tokens, runs * columns}, {y, 1, tokens, runs * count}};
    EXPECT(!run_op(set, take_columns_op, &(TakeColumns){0, 1, columns, first, first + count}, tensors, COUNT(tensors)));
    for (int64_t i = 0; i < tokens * runs * count; i++) EXPECT(y[i] == i / count * columns + first + i % count);
}

static void check_rope(int set, int64_t batch, int64_t length, int64_t heads, int64_t half) {
    enum { POSITIONS, X, Y, ANGLES };
    const int64_t head_dim = 2 * half + rand() % 2 * between(1, 9), width = heads * head_dim;
    const int64_t axis_count = between(1, 3);
    ARRAY(int64_t, axes, half, rand() % axis_count);
    ARRAY(int64_t, positions, length * axis_count, between(0, 30000));
    ARRAY(float, frequencies, half, pow(10000, -(double)i / half));
    ARRAY(float, x, batch * length * width, within(1));
    ARRAY(float, y, batch * length * width, NAN);
    const Tensor tensors[] = {{positions, 1, length, axis_count}, {x, batch, length, width}, {y, batch, length, width}, {NULL, 1, length, 2 * half}};
    const Angles angles = {.frequencies = frequencies, .positions = POSITIONS, .y = ANGLES, .gain = 0.5, .axes = axis_count > 1 ? axes : NULL};
    const Rope rope = {.x = X, .angles = ANGLES, .y = Y, .head_dim = head_dim};
    EXPECT(!run_steps(set, (Step[]){{angles_op, 0, &angles}, {rope_op, 1, &rope}}, 2, tensors, COUNT(tensors), 1));
    for (int64_t i = 0; i < batch * length * width; i++) {
        const int64_t d = i % head_dim;
        const float angle = (float)positions[i / width % length * axis_count + axes[d % half]] * frequencies[d % half]; /* in float32, as torch has it */
        const double turned = d >= 2 * half ? x[i] : 0.5 * (x[i] * cos(angle) + (d < half ? -x[i + half] : x[i - half]) * sin(angle));
        EXPECT(is_near(y[i], turned, 1e-6));
    }
}

static void check_tokenwise_ops(int set) {
    REPEAT(20, check_lookup(set, between(1, 3), between(1, 9), between(1, 140)));
    REPEAT(36, check_elementwise(set, between(1, 3), between(1, 9), between(1, 70), repeat % (SIGMOID + 1)));
    REPEAT(40, check_norm(set, between(1, 9), between(1, 3), between(1, 200)));
    REPEAT(20, check_take_tokens(set, between(1, 3), between(1, 9), between(1, 40)));
    REPEAT(20, check_take_columns(set, between(1, 9), between(1, 3), between(1, 40)));
    REPEAT(20, check_rope(set, between(1, 3), between(1, 9), between(1, 3), between(1, 40)));
}
