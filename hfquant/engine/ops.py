"""The arguments of the engine's ops, as C structs. csrc/ops.h documents each, in the same order."""

from ctypes import POINTER, Structure, c_float, c_int64, c_void_p
from typing import Any

from hfquant.kernels.cpu.matrix import CMatrix

KINDS = (
    *("lookup", "round_tokens", "rotated_product", "float_product", "elementwise", "norm", "take_tokens"),
    *("angles", "rope", "store_kv", "attention", "route", "routed_product", "mix_experts"),
    *("take_columns", "causal_convolution", "delta_rule"),
    *("round_static", "static_product", "patches", "batch_norm", "max_pool", "average_pool"),
)
NONE = -1  # for an operand that is left out
PANEL, KEY_BLOCK, GROUP = 12, 16, 64
TOKEN_GROUP_WORDS = 19  # sizeof(TokenGroup) / 4
TOKENS, PIXELS, PLANES = range(3)  # what `round_static` reads
UNGATED, GATE_THEN_UP, CLAMPED_SWIGLU = range(3)  # how an expert's first product becomes its hidden state
READERS, MOST_TAPS = 2, 6


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


MatrixPointer = POINTER(CMatrix)


class Epilogue(Structure):
    _fields_ = _fields((c_int64, "activation residual factor"))


class Lookup(Structure):
    _fields_ = _fields((MatrixPointer, "w"), (c_int64, "ids addend y"), (c_float, "gain"))


class Rounding(Structure):
    _fields_ = _fields((MatrixPointer, "w"), (c_int64, "x rounded"))


class Product(Structure):
    _fields_ = _fields((MatrixPointer, "w next"), (c_int64, "x rounded y"), (Epilogue, "epilogue"))


class Elementwise(Structure):
    _fields_ = _fields(
        (c_void_p, "scale bias"),
        (c_int64, "x y"),
        (Epilogue, "epilogue"),
        (c_float, "gain"),
        (c_void_p, "learned_gain"),
    )


class Norm(Structure):
    _fields_ = _fields(
        (c_void_p, "weight bias"), (c_int64, "x residual y columns centers"), (c_float, "epsilon weight_offset")
    )


class TakeTokens(Structure):
    _fields_ = _fields((c_int64, "x y from_end"))


class Angles(Structure):
    _fields_ = _fields((c_void_p, "frequencies"), (c_int64, "positions y"), (c_float, "gain"), (c_void_p, "axes"))


class Rope(Structure):
    _fields_ = _fields((c_int64, "x angles y head_dim"))


class KVCacheLayer(Structure):
    _fields_ = _fields((c_int64, "cache mask layer kv_heads head_dim bits"))


class StoreKV(Structure):
    _fields_ = _fields((KVCacheLayer, "kv"), (c_int64, "keys values"))


class Attention(Structure):
    _fields_ = _fields(
        (KVCacheLayer, "kv"),
        (c_void_p, "sinks"),
        (c_int64, "queries y bias before after averages_unseen"),
        (c_float, "scale softcap"),
    )


class Route(Structure):
    _fields_ = _fields((c_int64, "logits chosen weights top_k renormalizes"), (c_void_p, "scales"))


class RoutedProduct(Structure):
    _fields_ = _fields(
        (MatrixPointer, "w"), (c_int64, "x chosen y experts top_k gating activation"), (c_float, "alpha limit")
    )


class MixExperts(Structure):
    _fields_ = _fields((c_int64, "outputs weights shared shared_gate y"))


class TakeColumns(Structure):
    _fields_ = _fields((c_int64, "x y columns first end"))


class State(Structure):
    _fields_ = _fields((c_int64, "before after"))


class CausalConvolution(Structure):
    _fields_ = _fields((MatrixPointer, "w"), (c_int64, "x y"), (State, "state"), (c_int64, "activation"))


class DeltaRule(Structure):
    _fields_ = _fields(
        (c_void_p, "log_rates decay_biases"),
        (c_int64, "x decays strengths y"),
        (State, "state"),
        (c_int64, "key_heads key_dim value_dim"),
    )


class Window(Structure):
    _fields_ = _fields((c_int64, "kernel stride dilation padding"))


class Sliding(Structure):
    _fields_ = _fields((Window, "down across"), (c_int64, "grid"))


class StaticRounding(Structure):
    _fields_ = _fields((MatrixPointer, "w"), (c_int64, "x rounded layout"))


class Reader(Structure):
    _fields_ = _fields((MatrixPointer, "w"), (c_int64, "rounded"))


class StaticProduct(Structure):
    """The arguments of an int8-static product. A node holds only `product`, which shares this struct's address."""

    _fields_ = _fields(
        (Product, "product"), (Sliding, "sliding"), (Reader * READERS, "readers"), (c_int64, "outputs writes_planes")
    )


class Patches(Structure):
    _fields_ = _fields((Sliding, "sliding"), (c_int64, "x y taps_last"))


class BatchNorm(Structure):
    _fields_ = _fields(
        (c_void_p, "mean variance weight bias"), (c_int64, "x residual y activation"), (c_float, "epsilon")
    )


class MaxPool(Structure):
    _fields_ = _fields((Sliding, "sliding"), (c_int64, "x y is_rounded"))


class AveragePool(Structure):
    _fields_ = _fields((c_int64, "x y"))
