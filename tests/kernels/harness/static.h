/* int8-static and the ops on images, on values so few in their bits that every result must be exact. */

/* Many pairs of codes sum to the format's limit, where AVX2's 16 bits are nearly full. */
static int is_after_relu; /* if so, the zero point is 0, and values are mostly small enough for AVX2's short sums */

static Matrix static_matrix(int64_t rows, int64_t channels, int64_t taps) {
    const int64_t columns = taps * channels;
    ARRAY(int8_t, codes, rows * columns, is_after_relu && rand() % 100 ? between(-40, 40) : larger(-127, smaller(127, between(-170, 170))));
    ARRAY(int32_t, code_sums, rows, 0);
    for (int64_t i = 0; i < rows * columns; i++) {
        if (i % channels % 2) codes[i] = larger(-128 - codes[i - 1], smaller(128 - codes[i - 1], codes[i]));
        code_sums[i / columns] += codes[i];
    }
    ARRAY(float, scale, rows, ldexpf(1, between(-12, -9)));
    ARRAY(float, bias, rows, between(-9, 9));
    ARRAY(float, gain, channels, ldexpf(1, between(-1, 1)));
    ARRAY(uint8_t, zero, 1, is_after_relu ? 0 : rand() % 2 ? rand() : rand() % 2 * 255);
    return (Matrix){.format = STATIC_INT8, .rows = rows, .columns = columns, .row_bytes = columns, .codes = (uint8_t *)codes,
                    .scale = scale, .bias = rand() % 2 ? bias : NULL, .input_gain = gain, .input_zero = zero,
                    .code_sums = code_sums, .taps = taps};
}

/* With ties, and values far past both ends of any range. */
static float static_input(void) {
    if (is_after_relu && rand() % 300) return between(-40, 40) / 2.f;
    return rand() % 50 ? between(-600, 600) / 2.f : rand() % 2 ? INFINITY : -3e38f;
}

static int static_integer(const Matrix *w, float x, int64_t channel) {
    return fmaxf(-*w->input_zero, fminf(255 - *w->input_zero, rintf(x * w->input_gain[channel])));
}

static float static_output(const Matrix *w, int64_t row, int32_t sum) { return fmaf(sum, w->scale[row], w->bias ? w->bias[row] : 0); }

static void check_static_linear(int set, int64_t rows, int64_t channels, int64_t taps, int64_t tokens) {
    const Matrix w = static_matrix(rows, channels, taps);
    ARRAY(float, x, tokens * w.columns, static_input());
    ARRAY(int, integers, tokens * w.columns, static_integer(&w, x[i], i % channels));
    ARRAY(float, y, tokens * rows, 0);
    const int64_t spoiled = between(0, 2 * tokens);
    if (spoiled < tokens) x[spoiled * w.columns + rand() % w.columns] = NAN;
    EXPECT(!hfquant_linear(&w, x, y, tokens, set, any_threads()));
    for (int64_t t = 0; t < tokens; t++)
        for (int64_t r = 0; r < rows; r++) {
            int32_t sum = 0;
            for (int64_t k = 0; k < w.columns; k++) sum += integers[t * w.columns + k] * (int8_t)w.codes[r * w.columns + k];
            EXPECT(t == spoiled ? isnan(y[t * rows + r]) : y[t * rows + r] == static_output(&w, r, sum));
        }
}

/* The worst case of the bound on short sums. One row has `width` equal weights in one half of a chunk's words, and the
 * inputs are equal in the same places. They grow from token to token, so the sums pass 16 bits at some tile. */
