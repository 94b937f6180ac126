/* Decodes one row of each format, in plain loops that the compiler vectorises. */
#include "matrix.h"

#include <string.h>

/* Unpacks an int4 row, for lookups and a matrix's last rows. Products decode the other rows in registers. */
static void unpack_int4(const Matrix *w, int64_t row, int8_t *restrict integers) {
    const uint8_t *codes = w->codes + row * w->row_bytes, *choices = w->choices + row * groups_in(w);
    for (int64_t g = 0; g < groups_in(w); g++, codes += GROUP / 2, integers += GROUP) {
        const int8_t *low = w->grids + (choices[g] & 15) * LEVELS, *high = w->grids + (choices[g] >> 4) * LEVELS;
        for (int i = 0; i < GROUP / 2; i++)
            integers[i] = low[codes[i] & 15], integers[GROUP / 2 + i] = high[codes[i] >> 4];
    }
}

/* Unpacks a trellis row, for lookups only. formats/trellis.py defines the code. */
static void unpack_trellis(const Matrix *w, int64_t row, int8_t *restrict integers) {
    const int64_t first = row / LINE_ROWS * LINE_ROWS, line_bytes = 4 * smaller(w->rows - first, LINE_ROWS);
    const int words = plane_words(w->bits), field_bits = words / 2;
    const int64_t length = groups_in(w) * words;
    const uint8_t *plane = w->codes + first * w->row_bytes + 4 * (row - first);
    const uint8_t *lowest_bits = plane + length * line_bytes;
    uint64_t taps = 0; /* byte i is the one that lies i steps further on */
    for (int byte = 3; byte >= 0; byte--)
        for (int64_t g = groups_in(w) - 1; g >= 0; g--)
            for (int j = words - 1; j >= 0; j--) {
                taps = taps << 8 | plane[(g * words + j) * line_bytes + byte];
                const unsigned codes = taps ^ taps >> 8 ^ taps >> 48, parities = taps >> 16 ^ taps >> 32;
                for (int shift = 0, quad = j; shift < 8; shift += field_bits, quad += words) {
                    int code = codes >> shift & ((1 << field_bits) - 1);
                    if (w->bits % 2)
                        code = code << 1 | (lowest_bits[(2 * g + j % 2) * line_bytes + byte] >> quad / 2 & 1);
                    const int mirror = -(int)(parities >> (shift + field_bits - 1) & 1);
                    integers[g * GROUP + interleaved_column(4 * quad + byte)] = w->levels[code] ^ mirror;
                }
            }
}

/* Unpacks a pq-additive row, for lookups only. formats/pq.py defines the code. */
static void unpack_additive(const Matrix *w, int64_t row, int8_t *restrict integers) {
    const int64_t first = row / LINE_ROWS * LINE_ROWS, line_bytes = 4 * smaller(w->rows - first, LINE_ROWS);
    const uint8_t *words = w->codes + first * w->row_bytes + 4 * (row - first);
    const int blocks = GROUP / w->block;
    for (int64_t g = 0; g < groups_in(w); g++, words += blocks / 4 * line_bytes, integers += GROUP)
        for (int f = 0; f < w->block; f++) {
            const int8_t *tables = (const int8_t *)w->codebook + 2 * f * LEVELS;
            for (int i = 0; i < blocks; i++) {
                const int code = words[i / 4 * line_bytes + i % 4], mirror = -(code >> (2 * f < w->block ? 7 : 6) & 1);
                const int sum = tables[code & 15] + tables[LEVELS + (code >> 2 & 15)];
                integers[interleaved_column(f * blocks + i)] = sum ^ mirror;
            }
        }
}

void unpack_row(const Matrix *w, int64_t row, int8_t *integers) {
    if (w->format == INT4) return unpack_int4(w, row, integers);
    if (w->format == ADDITIVE_PQ) return unpack_additive(w, row, integers);
    if (w->format == TRELLIS) return unpack_trellis(w, row, integers);
    memset(integers + w->columns, 0, groups_in(w) * GROUP - w->columns);
    if (w->format == PQ) unpack_pq(w, row, integers);
    else memcpy(integers, w->codes + row * w->row_bytes, w->columns);
}

/* Returns the value of a finite fp8 code. A subnormal one is scaled as an integer, since subnormal floats are slow. */
VECTORISED static inline float from_fp8(uint32_t code, int mantissa_bits) {
    const int bias = (1 << (6 - mantissa_bits)) - 1, magnitude = code & 127;
    uint32_t bits = (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23);
    float value;
    memcpy(&value, &bits, sizeof value);
    if (magnitude < 1 << mantissa_bits) value = magnitude * (2.0f / (1 << (bias + mantissa_bits)));
    return code & 128 ? -value : value;
}

VECTORISED static void decode_uniform_int4(const Matrix *w, int64_t row, float *restrict weights) {
    const float *scale = w->scale + row * ceil_div(w->columns, w->group);
    for (int64_t first = 0; first < w->columns; first += w->group, scale++) {
        const uint8_t *codes = w->codes + row * w->row_bytes + first / 2;
        const int64_t count = smaller(w->group, w->columns - first);
        for (int64_t i = 0; i < count / 2; i++) {
            weights[first + 2 * i] = ((codes[i] & 15) - 8) * *scale;
            weights[first + 2 * i + 1] = ((codes[i] >> 4) - 8) * *scale;
        }
        if (count % 2) weights[first + count - 1] = ((codes[count / 2] & 15) - 8) * *scale;
    }
}

static void decode_plain_pq(const Matrix *w, int64_t row, float *restrict weights) {
    const int bits = pq_bits(w);
    const uint8_t *codes = w->codes + row * w->row_bytes;
    uint32_t window = 0;
    for (int64_t k = 0, held = 0; k < w->columns; k += w->block, held -= bits, window >>= bits) {
        for (; held < bits; held += 8) window |= (uint32_t)*codes++ << held;
        const int64_t index = smaller(window & ((1u << bits) - 1), w->centroids - 1);
        const float *centroid = (const float *)w->codebook + index * w->block;
        for (int64_t j = 0; j < smaller(w->block, w->columns - k); j++) weights[k + j] = centroid[j];
    }
}

#define EACH_COLUMN(value) \
    for (int64_t k = 0; k < columns; k++) weights[k] = (value)

VECTORISED void decode_plain_row(const Matrix *w, int64_t row, float *restrict weights) {
    const int64_t columns = w->columns;
    const uint8_t *codes = w->codes + (w->format == TRANSPOSED_FLOAT32 ? row * sizeof(float) : row * w->row_bytes);
    switch (w->format) {
    case FLOAT32: memcpy(weights, codes, columns * sizeof(float)); return;
    case TRANSPOSED_FLOAT32: EACH_COLUMN(*(const float *)(codes + k * w->row_bytes)); return;
    case PLAIN_PQ: return decode_plain_pq(w, row, weights);
    case UNIFORM_INT4: return decode_uniform_int4(w, row, weights);
    case FP8_E4M3: EACH_COLUMN(from_fp8(codes[k], 3) * w->scale[row]); break;
    case FP8_E5M2: EACH_COLUMN(from_fp8(codes[k], 2) * w->scale[row]); break;
    default: EACH_COLUMN((int8_t)codes[k] * w->scale[row]);
    }
    const int64_t channels = columns / larger(w->taps, 1);
    for (int64_t first = 0; w->input_gain && first < columns; first += channels)
        for (int64_t k = 0; k < channels; k++) weights[first + k] *= w->input_gain[k];
}
