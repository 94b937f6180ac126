/* The product of rounded tokens with an int8-static matrix: a linear layer, or a convolution as an implicit GEMM. This
 * file divides the work among threads, finds each token's bytes, and runs the tiles of static_tiles.h over them.
 *
 * A token is a few runs of bytes. For a convolution these are the rows of its window, read where they lie in the image.
 * The sums are exact, so they do not depend on how the work is divided. A thread's last tiles prefetch its share of the
 * next product's weights, `Product.next`.
 */
#ifndef HFQUANT_STATIC_PRODUCT_H
#define HFQUANT_STATIC_PRODUCT_H

#include "static_tiles.h"

/* ---- Inputs ---- */

INLINE void copy_words(uint8_t *to, const uint8_t *from, int64_t words) {
    if (words == 1) memcpy(to, from, 4); /* a pixel of a photograph, which is not worth a call */
    else memcpy(to, from, 4 * words);
}

/* Points to each row of each pixel's window. A row that is not contiguous in the image, because it crosses an edge or
 * is dilated, is put together in `spare`, whose first run is all padding. Padding is the input's zero. */
TARGET static void find_windows(const StaticProduct *op, const Thread *thread, Range pixels, const uint8_t **runs,
                                uint8_t *spare) {
    const Matrix *w = op->product.w;
    const Window down = op->sliding.down, across = op->sliding.across;
    const int64_t pixel_bytes = 4 * words_per_tap(w), run_bytes = across.kernel * pixel_bytes;
    const uint8_t *images = data_of(thread, op->product.rounded);
    const uint8_t *blank = memset(spare, *w->input_zero - INPUT_DROP, run_bytes);
    Cursor at = cursor_at(&op->sliding, thread, pixels.first);
    const int64_t last_left = across.dilation == 1 ? at.width - across.kernel : -1; /* of a contiguous row */
    for (int64_t pixel = pixels.first, count; pixel < pixels.end; pixel += count, runs += count * down.kernel) {
        const int64_t top = at.down * down.stride - down.padding, left = at.across * across.stride - across.padding;
        const int is_contiguous = left >= 0 && left <= last_left; /* and then so are the next `count` windows */
        count = is_contiguous ? smaller((last_left - left) / across.stride + 1, pixels.end - pixel) : 1;
        for (int64_t i = 0, y = top; i < down.kernel; i++, y += down.dilation) {
            const uint8_t *run = blank, *line = images;
            int64_t step = 0;
            if (y >= 0 && y < at.height) {
                line += (at.image * at.height + y) * at.width * pixel_bytes;
                run = is_contiguous ? line + left * pixel_bytes : (spare += run_bytes);
                step = across.stride * pixel_bytes;
                for (int64_t j = 0, x = left; !is_contiguous && j < across.kernel; j++, x += across.dilation) {
                    const uint8_t *from = x < 0 || x >= at.width ? blank : line + x * pixel_bytes;
                    copy_words(spare + j * pixel_bytes, from, pixel_bytes / 4);
                }
            }
            _Pragma("GCC unroll 4") for (int64_t n = 0; n < count; n++) runs[n * down.kernel + i] = run + n * step;
        }
        at.across += count - 1, advance(&at);
    }
}

/* ---- Outputs ---- */

/* Transposes `staged`, which is [pixels, LANES], into the NCHW planes of y, from channel `row` on. */
TARGET static void store_planes(const Tensor *y, const float *staged, Range pixels, int64_t row) {
    for (int r = 0; r < LANES && row + r < y->width; r += WIDTH)
        for (int64_t pixel = pixels.first, count; pixel < pixels.end; pixel += count) {
            const int64_t image = pixel / y->length, place = pixel % y->length;
            count = smaller(WIDTH, smaller(pixels.end - pixel, y->length - place));
            Floats v[WIDTH];
            UNROLL for (int i = 0; i < WIDTH; i++)
                v[i] = load(staged + (pixel - pixels.first + smaller(i, count - 1)) * LANES + r);
            transpose(v);
            float *planes = (float *)y->data + (image * y->width + row + r) * y->length + place;
            UNROLL for (int i = 0; i < WIDTH; i++)
                if (row + r + i < y->width)
                    prefetch(planes + i * y->length, 128), store_up_to(planes + i * y->length, v[i], count);
        }
}

/* ---- The op ---- */

typedef struct {
    Range tokens, strips;
} Rectangle;

/* Returns this thread's tokens and strips. Threads divide the tokens, the strips or both, whichever costs least. A
 * thread's place is the same in every layer, so that its pixels are in its cache and it can prefetch its own
 * weights. */