static void check_aligned_chunks(int set, int width, int weight) {
    const int64_t rows = 64, columns = 128, tokens = 256, row = rand() % rows, chunk = rand() % 2, half = rand() % 2;
    Matrix w = static_matrix(rows, columns, 1);
    ARRAY(int, is_used, columns, i / 64 == chunk && i / 2 % 2 == half && i % 64 / 4 + i % 2 * 16 < width);
    ARRAY(int8_t, codes, rows * columns, i / columns == row ? is_used[i % columns] * weight : 0);
    ARRAY(int32_t, code_sums, rows, i == row ? width * weight : 0);
    ARRAY(float, x, tokens * columns, is_used[i % columns] * (i / columns) / w.input_gain[i % columns]);
    ARRAY(float, y, tokens * rows, NAN);
    w.codes = (uint8_t *)codes, w.code_sums = code_sums;
    EXPECT(!hfquant_linear(&w, x, y, tokens, set, 1));
    for (int64_t i = 0; i < tokens * rows; i++) EXPECT(y[i] == static_output(&w, i % rows, i / rows * code_sums[i % rows]));
}

typedef struct {
    Sliding sliding;
    int64_t count, height, width, outputs;
} Scene;

/* The grid is slot 0. */
static Scene random_scene(int largest, int is_pooling) {
    Window windows[2];
    int64_t sizes[2];
    for (int i = 0; i < 2; i++) {
        const int kernel = between(1, 3), dilation = is_pooling ? 1 : between(1, 2);
        windows[i] = (Window){kernel, between(1, 2), dilation, between(0, is_pooling ? kernel / 2 : 3)};
        sizes[i] = larger(between(largest / 2, largest), (kernel - 1) * dilation + 1 - 2 * windows[i].padding);
    }
    return (Scene){{windows[0], windows[1], 0}, between(1, 2), sizes[0], sizes[1],
                   outputs_of(windows[0], sizes[0]) * outputs_of(windows[1], sizes[1])};
}

static int64_t taps_in(const Scene *scene) { return scene->sliding.down.kernel * scene->sliding.across.kernel; }

/* The input pixel that an output's tap reads, or -1 for padding. */
static int64_t source_pixel(const Scene *scene, int64_t output, int64_t tap) {
    const Window down = scene->sliding.down, across = scene->sliding.across;
    const int64_t line = outputs_of(across, scene->width), place = output % scene->outputs;
    const int64_t y = place / line * down.stride + tap / across.kernel * down.dilation - down.padding;
    const int64_t x = place % line * across.stride + tap % across.kernel * across.dilation - across.padding;
    return y < 0 || y >= scene->height || x < 0 || x >= scene->width ? -1 : (output / scene->outputs * scene->height + y) * scene->width + x;
}

static int64_t in_planes(int64_t i, int64_t channels, int64_t pixels) {
    return (i / channels / pixels * channels + i % channels) * pixels + i / channels % pixels;
}

/* What int8-static stores for a value. */
static uint8_t stored_byte(int set, const Matrix *w, float x, int64_t channel) {
    return static_integer(w, x, channel) + *w->input_zero - (set == NEON_DOT_SET ? 128 : 0);
}

