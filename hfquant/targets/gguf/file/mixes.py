"""Which type each tensor gets under a name such as Q4_K_M.

These are llama-quantize's choices with an importance matrix, so a file of ours is as large and as fast as one of
theirs by the same name.
"""

import re

from gguf import Keys

from hfquant.formats.ggml import GGML_FORMATS
from hfquant.targets.gguf.file.contents import Contents, FileTensor, setting

MIXES = ("F16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q3_K_M", "Q2_K")
FALLBACKS = {"IQ4_XS": "IQ4_NL", "Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
VALUES = ("attn_v", "attn_qkv", "attn_kv_b")  # the roles that llama-quantize counts as attention's values

# The matrices that llama.cpp only multiplies by or looks rows up in. It may add or convolve others, which needs float.
QUANTIZABLE = re.compile(
    r"(token_embd|output|per_layer_token_embd|((enc|dec)\.)?blk\.\d+\.(cross_)?"
    r"(attn_(q|k|v|o|qkv|output|gate|q_a|q_b|kv_a_mqa|kv_b)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_(in|out)"
    r"|shortconv\.(in|out)_proj))\.weight"
)


def is_quantizable(tensor: FileTensor) -> bool:
    return len(tensor.shape) > 1 and not tensor.float32 and bool(QUANTIZABLE.fullmatch(tensor.name))


def fitting_type(wanted: str, columns: int) -> str:
    """`wanted`, or its fallback if a row is not whole super-blocks, or F16 if it is not even whole blocks."""
    for name in (wanted, FALLBACKS.get(wanted)):
        if name in GGML_FORMATS and columns % GGML_FORMATS[name].super_block == 0:
            return name
    return "F16"


def types_of(layout: Contents, mix: str) -> dict[str, str]:
    """Each tensor's type, by the tensor's name."""
    names = {tensor.name for tensor in layout.tensors}
    head = "output.weight" if "output.weight" in names else "token_embd.weight"
    layers = 1 + max((int(number) for name in names for number in re.findall(r"blk\.(\d+)", name)), default=0)
    types = {}
    for tensor in layout.tensors:
        wanted = mix.removesuffix("_M").removesuffix("_S")
        if tensor.name == head and mix not in ("F16", "Q8_0"):
            wanted = "Q8_0" if layout.architecture == "falcon" else "Q6_K"
        elif found := re.search(r"blk\.(\d+)\.(?:cross_)?(\w+?)(_exps|_shexp)?\.", tensor.name):
            wanted = _promotion(mix, found[2], int(found[1]), layers, _queries_per_key(layout)) or wanted
            wanted = _large_model_promotion(layout, mix, found[2], layers, wanted) or wanted
        types[tensor.name] = fitting_type(wanted, tensor.shape[-1]) if is_quantizable(tensor) else "F32"
    return types


def _promotion(mix: str, role: str, layer: int, layers: int, queries_per_key: int) -> str | None:
    """The wider type, if any, that a mix gives the matrices which are usually the most sensitive."""
    is_early = layer < layers // 8
    is_favoured = is_early or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    is_value, has_few_keys = role in VALUES, queries_per_key >= 4
    if mix in ("Q4_K_M", "Q5_K_M") and (is_value or role == "ffn_down") and is_favoured:
        return "Q6_K"
    if is_value:
        return {
            "Q2_K": "Q4_K" if has_few_keys else "Q3_K",
            "Q3_K_M": "Q5_K" if layer < 2 else "Q4_K",
            "Q4_K_S": "Q5_K" if layer < 4 else None,
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if has_few_keys else None),
        }.get(mix)
    if role == "ffn_down":
        early = {"Q4_K_S": "Q5_K", "Q4_0": "Q4_1", "Q5_0": "Q5_1"} if is_early else {}
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if layer < layers // 16 else "Q4_K", **early}.get(mix)
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K"}.get(mix) if role == "attn_output" else None


def _large_model_promotion(layout: Contents, mix: str, role: str, layers: int, wanted: str) -> str | None:
    """With eight experts, or at 70B, attention is so small a part of the file that it gets wider types still."""
    if setting(layout.metadata, Keys.LLM.EXPERT_COUNT) == 8 and mix != "F16":
        if role in (*VALUES, "attn_k"):
            return "Q8_0"
        if role == "attn_output" and mix in ("Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS"):
            return "Q5_K"
    is_70b = layers == 80 and _queries_per_key(layout) > 1
    return "Q5_K" if is_70b and role in VALUES and wanted in ("Q3_K", "Q4_K") else None


def _queries_per_key(layout: Contents) -> int:
    keys = Keys.Attention.HEAD_COUNT, Keys.Attention.HEAD_COUNT_KV
    queries, shared = (setting(layout.metadata, key) for key in keys)
    return queries // shared if isinstance(queries, int) and isinstance(shared, int) and shared else 1
