/* The product of rounded tokens with a matrix in a rotated format. This file divides the work among threads and turns
 * the sums of rotated_tiles.h and trellis_tiles.h into outputs.
 *
 * Up to one panel of tokens, as in decode, is bound by memory: each thread takes a fixed share of the rows, and reads
 * it as several streams or fetches it while it multiplies. More tokens are bound by arithmetic, and are cut into tasks
 * that threads take as they come free.
 */
#ifndef HFQUANT_ROTATED_PRODUCT_H
#define HFQUANT_ROTATED_PRODUCT_H

#include "rotated_tiles.h"
#include "trellis_tiles.h"

enum {
    /* The bytes of rounded tokens in a task, which stay in L2 as the strips pass. AVX-512 CPUs have a larger L2. */
    BLOCK_BYTES = (WIDTH == 16 ? 768 : 256) << 10,
    TASK_STRIPS = 4,         /* the most strips in a task */
    STREAM_STRIPS = 15       /* the most strips that are read as one set of streams */
};

/* Turns sums of integer products into x @ w.T, by applying the row scales, the offset and PQ's outliers. */
INLINE void finish_tile(const Matrix *w, const TokenGroup *panel, const float *x, int tokens, int64_t row, Tile *tile) {
    for (int r = 0; r < STRIP && row + r < w->rows; r += WIDTH) {
        const int count = smaller(WIDTH, w->rows - row - r);
        const Floats scale = load_up_to(w->scale + row + r, count);
        for (int t = 0; t < tokens; t++)
            store(tile->sums[t] + r, multiply_add(load(tile->sums[t] + r), scale, spread(panel[t].shift)));
        for (int64_t j = 0; j < w->outliers; j++) {
            int32_t columns[WIDTH] = {0};
            float values[WIDTH] = {0};
            for (int64_t i = 0, at = (row + r) * w->outliers + j; i < count; i++, at += w->outliers)
                columns[i] = outlier_column(w, at), values[i] = w->outlier_values[at];
            for (int t = 0; t < tokens; t++) {
                const Floats inputs = gather(x + t * w->columns, (Words)load(columns));
                store(tile->sums[t] + r, multiply_add(inputs, load(values), load(tile->sums[t] + r)));
            }
        }
    }
}

/* What one thread needs for its part of a product. */
typedef struct {
    const Product *p;
    const Thread *thread;
    StripGroup *packed;
    int8_t *unpacked;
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
    clear(tile);
    for (int64_t g = 0; g < groups_in(worker->p->w); g++, packed += is_reused) {
        const uint8_t *upcoming = rows.codes + ahead + g * STRIP * group_bytes(rows.bits);
        pack_group(&rows, g, FETCHES_IN_TILES ? 0 : ahead, packed);
        multiply_panel(packed, panel + g * PANEL, 1, tokens, tile, wanted, ahead ? upcoming : NULL);
    }
}

/* Multiplies a panel by a strip that is not yet packed, and prefetches the strip that lies `ahead` bytes on. */
INLINE void multiply_first_panel(const Worker *worker, int64_t token, int tokens, int64_t row, int64_t ahead,
                                 StripGroup *packed, Tile *tile, Lines *wanted) {
    const Matrix *w = worker->p->w;
    const int is_few = tokens_in(worker->thread->tensors + worker->p->x) <= FEW_TOKENS;
    if (w->format == TRELLIS) {
        const TokenGroup *panel = panel_at(worker, token);
        decode_trellis_strip(w, row, worker->grids, worker->unpacked, panel, is_few ? tokens : 0, tile, packed);
        if (!is_few) clear(tile), multiply_panel(packed, panel, groups_in(w), tokens, tile, wanted, NULL);
        return;
    }
    const int in_place = row < rows_in_place(w);
    const Rows rows = in_place ? stored_rows(w, row, 1, worker->grids) : unpacked_rows(w, row, worker->unpacked);
    if (!is_few) return pack_and_multiply(worker, rows, in_place ? ahead : 0, token, tokens, packed, tile, wanted);
    for (int first = 0; first < STRIP; first += WIDTH)
        multiply_few(rows, panel_at(worker, token), groups_in(w), tokens, tile, first);
}

/* Multiplies a range of tokens by up to STRIPS_AT_ONCE strips. */
TARGET static void multiply_strips(const Worker *worker, Range tokens, int64_t row, int strips, int64_t ahead) {
    const int64_t groups = groups_in(worker->p->w), turns = groups * PANEL * strips / TILE_TOKENS;
    for (int64_t t = tokens.first; t < tokens.end; t += PANEL) {
        const int count = smaller(PANEL, tokens.end - t), is_first = t == tokens.first;
        const int as_pair = STRIPS_AT_ONCE == 2 && strips == 2 && count == PANEL && !is_first;
        Lines wanted[2];
        Tile tiles[2];
        for (int s = 0; s < strips; s++) {
            StripGroup *packed = worker->packed + s * groups;
            wanted[s] = lines_of_tile(worker->p, worker->thread, t, count, row + s * STRIP, turns);
            if (is_first) multiply_first_panel(worker, t, count, row + s * STRIP, ahead, packed, tiles + s, wanted + s);
            else clear(tiles + s);
            if (!is_first && !as_pair)
                multiply_panel(packed, panel_at(worker, t), groups, count, tiles + s, wanted + s, NULL);
        }
        if (as_pair) multiply_panel_by_pair(worker->packed, panel_at(worker, t), groups, tiles, wanted);
        for (int s = 0; s < strips; s++) finish_and_store(worker, t, count, row + s * STRIP, tiles + s);
    }
}

