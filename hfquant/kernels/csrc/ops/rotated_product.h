/* The product of rounded tokens with a matrix in a rotated format. This file divides the work among threads and turns
 * the sums of rotated_rows.h, rotated_tiles.h and interleaved_tiles.h into outputs.
 *
 * Up to one panel of tokens, as in decode, is bound by memory: each thread takes a fixed share of the rows, and
 * prefetches through it and on into its share of the next matrix. More tokens are bound by arithmetic, and are cut into
 * tasks that threads take as they come free.
 */
#ifndef HFQUANT_ROTATED_PRODUCT_H
#define HFQUANT_ROTATED_PRODUCT_H

#include "rotated_tiles.h"
#include "interleaved_tiles.h"

enum {
    /* The bytes of rounded tokens in a task, which stay in L2 as the strips pass. AVX-512 CPUs have a larger L2. */
    BLOCK_BYTES = (WIDTH == 16 ? 768 : 256) << 10,
    TASK_STRIPS = 4 /* the most strips in a task */
};

/* Turns sums of integer products into x @ w.T, by applying the row scales, the offset and PQ's outliers. */
INLINE void finish_tile(const Matrix *w, const TokenGroup *panel, const float *x, int tokens, int64_t row, Tile *tile) {
    for (int r = 0; r < STRIP && row + r < w->rows; r += WIDTH) {
        const int count = smaller(WIDTH, w->rows - row - r);
        const Floats scale = load_up_to(w->scale + row + r, count);
        for (int t = 0; t < tokens; t++)
            store(tile->sums[t] + r, multiply_add(load(tile->sums[t] + r), scale, spread(panel[t].shift)));
    }
    for (int64_t j = 0; j < w->outliers; j++)
        for (int64_t r = 0, at = row * w->outliers + j; r < smaller(STRIP, w->rows - row); r++, at += w->outliers) {
            const float *input = x + outlier_column(w, at), value = w->outlier_values[at];
            for (int t = 0; t < tokens; t++) tile->sums[t][r] = fmaf(input[t * w->columns], value, tile->sums[t][r]);
        }
}

/* What one thread needs for its part of a product. */
typedef struct {
    const Product *p;
    const Thread *thread;
    StripGroup *packed;
    int8_t *unpacked;
    FewTokens few;
    Share share;
    _Alignas(64) uint8_t grids[16 * LEVELS];
} Worker;

INLINE const TokenGroup *panel_at(const Worker *worker, int64_t token) {
    return token_groups(data_of(worker->thread, worker->p->rounded), worker->p->w, token);
}

INLINE void finish_and_store(const Worker *worker, int64_t token, int tokens, int64_t row, Tile *tile) {
    const Product *p = worker->p;
    const float *x = (float *)data_of(worker->thread, p->x) + token * p->w->columns;
    finish_tile(p->w, panel_at(worker, token), x, tokens, row, tile);
    store_tile(p, worker->thread, tile, token, tokens, row);
}

INLINE void clear(Tile *tile) {
    UNROLL for (int i = 0; i < PANEL * STRIP; i += WIDTH) store((float *)tile->sums + i, spread(0));
}

/* Packs a strip, and multiplies the first panel by each group as it is packed, to overlap loads with arithmetic. */
INLINE void pack_and_multiply(const Worker *worker, Rows rows, int64_t ahead, int64_t token, int tokens,
                              StripGroup *packed, Tile *tile, Lines *wanted) {
    const TokenGroup *panel = panel_at(worker, token);
    const int is_reused = tokens_in(worker->thread->tensors + worker->p->x) > PANEL; /* if not, one group stays in L1 */
    const int64_t half = STRIP * group_bytes(rows.bits) / 2;
    clear(tile);
    for (int64_t g = 0; g < groups_in(worker->p->w); g++, packed += is_reused) {
        const int64_t at = ahead + 2 * g * half;
        if (rows.choices) prefetch(rows.choices, at / RUN);
        pack_group(&rows, g, ahead_in(worker->share, rows.codes, at), packed);
        const Upcoming upcoming = {ahead_in(worker->share, rows.codes, at + half), half};
        multiply_panel(packed, panel + g * PANEL, 1, tokens, tile, wanted, upcoming);
    }
}

