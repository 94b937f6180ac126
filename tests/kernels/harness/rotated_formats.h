/* int8, int4, pq, pq-additive and trellis, on inputs that round to themselves, so that every result must be exact. */

enum { LARGEST_CODE = 63, LARGEST_NORM = 125 }; /* of an activation and of a run of them, as ops/rounding.h promises */

static float rotated(const int8_t *row, int64_t k, int64_t columns) {
    if (k >= columns / 64 * 64) return row[k];
    int sum = 0;
    for (int j = 0; j < 64; j++) sum += __builtin_parity(j & k % 64) ? -row[k / 64 * 64 + j] : row[k / 64 * 64 + j];
    return sum / 8.f;
}

/* Byte i of row r, as docs/format.md lays out interleaved rows. */
static int interleaved_byte(const Matrix *w, int64_t r, int64_t i) {
    const int64_t first = r - r % 16, count = smaller(16, w->rows - first);
    return w->codes[first * w->row_bytes + (i / 4 * count + r % 16) * 4 + i % 4];
}

static int trellis_integer(const Matrix *w, int64_t r, int64_t k) {
    const int width = w->bits / 2 * 2, place = k % 32 / 2 * 4 + k % 64 / 32 * 2 + k % 2;
    const int64_t words = groups_in(w) * 2 * width, byte = k / 64 * 8 * width + place % (8 * width);
    int taps[7];
    for (int64_t i = 0, step = byte % 4 * words + byte / 4; i < 7; i++, step++)
        taps[i] = step < 4 * words ? interleaved_byte(w, r, step % words * 4 + step / words) >> place / (8 * width) * width : 0;
    int code = (taps[0] ^ taps[1] ^ taps[6]) % (1 << width);
    if (w->bits % 2) code = 2 * code + (interleaved_byte(w, r, 4 * words + k / 64 * 8 + place % 8) >> place / 8 & 1);
    return (taps[2] ^ taps[4]) >> (width - 1) & 1 ? -1 - w->levels[code] : w->levels[code];
}

static int additive_integer(const Matrix *w, int64_t r, int64_t k) {
    const int blocks = 64 / w->block, place = k % 32 / 2 * 4 + k % 64 / 32 * 2 + k % 2, field = place / blocks;
    const int code = interleaved_byte(w, r, k / 64 * blocks + place % blocks);
    const int8_t *tables = (const int8_t *)w->codebook + 32 * field;
    const int sum = tables[code % 16] + tables[16 + code / 4 % 16];
    return code & (field < w->block / 2 ? 128 : 64) ? -1 - sum : sum;
}

static int rotated_integer(const Matrix *w, int64_t r, int64_t k, int bits) {
    const uint8_t *row = w->codes + r * w->row_bytes;
    if (w->format == INT8) return (int8_t)row[k];
    if (w->format == TRELLIS) return trellis_integer(w, r, k);
    if (w->format == ADDITIVE_PQ) return additive_integer(w, r, k);
    if (w->format == PQ)
        return ((int8_t *)w->codebook)[smaller(unpacked(row, k / w->block, bits), w->centroids - 1) * w->block + k % w->block];
    const int shift = k / 32 % 2 * 4, grid = w->choices[r * groups_in(w) + k / 64] >> shift & 15;
    return w->grids[grid * 16 + (row[k / 64 * 32 + k % 32] >> shift & 15)];
}

static void check_rotated(int set, int format, int64_t rows, int64_t columns, int64_t tokens) {
    static const int CODEBOOKS[][2] = {{2, 256}, {4, 256}, {8, 256}, {1, 32}, {1, 64}, {2, 64}, {3, 5}, {5, 1000}, {1, 20}, {1, 50}};
    const int is_pq = format == PQ || format == ADDITIVE_PQ;
    const int which = between(0, format == ADDITIVE_PQ ? 1 : COUNT(CODEBOOKS) - 1), block = CODEBOOKS[which][0], centroids = CODEBOOKS[which][1];
    const int bits = 32 - __builtin_clz(centroids - 1), outliers = is_pq ? between(0, 2) : 0, trellis_bits = between(2, 5);
    const int64_t groups = ceil_div(columns, 64);
    const int64_t row_bytes = format == INT8 ? columns : format == INT4 ? groups * 32 : format == ADDITIVE_PQ ? groups * 64 / block
                              : format == TRELLIS ? groups * 8 * trellis_bits : ceil_div(ceil_div(columns, block) * bits, 8);
    ARRAY(uint8_t, codes, rows * row_bytes, format != INT8 ? rand() : i % columns % 16 ? between(-30, 30) : rand() % 2 ? 127 : -127);
    ARRAY(uint8_t, choices, rows * groups, rand());
    ARRAY(int8_t, grids, 256, between(-45, 45));
    ARRAY(int8_t, levels, 1 << trellis_bits, between(-45, 44));
    ARRAY(int8_t, codebook, (format == ADDITIVE_PQ ? 32 : centroids) * block,
          format != ADDITIVE_PQ ? between(-45, 45) : between(-22, 22) + (i & 16 ? -90 : 90));
    ARRAY(int32_t, outlier_columns, rows * outliers, between(0, columns - 1));
    ARRAY(float, outlier_values, rows * outliers, between(-9, 9));
    ARRAY(float, scale, rows, i % 2 + 1);
    ARRAY(float, bias, rows, between(-9, 9));
    ARRAY(float, column_scale, columns, rand() % 2 + 1);
    ARRAY(float, offset, columns, between(-2, 2));
    Matrix w = {.format = format, .rows = rows, .columns = columns, .row_bytes = row_bytes, .codes = codes, .scale = scale,
                .bias = bias, .column_scale = column_scale, .offset = offset};
    if (format == INT4) w.choices = choices, w.grids = grids;
    if (is_pq) {
        w.codebook = codebook, w.block = block, w.centroids = centroids;
        w.outlier_columns = outlier_columns, w.outlier_values = outlier_values, w.outliers = outliers;
    }
    if (format == TRELLIS) w.levels = levels, w.bits = trellis_bits;
    ARRAY(int8_t, weights, rows * columns, rotated_integer(&w, i / columns, i % columns, bits));

    /* Each group reaches the largest code, and each run stays within its norm. */
    ARRAY(int8_t, inputs, tokens * columns, i % columns % 64 ? between(-19, 19) : rand() % 2 ? LARGEST_CODE : -LARGEST_CODE);
    ARRAY(float, x, tokens * columns, rotated(inputs + i / columns * columns, i % columns, columns) / column_scale[i % columns]);
    ARRAY(double, expected, tokens * rows, bias[i % rows]);
    for (int64_t t = 0; t < tokens; t++)
        for (int64_t r = 0; r < rows; r++) {
            double sum = 0;
            for (int64_t k = 0; k < columns; k++)
                sum += scale[r] * inputs[t * columns + k] * weights[r * columns + k] + x[t * columns + k] * offset[k];
            for (int64_t j = r * outliers; j < (r + 1) * outliers; j++) sum += x[t * columns + outlier_columns[j]] * outlier_values[j];
            expected[t * rows + r] += sum;
        }
    check_product(set, &w, x, expected, tokens);

    float *found = look_up_last_row(set, &w);
    const int64_t last = rows - 1;
    for (int64_t j = last * outliers; j < rows * outliers; j++) found[outlier_columns[j]] -= outlier_values[j];
    for (int64_t k = 0; k < columns; k++)
        EXPECT(found[k] == rotated(weights + last * columns, k, columns) * scale[last] * column_scale[k] + offset[k]);
}

