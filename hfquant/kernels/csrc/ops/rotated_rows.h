/* Reads the rotated formats whose rows are stored one after another (int8, int4 and scalar pq), and multiplies them
 * by one or two tokens.
 *
 * That product is bound by memory, so it reads a strip straight through, WIDTH groups at a time and across the ends of
 * rows. Only the groups' integer dot products are then transposed, to be added in the order that rotated_tiles.h has.
 *
 * WIDTH runs of codes fill eight vectors: a vector holds half a run, a whole one, or one of each of two groups. An
 * instruction set defines:
 *
 *   WEIGHT_BIAS               128 if its dot product wants unsigned weights, or else 0
 *   add_dots(sums, w, x)      adds the products of each word's four bytes to that word's sum
 *   add_sums, widen_sums      for sums that it keeps as pairs of 16 bits
 *   sum_runs(vectors)         lane i of the result is the sum of the eight words of run i
 *   load_run(address, apart)  a vector, whose second run, if it has one, lies `apart` bytes after the first
 *   look_up_run(a, b, v)      each byte's low nibble, looked up in grid a, or for a vector's second run in b
 *   gather_bytes(...)         16 bytes from each of a vector's worth of addresses, each shuffled by its `places`
 *   look_up_levels(...)       each byte's entry in a table of 32 or 64 bytes
 */
#ifndef HFQUANT_ROTATED_ROWS_H
#define HFQUANT_ROTATED_ROWS_H

enum {
    RUN = GROUP / 2,
    RUN_VECTORS = 8,  /* vectors in WIDTH runs */
    FEW_TOKENS = 2,   /* up to here, transposing the weights costs more than it saves */
    READ_AHEAD = 8192 /* bytes. Nearer than two pages, one run of addresses is read more slowly than several */
};

typedef uint8_t WrappingBytes __attribute__((vector_size(sizeof(Words))));

/* Returns a token's first group. Its other groups follow at a stride of PANEL. */
INLINE TokenGroup *token_groups(void *rounded, const Matrix *w, int64_t token) {
    return (TokenGroup *)rounded + token / PANEL * groups_in(w) * PANEL + token % PANEL;
}

INLINE Floats add_group(Floats sums, Words dots, float step) {
    return multiply_add(__builtin_convertvector((Integers)dots, Floats), spread(step), sums);
}

/* A strip of rows. */
typedef struct {
    const uint8_t *codes;
    const uint8_t *choices; /* for int4, and otherwise NULL */
    const uint8_t *grids;   /* int4's, or pq's codebook, with their bias added */
    int64_t stride;         /* bytes from one row of codes to the next */
    int bits;               /* bits in a code, which also identify the format */
} Rows;

/* Returns the bits of a code if these loops can read the format as stored, or else 0. */
INLINE int bits_in_place(const Matrix *w) {
    if (w->format == PQ) return w->block == 1 && (pq_bits(w) == 5 || pq_bits(w) == 6) ? pq_bits(w) : 0;
    return w->format == INT8 ? 8 : w->format == INT4 ? 4 : 0;
}

#define WITH_CONSTANT_BITS(bits, call) ((bits) == 8 ? call(8) : (bits) == 4 ? call(4) : (bits) == 5 ? call(5) : call(6))

INLINE int group_bytes(int bits) { return GROUP * bits / 8; }

/* Returns how many rows can be read in place: the whole strips whose last groups stay within the tensor. A few tokens
 * also need rows of whole groups. */
INLINE int64_t rows_in_place(const Matrix *w, int is_few) {
    const int bits = bits_in_place(w);
    const int64_t missing = groups_in(w) * group_bytes(bits) - w->row_bytes;
    if (!bits || (is_few && missing)) return 0;
    return larger(0, w->rows - ceil_div(missing, w->row_bytes)) / STRIP * STRIP;
}