/* Multiplies a panel by a strip that is not yet packed, and prefetches the strip that lies `ahead` bytes on. */
INLINE void multiply_first_panel(const Worker *worker, int64_t token, int tokens, int64_t row, int64_t ahead,
                                 StripGroup *packed, Tile *tile, Lines *wanted) {
    const Matrix *w = worker->p->w;
    const TokenGroup *panel = panel_at(worker, token);
    const int is_few = tokens_in(worker->thread->tensors + worker->p->x) <= FEW_TOKENS;
    if (is_interleaved(w)) {
        decode_lines(w, row, worker->grids, worker->unpacked, worker->share, panel, is_few ? tokens : 0, tile, packed);
        if (is_few) return;
        clear(tile);
        return multiply_panel(packed, panel, groups_in(w), tokens, tile, wanted, later_groups(panel));
    }
    const int in_place = row < rows_in_place(w, is_few);
    const Rows rows = in_place ? stored_rows(w, row, worker->grids) : unpacked_rows(w, row, worker->unpacked);
    if (is_few) multiply_few(&rows, panel, &worker->few, groups_in(w), tokens, worker->share, tile);
    else pack_and_multiply(worker, rows, in_place ? ahead : 0, token, tokens, packed, tile, wanted);
}

/* Multiplies a range of tokens by up to STRIPS_AT_ONCE strips. */
TARGET static void multiply_strips(const Worker *worker, Range tokens, int64_t row, int strips, int64_t ahead) {
    const int64_t groups = groups_in(worker->p->w), turns = groups * PANEL * strips / TILE_TOKENS;
    for (int64_t t = tokens.first; t < tokens.end; t += PANEL) {
        const int count = smaller(PANEL, tokens.end - t), is_first = t == tokens.first;
        const int as_pair = STRIPS_AT_ONCE == 2 && strips == 2 && count == PANEL && !is_first;
        const TokenGroup *panel = panel_at(worker, t);
        Lines wanted[2];
        Tile tiles[2];
        for (int s = 0; s < strips; s++) {
            StripGroup *packed = worker->packed + s * groups;
            wanted[s] = lines_of_tile(worker->p, worker->thread, t, count, row + s * STRIP, turns);
            if (is_first) multiply_first_panel(worker, t, count, row + s * STRIP, ahead, packed, tiles + s, wanted + s);
            else clear(tiles + s);
            if (!is_first && !as_pair)
                multiply_panel(packed, panel, groups, count, tiles + s, wanted + s, later_groups(panel));
        }
        if (as_pair) multiply_panel_by_pair(worker->packed, panel, groups, tiles, wanted);
        for (int s = 0; s < strips; s++) finish_and_store(worker, t, count, row + s * STRIP, tiles + s);
    }
}

/* Returns this thread's rows in a product of up to PANEL tokens. They are the same in every call, so may be cached. */
INLINE Range rows_of(const Thread *thread, const Matrix *w) {
    const int64_t strips = ceil_div(w->rows, STRIP), place = thread->index;
    return (Range){strips * place / thread->count * STRIP, strips * (place + 1) / thread->count * STRIP};
}

/* Prefetches what finishing a strip needs. */
INLINE void prefetch_row_parts(const Matrix *w, int64_t row) {
    UNROLL for (int64_t at = row * sizeof(float), line = 0; line < STRIP / 16; line++, at += 64) {
        prefetch(w->scale, at);
        if (w->bias) prefetch(w->bias, at);
        if (w->outliers) prefetch(w->outlier_columns, at * w->outliers), prefetch(w->outlier_values, at * w->outliers);
    }
}

