/* The inner loops of rotated_product.h: exact integer dot products of weights with rounded tokens.
 *
 * Each output is the sum over groups, in order, of a dot product times that group's step. There are two ways to get
 * those dot products, and since both are exact, they give the same bits:
 *
 *   - For decode, which memory bounds, WIDTH rows are multiplied as they are stored, and each row's lanes are then
 *     summed. The rows may lie any stride apart, so that they can be read as separate streams.
 *   - For more tokens, a strip of rows is transposed in the cache so that each lane is one row. Four bytes of a token
 *     are then broadcast to all lanes, and any number of tokens is multiplied with no padding.
 *
 * An instruction set defines:
 *
 *   WEIGHT_BIAS               128 if its dot product wants unsigned weights, or else 0
 *   TILE_TOKENS, TILE_VECTORS the size of a tile of integer sums that fills its registers
 *   add_dots(sums, w, x)      adds the products of each word's four bytes to that word's sum
 *   add_sums, widen_sums      for sums that it keeps as pairs of 16 bits
 *   order_for_tiles(group)    reorders a group's bytes, if its 16-bit sums need that
 *   sum_each(vectors)         lane i of the result is the sum of the lanes of vector i
 *   look_up_int4(...)         a group of int4 codes, through its two grids
 *   gather_bytes(...)         16 bytes from each of a vector's worth of addresses, each shuffled by its `places`
 *   look_up_levels(...)       each byte's entry in a table of 32 or 64 bytes
 */
#ifndef HFQUANT_ROTATED_TILES_H
#define HFQUANT_ROTATED_TILES_H

enum {
    PARTS = GROUP / sizeof(Words), /* vectors in a group of codes */
    QUADS = GROUP / 4,             /* words in a group */
    FEW_TOKENS = 2,                /* up to here, transposing the weights costs more than it saves */
    STREAM_AHEAD = 256             /* how many bytes ahead a stream of weights is prefetched */
};

/* Returns a token's first group. Its other groups follow at a stride of PANEL. */
INLINE TokenGroup *token_groups(void *rounded, const Matrix *w, int64_t token) {
    return (TokenGroup *)rounded + token / PANEL * groups_in(w) * PANEL + token % PANEL;
}

/* Returns, in each lane, the negative of what WEIGHT_BIAS adds to the dot products with these codes. */
INLINE Words bias_correction(const Words codes[PARTS]) {
    Words sums = {0};
    UNROLL for (int i = 0; WEIGHT_BIAS && i < PARTS; i++)
        sums = add_dots(sums, (Words){0} + WEIGHT_BIAS * 0x01010101u, (Words)(-(Bytes)codes[i]));
    return sums;
}

/* Rows that are read together, a row to each lane. */
typedef struct {
    const uint8_t *codes;
    const uint8_t *choices; /* for int4, and otherwise NULL */
    const uint8_t *grids;   /* int4's, or pq's codebook, with WEIGHT_BIAS added */
    int64_t stride;         /* bytes from one lane's row of codes to the next lane's */
    int bits;               /* bits in a code, which also identify the format */
} Rows;

/* Returns the bits of a code if these loops can read the format as stored (int8, int4, scalar pq), or else 0. */
INLINE int bits_in_place(const Matrix *w) {
    if (w->format == PQ) return w->block == 1 && (pq_bits(w) == 5 || pq_bits(w) == 6) ? pq_bits(w) : 0;
    return w->format == INT8 ? 8 : w->format == INT4 ? 4 : 0;
}

#define WITH_CONSTANT_BITS(bits, call) ((bits) == 8 ? call(8) : (bits) == 4 ? call(4) : (bits) == 5 ? call(5) : call(6))

INLINE int group_bytes(int bits) { return GROUP * bits / 8; }

/* Returns how many rows can be read in place: the whole strips whose last groups stay within the tensor. */
INLINE int64_t rows_in_place(const Matrix *w) {
    const int bits = bits_in_place(w);
    if (!bits) return 0;
    const int64_t spare = ceil_div(groups_in(w) * group_bytes(bits) - w->row_bytes, w->row_bytes);
    return larger(0, w->rows - spare) / STRIP * STRIP;
}

INLINE Rows stored_rows(const Matrix *w, int64_t row, int spacing, const uint8_t *grids) {
    const uint8_t *choices = w->format == INT4 ? w->choices + row * groups_in(w) : NULL;
    return (Rows){w->codes + row * w->row_bytes, choices, grids, spacing * w->row_bytes, bits_in_place(w)};
}

/* Unpacks a strip that cannot be read in place to int8. Rows past the matrix's last are zeros. */
INLINE Rows unpacked_rows(const Matrix *w, int64_t row, int8_t *buffer) {
    const int64_t stride = groups_in(w) * GROUP;
    for (int r = 0; r < STRIP; r++) {
        if (row + r < w->rows) unpack_row(w, row + r, buffer + r * stride);
        else memset(buffer + r * stride, 0, stride);
    }
    return (Rows){(uint8_t *)buffer, NULL, NULL, stride, 8};
}

