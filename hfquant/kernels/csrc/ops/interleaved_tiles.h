/* The inner loops of rotated_product.h for trellis and pq-additive, which formats/trellis.py and pq.py define.
 *
 * Their rows are stored interleaved, so a vector holds a word of each of WIDTH rows, as in a packed strip. Decoding
 * needs no shuffle across lanes, the trellis's taps are whole lines, and a dot product ends with no sum across lanes.
 * That pays for the extra instructions that it takes to decode.
 *
 * An instruction set defines look_up_bytes(table, nibbles), where each byte's low nibble indexes 16 bytes, and
 * choose_bytes(selectors, if_set, if_clear), which goes by the top bit of each byte.
 */
#ifndef HFQUANT_INTERLEAVED_TILES_H
#define HFQUANT_INTERLEAVED_TILES_H

#include "rotated_tiles.h"

enum {
    LONGEST_TAP = 6,
    TAIL_LINES = 8,     /* whole groups that include every line whose taps pass the end of the plane */
    MOST_TABLES = 8,    /* of LEVELS bytes each: pq-additive has two for each weight of a block */
    LINE_VECTORS = LINE_ROWS / WIDTH
};

typedef struct {
    uint32_t words[LINE_ROWS];
} Line;

/* LINE_ROWS rows, ready to decode. */
typedef struct {
    const Line *plane, *lowest_bits;
    int64_t tail_start, ahead; /* in lines, and in bytes */
    _Alignas(64) Line tail[TAIL_LINES + LONGEST_TAP]; /* the plane from `tail_start`, and what taps read past it */
} InterleavedRows;

/* An entry of the two tables that nibbles index. At 2 and 3 bits, a nibble is [the plane's two bits, the parity, the
 * code's lowest bit]. At 4 and 5 it is the plane's four bits, and at 5 the code's lowest bit chooses the table. */
static inline int8_t trellis_level(const Matrix *w, int table, int nibble) {
    if (w->bits >= 4) return w->levels[w->bits == 5 ? nibble << 1 | table : nibble];
    const int8_t level = w->levels[w->bits == 3 ? nibble >> 2 << 1 | (nibble & 1) : nibble >> 2];
    return nibble & 2 ? ~level : level;
}

INLINE Words words_of(const Line *line, int vector) { return (Words)load(line->words + vector * WIDTH); }

/* Prepares the rows from `row` for decoding. A matrix's last rows may not fill the lines, and are padded in
 * `buffer`. */
INLINE void open_rows(const Matrix *w, int bits, int64_t row, Line *buffer, InterleavedRows *rows) {
    const int64_t count = smaller(w->rows - row, LINE_ROWS), length = groups_in(w) * plane_words(bits);
    const uint8_t *codes = w->codes + row * w->row_bytes;
    if (count < LINE_ROWS) {
        memset(buffer, 0, LINE_ROWS * w->row_bytes);
        for (int64_t j = 0; j < w->row_bytes / 4; j++) memcpy(buffer + j, codes + j * count * 4, count * 4);
    }
    rows->plane = count < LINE_ROWS ? buffer : (const Line *)codes;
    rows->lowest_bits = rows->plane + length;
    rows->tail_start = larger(0, length - TAIL_LINES);
    /* Lines are prefetched in their order in memory, but two planes are read side by side from the start. */
    rows->ahead = larger(READ_AHEAD, bits % 2 * length * sizeof(Line));
}

/* Fills `tail`. Past its last word, each stream goes on in the next byte of the first word. */
INLINE void fill_tail(InterleavedRows *rows) {
    const int64_t length = rows->lowest_bits - rows->plane, own = smaller(length, TAIL_LINES);
    UNROLL for (int v = 0; v < LINE_VECTORS; v++) {
        for (int j = 0; j < own; j++)
            store(rows->tail[j].words + v * WIDTH, (Floats)words_of(rows->plane + rows->tail_start + j, v));
        UNROLL for (int j = 0; j < LONGEST_TAP; j++) {
            const Line *wrapped = j < length ? rows->plane + j : rows->tail + own + j - length;
            store(rows->tail[own + j].words + v * WIDTH, (Floats)(words_of(wrapped, v) >> 8));
        }
    }
}

/* Returns the first line of group g. The tail is filled late, once its lines have been prefetched. */
INLINE const Line *lines_of_group(InterleavedRows *rows, int format, int bits, int64_t g, Share share) {
    const int64_t first = g * plane_words(bits);
    const void *upcoming = ahead_in(share, rows->plane + g * 2 * bits, rows->ahead);
    UNROLL for (int j = 0; j < 2 * bits; j++) prefetch(upcoming, j * sizeof(Line));
    if (format != TRELLIS) return rows->plane + first;
    if (first == rows->tail_start) fill_tail(rows);
    return first < rows->tail_start ? rows->plane + first : rows->tail + (first - rows->tail_start);
}

INLINE Words top_bits_as_masks(Words bytes) { return (Words)((Bytes)bytes < 0); }

/* Decodes a word of pq-additive codes into its fields, one for each weight of a block. */
INLINE void decode_additive(int block, Words codes, const uint8_t *tables, Words fields[4]) {
    const Words mirrors[] = {top_bits_as_masks(codes), top_bits_as_masks(codes + codes)};
    UNROLL for (int f = 0; f < block; f++, tables += 2 * LEVELS) {
        const Words first = look_up_bytes(tables, codes), second = look_up_bytes(tables + LEVELS, codes >> 2);
        fields[f] = (Words)((WrappingBytes)first + (WrappingBytes)second) ^ mirrors[2 * f / block];
    }
}

