/* Rounds one block of each row to an IQ codebook, with 8 candidate scales at once, and keeps the best.
 *
 * A candidate is a lane. A point's cost is a sum over its coordinates, which have few levels. So the costs of all first
 * halves and of all second halves are tabulated, and a point then takes one addition.
 * methods/ggml_codebooks.py has the same search in torch.
 */
#include <math.h>

#include "threads.h"

enum { CANDIDATES = 8, SIGN_GROUP = 8, LONGEST_BLOCK = 32, MOST_HALVES = 81, CHAINS = 4 };
typedef float Vector __attribute__((vector_size(CANDIDATES * sizeof(float)), aligned(4)));
typedef int32_t Mask __attribute__((vector_size(CANDIDATES * sizeof(int32_t))));

/* `_Search` in kernels/cpu/codebook_search.py mirrors this struct. */
typedef struct {
    int64_t rows, width;
    int64_t points, group, levels; /* the codebook has `points` of `group` coordinates, each one of `levels` */
    int64_t even_signs;
    const float *values;     /* [rows, width] */
    const float *scales;     /* [rows, CANDIDATES] */
    const float *magnitudes; /* [levels] */
    const float *feedback;   /* [width, width]: how far a column's error moves the columns of later sign groups */
    const float *corners;    /* [width, width], block diagonal: a sign group's error e costs |e @ corners|^2 */
    const uint8_t *halves;   /* [points, 2]: each half's coordinates as the digits of a number, the first highest */
    const uint8_t *codebook; /* [points, group] */
    uint8_t *codes;          /* [rows, width] */
    int64_t *best;           /* [rows] */
} CodebookSearch;

/* Fills `costs` with the weighted squared distance from `count` coordinates to every choice of their levels. */
VECTORISED static inline void tabulate(const CodebookSearch *s, const Vector *x, const float *weights, int count,
                                       Vector *costs) {
    costs[0] = (Vector){0};
    for (int i = 0, known = 1; i < count; i++, known *= s->levels)
        for (int earlier = known - 1; earlier >= 0; earlier--) {
            const Vector so_far = costs[earlier];
            for (int level = 0; level < s->levels; level++) {
                const Vector error = x[i] - s->magnitudes[level];
                costs[earlier * s->levels + level] = so_far + weights[i] * error * error;
            }
        }
}

/* Finds each lane's nearest point. Costs are positive, so they compare as integers, and the lowest bits of one can hold
 * the point's index. */
VECTORISED static inline void nearest_points(const CodebookSearch *s, const Vector *x, const float *weights, int *found) {
    Vector first[MOST_HALVES], second[MOST_HALVES];
    const int half = s->group / 2, last = s->points - 1;
    tabulate(s, x, weights, half, first), tabulate(s, x + half, weights + half, half, second);
    int32_t least[CHAINS][CANDIDATES];
    for (int c = 0; c < CHAINS; c++)
        for (int l = 0; l < CANDIDATES; l++) least[c][l] = INT32_MAX;
    for (int point = 0; point < s->points; point += CHAINS)
        UNROLL for (int c = 0; c < CHAINS; c++) {
            const uint8_t *halves = s->halves + 2 * (point + c);
            const Mask cost = ((Mask)(first[halves[0]] + second[halves[1]]) & ~last) | (point + c);
#pragma GCC unroll 1
            for (int l = 0; l < CANDIDATES; l++) least[c][l] = cost[l] < least[c][l] ? cost[l] : least[c][l];
        }
    for (int l = 0; l < CANDIDATES; l++) {
        for (int c = 1; c < CHAINS; c++) least[0][l] = least[c][l] < least[0][l] ? least[c][l] : least[0][l];
        found[l] = least[0][l] & last;
    }
}

/* Gives each lane an even number of negative signs, by turning the one that costs least. */
static inline void make_signs_even(const Vector *targets, const float *weights, Vector *signs) {
    for (int l = 0; l < CANDIDATES; l++) {
        int cheapest = 0;
        float product = 1;
        for (int i = 0; i < SIGN_GROUP; i++) {
            product *= signs[i][l];
            if (weights[i] * fabsf(targets[i][l]) < weights[cheapest] * fabsf(targets[cheapest][l])) cheapest = i;
        }
        signs[cheapest][l] *= product;
    }
}

VECTORISED static void search_row(const CodebookSearch *s, const float *weights, int64_t row) {
    const Vector scales = *(const Vector *)(s->scales + row * CANDIDATES);
    Vector errors[LONGEST_BLOCK], costs = {0};
    uint8_t codes[CANDIDATES][LONGEST_BLOCK];
    for (int first = 0; first < s->width; first += SIGN_GROUP) {
        Vector targets[SIGN_GROUP], signs[SIGN_GROUP], sizes[SIGN_GROUP];
        for (int i = 0; i < SIGN_GROUP; i++) {
            targets[i] = errors[first + i] = (Vector){0} + s->values[row * s->width + first + i];
            for (int k = 0; k < first; k++) targets[i] += s->feedback[k * s->width + first + i] * errors[k];
            signs[i] = __builtin_convertvector((targets[i] < 0) | 1, Vector);
        }
        if (s->even_signs) make_signs_even(targets, weights + first, signs);
        for (int i = 0; i < SIGN_GROUP; i++) sizes[i] = targets[i] * signs[i] / scales;
        for (int start = 0, found[CANDIDATES]; start < SIGN_GROUP; start += s->group) {
            nearest_points(s, sizes + start, weights + first + start, found);
            for (int l = 0; l < CANDIDATES; l++)
                for (int i = start; i < start + s->group; i++) {
                    const int level = s->codebook[found[l] * s->group + i - start];
                    codes[l][first + i] = signs[i][l] < 0 ? s->levels - 1 - level : s->levels + level;
                    sizes[i][l] = s->magnitudes[level];
                }
        }
        for (int i = 0; i < SIGN_GROUP; i++) {
            const Vector rounded = sizes[i] * signs[i] * scales;
            errors[first + i] -= rounded, targets[i] -= rounded;
            Vector output = {0};
            for (int k = 0; k <= i; k++) output += s->corners[(first + k) * s->width + first + i] * targets[k];
            costs += output * output;
        }
    }
    int won = 0;
    for (int l = 1; l < CANDIDATES; l++) won = costs[l] < costs[won] ? l : won;
    s->best[row] = won;
    for (int i = 0; i < s->width; i++) s->codes[row * s->width + i] = codes[won][i];
}

static void search_rows(void *context, int index, int threads) {
    const CodebookSearch s = *(CodebookSearch *)context;
    float weights[LONGEST_BLOCK] = {0}; /* of each column's own squared error */
    for (int i = 0; i < s.width * s.width; i++) weights[i / s.width] += s.corners[i] * s.corners[i];
    for (int64_t row = s.rows * index / threads; row < s.rows * (index + 1) / threads; row++)
        search_row(&s, weights, row);
}

/* Returns 0, or -1 for a block or a codebook that the tables cannot hold. */
EXPORT int64_t hfquant_search_codebook(const CodebookSearch *s, int threads) {
    const int is_power_of_two = s->points >= CHAINS && !(s->points & (s->points - 1));
    if (s->width > LONGEST_BLOCK || s->width % SIGN_GROUP || pow(s->levels, s->group / 2) > MOST_HALVES) return -1;
    if (!is_power_of_two) return -1;
    run_on_threads(search_rows, (void *)s, threads);
    return 0;
}