INLINE Rows stored_rows(const Matrix *w, int64_t row, const uint8_t *grids) {
    const uint8_t *choices = w->format == INT4 ? w->choices + row * groups_in(w) : NULL;
    return (Rows){w->codes + row * w->row_bytes, choices, grids, w->row_bytes, bits_in_place(w)};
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

/* Unpacks a vector of 5- or 6-bit codes to a byte each, from code `first` of a group on. A second run comes from the
 * group `apart` bytes on. It reads nothing beyond the groups.
 *
 * Every 16 codes start on a byte, and fill 16 bytes of the vector. Each pair of them lies within two bytes, which go to
 * a 16-bit lane. A multiplication there stands for a shift that differs from lane to lane. */
INLINE Words spread_codes(const uint8_t *group, int64_t apart, int bits, int first) {
    typedef uint16_t Pairs __attribute__((vector_size(sizeof(Words))));
    const uint8_t *addresses[sizeof(Words) / 16];
    Pairs places, to_top;
    UNROLL for (int i = 0; i < WIDTH / 4; i++) {
        const int start = (first + i % 2 * 16) * bits / 8, loaded = smaller(start, group_bytes(bits) - 16);
        addresses[i] = group + i / 2 * apart + loaded;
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

/* Decodes vector i of the first runs and of the second runs of WIDTH groups, and adds their bias. The groups start at
 * the rows' first, and lie `apart` bytes from each other. */
INLINE void load_runs(const Rows *rows, int bits, size_t apart, int i, Words runs[2]) {
    const int group = i * sizeof(Words) / RUN, first = i * sizeof(Words) % RUN;
    const uint8_t *codes = rows->codes + group * apart;
    if (bits == 4) {
        const uint8_t *choices = rows->choices + group * (apart / RUN), *grids = rows->grids;
        const size_t a = choices[0], b = sizeof(Words) > RUN ? choices[apart / RUN] : 0;
        const Words bytes = load_run(codes + first, apart);
        runs[0] = look_up_run(grids + (a & 15) * LEVELS, grids + (b & 15) * LEVELS, bytes);
        runs[1] = look_up_run(grids + (a & 0xF0), grids + (b & 0xF0), bytes >> 4);
        return;
    }
    UNROLL for (int r = 0, at = first; r < 2; r++, at += RUN)
        runs[r] = bits == 8 ? load_run(codes + at, apart) ^ WEIGHT_BIAS * 0x01010101u
                            : look_up_levels(rows->grids, 1 << bits, spread_codes(codes, apart, bits, at));
}

/* Returns the rows from `bytes` further on in their codes. */
INLINE Rows further(Rows rows, int bits, size_t bytes) {
    rows.codes += bytes;
    if (bits == 4) rows.choices += bytes / RUN;
    return rows;
}

/* ---- One or two tokens ---- */

/* Where a thread's share of the codes ends, and where its share of the next matrix starts. Prefetches go on there. */
typedef struct {
    uintptr_t end, next;
} Share;

INLINE const void *ahead_in(Share share, const void *codes, int64_t ahead) {
    const uintptr_t address = (uintptr_t)codes + ahead;
    return (const void *)(address < share.end ? address : address - share.end + share.next);
}

/* The tokens' codes, laid out to match any WIDTH consecutive groups of a strip. */
typedef struct {
    int8_t *runs;   /* [tokens, 2, period + WIDTH, RUN]: first runs, then second. The groups repeat */
    int64_t period; /* a row's groups, or twice as many if that keeps the vectors aligned */
    uint32_t *dots; /* room for [tokens, STRIP, groups], and one more vector */
} FewTokens;

INLINE FewTokens lay_out_tokens(const TokenGroup *panel, int64_t groups, int tokens, int8_t *buffer) {
    const int64_t period = groups * RUN % sizeof(Words) ? 2 * groups : groups, plane = (period + WIDTH) * RUN;
    for (int t = 0; t < tokens; t++)
        for (int64_t i = 0, g = 0; i < period + WIDTH; i++, g = g + 1 < groups ? g + 1 : 0)
            UNROLL for (int r = 0; r < 2; r++)
                memcpy(buffer + (2 * t + r) * plane + i * RUN, panel[g * PANEL + t].codes + r * RUN, RUN);
    return (FewTokens){buffer, period, (uint32_t *)(buffer + 2 * tokens * plane)};
}

/* Writes each group's dot product with each token. Formats of under 8 bits have levels within +-45, so half of
 * WEIGHT_BIAS makes them unsigned, and then their two runs can share 16-bit sums. */
INLINE void dot_groups(Rows rows, int bits, FewTokens few, int64_t groups, int tokens, Share share) {
    const int64_t plane = (few.period + WIDTH) * RUN, turn = WIDTH % few.period;
    for (int64_t n = 0, g = 0; n < STRIP * groups; n += WIDTH, g += g + turn < few.period ? turn : turn - few.period) {
        const void *upcoming = ahead_in(share, rows.codes, READ_AHEAD);
        const int8_t *runs[] = {few.runs + g * RUN, few.runs + g * RUN + plane};
        __asm__ volatile("" : "+r"(runs[0]), "+r"(runs[1])); /* or every vector's address is computed apart */
        if (bits == 4) prefetch(rows.choices, READ_AHEAD / 8);
        UNROLL for (int line = 0; line < WIDTH * group_bytes(bits); line += 64) prefetch(upcoming, line);
        Words sums[FEW_TOKENS][RUN_VECTORS], weights[2];
        UNROLL for (int i = 0; i < RUN_VECTORS; i++) {
            load_runs(&rows, bits, group_bytes(bits), i, weights);
            UNROLL for (int t = 0; t < tokens; t++) {
                const int64_t at = 2 * t * plane + i * sizeof(Words);
                const Words zeros = {0}, first = add_dots(zeros, weights[0], (Words)load(runs[0] + at));
                const Words last = add_dots(bits < 8 ? first : zeros, weights[1], (Words)load(runs[1] + at));
                sums[t][i] = bits < 8 ? widen_sums(last) : widen_sums(first) + widen_sums(last);
            }
        }
        UNROLL for (int t = 0; t < tokens; t++) store(few.dots + t * STRIP * groups + n, (Floats)sum_runs(sums[t]));
        rows = further(rows, bits, WIDTH * group_bytes(bits));
    }
}

/* Takes the bias out of one token's dot products, and adds them up, each times its group's step. */
INLINE void add_groups(const uint32_t *dots, const TokenGroup *token, int64_t groups, int halves_bias, float *sums) {
    for (int first = 0; first < STRIP; first += WIDTH) {
        Floats sum = spread(0), v[WIDTH];
        for (int64_t g = 0; g < groups; g += WIDTH) {
            UNROLL for (int r = 0; r < WIDTH; r++) v[r] = load(dots + (first + r) * groups + g);
            transpose(v);
            UNROLL for (int i = 0; i < WIDTH; i++) {
                if (g + i == groups) break;
                const TokenGroup *group = token + (g + i) * PANEL;
                const Integers start = (Integers)spread_word(&group->start) >> halves_bias;
                sum = add_group(sum, (Words)v[i] + (Words)start, group->step);
            }
        }
        store(sums + first, sum);
    }
}

/* Multiplies up to FEW_TOKENS by a strip. */
TARGET NOINLINE static void multiply_few(const Rows *rows, const TokenGroup *panel, const FewTokens *few,
                                         int64_t groups, int tokens, Share share, Tile *tile) {
#define ONE_TOKEN(bits) dot_groups(*rows, bits, *few, groups, 1, share)
#define MORE_TOKENS(bits) dot_groups(*rows, bits, *few, groups, FEW_TOKENS, share)
    if (tokens == 1) WITH_CONSTANT_BITS(rows->bits, ONE_TOKEN);
    else WITH_CONSTANT_BITS(rows->bits, MORE_TOKENS);
    for (int t = 0; t < tokens; t++)
        add_groups(few->dots + t * STRIP * groups, panel + t, groups, rows->bits < 8, tile->sums[t]);
}

#endif