/* The single layer in both layouts, then the op as a residual layer ends: in place, and rounding for two readers. */
static void check_convolution(int set, int64_t rows, int64_t channels, int largest) {
    const Scene scene = random_scene(largest, 0);
    const int64_t pixels = scene.height * scene.width, outputs = scene.count * scene.outputs, words = ceil_div(rows, 4);
    const Matrix w = static_matrix(rows, channels, taps_in(&scene));
    ARRAY(float, x, scene.count * pixels * channels, static_input());
    ARRAY(int, integers, scene.count * pixels * channels, static_integer(&w, x[i], i % channels));
    ARRAY(float, expected, outputs * rows, 0);
    for (int64_t i = 0; i < outputs * rows; i++) {
        int32_t sum = 0;
        for (int64_t tap = 0; tap < w.taps; tap++)
            for (int64_t k = 0, from = source_pixel(&scene, i / rows, tap); from >= 0 && k < channels; k++)
                sum += integers[from * channels + k] * (int8_t)w.codes[(i % rows * w.taps + tap) * channels + k];
        expected[i] = static_output(&w, i % rows, sum);
    }
    ARRAY(float, planes, scene.count * pixels * channels, 0);
    for (int64_t i = 0; i < scene.count * pixels * channels; i++) planes[in_planes(i, channels, pixels)] = x[i];
    ARRAY(float, y, outputs * rows, NAN);
    const Window windows[] = {scene.sliding.down, scene.sliding.across};
    for (int is_nchw = 0; is_nchw < 2; is_nchw++) {
        EXPECT(!hfquant_convolve(&w, is_nchw ? planes : x, y, scene.count, scene.height, scene.width, windows, is_nchw, set, any_threads()));
        for (int64_t i = 0; i < outputs * rows; i++) EXPECT(y[is_nchw ? in_planes(i, rows, scene.outputs) : i] == expected[i]);
    }

    enum { GRID, X, Y, FIRST, SECOND, ROUNDED };
    const Matrix readers[] = {static_matrix(1, rows, 1), static_matrix(1, rows, 1)};
    ARRAY(uint8_t, first, outputs * 4 * words, 0);
    ARRAY(uint8_t, second, outputs * 4 * words, 0);
    for (int64_t i = 0; i < outputs * rows; i++) y[i] = i % 19 - 9;
    const Tensor tensors[] = {{NULL, scene.height, scene.width, 1},       {x, scene.count, pixels, channels},
                              {y, scene.count, scene.outputs, rows},      {first, scene.count, scene.outputs, words},
                              {second, scene.count, scene.outputs, words}, {NULL, scene.count, pixels, words_per_tap(&w)}};
    const StaticRounding rounding = {&w, X, ROUNDED, PIXELS};
    const StaticProduct product = {{.w = &w, .rounded = ROUNDED, .y = Y, .epilogue = {RELU, Y, NONE}}, scene.sliding,
                                   {{readers, FIRST}, {readers + 1, SECOND}}, .outputs = Y};
    const Step steps[] = {{round_static_op, 0, &rounding}, {static_product_op, 1, &product}};
    EXPECT(!run_steps(set, steps, COUNT(steps), tensors, COUNT(tensors), 1));
    for (int64_t i = 0; i < outputs * rows; i++) {
        const int64_t at = i / rows * 4 * words + i % rows;
        EXPECT(y[i] == fmaxf(0, expected[i] + (i % 19 - 9)));
        EXPECT(first[at] == stored_byte(set, readers, y[i], i % rows) && second[at] == stored_byte(set, readers + 1, y[i], i % rows));
    }
    y[rand() % (outputs * rows)] = rand() % 2 ? NAN : 1e10;
    EXPECT(run_steps(set, steps, COUNT(steps), tensors, COUNT(tensors), 1) == BAD_INPUT);
}

static void check_patches(int set, int64_t channels, int taps_last) {
    const Scene scene = random_scene(8, 0);
    const int64_t taps = taps_in(&scene), pixels = scene.height * scene.width, count = scene.count * scene.outputs * taps * channels;
    ARRAY(float, x, scene.count * pixels * channels, i + 1);
    ARRAY(float, y, count, NAN);
    const Tensor tensors[] = {{NULL, scene.height, scene.width, 1}, {x, scene.count, pixels, channels}, {y, scene.count, scene.outputs, taps * channels}};
    EXPECT(!run_op(set, patches_op, &(Patches){scene.sliding, 1, 2, taps_last}, tensors, 3));
    for (int64_t i = 0; i < count; i++) {
        const int64_t from = source_pixel(&scene, i / channels / taps, taps_last ? i % taps : i / channels % taps);
        EXPECT(y[i] == (from < 0 ? 0 : x[from * channels + (taps_last ? i / taps : i) % channels]));
    }
}