INLINE Rectangle rectangle_of(const Thread *thread, int64_t tokens, int64_t rows) {
    /* Packing a strip takes as long as multiplying it by this many tokens. Fetching a token takes a quarter as long as
     * multiplying it by a strip, so costs are counted in those quarters. */
    enum { PACKING_COST = 24 };
    const int64_t strips = ceil_div(rows, LANES);
    int64_t across = 1, least = INT64_MAX;
    for (int parts = 1; parts <= thread->count; parts++) {
        const int64_t strips_each = ceil_div(strips, parts), tokens_each = ceil_div(tokens, thread->count / parts);
        const int64_t cost = (4 * strips_each + 1) * (tokens_each + PACKING_COST);
        if (cost < least) least = cost, across = parts;
    }
    const int64_t down = thread->count / across, i = thread->index / across, j = thread->index % across;
    if (i >= down) return (Rectangle){{0, 0}, {0, 0}};
    return (Rectangle){{tokens * i / down, tokens * (i + 1) / down}, {strips * j / across, strips * (j + 1) / across}};
}

/* Multiplies a block of tokens by the packed strips, in tiles of similar sizes so that none is nearly empty. The
 * block's first span also measures the inputs, for short sums. */
TARGET static void multiply_span(StaticWork *work, const Thread *thread, Rectangle part, const char *packed,
                                 const uint8_t *const *runs, float *staged, int is_first) {
    const StaticProduct *op = work->op;
    const int64_t tokens = part.tokens.end - part.tokens.first, tiles = ceil_div(tokens, STATIC_TOKENS);
    enum { AHEAD = 24 }; /* how many tokens ahead the floats are prefetched */
    const int64_t short_tiles = tokens / tiles, long_tiles = tokens % tiles;
    const int64_t rows = work->w->rows, first_row = part.strips.first * LANES, end_row = part.strips.end * LANES;
    /* If these strips are the whole matrix, the tiles pass through the residual or the output in order. That traffic
     * then bounds the layer, so it is prefetched in place of the next weights. */
    const float *floats = work->residual ? work->residual : op->writes_planes ? NULL : work->y;
    const int streams_floats = floats && end_row - first_row >= rows;
    if (streams_floats) work->pace = ceil_div(STATIC_TOKENS * LANES * sizeof(float), work->runs * work->run_quads);

    for (int64_t i = 0, t = 0; i < tiles; i++) {
        const int count = short_tiles + (i < long_tiles);
        Place place = {(const StaticStrip *)packed, part.tokens.first + t, first_row, NULL,
                       op->writes_planes ? LANES : rows};
        if (work->norms) {
            uint16_t *norms = work->norms + i * (4 * work->runs * work->run_quads / CHUNK_BYTES);
            if (is_first) measure_inputs(work, runs + t * work->runs, count, norms);
            place.norms = norms;
        }
        if (op->sliding.grid == NONE) place.marks = (const float *)runs[t] + work->run_quads;
        if (streams_floats) work->ahead = (uintptr_t)floats + (place.token + AHEAD) * rows * sizeof(float);
        for (; place.row < end_row; place.row += LANES) {
            if (work->y) place.y = op->writes_planes ? staged + t * LANES : work->y + place.token * rows + place.row;
            for (int n = 0; floats && !streams_floats && n < count; n++)
                UNROLL for (int r = 0; r < LANES; r += 16)
                    prefetch(floats, ((place.token + n) * rows + place.row + r) * sizeof(float));
            multiply_static(work, &place, runs + t * work->runs, count);
            place.strip = (const StaticStrip *)((const char *)place.strip + work->strip_bytes);
        }
        t += count;
    }
    if (op->writes_planes)
        store_planes(thread->tensors + op->product.y, staged, part.tokens, part.strips.first * LANES);
}