/* Unpacks one vector of a group of 5- or 6-bit codes, to a byte each. It reads nothing beyond the group.
 *
 * Every 16 codes start on a byte, and fill 16 bytes of the vector. Each pair of them lies within two bytes, which go to
 * a 16-bit lane. A multiplication there stands for a shift that differs from lane to lane. */
INLINE Words spread_codes(const uint8_t *group, int bits, int part) {
    typedef uint16_t Pairs __attribute__((vector_size(sizeof(Words))));
    const uint8_t *addresses[sizeof(Words) / 16];
    Pairs places, to_top;
    UNROLL for (int i = 0; i < WIDTH / 4; i++) {
        const int start = (part * WIDTH / 4 + i) * 2 * bits, loaded = smaller(start, group_bytes(bits) - 16);
        addresses[i] = group + loaded;
        UNROLL for (int pair = 0; pair < 8; pair++) {
            const int byte = start - loaded + pair * 2 * bits / 8;
            places[8 * i + pair] = byte | (byte + 1) << 8;
            to_top[8 * i + pair] = 1 << (16 - 2 * bits - pair * 2 * bits % 8);
        }
    }
    const Pairs pairs = (Pairs)gather_bytes(addresses, (Words)places) * to_top;
    const uint16_t code = (1 << bits) - 1;
    return (Words)((pairs >> (16 - 2 * bits) & code) | (pairs >> (8 - bits) & (uint16_t)(code << 8)));
}

/* Loads group g of WIDTH rows from lane `first`, with WEIGHT_BIAS added, and prefetches each row `ahead` bytes on. */
INLINE void load_rows(const Rows *rows, int bits, int first, int64_t g, int64_t ahead, Words weights[WIDTH][PARTS]) {
    const int64_t stride = rows->stride, choice_stride = stride / (GROUP / 2);
    const uint8_t *codes = rows->codes + first * stride + g * group_bytes(bits);
    const uint8_t *choices = bits == 4 ? rows->choices + first * choice_stride + g : NULL;
    UNROLL for (int r = 0; r < WIDTH; r++) {
        const uint8_t *row = codes + r * stride;
        prefetch(row, ahead);
        if (bits == 4) {
            const unsigned choice = choices[r * choice_stride];
            look_up_int4(row, rows->grids + (choice & 15) * LEVELS, rows->grids + (choice & 0xF0), weights[r]);
        } else {
            UNROLL for (int i = 0; i < PARTS; i++)
                weights[r][i] = bits == 8 ? (Words)load(row + i * sizeof(Words)) ^ WEIGHT_BIAS * 0x01010101u
                                          : look_up_levels(rows->grids, 1 << bits, spread_codes(row, bits, i));
        }
    }
}

INLINE Floats add_group(Floats sums, Words dots, float step) {
    return multiply_add(__builtin_convertvector((Integers)dots, Floats), spread(step), sums);
}

/* ---- Decode ---- */