/* Multiplies one panel by up to STREAM_STRIPS strips, which is bound by memory bandwidth.
 *
 * A core fetches one long run of addresses more slowly than several, since its hardware prefetcher then works on
 * several pages at once. So the rows are cut into as many runs as there are lanes, and each lane walks along its own.
 * The sums come out interleaved, and are put back in order. */
TARGET static void stream_strips(const Worker *worker, int tokens, int64_t row, int strips) {
    const Matrix *w = worker->p->w;
    const int lanes = tokens <= FEW_TOKENS ? WIDTH : STRIP, spacing = strips * STRIP / lanes;
    _Alignas(64) float interleaved[PANEL][STREAM_STRIPS * STRIP]; /* each token's sums, as [spacing, lanes] */
    Tile tile;
    for (int i = 0; i < spacing; i++) {
        const Rows rows = stored_rows(w, row + i, spacing, worker->grids);
        for (int at = i * lanes; at < (i + 1) * lanes; at += 16) { /* what finishing will need, a little at a time */
            prefetch(w->scale, (row + at) * sizeof(float));
            if (w->bias) prefetch(w->bias, (row + at) * sizeof(float));
        }
        if (tokens <= FEW_TOKENS) multiply_few(rows, panel_at(worker, 0), groups_in(w), tokens, &tile, 0);
        else pack_and_multiply(worker, rows, STREAM_AHEAD, 0, tokens, worker->packed, &tile, &(Lines){0});
        for (int t = 0; t < tokens; t++)
            for (int lane = 0; lane < lanes; lane += WIDTH)
                store(interleaved[t] + i * lanes + lane, load(tile.sums[t] + lane));
    }
    for (int first = 0; first < strips * STRIP; first += STRIP) {
        for (int r = 0; r < STRIP; r += WIDTH) {
            /* Row n is at [n % spacing, n / spacing]. For numbers this small, the quotient is exact in float. */
            const Integers n = lane_numbers() + (first + r);
            const Floats quotient = (__builtin_convertvector(n, Floats) + 0.5f) * (1.0f / spacing);
            const Integers lane = __builtin_convertvector(quotient, Integers);
            const Words places = (Words)((n - lane * spacing) * lanes + lane);
            for (int t = 0; t < tokens; t++) store(tile.sums[t] + r, gather(interleaved[t], places));
        }
        finish_and_store(worker, 0, tokens, row + first, &tile);
    }
}

/* Runs a product of up to PANEL tokens. A thread takes the same rows in every call, which may still be cached. */
INLINE void multiply_one_panel(const Worker *worker, int tokens) {
    const Matrix *w = worker->p->w;
    const Thread *thread = worker->thread;
    const int64_t strips = ceil_div(w->rows, STRIP), end = strips * (thread->index + 1) / thread->count;
    const int64_t streamed = tokens > FEW_TOKENS && FETCHES_IN_TILES ? 0 : rows_in_place(w) / STRIP;
    int64_t strip = strips * thread->index / thread->count;
    for (int64_t left; (left = smaller(end, streamed) - strip) > 0;) {
        const int count = ceil_div(left, ceil_div(left, STREAM_STRIPS));
        stream_strips(worker, tokens, strip * STRIP, count);
        strip += count;
    }
    for (; strip < end; strip++) multiply_strips(worker, (Range){0, tokens}, strip * STRIP, 1, STRIP * w->row_bytes);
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
    if (p->w->grids)
        for (int i = 0; i < 16 * LEVELS; i += sizeof(Words))
            store(worker.grids + i, (Floats)((Words)load(p->w->grids + i) ^ WEIGHT_BIAS * 0x01010101u));
    if (p->w->format == TRELLIS)
        for (int i = 0; i < 2 * LEVELS; i++) worker.grids[i] = trellis_level(p->w, i / LEVELS, i % LEVELS) ^ WEIGHT_BIAS;
    if (p->w->format == PQ && bits_in_place(p->w)) /* a code beyond the codebook is clamped, as in unpack_pq.c */
        for (int i = 0; i < 1 << pq_bits(p->w); i++)
            worker.grids[i] = ((const uint8_t *)p->w->codebook)[smaller(i, p->w->centroids - 1)] ^ WEIGHT_BIAS;
    if (tokens <= PANEL) multiply_one_panel(&worker, tokens);
    else multiply_many_panels(&worker, tokens);
}

#endif