INLINE void multiply_blocks(StaticWork *work, const Thread *thread, Rectangle mine, uintptr_t afterwards) {
    const StaticProduct *op = work->op;
    const Matrix *w = work->w;
    const Tensor *rounded = thread->tensors + op->product.rounded;
    const StaticScratch layout = static_scratch(op, tokens_in(thread->tensors + op->outputs));
    char *const scratch = thread->scratch;
    const uint8_t **runs = (const uint8_t **)(scratch + layout.runs);
    uint8_t *const edges = (uint8_t *)scratch + layout.edges;
    if (*w->input_zero == INPUT_DROP) work->zero_run = edges;

    const int64_t tokens = mine.tokens.end - mine.tokens.first, blocks = ceil_div(tokens, layout.block);
    if (suits_short_sums(work, tokens)) work->norms = (uint16_t *)(scratch + layout.norms);
    const int64_t strips = mine.strips.end - mine.strips.first;
    const int64_t spans = op->writes_planes ? strips : ceil_div(strips, larger(1, SPAN_BYTES / work->strip_bytes));
    for (int64_t b = 0; b < blocks && !is_interrupted(thread); b++) {
        Rectangle part = {{mine.tokens.first + tokens * b / blocks, mine.tokens.first + tokens * (b + 1) / blocks}};
        if (op->sliding.grid != NONE) find_windows(op, thread, part.tokens, runs, edges);
        for (int64_t t = part.tokens.first; op->sliding.grid == NONE && t < part.tokens.end; t++)
            runs[t - part.tokens.first] = (const uint8_t *)((float *)rounded->data + t * rounded->width);

        for (int64_t span = 0; span < spans; span++) {
            part.strips = (Range){mine.strips.first + strips * span / spans,
                                  mine.strips.first + strips * (span + 1) / spans};
            for (int64_t s = part.strips.first; (spans > 1 || b == 0) && s < part.strips.end; s++) {
                StaticStrip *strip = (StaticStrip *)(scratch + (s - part.strips.first) * work->strip_bytes);
                describe_strip(op, s * LANES, strip);
                pack_static_strip(w, s * LANES, (float *)(scratch + layout.rows), strip);
                if (work->norms) measure_strip(strip, quads_in(w));
            }
            /* As many bytes as these strips have are prefetched, evenly over their tiles. */
            const int64_t following = span + 1 < spans ? part.strips.end : mine.strips.first;
            const int is_last = span + 1 >= spans && b + 1 >= blocks;
            work->ahead = is_last ? afterwards : (uintptr_t)w->codes + following * LANES * w->row_bytes;
            work->pace = smaller(64, ceil_div(4 * LANES, ceil_div(part.tokens.end - part.tokens.first, STATIC_TOKENS)));
            multiply_span(work, thread, part, scratch, runs, (float *)(scratch + layout.staged), span == 0);
        }
    }
}

INLINE void multiply_few_static(StaticWork *work, const Thread *thread, Rectangle mine) {
    const Tensor *rounded = thread->tensors + work->op->product.rounded;
    for (int64_t row = mine.strips.first * LANES; row < mine.strips.end * LANES; row += LANES) {
        describe_strip(work->op, row, thread->scratch);
        for (int64_t t = mine.tokens.first; t < mine.tokens.end; t++) {
            const float *token = (float *)rounded->data + t * rounded->width;
            Words tile[1][4];
            multiply_stored_rows(work->w, row, thread->scratch, (const uint8_t *)token, tile[0]);
            const Place place = {thread->scratch, t, row, work->y + t * work->w->rows + row, 0,
                                 .marks = token + work->run_quads};
            store_static_tokens(work, place, 1, tile);
        }
    }
}

TARGET static void static_product(const void *arguments, const Thread *thread) {
    const StaticProduct *op = arguments;
    const Product *p = &op->product;
    const Matrix *w = p->w, *next = p->next ? p->next : w;
    const int64_t tokens = tokens_in(thread->tensors + op->outputs), runs = runs_in(op);
    const Rectangle mine = rectangle_of(thread, tokens, w->rows);
    if (mine.tokens.first == mine.tokens.end || mine.strips.first == mine.strips.end) return;

    const int64_t quad_bytes = round_up(quads_in(w), WIDTH) * sizeof(Words[4]);
    const int64_t strip_bytes = sizeof(StaticStrip) + quad_bytes + bytes_of_limits(quads_in(w));
    StaticWork work = {op, w, runs, quads_in(w) / runs, strip_bytes, p->epilogue.activation,
                       data_of(thread, p->epilogue.residual), data_of(thread, p->epilogue.factor),
                       data_of(thread, p->y)};
    for (int i = 0; i < READERS && op->readers[i].w; i++)
        work.rounded[i] = data_of(thread, op->readers[i].rounded), work.zeros[i] = *op->readers[i].w->input_zero;

    if (op->sliding.grid == NONE && tokens <= FEW_TOKENS && w->taps == 1 && w->columns % sizeof(Words) == 0)
        return multiply_few_static(&work, thread, mine);
    const int64_t next_row = rectangle_of(thread, tokens, next->rows).strips.first * LANES;
    multiply_blocks(&work, thread, mine, (uintptr_t)next->codes + next_row * next->row_bytes);
    /* One sum shows both a NaN and a value that overflowed an int32, and costs less than capping each value. */
    if (!(sum_lanes(work.squares[0] + work.squares[1]) < 0x1p61f)) *thread->failed = 1;
}

#endif