/* The worst case of the int16 bound. In each run, `width` weights share the largest norm that a format allows, and the
 * activations point the same way, or exactly the other. Returns the magnitude of a run's sum. */
static int check_aligned_runs(int set, int width, int64_t tokens) {
    const int64_t rows = 9, columns = 128;
    const int weight = fmin(127, floor(256 / sqrt(width)));
    const double level = fmin(LARGEST_CODE, LARGEST_NORM / sqrt(width)); /* of an activation, before it is rounded */
    ARRAY(int8_t, codes, rows * columns, i % 32 >= width ? 0 : i / columns % 2 ? -weight : weight);
    ARRAY(int8_t, inputs, tokens * columns, i % 32 >= width ? 0 : i / columns % 2 ? -1 : 1);
    ARRAY(float, x, tokens * columns, rotated(inputs + i / columns * columns, i % columns, columns));
    ARRAY(float, ones, columns, 1);
    ARRAY(float, zeros, columns, 0);
    ARRAY(float, y, tokens * rows, NAN);
    const Matrix w = {.format = INT8, .rows = rows, .columns = columns, .row_bytes = columns, .codes = (uint8_t *)codes,
                      .scale = ones, .column_scale = ones, .offset = zeros};
    EXPECT(!hfquant_linear(&w, x, y, tokens, set, 1));
    const int run_sum = width * weight * (int)nearbyint(level);
    for (int64_t i = 0; i < tokens * rows; i++) {
        const double sign = (i / rows + i % rows) % 2 ? -1 : 1, expected = sign * run_sum * (columns / 32) / level;
        EXPECT(fabs(y[i] / expected - 1) < 1e-5); /* an overflow would be off by 65536 in some 32000 */
    }
    return run_sum;
}

static void check_int16_bound(int set) {
    static const int TOKENS[] = {1, 2, 7, 21, 59}; /* each of the loops: few tokens, one panel, several, and tasks */
    int largest = 0;
    for (int width = 1; width <= 32; width++) REPEAT(COUNT(TOKENS), largest = fmax(largest, check_aligned_runs(set, width, TOKENS[repeat])));
    EXPECT(largest > 0.99 * INT16_MAX && largest <= INT16_MAX); /* so the cases do press on the bound */
}

static void check_rotated_formats(int set) {
    for (int format = INT8; format <= TRELLIS; format++) {
        REPEAT(60, check_rotated(set, format, between(1, 75), between(1, 270), between(1, rand() % 2 ? 4 : 75)));
        /* Rows of whole groups and whole strips are read in place, up to the tensor's last byte. */
        REPEAT(format >= PQ ? 30 : 10, check_rotated(set, format, 32 * between(1, 3), 64 * between(1, 10), between(1, rand() % 2 ? 2 : 14)));
        /* A few tokens read a strip straight through, so rows of any number of groups end anywhere in a vector. */
        REPEAT(8, check_rotated(set, format, between(32, 70), 64 * between(11, 35), between(1, 2)));
        /* Many strips for each thread, many tasks, and more tokens than one block in L2. */
        REPEAT(1, check_rotated(set, format, between(3900, 4000), between(1, 140), between(1, 20)));
        REPEAT(1, check_rotated(set, format, between(385, 420), between(1, 140), between(257, 300)));
        REPEAT(1, check_rotated(set, format, between(33, 40), between(2000, 2100), between(100, 110)));
    }
    check_int16_bound(set);
}
