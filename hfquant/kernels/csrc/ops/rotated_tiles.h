/* The inner loops of rotated_product.h for more than a few tokens: exact integer dot products with rounded tokens.
 *
 * A strip of rows is transposed in the cache so that each lane is one row. Four bytes of a token are then broadcast to
 * all lanes, and any number of tokens is multiplied with no padding. Each output is the sum over groups, in order, of a
 * dot product times that group's step. rotated_rows.h adds the same products in the same order, so it gives the same
 * bits.
 *
 * An instruction set defines:
 *
 *   TILE_TOKENS, TILE_VECTORS the size of a tile of integer sums that fills its registers
 *   order_for_tiles(group)    reorders a group's bytes, if its 16-bit sums need that
 *   transpose_runs(vectors)   lane i of vector q becomes word q of run i
 */
#ifndef HFQUANT_ROTATED_TILES_H
#define HFQUANT_ROTATED_TILES_H

#include "rotated_rows.h"

enum {
    PARTS = GROUP / sizeof(Words), /* vectors in a group of codes */
    QUADS = GROUP / 4              /* words in a group */
};

/* Returns, in each lane, the negative of what WEIGHT_BIAS adds to the dot products with these codes. */
INLINE Words bias_correction(const Words codes[PARTS]) {
    Words sums = {0};
    UNROLL for (int i = 0; WEIGHT_BIAS && i < PARTS; i++)
        sums = add_dots(sums, (Words){0} + WEIGHT_BIAS * 0x01010101u, (Words)(-(Bytes)codes[i]));
    return sums;
}

/* One group of a strip, transposed. */
typedef struct {
    _Alignas(64) uint32_t quads[QUADS][STRIP];
} StripGroup;

/* Packs the rows' first group, and prefetches half as many bytes as that has. */
INLINE void pack_rows(Rows rows, int bits, const void *upcoming, StripGroup *packed) {
    for (int first = 0; first < STRIP; first += WIDTH) {
        const Rows some = further(rows, bits, first * rows.stride);
        Words runs[2], halves[2][RUN_VECTORS];
        UNROLL for (int i = 0; i < RUN_VECTORS; i++) {
            if (64 * i < WIDTH * group_bytes(bits) / 2) prefetch(upcoming, first * group_bytes(bits) / 2 + 64 * i);
            load_runs(&some, bits, rows.stride, i, runs);
            order_for_tiles(runs);
            halves[0][i] = runs[0], halves[1][i] = runs[1];
        }
        UNROLL for (int half = 0; half < 2; half++) {
            transpose_runs(halves[half]);
            UNROLL for (int q = 0; q < QUADS / 2; q++)
                store(packed->quads[half * QUADS / 2 + q] + first, (Floats)halves[half][q]);
        }
    }
}

TARGET NOINLINE static void pack_group(const Rows *rows, int64_t g, const void *upcoming, StripGroup *packed) {
#define PACK(bits) pack_rows(further(*rows, bits, g * group_bytes(bits)), bits, upcoming, packed)
    WITH_CONSTANT_BITS(rows->bits, PACK);
}

/* Memory to prefetch during a product. A burst of prefetches stalls the core until most have arrived, so each turn of
 * the inner loop asks for a little. */
typedef struct {
    const void *start;
    int64_t group_bytes; /* how much is fetched while a group is multiplied: at most QUADS lines */
} Upcoming;

INLINE Upcoming later_groups(const TokenGroup *panel) { return (Upcoming){panel + PANEL, PANEL * sizeof *panel}; }

/* Multiplies tokens by packed strips. One group's integer sums fill the registers, so the float sums over groups are
 * kept in L1. */
INLINE void multiply_tile(int tokens, int strips, const StripGroup *strip, const TokenGroup *panel, int64_t groups,
                          Tile tiles[], int token, Lines wanted[], Upcoming upcoming) {
    enum { TURNS = QUADS * STRIP / (TILE_VECTORS * WIDTH) }; /* for each group */
    const int vectors = strips * TILE_VECTORS;
    const size_t pace = (size_t)upcoming.group_bytes / TURNS;
    int64_t fetched = 0;
    panel += token;
    for (int64_t g = 0; g < groups; g++, strip++, panel += PANEL) {
        UNROLL for (int s = 0; s < strips; s++) prefetch_some(wanted + s);
        for (int first = 0; first < STRIP; first += TILE_VECTORS * WIDTH) {
            Words dots[TILE_TOKENS][2 * TILE_VECTORS], weights[2 * TILE_VECTORS];
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int j = 0; j < vectors; j++) dots[t][j] = spread_word(&panel[t].start);
            _Pragma("GCC unroll 1") for (int q = 0; q < QUADS; q++) {
                prefetch(upcoming.start, fetched), fetched += pace;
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
                                           Tile *tile, Lines *wanted, Upcoming upcoming) {
    const int size = tokens > TILE_TOKENS ? (tokens + 1) / 2 : tokens; /* so that no tile is nearly empty */
    for (int t = 0; t < tokens; t += size) {
#define FIRST_SIX(n) multiply_tile(n, 1, strip, panel, groups, tile, t, wanted, upcoming)
#define NEXT_SIX(n) multiply_tile(smaller(6 + n, TILE_TOKENS), 1, strip, panel, groups, tile, t, wanted, upcoming)
        if (TILE_TOKENS > 6 && tokens > 6) WITH_CONSTANT_UP_TO_6(tokens - 6, NEXT_SIX)
        else WITH_CONSTANT_UP_TO_6(smaller(size, tokens - t), FIRST_SIX)
    }
}

/* Registers that hold a whole panel by one strip also hold half a panel by two. That takes 10 loads in place of 14 for
 * every 24 dot products, and loads are what bound the loop. */
enum { STRIPS_AT_ONCE = (int)TILE_TOKENS == PANEL ? 2 : 1 };

/* Multiplies a whole panel by two packed strips, which lie one after the other in memory. */
TARGET NOINLINE static void multiply_panel_by_pair(const StripGroup *strips, const TokenGroup *panel, int64_t groups,
                                                   Tile tiles[2], Lines wanted[2]) {
    for (int t = 0; t < PANEL; t += PANEL / 2)
        multiply_tile(PANEL / 2, 2, strips, panel, groups, tiles, t, wanted, later_groups(panel));
}

#endif
