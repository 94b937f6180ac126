/* The encoder of the trellis format: Viterbi's algorithm, with GPTQ's error feedback along every surviving path.
 *
 * Feedback moves the values that are still to be rounded, by amounts that depend on the path so far. So each state's
 * survivor carries its own copy of them (per-survivor processing; Raheli et al., 1995). It carries only a window of
 * columns at a time: most paths have died by the next window, and their feedback to it is never computed.
 *
 * formats/trellis.py defines the code. Here a state is the last six coded bits, with the latest as bit 0.
 */
#include <math.h>
#include <string.h>

#include "threads.h"

enum { STATES = 64, LONGEST_BLOCK = 144, LANES = 8, WINDOW = 16 };
typedef float Lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(4)));
typedef float Window[WINDOW];

/* `_Search` in kernels/cpu/trellis_search.py mirrors this struct. */
typedef struct {
    int64_t rows, width, bits;
    const float *values;     /* [rows, width] */
    const float *feedback;   /* [width, width], then WINDOW spare: how far column t's error moves each later column */
    const float *importance; /* [width]: the cost of a squared error of one */
    const uint8_t *restarts; /* [width]: whether a new stream begins here, from state 0 */
    const float *levels;     /* [2 ** bits], in two halves that each ascend */
    uint8_t *states;         /* [rows]: where each row's path begins, and then where it ends */
    uint8_t *choices;        /* [rows, width], the result: parity * 2 ** bits + code */
} Search;

/* How the survivors came to each state, at one column. */
typedef struct {
    float errors[STATES];
    uint8_t previous[STATES];
} Step;

static inline int parity_of(int state) { return (state >> 1 ^ state >> 3) & 1; }
static inline int half_of(int state, int coded_bit) { return (coded_bit ^ state ^ state >> 5) & 1; }

/* Sets errors[half][state] to each survivor's next value minus the nearest level in that half of the levels. */
VECTORISED static inline void nearest_errors(const Search *s, const float values[STATES], float errors[2][STATES]) {
    const int count = 1 << (s->bits - 1);
    float mirrored[STATES], nearest[STATES];
    for (int i = 0; i < STATES; i++) mirrored[i] = parity_of(i) ? -1 - values[i] : values[i];
    for (int half = 0; half < 2; half++) {
        const float *levels = s->levels + half * count;
        for (int i = 0; i < STATES; i++) nearest[i] = levels[0];
        for (int j = 1; j < count; j++) {
            const float level = levels[j], midpoint = (levels[j - 1] + level) / 2;
            for (int i = 0; i < STATES; i++) nearest[i] = mirrored[i] > midpoint ? level : nearest[i];
        }
        for (int i = 0; i < STATES; i++) errors[half][i] = (parity_of(i) ? -1.f : 1.f) * (mirrored[i] - nearest[i]);
    }
}

/* Takes one Viterbi step: each state keeps the cheaper of its two incoming paths. */
VECTORISED static inline void extend(const float errors[2][STATES], float importance, float costs[STATES], Step *step) {
    float next[STATES], kept_errors[STATES];
    int32_t previous[STATES];
    for (int low = 0; low < STATES / 2; low++)
        UNROLL for (int bit = 0; bit < 2; bit++) {
            const int high = low + STATES / 2, state = 2 * low + bit, half = half_of(low, bit);
            const float a0 = errors[0][low], a1 = errors[1][low], b0 = errors[0][high], b1 = errors[1][high];
            const float a = half ? a1 : a0, b = half ? b0 : b1;
            const float from_low = costs[low] + importance * a * a, from_high = costs[high] + importance * b * b;
            previous[state] = from_high < from_low ? high : low;
            next[state] = from_high < from_low ? from_high : from_low;
            kept_errors[state] = from_high < from_low ? b : a;
        }
    for (int i = 0; i < STATES; i++) costs[i] = next[i], step->errors[i] = kept_errors[i];
    for (int i = 0; i < STATES; i++) step->previous[i] = previous[i];
}

/* The survivor at `state` takes over its predecessor's window, and feeds its own error into it. */
VECTORISED static inline void feed_back(const Step *step, int state, const Lanes *factors, const Window *before,
                                        Window *after) {
    const float *values = before[step->previous[state]], error = step->errors[state];
    UNROLL for (int v = 0; v < WINDOW / LANES; v++)
        ((Lanes *)after[state])[v] = ((const Lanes *)values)[v] - error * factors[v];
}

/* Replays `count` steps on a new window, along the paths that are still alive. It ends in windows[count % 2].
 * `factors` is the first step's feedback to the window, and each further step's is `stride` on. */
