/* Rounds activations for the rotated formats.
 *
 * A token is scaled and rotated as the weights were, then rounded in groups of 64, each with its own step. Two bounds
 * make 16-bit arithmetic exact:
 *
 *   - an activation code is within +-63, so two products with unsigned bytes cannot saturate;
 *   - a run of 32 activation codes has a Euclidean norm under 128, and every format keeps a run of weight codes within
 *     256, so by Cauchy-Schwarz their dot product fits an int16.
 *
 * A run can therefore be summed with wrapping 16-bit additions and widened once, which halves the multiplications of
 * AVX2's usual vpmaddubsw + vpmaddwd loop. The other instruction sets keep the same limits, so that a model rounds
 * alike on every CPU.
 */
#ifndef HFQUANT_ROUNDING_H
#define HFQUANT_ROUNDING_H

enum {
    CODE_LIMIT = 63,
    NORM_LIMIT = 125, /* rounding 32 values adds at most sqrt(32) / 2, which stays under 128 */
    GROUP_VECTORS = GROUP / WIDTH
};

/* Eight times the orthonormal Walsh-Hadamard transform of a group: stages within each vector, then across them. */
INLINE void hadamard(Floats v[GROUP_VECTORS]) {
    UNROLL for (int span = 1; span < WIDTH; span *= 2) {
        const Floats signs = choose((lane_numbers() & span) != 0, spread(-1), spread(1));
        UNROLL for (int i = 0; i < GROUP_VECTORS; i++) v[i] = multiply_add(v[i], signs, swap_lanes(v[i], span));
    }
    UNROLL for (int span = 1; span < GROUP_VECTORS; span *= 2)
        UNROLL for (int i = 0; i < GROUP_VECTORS; i++)
            if (!(i & span)) {
                const Floats sum = v[i] + v[i + span];
                v[i + span] = v[i] - v[i + span], v[i] = sum;
            }
}

/* Writes to v the group of x that starts at column k, in the matrix's basis. Adds its dot product with the matrix's
 * offset to `shift`, and returns each lane's peak magnitude. A last, short group is padded with zeros and not
 * rotated. */
INLINE Floats rotate_group(const Matrix *w, const float *x, int64_t k, Floats *shift, Floats v[GROUP_VECTORS]) {
    const int64_t left = smaller(GROUP, w->columns - k);
    Floats dot = spread(0), peaks = spread(1e-30f);
    if (left == GROUP) {
        UNROLL for (int i = 0; i < GROUP_VECTORS; i++) {
            const Floats values = load(x + k + i * WIDTH);
            dot = multiply_add(values, load(w->offset + k + i * WIDTH), dot);
            v[i] = values * 0.125f * load(w->column_scale + k + i * WIDTH);
        }
        hadamard(v);
    } else {
        UNROLL for (int i = 0; i < GROUP_VECTORS; i++) {
            const int64_t at = k + smaller(i * WIDTH, left), count = larger(0, left - i * WIDTH);
            const Floats values = load_up_to(x + at, count);
            dot = multiply_add(values, load_up_to(w->offset + at, count), dot);
            v[i] = values * load_up_to(w->column_scale + at, count);
        }
    }
    *shift += dot;
    UNROLL for (int i = 0; i < GROUP_VECTORS; i++) peaks = maximum(magnitude(v[i]), peaks);
    return peaks;
}

typedef enum { LARGEST, SUM, CODE_SUM, WIDE_SUM } Reduction; /* the last two add as add_sums does, and in 32 bits */

/* Lane i of the result reduces the lanes of v[i]. Each step folds two vectors into the halves of one, so this takes a
 * quarter of the shuffles of reducing them one by one. */
INLINE Floats reduce_each(const Floats vectors[WIDTH], Reduction kind) {
    Floats v[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) v[i] = vectors[i];
    UNROLL for (int span = WIDTH / 2; span; span /= 2) {
        const Integers low = (lane_numbers() & span) == 0;
        UNROLL for (int i = 0; i < span; i++) {
            const Floats a = choose(low, v[i], v[i + span]), b = swap_lanes(choose(low, v[i + span], v[i]), span);
            v[i] = kind == LARGEST ? maximum(a, b) : kind == SUM ? a + b
                   : (Floats)(kind == CODE_SUM ? add_sums((Words)a, (Words)b) : (Words)a + (Words)b);
        }
    }
    return v[0];
}

/* Lane g is the largest gain that keeps group g's codes within CODE_LIMIT and the norm of each of its two runs within
 * NORM_LIMIT. The values are scaled to CODE_LIMIT before they are squared, so that the squares cannot overflow. */
