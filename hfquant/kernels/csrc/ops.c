/* Computes how much scratch memory each op needs. */
#include "ops.h"

StaticScratch static_scratch(const StaticProduct *op, int64_t tokens) {
    enum { MOST_LANES = 64, MOST_WIDTH = 16, HEADER_QUADS = 3 + READERS, INPUT_BYTES = 256 << 10 };
    const Matrix *w = op->product.w;
    const Window across = op->sliding.across;
    const int64_t row_bytes = 4 * quads_in(w);
    const int64_t has_edges = op->sliding.grid != NONE && (w->taps > 1 || across.padding || across.dilation > 1);
    /* A block's input stays in L2 while the strips pass, unless it would then be too few tokens to pay for packing. */
    StaticScratch at = {.block = smaller(tokens, larger(256, smaller(1024, INPUT_BYTES / channels_of(w))))};
    at.rows = larger(SPAN_BYTES, (HEADER_QUADS + round_up(quads_in(w), MOST_WIDTH)) * 4 * MOST_LANES);
    at.runs = at.rows + MOST_WIDTH * row_bytes;
    at.edges = at.runs + round_up(at.block * runs_in(op) * sizeof(void *), 64);
    at.norms = at.edges + round_up((1 + has_edges * at.block) * row_bytes, 64);
    at.staged = at.norms + round_up(at.block * (row_bytes / CHUNK_BYTES) * sizeof(uint16_t), 64);
    at.bytes = at.staged + op->writes_planes * at.block * MOST_LANES * sizeof(float);
    return at;
}

static int64_t product_scratch(int kind, const Matrix *w) {
    return scratch_for(&(Step){.kind = kind, .arguments = &(Product){w}}, NULL);
}

RoutedScratch routed_scratch(const RoutedProduct *op, int64_t choices) {
    const int64_t tokens = smaller(choices, EXPERT_TOKENS);
    RoutedScratch at = {.starts = product_scratch(is_rotated(op->w) ? rotated_product_op : float_product_op, op->w)};
    at.order = at.starts + (op->experts + 2) * sizeof(int64_t);
    at.x = round_up(at.order + choices * sizeof(int64_t), 64);
    at.rounded = round_up(at.x + tokens * op->w->columns * sizeof(float), 64);
    at.y = round_up(at.rounded + round_up(tokens, PANEL) * groups_in(op->w) * sizeof(TokenGroup), 64);
    at.bytes = at.y + 2 * tokens * EXPERT_ROWS * sizeof(float);
    return at;
}

int64_t scratch_for(const Step *step, const Tensor *tensors) {
    const Lookup *lookup = step->arguments;
    const Product *product = step->arguments;
    const Attention *attention = step->arguments;
    const RoutedProduct *routed = step->arguments;
    const DeltaRule *delta_rule = step->arguments;
    const StaticProduct *convolution = step->arguments;
    const BatchNorm *batch_norm = step->arguments;
    switch (step->kind) {
    case lookup_op: /* a row's integers, then its floats */
        return groups_in(lookup->w) * GROUP * (1 + sizeof(float));
    case causal_convolution_op: return GROUP * (1 + sizeof(float)); /* the same */
    case rotated_product_op: /* two packed strips, then the unpacked rows of one */
        return 3 * STRIP * groups_in(product->w) * GROUP;
    case float_product_op: /* a transposed strip, then its decoded rows */
        return 2 * STRIP * groups_in(product->w) * GROUP * sizeof(float);
    case attention_op: /* the scores of a block of queries, then a span of widened keys or values */
        return sizeof(float) * (QUERY_BLOCK * score_stride(tensors[attention->kv.mask].length) +
                                KEY_SPAN * round_up(attention->kv.head_dim, KEY_BLOCK));
    case routed_product_op: return routed_scratch(routed, tokens_in(tensors + routed->y) * routed->top_k).bytes;
    case delta_rule_op: /* a band of the state, whose rows are at most four of the widest vectors */
        return delta_rule->key_dim * 4 * 64;
    case static_product_op: return static_scratch(convolution, tokens_in(tensors + convolution->outputs)).bytes;
    case batch_norm_op: /* a scale and a shift */
        return 2 * tensors[batch_norm->x].width * sizeof(float);
    default: return 0;
    }
}
