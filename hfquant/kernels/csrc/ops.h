/* The engine's ops and their arguments. hfquant/engine/ops.py mirrors this file, in the same order.
 *
 * Each op is written once, in ops/, over the vector type that an instruction set defines. That set's own file, in x86/
 * or arm/, gives it a few primitives and includes ops/all.h.
 */
#ifndef HFQUANT_OPS_H
#define HFQUANT_OPS_H

#include "engine.h"
#include "matrix.h"

#define OPS(X) \
    X(lookup) X(round_tokens) X(rotated_product) X(float_product) X(elementwise) X(norm) X(take_tokens) \
    X(angles) X(rope) X(store_kv) X(attention) X(route) X(routed_product) X(mix_experts) \
    X(take_columns) X(causal_convolution) X(delta_rule) \
    X(round_static) X(static_product) X(patches) X(batch_norm) X(max_pool) X(average_pool)

#define AS_KIND(name) name##_op,
enum { OPS(AS_KIND) OP_KINDS };
extern Op *const ops_avx2[], *const ops_avx_vnni[], *const ops_avx512_vnni[], *const ops_neon_dot[];

/* The bytes of scratch that each thread needs for a step. */
int64_t scratch_for(const Step *step, const Tensor *tensors);

/* Numbered as ACTIVATIONS in engine/activations.py. */
enum { IDENTITY, RELU, GELU, GELU_TANH, SILU, TANH, SIGMOID };

/* What may follow a product while its result is in registers: activation(y + residual) * factor. */
typedef struct {
    int64_t activation;
    Slot residual, factor; /* shaped as y */
} Epilogue;

/* y = gain * w[ids] + addend. `ids` is int64, and repeats if it has fewer tokens than y. */
typedef struct {
    const Matrix *w;
    Slot ids, addend, y;
    float gain;
} Lookup;

/* Rotates and rounds the tokens of x for a product with w, or with any matrix of the same format, column_scale and
 * offset. */
typedef struct {
    const Matrix *w;
    Slot x, rounded;
} Rounding;

/* y = epilogue(x @ w.T + bias). `rounded` is x after the format's Rounding op, if it has one. */
typedef struct {
    const Matrix *w;
    const Matrix *next; /* the weights that the program reads after these, or NULL. Integer products prefetch them */
    Slot x, rounded, y;
    Epilogue epilogue;
} Product;

/* y = epilogue(gain * x * scale + bias), where `scale` and `bias` are [width] or NULL. The epilogue's operands repeat
 * if they have fewer tokens than y. */
typedef struct {
    const float *scale, *bias;
    Slot x, y;
    Epilogue epilogue;
    float gain;
    const float *learned_gain; /* one more factor of x, or NULL */
} Elementwise;

/* Layer norm, or without `centers` RMS norm, over each run of `columns` values: a whole token, or one head of it.
 * y = normalised * (weight + weight_offset) + bias + residual */
typedef struct {
    const float *weight, *bias;
    Slot x, residual, y;
    int64_t columns, centers;
    float epsilon, weight_offset;
} Norm;

/* y is the first tokens of each sequence of x, or the last. */
typedef struct {
    Slot x, y;
    int64_t from_end;
} TakeTokens;

/* A row of y is gain * [cos(a), sin(a)], for the angles a = position * frequencies. `positions` is int64. */
typedef struct {
    const float *frequencies;
    Slot positions, y;
    float gain;
    const int64_t *axes; /* for positions along several axes, which one each frequency takes. Otherwise NULL */
} Angles;

/* Rotary position embedding, in the layout of GPT-NeoX: value i of a head turns with value i + angles.width / 2, and
 * those past angles.width are copied. `angles` is as Angles writes it, and repeats if it has fewer tokens than x. */
typedef struct {
    Slot x, angles, y;
    int64_t head_dim;
} Rope;

/* One layer of the KV cache. The whole cache is [layers, 2, batch, kv_heads, blocks], with as many blocks of KEY_BLOCK
 * tokens as the tensor's length needs. A block of integers starts with a float32 step for each token, which multiplies
 * them. Values are [KEY_BLOCK, padded_dim], which is head_dim rounded up to KEY_BLOCK. Keys are
 * [padded_dim, KEY_BLOCK], so that a vector holds consecutive keys. */
enum { KEY_BLOCK = 16 };
typedef struct {
    Slot cache;
    Slot mask; /* int64 [batch, keys], zero for padding. Its length counts the keys, and its data may be NULL */
    int64_t layer, kv_heads, head_dim;
    int64_t bits; /* 32 for floats, or 16 or 8 for integers */
} KVCacheLayer;