INLINE Floats gains_within_limits(Floats values[WIDTH][GROUP_VECTORS], const Floats peaks[WIDTH], int count) {
    Floats gains = CODE_LIMIT / reduce_each(peaks, LARGEST), squares[2][WIDTH];
    for (int g = count; g < WIDTH; g++) squares[0][g] = squares[1][g] = spread(0);
    for (int g = 0; g < count; g++) {
        Floats sums[2] = {spread(0), spread(0)};
        UNROLL for (int i = 0; i < GROUP_VECTORS; i++) {
            const Floats scaled = values[g][i] * gains[g];
            sums[2 * i / GROUP_VECTORS] = multiply_add(scaled, scaled, sums[2 * i / GROUP_VECTORS]);
        }
        squares[0][g] = sums[0], squares[1][g] = sums[1];
    }
    Floats norms = maximum(reduce_each(squares[0], SUM), reduce_each(squares[1], SUM));
    norms = maximum(norms, spread(NORM_LIMIT * NORM_LIMIT));
    UNROLL for (int g = 0; g < WIDTH; g++) norms[g] = sqrtf(norms[g]);
    return gains * (NORM_LIMIT / norms);
}

/* How a group's codes are ordered: as the columns are, as packed strips are, or as interleaved rows are. */
typedef enum { BY_COLUMN, FOR_TILES, FOR_LINES } Order;

/* Reorders a group's codes as `interleaved_column` orders the weights. */
INLINE void order_for_lines(Words codes[PARTS]) {
    uint16_t runs[2][QUADS], pairs[QUADS][2];
    memcpy(runs, codes, GROUP);
    for (int q = 0; q < QUADS; q++) pairs[q][0] = runs[0][q], pairs[q][1] = runs[1][q];
    memcpy(codes, pairs, GROUP);
}

/* Stores a group's codes, and returns the lanes of its `start`, widened if it will be added to widened sums. */
INLINE Words store_codes(const Floats v[GROUP_VECTORS], float gain, Order order, TokenGroup *group) {
    Words codes[PARTS];
    UNROLL for (int i = 0; i < PARTS; i++)
        codes[i] = as_bytes(v[4 * i] * gain, v[4 * i + 1] * gain, v[4 * i + 2] * gain, v[4 * i + 3] * gain);
    if (order == FOR_TILES) order_for_tiles(codes);
    if (order == FOR_LINES) order_for_lines(codes);
    memcpy(group->codes, codes, GROUP);
    return order == BY_COLUMN ? widen_sums(bias_correction(codes)) : bias_correction(codes);
}

/* Rounds one token, WIDTH groups at a time, so that one vector holds all their gains. A NaN or an infinity reaches the
 * shift, and through it every output of this token and of no other. */
INLINE void round_token(const Matrix *w, const float *x, Order order, TokenGroup *groups) {
    Floats shift = spread(0), values[WIDTH][GROUP_VECTORS], peaks[WIDTH], corrections[WIDTH];
    const int64_t next_panel = groups_in(w) * PANEL * sizeof(TokenGroup);
    UNROLL for (int g = 0; g < WIDTH; g++) peaks[g] = spread(1), corrections[g] = spread(0);
    for (int64_t first = 0; first < groups_in(w); first += WIDTH) {
        const int count = smaller(WIDTH, groups_in(w) - first);
        TokenGroup *group = groups + first * PANEL;
        for (int g = 0; g < count; g++) {
            UNROLL for (int line = 0; line < 4; line++) prefetch(x + (first + g) * GROUP, 4096 + 64 * line);
            UNROLL for (int line = 0; line < 2; line++) prefetch_to_write(group + g * PANEL, next_panel + 64 * line);
            peaks[g] = rotate_group(w, x, (first + g) * GROUP, &shift, values[g]);
        }
        const Floats gains = gains_within_limits(values, peaks, count), steps = 1 / gains;
        for (int g = 0; g < count; g++)
            corrections[g] = (Floats)store_codes(values[g], gains[g], order, group + g * PANEL);
        const Words starts = (Words)(order == BY_COLUMN ? reduce_each(corrections, WIDE_SUM)
                                                        : reduce_each(corrections, CODE_SUM));
        for (int g = 0; g < count; g++) group[g * PANEL].step = steps[g], group[g * PANEL].start = starts[g];
    }
    groups->shift = sum_lanes(shift);
}

TARGET static void round_tokens(const void *arguments, const Thread *thread) {
    const Rounding *op = arguments;
    const Matrix w = *op->w;
    const Tensor *x = thread->tensors + op->x;
    const Order order = is_interleaved(&w) ? FOR_LINES : tokens_in(x) > FEW_TOKENS ? FOR_TILES : BY_COLUMN;
    const Range mine = share_of(thread, tokens_in(x));
    for (int64_t t = mine.first; t < mine.end; t++) {
        TokenGroup *groups = token_groups(data_of(thread, op->rounded), &w, t);
        round_token(&w, (float *)x->data + t * w.columns, order, groups);
    }
}

#endif