/* Decodes word j of a trellis group into its fields: field f is the group's quad j + f * plane_words(bits). */
INLINE void decode_trellis(int bits, const Line *lines, const Line *lowest_bits, int j, int v, const uint8_t *table,
                           Words fields[4]) {
    const Words codes = words_of(lines + j, v) ^ words_of(lines + j + 1, v) ^ words_of(lines + j + 6, v);
    const Words parities = words_of(lines + j + 2, v) ^ words_of(lines + j + 4, v);
    if (bits >= 4) {
        UNROLL for (int f = 0; f < 2; f++) {
            Words levels = look_up_bytes(table, codes >> 4 * f);
            if (bits == 5) {
                const Words is_odd = words_of(lowest_bits + j % 2, v) << (7 - 4 * f - j / 2);
                levels = choose_bytes(is_odd, look_up_bytes(table + LEVELS, codes >> 4 * f), levels);
            }
            fields[f] = levels ^ top_bits_as_masks(parities << (4 - 4 * f));
        }
        return;
    }
    UNROLL for (int f = 0; f < 2; f++) { /* fields f and f + 2 become the low and the high nibbles */
        Words nibbles = (codes << (2 - 2 * f) & 0xCCCCCCCC) | (parities >> 2 * f & 0x22222222);
        if (bits == 3) nibbles |= words_of(lowest_bits + j % 2, v) >> (2 * f + j / 2) & 0x11111111;
        fields[f] = look_up_bytes(table, nibbles), fields[f + 2] = look_up_bytes(table, nibbles >> 4);
    }
}

/* Decodes LINE_ROWS rows. Their lanes, from `first`, get the products with `tokens` tokens in the tile, or if
 * `tokens` is zero, the weights themselves in `packed`. */
INLINE void decode_rows(const Matrix *w, int format, int bits, int64_t row, const uint8_t *grid, Line *buffer,
                        Share share, const TokenGroup *panel, int tokens, Tile *tile, StripGroup *packed, int first) {
    const int words = plane_words(bits);
    uint8_t table[MOST_TABLES * LEVELS]; /* a copy that no store can reach stays in a register */
    memcpy(table, grid, sizeof table);
    InterleavedRows rows;
    open_rows(w, bits, row, buffer, &rows);
    Floats sums[FEW_TOKENS][LINE_VECTORS] = {0};
    for (int64_t g = 0, groups = groups_in(w); g < groups; g++, panel += PANEL) {
        const Line *lines = lines_of_group(&rows, format, bits, g, share);
        Words dots[FEW_TOKENS][LINE_VECTORS], fields[4];
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int v = 0; v < LINE_VECTORS; v++) dots[t][v] = spread_word(&panel[t].start);
        UNROLL for (int j = 0; j < words; j++) {
            UNROLL for (int v = 0; v < LINE_VECTORS; v++) {
                if (format == ADDITIVE_PQ) decode_additive(8 / bits, words_of(lines + j, v), table, fields);
                else decode_trellis(bits, lines, rows.lowest_bits + 2 * g, j, v, table, fields);
                UNROLL for (int q = j; q < QUADS; q += words) {
                    const Words weights = fields[q / words];
                    if (!tokens) store(packed[g].quads[q] + first + v * WIDTH, (Floats)weights);
                    UNROLL for (int t = 0; t < tokens; t++)
                        dots[t][v] = add_dots(dots[t][v], weights, spread_word(panel[t].codes + 4 * q));
                }
            }
            __asm__ volatile("" ::: "memory"); /* or the compiler keeps every tap in a register, and spills */
        }
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int v = 0; v < LINE_VECTORS; v++)
                sums[t][v] = add_group(sums[t][v], widen_sums(dots[t][v]), panel[t].step);
    }
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < LINE_VECTORS; v++) store(tile->sums[t] + first + v * WIDTH, sums[t][v]);
}

/* Decodes the strip from `row`, and multiplies up to FEW_TOKENS by it, or if `tokens` is zero, fills `packed`. Lanes
 * past the matrix's last row repeat earlier ones, and are never stored. */
TARGET NOINLINE static void decode_lines(const Matrix *w, int64_t row, const uint8_t *grid, void *buffer, Share share,
                                         const TokenGroup *panel, int tokens, Tile *tile, StripGroup *packed) {
    for (int first = 0; first < STRIP; first += LINE_ROWS) {
        const int64_t from = row + first < w->rows ? row + first : row;
#define DECODE(format, bits, n) decode_rows(w, format, bits, from, grid, buffer, share, panel, n, tile, packed, first)
#define IN_ITS_FORMAT(n)                                                                                \
    (w->format == ADDITIVE_PQ ? (w->block == 2 ? DECODE(ADDITIVE_PQ, 4, n) : DECODE(ADDITIVE_PQ, 2, n)) \
     : w->bits < 4            ? (w->bits == 2 ? DECODE(TRELLIS, 2, n) : DECODE(TRELLIS, 3, n))          \
                              : (w->bits == 4 ? DECODE(TRELLIS, 4, n) : DECODE(TRELLIS, 5, n)))
        if (tokens == 1) IN_ITS_FORMAT(1);
        else if (tokens) IN_ITS_FORMAT(FEW_TOKENS);
        else IN_ITS_FORMAT(0);
    }
}

#endif
