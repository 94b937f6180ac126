"""Writes torch's attention as one MultiHeadAttention, which is built into ONNX Runtime, in place of a dozen nodes."""

from typing import Any, TypeAlias

import onnx_ir as ir
from onnxscript import FLOAT, opset20, script
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from onnxscript.values import Opset

ORT_DOMAIN = "com.microsoft"
MASKED = -1e30  # finite, so that a query that sees no key gives no NaN
FAINT = -30.0  # leaves a key 1e-13 of the weight that it would have had, which float32 cannot show
op: Any = opset20  # while tracing, it also takes plain Python values
ort = Opset(ORT_DOMAIN, 1)
Floats: TypeAlias = FLOAT[...]  # type: ignore[misc, type-arg]


# The onnx package has no schema for this operator, so it can be named only inside a script.
@script(default_opset=op)
def _attend(query: Floats, key: Floats, value: Floats, heads: int, scale: float) -> Floats:
    return ort.MultiHeadAttention(query, key, value, num_heads=heads, scale=scale)


@script(default_opset=op)
def _attend_with_bias(query: Floats, key: Floats, value: Floats, bias: Floats, heads: int, scale: float) -> Floats:
    return ort.MultiHeadAttention(query, key, value, None, None, bias, num_heads=heads, scale=scale)


def translate_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Translates `scaled_dot_product_attention` for the exporter. Operands are [batch, heads, tokens, head_dim]."""
    heads, head_dim = query.shape[1], query.shape[-1]
    has_heads = len(query.shape) == 4 and isinstance(heads, int) and isinstance(head_dim, int)
    is_usual = has_heads and query.shape == key.shape == value.shape
    has_usual_mask = attn_mask is None or (len(attn_mask.shape) == 4 and attn_mask.shape[2:] == (query.shape[2],) * 2)
    if not (is_usual and has_usual_mask) or is_causal or dropout_p:
        return aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    # These undo the model's own split into heads, and the optimizer then removes both.
    merged = [op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, heads * head_dim]) for x in (query, key, value)]
    if attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        hidden = op.Constant(value_float=MASKED)
        if attn_mask.shape[0] == key.shape[0]:
            merged[1], is_padding = _copy_a_key_over_padding(merged[1], attn_mask)
            hidden = op.Where(op.Unsqueeze(is_padding, [1, 2]), op.Constant(value_float=FAINT), hidden)
        attn_mask = op.Where(attn_mask, op.Constant(value_float=0.0), hidden)
    attend: Any = _attend if attn_mask is None else _attend_with_bias
    operands = merged if attn_mask is None else [*merged, attn_mask]
    mixed = attend(*operands, heads=heads, scale=head_dim**-0.5 if scale is None else scale)
    return op.Transpose(op.Reshape(mixed, [0, 0, heads, head_dim]), perm=[0, 2, 1, 3])


def _copy_a_key_over_padding(keys: Any, mask: Any) -> tuple[Any, Any]:
    """Replaces the keys that no query sees with one that every query sees. Returns the keys, and which were replaced.

    ONNX Runtime's softmax turns a MASKED score into a subnormal number, and an Intel CPU then takes half as long again
    over a padded batch. FAINT avoids that, but would not hide a padding key whose score is far above the real ones.
    A copy's score is one of the real ones, so FAINT is enough for it.
    """
    sees = op.Cast(mask, to=ir.DataType.FLOAT)  # [batch, heads or 1, queries, keys]
    by_all, by_any = (reduce(sees, [1, 2], keepdims=0) for reduce in (op.ReduceMin, op.ReduceMax))
    is_replaced = op.Less(by_any, op.ReduceMax(by_all, [1]))  # none is, if no key is seen by all
    places = op.Range(0, op.Squeeze(op.Shape(mask, start=3)), 1)
    sources = op.Where(is_replaced, op.ArgMax(by_all, axis=1), places)
    return op.GatherND(keys, op.Unsqueeze(sources, [2]), batch_dims=1), is_replaced
