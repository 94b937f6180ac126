/* Routing, the experts' products and their sum, against doubles. Small integers keep the products exact. */

static void check_experts_case(int set, int64_t tokens, int64_t columns, int64_t width) {
    enum { X, LOGITS, SHARED, GATE, Y, CHOSEN, WEIGHTS, OUTPUTS };
    const int64_t experts = between(1, 5), top_k = between(1, experts), gating = between(UNGATED, CLAMPED_SWIGLU);
    const int64_t rows = gating == UNGATED ? width : 2 * width, is_transposed = rand() % 2;
    ARRAY(float, x, tokens * columns, between(-2, 2));
    ARRAY(float, logits, tokens * experts, between(-9, 9) + i % experts / 8.0);
    ARRAY(float, shared, tokens * width, within(1));
    ARRAY(float, gate, tokens, within(3));
    ARRAY(float, weights, experts * rows * columns, between(-2, 2) / 8.0);
    ARRAY(float, bias, experts * rows, between(-2, 2));
    ARRAY(float, scales, experts, within(1));
    ARRAY(float, y, tokens * width, NAN);
    const Matrix w = {is_transposed ? TRANSPOSED_FLOAT32 : FLOAT32, experts * rows, columns, 4 * (is_transposed ? rows : columns),
                      (uint8_t *)weights, .bias = bias};
    const Tensor tensors[] = {{x, 1, tokens, columns}, {logits, 1, tokens, experts}, {shared, 1, tokens, width}, {gate, 1, tokens, 1},
                              {y, 1, tokens, width}, {NULL, 1, tokens, 2 * top_k}, {NULL, 1, tokens, top_k}, {NULL, 1, tokens, top_k * width}};
    const Route route = {LOGITS, CHOSEN, WEIGHTS, top_k, rand() % 2, scales};
    const RoutedProduct product = {&w, X, CHOSEN, OUTPUTS, experts, top_k, gating, gating == CLAMPED_SWIGLU ? IDENTITY : RELU, 1.5, 1};
    const MixExperts mix = {OUTPUTS, WEIGHTS, SHARED, GATE, Y};
    const Step steps[] = {{route_op, 0, &route}, {routed_product_op, 1, &product}, {mix_experts_op, 1, &mix}};
    EXPECT(!run_steps(set, steps, COUNT(steps), tensors, COUNT(tensors), 3));

    for (int64_t t = 0; t < tokens; t++)
        for (int64_t r = 0; r < width; r++) {
            double sum = 0, total = 0;
            for (int64_t e = 0; e < experts; e++) {
                int ahead = 0;
                for (int64_t other = 0; other < experts; other++) ahead += logits[t * experts + other] > logits[t * experts + e];
                double parts[2] = {0}, share = exp(logits[t * experts + e]);
                for (int part = 0; part < rows / width; part++) {
                    const int64_t row = gating == CLAMPED_SWIGLU ? 2 * r + part : part * width + r;
                    parts[part] = bias[e * rows + row];
                    for (int64_t k = 0; k < columns; k++)
                        parts[part] += x[t * columns + k] * weights[e * rows * columns + (is_transposed ? k * rows + row : row * columns + k)];
                }
                const double g = fmin(parts[0], 1), swiglu = g / (1 + exp(-1.5 * g)) * (fmax(-1, fmin(parts[1], 1)) + 1);
                const double output = gating == CLAMPED_SWIGLU ? swiglu : fmax(0, parts[0]) * (gating == UNGATED ? 1 : parts[1]);
                sum += ahead < top_k ? share * scales[e] * output : 0, total += ahead < top_k || !route.renormalizes ? share : 0;
            }
            EXPECT(is_near(y[t * width + r], sum / total + shared[t * width + r] / (1 + exp(-gate[t])), 1e-5));
        }
}

static void check_experts(int set) {
    REPEAT(20, check_experts_case(set, between(1, 15), between(1, 40), between(1, 70)));
    REPEAT(2, check_experts_case(set, between(200, 400), 3, 5));
    REPEAT(3, check_experts_case(set, 2, 3, between(1100, 2500)));
}
