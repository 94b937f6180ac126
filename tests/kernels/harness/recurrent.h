/* The causal convolution and the gated delta rule, against doubles, from a given state or from none. */

static void check_causal_convolution(int set, int64_t batch, int64_t length, int64_t width) {
    enum { X, Y, BEFORE, AFTER };
    const int64_t taps = between(1, MOST_TAPS), has_state = rand() % 2, is_quantized = rand() % 2;
    ARRAY(float, x, batch * length * width, between(-9, 9));
    ARRAY(int8_t, codes, width * taps, between(-9, 9));
    ARRAY(float, weight, width * taps, codes[i] / 8.f);
    ARRAY(float, scale, width, 1 / 8.f);
    ARRAY(float, ones, taps, 1);
    ARRAY(float, zeros, taps, 0);
    ARRAY(float, bias, width, between(-2, 2));
    ARRAY(float, before, batch * width * taps, has_state * between(-9, 9));
    ARRAY(float, after, batch * width * taps, NAN);
    ARRAY(float, y, batch * length * width, NAN);
    const Matrix floats = {FLOAT32, width, taps, 4 * taps, (uint8_t *)weight, .bias = bias};
    const Matrix bytes = {INT8, width, taps, taps, (uint8_t *)codes, .scale = scale, .column_scale = ones, .offset = zeros, .bias = bias};
    const Tensor tensors[] = {{x, batch, length, width}, {y, batch, length, width}, {has_state ? before : NULL, batch, 1, 1}, {after, batch, 1, 1}};
    const CausalConvolution op = {is_quantized ? &bytes : &floats, X, Y, {BEFORE, AFTER}, SILU};
    EXPECT(!run_op(set, causal_convolution_op, &op, tensors, COUNT(tensors)));
    for (int64_t i = 0; i < batch * length * width; i++) {
        const int64_t c = i % width, t = i / width % length, in_state = (i / width / length * width + c) * taps;
        double sum = bias[c];
        for (int64_t j = 0, back = taps - 1; j < taps; j++, back--) {
            const float input = back > t ? before[in_state + taps + t - back] : x[i - back * width];
            sum += input * weight[c * taps + j];
            if (t == length - 1) EXPECT(after[in_state + j] == input);
        }
        EXPECT(is_near(y[i], activated(sum, SILU), 1e-6));
    }
}

static double length_of(const float *x, int64_t count) {
    double sum = 1e-6;
    for (int64_t i = 0; i < count; i++) sum += (double)x[i] * x[i];
    return sqrt(sum);
}

static void check_delta_rule(int set, int64_t batch, int64_t length, int64_t key_dim, int64_t value_dim) {
    enum { X, DECAYS, STRENGTHS, Y, BEFORE, AFTER };
    const int64_t key_heads = between(1, 2), heads = key_heads * between(1, 2), has_state = rand() % 2;
    const int64_t width = 2 * key_heads * key_dim + heads * value_dim, size = batch * heads * key_dim * value_dim;
    ARRAY(float, x, batch * length * width, within(1));
    ARRAY(float, decays, batch * length * heads, rand() % 9 ? within(3) : within(100));
    ARRAY(float, strengths, batch * length * heads, rand() % 9 ? within(3) : within(100));
    ARRAY(float, log_rates, heads, within(2) - 2);
    ARRAY(float, biases, heads, within(1));
    ARRAY(float, before, size, has_state * within(1));
    ARRAY(double, state, size, before[i]);
    ARRAY(float, after, size, NAN);
    ARRAY(float, y, batch * length * heads * value_dim, NAN);
    const Tensor tensors[] = {{x, batch, length, width}, {decays, batch, length, heads}, {strengths, batch, length, heads},
                              {y, batch, length, heads * value_dim}, {has_state ? before : NULL, batch, 1, 1}, {after, batch, 1, 1}};
    const DeltaRule op = {log_rates, biases, X, DECAYS, STRENGTHS, Y, {BEFORE, AFTER}, key_heads, key_dim, value_dim};
    EXPECT(!run_op(set, delta_rule_op, &op, tensors, COUNT(tensors)));
    for (int64_t at = 0; at < batch * length * heads; at++) {
        const int64_t token = at / heads, head = at % heads;
        const float *q = x + token * width + head * key_heads / heads * key_dim, *k = q + key_heads * key_dim;
        const float *v = x + token * width + 2 * key_heads * key_dim + head * value_dim;
        const double decay = pow(1 + exp((double)decays[at] + biases[head]), -exp(log_rates[head]));
        const double query_length = length_of(q, key_dim), key_length = length_of(k, key_dim);
        for (int64_t j = 0; j < value_dim; j++) {
            double *s = state + (token / length * heads + head) * key_dim * value_dim + j, error = v[j], sum = 0;
            for (int64_t i = 0; i < key_dim; i++) error -= k[i] / key_length * (s[i * value_dim] *= decay);
            for (int64_t i = 0; i < key_dim; i++) sum += q[i] * (s[i * value_dim] += k[i] / key_length * error / (1 + exp(-strengths[at])));
            EXPECT(is_near(y[at * value_dim + j], sum / query_length / sqrt(key_dim), 1e-5));
        }
    }
    for (int64_t i = 0; i < size; i++) EXPECT(is_near(after[i], state[i], 1e-5));
}

static void check_recurrent_ops(int set) {
    REPEAT(24, check_causal_convolution(set, between(1, 3), between(1, 7), between(1, 40)));
    REPEAT(4, check_causal_convolution(set, 2, between(30, 70), between(500, 600)));
    REPEAT(16, check_delta_rule(set, between(1, 2), repeat % 2 ? between(1, 3) : between(14, 20), between(1, 20), between(1, 90)));
}