/* Runs a product of up to PANEL tokens. */
INLINE void multiply_one_panel(Worker *worker, int tokens) {
    const Matrix *w = worker->p->w, *next = worker->p->next;
    const Range mine = rows_of(worker->thread, w);
    const int64_t next_row = next ? rows_of(worker->thread, next).first : 0;
    if (next)
        worker->share = (Share){(uintptr_t)w->codes + mine.end * w->row_bytes,
                                (uintptr_t)next->codes + next_row * next->row_bytes};
    if (tokens <= FEW_TOKENS && !is_interleaved(w))
        worker->few = lay_out_tokens(panel_at(worker, 0), groups_in(w), tokens, (int8_t *)worker->packed);
    for (int64_t row = mine.first; row < mine.end; row += STRIP) {
        prefetch_row_parts(w, row);
        for (int at = 0; row + STRIP == mine.end && next && next->choices && at < READ_AHEAD / 8; at += 64)
            prefetch(next->choices, next_row * groups_in(next) + at);
        multiply_strips(worker, (Range){0, tokens}, row, 1, STRIP * w->row_bytes);
    }
}

/* Runs a product of more than PANEL tokens, as tasks that each multiply a block of tokens by a few strips. */
INLINE void multiply_many_panels(const Worker *worker, int64_t tokens) {
    const Matrix *w = worker->p->w;
    const int64_t threads = worker->thread->count, strips = ceil_div(w->rows, STRIP), panels = ceil_div(tokens, PANEL);
    const int64_t fitting = larger(8, BLOCK_BYTES / (groups_in(w) * PANEL * sizeof(TokenGroup)));
    const int64_t block = ceil_div(panels, ceil_div(panels, fitting)) * PANEL, blocks = ceil_div(tokens, block);
    const int64_t span = round_up(larger(1, smaller(TASK_STRIPS, blocks * strips / (8 * threads))), STRIPS_AT_ONCE);
    const int64_t spans = ceil_div(strips, span);
    for (int64_t task = take_task(worker->thread), next = task; task < blocks * spans; task = next) {
        const int64_t token = task / spans * block, first = task % spans * span, end = smaller(first + span, strips);
        for (int64_t strip = first; strip < end; strip += STRIPS_AT_ONCE) {
            const int is_last = strip + STRIPS_AT_ONCE >= end;
            if (is_last) next = take_task(worker->thread); /* early, so as to prefetch its weights */
            const int64_t following = is_last ? next % spans * span : strip + STRIPS_AT_ONCE;
            multiply_strips(worker, (Range){token, smaller(token + block, tokens)}, strip * STRIP,
                            smaller(STRIPS_AT_ONCE, end - strip), (following - strip) * STRIP * w->row_bytes);
        }
    }
}

TARGET static void rotated_product(const void *arguments, const Thread *thread) {
    const Product *p = arguments;
    const int64_t tokens = tokens_in(thread->tensors + p->x);
    Worker worker = {p, thread, thread->scratch, (int8_t *)((StripGroup *)thread->scratch + 2 * groups_in(p->w))};
    const int bias = tokens <= FEW_TOKENS ? WEIGHT_BIAS / 2 : WEIGHT_BIAS; /* as dot_groups says */
    if (p->w->grids)
        for (int i = 0; i < 16 * LEVELS; i += sizeof(Words))
            store(worker.grids + i, (Floats)((WrappingBytes)load(p->w->grids + i) + (uint8_t)bias));
    if (p->w->format == TRELLIS)
        for (int i = 0; i < 2 * LEVELS; i++)
            worker.grids[i] = trellis_level(p->w, i / LEVELS, i % LEVELS) ^ WEIGHT_BIAS;
    if (p->w->format == ADDITIVE_PQ) /* one table of each two takes the bias */
        for (int i = 0; i < 2 * LEVELS * p->w->block; i++)
            worker.grids[i] = ((const uint8_t *)p->w->codebook)[i] + (i & LEVELS ? WEIGHT_BIAS : 0);
    if (p->w->format == PQ && bits_in_place(p->w)) /* a code beyond the codebook is clamped, as in unpack_pq.c */
        for (int i = 0; i < 1 << pq_bits(p->w); i++)
            worker.grids[i] = ((const uint8_t *)p->w->codebook)[smaller(i, p->w->centroids - 1)] + bias;
    if (tokens <= PANEL) multiply_one_panel(&worker, tokens);
    else multiply_many_panels(&worker, tokens);
}

#endif