VECTORISED static inline void open_window(const Step *steps, int count, const float *values, const float *factors,
                                          int64_t stride, Window windows[2][STATES]) {
    uint64_t alive[LONGEST_BLOCK + 1]; /* a bit for each state, after that many steps */
    alive[count] = UINT64_MAX;
    for (int t = count - 1; t >= 0; t--) {
        uint64_t ancestors = 0;
        for (uint64_t left = alive[t + 1]; left; left &= left - 1)
            ancestors |= 1ULL << steps[t].previous[__builtin_ctzll(left)];
        alive[t] = ancestors;
    }
    for (uint64_t left = alive[0]; left; left &= left - 1)
        memcpy(windows[0][__builtin_ctzll(left)], values, sizeof(Window));
    for (int t = 0; t < count; t++) {
        Lanes own[WINDOW / LANES];
        memcpy(own, factors + t * stride, sizeof own);
        for (uint64_t left = alive[t + 1]; left; left &= left - 1)
            feed_back(steps + t, __builtin_ctzll(left), own, windows[t % 2], windows[1 - t % 2]);
    }
}

/* Finds the coded bits of the cheapest path through `count` columns from `first`, whose current values are `values`.
 * The last window may reach past those columns, but what it reads there is never used. */
VECTORISED static void cheapest_path(const Search *s, int64_t first, int count, const float *values, int state,
                                     uint8_t *coded_bits) {
    _Alignas(64) Window windows[2][STATES];
    _Alignas(64) Step steps[LONGEST_BLOCK];
    float costs[STATES], next_values[STATES], errors[2][STATES];
    for (int i = 0; i < STATES; i++) costs[i] = i == state ? 0 : INFINITY;
    for (int start = 0; start < count; start += WINDOW) {
        const float *factors = s->feedback + first * s->width + first + start;
        open_window(steps, start, values + start, factors, s->width, windows);
        for (int t = start; t < count && t < start + WINDOW; t++) {
            for (int i = 0; i < STATES; i++) next_values[i] = windows[t % 2][i][t - start];
            nearest_errors(s, next_values, errors);
            extend(errors, s->importance[first + t], costs, steps + t);
            Lanes own[WINDOW / LANES];
            memcpy(own, factors + t * s->width, sizeof own);
            for (int i = 0; i < STATES; i++) feed_back(steps + t, i, own, windows[t % 2], windows[1 - t % 2]);
        }
    }
    for (int i = 0; i < STATES; i++) state = costs[i] < costs[state] ? i : state;
    for (int t = count - 1; t >= 0; t--) coded_bits[t] = state & 1, state = steps[t].previous[state];
}

/* Rounds column t along a known path, and feeds its error on. Returns its choice. */
VECTORISED static inline int round_column(const Search *s, int64_t t, int state, int coded_bit, float *values) {
    const int count = 1 << (s->bits - 1), parity = parity_of(state), first = half_of(state, coded_bit) * count;
    const float mirrored = parity ? -1 - values[t] : values[t];
    int code = first;
    for (int j = first + 1; j < first + count; j++) code += mirrored > (s->levels[j - 1] + s->levels[j]) / 2;
    const float error = (parity ? -1.f : 1.f) * (mirrored - s->levels[code]), *factors = s->feedback + t * s->width;
    for (int64_t c = t + 1; c < s->width; c++) values[c] -= error * factors[c];
    return parity << s->bits | code;
}

VECTORISED static void search_rows(void *context, int index, int threads) {
    const Search *s = context;
    float values[LONGEST_BLOCK + WINDOW] = {0};
    uint8_t coded_bits[LONGEST_BLOCK];
    for (int64_t row = s->rows * index / threads; row < s->rows * (index + 1) / threads; row++) {
        memcpy(values, s->values + row * s->width, s->width * sizeof(float));
        int state = s->states[row] % STATES;
        for (int64_t first = 0, end = 1; first < s->width; first = end++) {
            while (end < s->width && !s->restarts[end]) end++;
            if (s->restarts[first]) state = 0;
            cheapest_path(s, first, end - first, values + first, state, coded_bits + first);
            for (int64_t t = first; t < end; t++) {
                s->choices[row * s->width + t] = round_column(s, t, state, coded_bits[t], values);
                state = (2 * state + coded_bits[t]) % STATES;
            }
        }
        s->states[row] = state;
    }
}

/* Returns 0, or -1 for a block that is too wide. */
EXPORT int64_t hfquant_search_trellis(const Search *search, int threads) {
    if (search->width > LONGEST_BLOCK) return -1;
    run_on_threads(search_rows, (void *)search, threads);
    return 0;
}