static void check_max_pool(int set, int64_t width) {
    const Scene scene = random_scene(8, 1);
    const int64_t pixels = scene.height * scene.width, count = scene.count * scene.outputs * width;
    ARRAY(float, x, scene.count * pixels * width, rand() % 99 ? within(9) : NAN);
    ARRAY(float, y, count, 0);
    const Tensor tensors[] = {{NULL, scene.height, scene.width, 1}, {x, scene.count, pixels, width}, {y, scene.count, scene.outputs, width}};
    EXPECT(!run_op(set, max_pool_op, &(MaxPool){scene.sliding, 1, 2, 0}, tensors, 3));
    for (int64_t i = 0; i < count; i++) {
        float best = -INFINITY;
        for (int64_t tap = 0, from; tap < taps_in(&scene); tap++)
            if ((from = source_pixel(&scene, i / width, tap)) >= 0 && !isnan(best) && !(x[from * width + i % width] <= best))
                best = x[from * width + i % width];
        EXPECT(isnan(best) ? isnan(y[i]) : y[i] == best);
    }

    const int sign = set == NEON_DOT_SET ? 128 : 0; /* the floats' bytes serve as rounded pixels */
    EXPECT(!run_op(set, max_pool_op, &(MaxPool){scene.sliding, 1, 2, 1}, tensors, 3));
    for (int64_t i = 0; i < 4 * count; i++) {
        int best = 0;
        for (int64_t tap = 0, from; tap < taps_in(&scene); tap++)
            if ((from = source_pixel(&scene, i / (4 * width), tap)) >= 0) best = larger(best, ((uint8_t *)x)[from * 4 * width + i % (4 * width)] ^ sign);
        EXPECT((((uint8_t *)y)[i] ^ sign) == best);
    }
}

static void check_batch_norm_and_average(int set, int64_t batch, int64_t pixels, int64_t width) {
    ARRAY(float, x, batch * pixels * width, within(3));
    ARRAY(float, residual, batch * pixels * width, within(3));
    ARRAY(float, y, batch * pixels * width, NAN);
    ARRAY(float, means, batch * width, NAN);
    ARRAY(float, mean, width, within(1));
    ARRAY(float, variance, width, 1 + within(1));
    ARRAY(float, weight, width, within(1));
    ARRAY(float, bias, width, within(1));
    const Tensor tensors[] = {{x, batch, pixels, width}, {residual, batch, pixels, width}, {y, batch, pixels, width}, {means, batch, 1, width}};
    EXPECT(!run_op(set, batch_norm_op, &(BatchNorm){mean, variance, weight, bias, 0, 1, 2, RELU, 0.25f}, tensors, 4));
    EXPECT(!run_op(set, average_pool_op, &(AveragePool){0, 3}, tensors, 4));
    for (int64_t i = 0; i < batch * width; i++) {
        double sum = 0;
        for (int64_t t = 0, k = i % width, at = i / width * pixels * width + k; t < pixels; t++, at += width) {
            EXPECT(is_near(y[at], fmax(0, (x[at] - mean[k]) / sqrt(variance[k] + 0.25) * weight[k] + bias[k] + residual[at]), 1e-5));
            sum += x[at];
        }
        EXPECT(is_near(means[i], sum / pixels, 1e-5));
    }
}

static void check_static_ops(int set) {
    REPEAT(20, check_static_linear(set, between(1, 140), between(1, 90), between(1, 2), between(1, 14)));
    REPEAT(6, check_static_linear(set, between(1, 140), 64 * between(1, 3), 1, between(1, 2))); /* as stored */
    REPEAT(2, check_static_linear(set, between(130, 200), between(700, 1500), 1, between(3, 8))); /* past a span */
    REPEAT(1, check_static_linear(set, between(1, 70), between(1, 9), 1, between(2100, 2200)));  /* past a block */
    REPEAT(20, check_convolution(set, between(1, 140), between(1, 70), between(2, 7)));
    REPEAT(3, check_convolution(set, between(1, 70), between(1, 4), 60));
    is_after_relu = 1;
    REPEAT(6, check_convolution(set, between(1, 100), 64 * between(1, 2), between(6, 10)));
    REPEAT(1, check_static_linear(set, between(130, 200), 64 * between(20, 24), 1, between(16, 40)));
    REPEAT(32, check_aligned_chunks(set, repeat + 1, (rand() % 2 ? 1 : -1) * (repeat < 16 ? between(60, 127) : between(8, 64))));
    is_after_relu = 0;
    REPEAT(10, check_patches(set, between(1, 40), rand() % 2));
    REPEAT(10, check_max_pool(set, between(1, 40)));
    REPEAT(10, check_batch_norm_and_average(set, between(1, 3), between(1, 50), between(1, 40)));
}
