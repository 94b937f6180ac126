"""Writes torch's attention as one MultiHeadAttention, which is built into ONNX Runtime, in place of a dozen nodes."""

from typing import Any, TypeAlias

import onnx_ir as ir
from onnxscript import FLOAT, opset20, script
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from onnxscript.values import Opset

ORT_DOMAIN = "com.microsoft"
MASKED = -1e30  # finite, so that a query that sees no key gives no NaN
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
    """The exporter's translation of `scaled_dot_product_attention`. Its operands are [batch, heads, tokens, depth]."""
    heads, depth = query.shape[1], query.shape[-1]
    has_heads = len(query.shape) == 4 and isinstance(heads, int) and isinstance(depth, int)
    is_usual = has_heads and query.shape == key.shape == value.shape
    has_usual_mask = attn_mask is None or (len(attn_mask.shape) == 4 and attn_mask.shape[2:] == (query.shape[2],) * 2)
    if not (is_usual and has_usual_mask) or is_causal or dropout_p:
        return aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        attn_mask = op.Where(attn_mask, op.Constant(value_float=0.0), op.Constant(value_float=MASKED))
    # These undo the model's own split into heads, and the optimizer then removes both.
    merged = [op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, heads * depth]) for x in (query, key, value)]
    attend: Any = _attend if attn_mask is None else _attend_with_bias
    operands = merged if attn_mask is None else [*merged, attn_mask]
    mixed = attend(*operands, heads=heads, scale=depth**-0.5 if scale is None else scale)
    return op.Transpose(op.Reshape(mixed, [0, 0, heads, depth]), perm=[0, 2, 1, 3])