/* Writes the newest keys and values, which end at the mask's length. */
typedef struct {
    KVCacheLayer kv;
    Slot keys, values;
} StoreKV;

/* y = softmax(cap(queries @ keys.T * scale) + bias) @ values. The queries are the last positions of their sequence, and
 * each sees the keys from `before` places before it to `after` places after it. Query heads share KV heads (GQA). */
typedef struct {
    KVCacheLayer kv;
    const float *sinks; /* [heads] or NULL: the score of one more key, whose value is zero */
    Slot queries, y;
    Slot bias; /* [heads, span], by relative position: the middle entry is for a query's own place */
    int64_t before, after;
    int64_t averages_unseen; /* a query that sees no key gets the mean value, as in eager attention, and not zeros */
    float scale, softcap;
} Attention;

/* Sends each token to the top_k experts with the largest logits. Their weights are a softmax over the chosen experts,
 * or without `renormalizes`, over all. `chosen` is int64, and both are [top_k] for each token. */
typedef struct {
    Slot logits, chosen, weights;
    int64_t top_k, renormalizes;
    const float *scales; /* [experts] or NULL: a last factor of each expert's weight */
} Route;

/* How an expert's first product becomes its hidden state. */
enum {
    UNGATED,       /* activation(y) */
    GATE_THEN_UP,  /* activation(gate) * up, for the two halves of y */
    CLAMPED_SWIGLU /* gpt-oss: gate * sigmoid(alpha * gate) * (up + 1), for the even and odd values, up to `limit` */
};

/* y[t, j] = gating(x[t] @ expert.T + bias), for the expert chosen[t, j], or from x[t, j] if x has top_k rows a token.
 * w has its experts one above another. A choice that is no expert gives zeros. */
typedef struct {
    const Matrix *w;
    Slot x, chosen, y;
    int64_t experts, top_k, gating, activation;
    float alpha, limit;
} RoutedProduct;

/* y[t] = the sum over j of weights[t, j] * outputs[t, j] + sigmoid(shared_gate[t]) * shared[t]. The gate, or the shared
 * expert too, may be left out. */
typedef struct {
    Slot outputs, weights, shared, shared_gate, y;
} MixExperts;

/* y is the values from `first` up to `end` of each run of `columns` values of x. */
typedef struct {
    Slot x, y;
    int64_t columns, first, end;
} TakeColumns;

/* What a recurrent op keeps of each sequence. It reads one tensor and writes another, so that a call that fails changes
 * nothing. With no data in `before` it starts from zeros, and with none in `after` it keeps nothing. */
typedef struct {
    Slot before, after;
} State;

/* y[t] = activation(the sum over j of w[:, j] * x[t - (taps - 1) + j] + bias), channel by channel. w is
 * [width, taps], and so is a sequence's state, which is its last inputs. */
enum { MOST_TAPS = 6 };
typedef struct {
    const Matrix *w;
    Slot x, y;
    State state;
    int64_t activation;
} CausalConvolution;

/* The gated delta rule (Yang et al., 2024). A token of x is its queries, keys and values. Each head of the values has a
 * state S of [key_dim, value_dim], and for its query q and key k, scaled to unit length, and its value v:
 *
 *     S *= exp(-exp(log_rate) * softplus(decay + decay_bias))
 *     S += outer(k, sigmoid(strength) * (v - k @ S))
 *     y = q @ S / sqrt(key_dim)
 */
typedef struct {
    const float *log_rates, *decay_biases; /* [heads] */
    Slot x, decays, strengths, y;          /* a token has a decay and a strength for each head */
    State state;
    int64_t key_heads, key_dim, value_dim; /* several heads may share a query and a key */
} DeltaRule;

/* A window along one axis of an image, which is a sequence of pixels in NHWC order. */
typedef struct {
    int64_t kernel, stride, dilation, padding;
} Window;

static inline int64_t outputs_of(Window window, int64_t size) {
    return (size + 2 * window.padding - (window.kernel - 1) * window.dilation - 1) / window.stride + 1;
}

typedef struct {
    Window down, across;
    Slot grid; /* has no data: its batch is the input's height, and its length the input's width */
} Sliding;

/* Rounds x to bytes for an int8-static matrix.
 * No byte stands for a NaN, so a NaN makes the run fail, except in TOKENS. */
enum {
    TOKENS, /* x has the matrix's columns. Each rounded token ends with one more float: NaN if it held one, or else 0 */
    PIXELS, /* x has the matrix's channels */
    PLANES  /* as PIXELS, but x is NCHW */
};
typedef struct {
    const Matrix *w;
    Slot x, rounded;
    int64_t layout;
} StaticRounding;