INLINE void multiply_in_place(Rows rows, int bits, const TokenGroup *token, int64_t groups, int tokens,
                              Tile *tile, int first) {
    Floats sums[FEW_TOKENS] = {0};
    for (int64_t g = 0; g < groups; g++) {
        Words weights[WIDTH][PARTS], codes[PARTS], dots[WIDTH];
        load_rows(&rows, bits, first, g, STREAM_AHEAD, weights);
        UNROLL for (int t = 0; t < tokens; t++) {
            const TokenGroup *group = token + g * PANEL + t;
            UNROLL for (int i = 0; i < PARTS; i++) codes[i] = (Words)load(group->codes + i * sizeof(Words));
            const Words start = bias_correction(codes);
            UNROLL for (int r = 0; r < WIDTH; r++) {
                dots[r] = start;
                UNROLL for (int i = 0; i < PARTS; i++) dots[r] = add_dots(dots[r], weights[r][i], codes[i]);
                dots[r] = widen_sums(dots[r]);
            }
            sums[t] = add_group(sums[t], sum_each(dots), group->step);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) store(tile->sums[t] + first, sums[t]);
}

/* Multiplies up to FEW_TOKENS by WIDTH rows, into the tile's lanes from `first`. */
TARGET NOINLINE static void multiply_few(Rows rows, const TokenGroup *token, int64_t groups, int tokens,
                                         Tile *tile, int first) {
#define ONE_TOKEN(bits) multiply_in_place(rows, bits, token, groups, 1, tile, first)
#define MORE_TOKENS(bits) multiply_in_place(rows, bits, token, groups, FEW_TOKENS, tile, first)
    if (tokens == 1) WITH_CONSTANT_BITS(rows.bits, ONE_TOKEN);
    else WITH_CONSTANT_BITS(rows.bits, MORE_TOKENS);
}

/* ---- Prefill and batches ---- */

/* One group of a strip, transposed. */
typedef struct {
    _Alignas(64) uint32_t quads[QUADS][STRIP];
} StripGroup;

INLINE void pack_rows(const Rows *rows, int bits, int64_t g, int64_t ahead, StripGroup *packed) {
    for (int first = 0; first < STRIP; first += WIDTH) {
        Words weights[WIDTH][PARTS];
        load_rows(rows, bits, first, g, ahead, weights);
        UNROLL for (int r = 0; r < WIDTH; r++) order_for_tiles(weights[r]);
        UNROLL for (int i = 0; i < PARTS; i++) {
            Floats v[WIDTH];
            UNROLL for (int r = 0; r < WIDTH; r++) v[r] = (Floats)weights[r][i];
            transpose(v);
            UNROLL for (int q = 0; q < WIDTH; q++) store(packed->quads[i * WIDTH + q] + first, v[q]);
        }
    }
}

TARGET NOINLINE static void pack_group(const Rows *rows, int64_t g, int64_t ahead, StripGroup *packed) {
#define PACK(bits) pack_rows(rows, bits, g, ahead, packed)
    WITH_CONSTANT_BITS(rows->bits, PACK);
}

/* A burst of prefetches stalls the core until most have arrived. Where a group takes a turn of the inner loop for each
 * of its lines, the next strip is therefore fetched a line a turn. AVX-512's loop is half as long, and keeps bursts. */
enum { FETCHES_IN_TILES = TILE_VECTORS * WIDTH == QUADS };

/* Multiplies tokens by packed strips. One group's integer sums fill the registers, so the float sums over groups are
 * kept in L1. It prefetches from `upcoming`, or if that is NULL, the tokens' next group. */
INLINE void multiply_tile(int tokens, int strips, const StripGroup *strip, const TokenGroup *panel, int64_t groups,
                          Tile tiles[], int token, Lines wanted[], const uint8_t *upcoming) {
    const int vectors = strips * TILE_VECTORS;
    panel += token;
    for (int64_t g = 0; g < groups; g++, strip++, panel += PANEL) {
        UNROLL for (int s = 0; s < strips; s++) prefetch_some(wanted + s);
        for (int first = 0; first < STRIP; first += TILE_VECTORS * WIDTH) {
            const void *lines = FETCHES_IN_TILES && upcoming ? upcoming + 64 * first : (const void *)(panel + PANEL);
            Words dots[TILE_TOKENS][2 * TILE_VECTORS], weights[2 * TILE_VECTORS];
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int j = 0; j < vectors; j++) dots[t][j] = spread_word(&panel[t].start);
            _Pragma("GCC unroll 1") for (int q = 0; q < QUADS; q++) {
                prefetch(lines, 64 * q);
                UNROLL for (int j = 0; j < vectors; j++) {
                    const uint32_t *quads = strip[j / TILE_VECTORS * groups].quads[q];
                    weights[j] = (Words)load(quads + first + j % TILE_VECTORS * WIDTH);
                }
                UNROLL for (int t = 0; t < tokens; t++) {
                    const Words codes = spread_word(panel[t].codes + 4 * q);
                    UNROLL for (int j = 0; j < vectors; j++) dots[t][j] = add_dots(dots[t][j], weights[j], codes);
                }
            }
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int j = 0; j < vectors; j++) {
                    float *place = tiles[j / TILE_VECTORS].sums[token + t] + first + j % TILE_VECTORS * WIDTH;
                    store(place, add_group(load(place), widen_sums(dots[t][j]), panel[t].step));
                }
            __asm__ volatile("" ::: "memory"); /* or the compiler moves the float sums to registers, and spills */
        }
    }
}

TARGET NOINLINE static void multiply_panel(const StripGroup *strip, const TokenGroup *panel, int64_t groups, int tokens,
                                           Tile *tile, Lines *wanted, const uint8_t *upcoming) {
    for (int t = 0; t < tokens; t += TILE_TOKENS) {
#define FIRST_SIX(n) multiply_tile(n, 1, strip, panel, groups, tile, t, wanted, upcoming)
#define NEXT_SIX(n) multiply_tile(smaller(6 + n, TILE_TOKENS), 1, strip, panel, groups, tile, t, wanted, upcoming)
        if (TILE_TOKENS > 6 && tokens > 6) WITH_CONSTANT_UP_TO_6(tokens - 6, NEXT_SIX)
        else WITH_CONSTANT_UP_TO_6(tokens - t, FIRST_SIX)
    }
}

/* Registers that hold a whole panel by one strip also hold half a panel by two. That takes 10 loads in place of 14 for
 * every 24 dot products, and loads are what bound the loop. */
enum { STRIPS_AT_ONCE = (int)TILE_TOKENS == PANEL ? 2 : 1 };

/* Multiplies a whole panel by two packed strips, which lie one after the other in memory. */
TARGET NOINLINE static void multiply_panel_by_pair(const StripGroup *strips, const TokenGroup *panel, int64_t groups,
                                                   Tile tiles[2], Lines wanted[2]) {
    for (int t = 0; t < PANEL; t += PANEL / 2)
        multiply_tile(PANEL / 2, 2, strips, panel, groups, tiles, t, wanted, NULL);
}

#endif