/* A Product with an int8-static matrix: a linear layer if the grid is NONE, and otherwise a convolution. A convolution
 * can also round its result to PIXELS for the convolutions that read it. Its y is NONE if nothing reads the floats. */
enum { READERS = 2 };
typedef struct {
    Product product;
    Sliding sliding;
    struct {
        const Matrix *w; /* NULL past the last */
        Slot rounded;
    } readers[READERS];
    Slot outputs;          /* any one of the results, for their batch and length */
    int64_t writes_planes; /* y is NCHW */
} StaticProduct;

/* im2col. A token of y is a window of x, padded with zeros: [taps, channels], or with `taps_last` [channels, taps]. */
typedef struct {
    Sliding sliding;
    Slot x, y;
    int64_t taps_last;
} Patches;

/* y = activation((x - mean) / sqrt(variance + epsilon) * weight + bias + residual) */
typedef struct {
    const float *mean, *variance, *weight, *bias;
    Slot x, residual, y;
    int64_t activation;
    float epsilon;
} BatchNorm;

/* Max pooling, over windows that are not dilated and hold at least one pixel. Rounding keeps the order of values, so x
 * may already be rounded to bytes, which is a quarter of the data. */
typedef struct {
    Sliding sliding;
    Slot x, y;
    int64_t is_rounded;
} MaxPool;

/* y is the mean token of each sequence of x. */
typedef struct {
    Slot x, y;
} AveragePool;

/* The sizes that the ops share with their scratch and with the tensors between them. */
enum {
    PANEL = 12,     /* tokens that are multiplied together */
    STRIP = 32,     /* weight rows that are multiplied together */
    FLOAT_ROWS = 6, /* of a tile of float products: tokens, or attention's queries */
    QUERY_BLOCK = 8 * FLOAT_ROWS,
    KEY_SPAN = 4 * KEY_BLOCK /* the most integer keys, or values, that attention widens to floats at once */
};

/* Returns the floats from one query's scores to the next: an odd number of cache lines, so that they share no set. */
static inline int64_t score_stride(int64_t keys) { return (ceil_div(keys, KEY_BLOCK) | 1) * KEY_BLOCK; }

/* One group of one rounded token. A Rounding writes [panels, groups, PANEL] of these. */
typedef struct {
    int8_t codes[GROUP];
    float step;
    uint32_t start; /* the dot product's initial value, which cancels the WEIGHT_BIAS added to each weight */
    float shift;    /* in the first group only: the token's dot product with the matrix's offset */
} TokenGroup;

/* int8-static's inputs and packed rows have each tap in whole words, or quads, of four channels. */
static inline int64_t channels_of(const Matrix *w) { return w->columns / w->taps; }
static inline int64_t words_per_tap(const Matrix *w) { return ceil_div(channels_of(w), 4); }
static inline int64_t quads_in(const Matrix *w) { return w->taps * words_per_tap(w); }
static inline int64_t runs_in(const StaticProduct *op) {
    return op->sliding.grid == NONE ? 1 : op->sliding.down.kernel;
}

enum { CHUNK_BYTES = 64 };       /* AVX2 sums this many channels in 16 bits, where their norm shows that it may */
enum { SPAN_BYTES = 144 << 10 }; /* this many bytes of strips are packed at once, so outputs are written in long runs */

/* A StaticProduct's scratch, as offsets. The packed strips come first. */
typedef struct {
    int64_t block;  /* the most tokens that are multiplied at a time */
    int64_t rows;   /* rows of weights whose taps need padding */
    int64_t runs;   /* pointers to the block's bytes */
    int64_t edges;  /* copies of those that are not contiguous in the image */
    int64_t norms;  /* of the block's chunks, in 16 bits */
    int64_t staged; /* outputs on their way to planes */
    int64_t bytes;
} StaticScratch;
StaticScratch static_scratch(const StaticProduct *op, int64_t tokens);

enum { EXPERT_TOKENS = 16 * PANEL, EXPERT_ROWS = 16 * STRIP }; /* the most of each in one product with an expert */

/* A RoutedProduct's scratch, as offsets. That of the products inside it comes first. */
typedef struct {
    int64_t starts, order; /* the choices, sorted by expert, and where each expert's begin */
    int64_t x, rounded, y; /* one task's tokens, and the two parts of their results */
    int64_t bytes;
} RoutedScratch;
RoutedScratch routed_scratch(const RoutedProduct *op, int64_t choices);

#endif
