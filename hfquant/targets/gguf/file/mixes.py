"""Which type each tensor gets under a name such as Q4_K_M.

These are llama-quantize's choices with an importance matrix, so a file of ours is as large and as fast as one of
theirs by the same name.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from gguf import Keys

from hfquant.formats.ggml import GGML_FORMATS
from hfquant.targets.gguf.file.contents import Contents, FileTensor, setting

MIXES = {  # each with the type of most of its matrices
    "F16": "F16",
    "BF16": "BF16",
    **{name: name for name in ("Q8_0", "Q6_K", "Q5_0", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4", "IQ3_XXS", "Q2_K")},
    "Q5_K_M": "Q5_K",
    "Q4_K_M": "Q4_K",
    "Q4_K_S": "Q4_K",
    "Q3_K_M": "Q3_K",
    "IQ3_M": "IQ3_S",
    "IQ2_M": "IQ2_S",
}
HALF_TYPES = ("F16", "BF16")
FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
FALLBACKS |= dict.fromkeys(("IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL")
VALUES = ("attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b")  # what llama-quantize counts as attention's values
TABLES = ("token_embd.weight", "per_layer_token_embd.weight")

# The matrices that llama.cpp only multiplies by or looks rows up in. It may add or convolve others, which needs float.
QUANTIZABLE = re.compile(
    r"(token_embd|output|per_layer_token_embd|((enc|dec)\.)?blk\.\d+\.(cross_)?"
    r"(attn_(q|k|v|o|qkv|qkv_gate|output|gate|q_a|q_b|k_b|v_b|kv_a_mqa|kv_b)|ffn_(gate|up|gate_up|down)(_exps|_shexp)?"
    r"|ssm_(in|out|alpha|beta|beta_alpha|ba)|shortconv\.(in|out)_proj|inp_gate|proj|nextn\.eh_proj))\.weight"
)
# Further matrices that it only multiplies by, but whose errors count too much: a tower's, and those after pooling.
IN_HALF = re.compile(r"(per_layer_model_proj|dense_[23]|v\.(blk|deepstack)\..*|mm\..*)\.weight")


def needs_float32(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or not (QUANTIZABLE.fullmatch(name) or IN_HALF.fullmatch(name))


def is_quantizable(tensor: FileTensor) -> bool:
    """Whether a mix chooses the tensor's type."""
    is_free = len(tensor.shape) > 1 and not (tensor.float32 or tensor.fixed_type)
    return is_free and bool(QUANTIZABLE.fullmatch(tensor.name))


def fitting_type(wanted: str, columns: int) -> str:
    """`wanted`, or its fallback if a row is not whole super-blocks, or F16 if it is not even whole blocks."""
    for name in (wanted, FALLBACKS.get(wanted)):
        if name in HALF_TYPES or (name in GGML_FORMATS and columns % GGML_FORMATS[name].super_block == 0):
            return name
    return "F16"


def types_of(layout: Contents, mix: str) -> dict[str, str]:
    """Each tensor's type, by the tensor's name."""
    wanted, half = _Mix(layout, mix).wanted(), mix if mix in HALF_TYPES else "F16"
    floats = {t.name: "F32" if t.float32 or not IN_HALF.fullmatch(t.name) else half for t in layout.tensors}
    floats |= {t.name: fitting_type(t.fixed_type, t.shape[-1]) for t in layout.tensors if t.fixed_type}
    return floats | {t.name: fitting_type(wanted[t.name], t.shape[-1]) for t in filter(is_quantizable, layout.tensors)}


@dataclass(frozen=True)
class _Place:
    """A matrix's number among `count` that are like it, from the model's input on."""

    number: int
    count: int

    @property
    def is_early(self) -> bool:
        return self.number < self.count // 8

    @property
    def is_favoured(self) -> bool:
        """The first and the last eighth, and every third between them."""
        return self.is_early or self.number >= 7 * self.count // 8 or (self.number - self.count // 8) % 3 == 2


class _Mix:
    """One mix on one model. Each method returns the type of one kind of matrix, or None for the mix's usual one."""

    def __init__(self, layout: Contents, name: str) -> None:
        self.layout, self.name = layout, name
        self.layers = 1 + max((_layer(tensor.name) for tensor in layout.tensors), default=0)
        self.experts = setting(layout.metadata, Keys.LLM.EXPERT_COUNT) or 0
        queries, keys = (
            setting(layout.metadata, key) for key in (Keys.Attention.HEAD_COUNT, Keys.Attention.HEAD_COUNT_KV)
        )
        queries, keys = (count[0] if isinstance(count, list) else count for count in (queries, keys))
        self.queries_per_key = 1 if keys is None or queries is None else queries // keys if keys else 0

    def wanted(self) -> dict[str, str]:
        names = sorted((t.name for t in filter(is_quantizable, self.layout.tensors)), key=lambda n: (_layer(n), n))
        usual = MIXES[self.name]
        if self.name in (*HALF_TYPES, "Q8_0"):
            return dict.fromkeys(names, usual)
        if self.name == "MXFP4":  # llama-quantize's is for experts, and would leave a dense model in Q8_0
            return {name: usual if ("_exps." if self.experts else "blk.") in name else "Q8_0" for name in names}
        by_role = defaultdict(list)
        for name in names:
            role = re.sub(r".*blk\.\d+\.|(_exps|_shexp)?\.weight", "", name)
            by_role["attn_v" if role in VALUES else role].append(name)
        heads = ["output.weight"] if "output.weight" in names else TABLES
        types = {
            name: self.head(name) if name in heads else self.table() for name in names if name in (*heads, *TABLES)
        }
        types |= {name: self.value(_Place(i, len(by_role["attn_v"]))) for i, name in enumerate(by_role["attn_v"])}
        for i, name in enumerate(by_role["ffn_down"]):
            types[name] = self.down(_Place(i if self.name == "IQ2_M" else _layer(name), self.layers))
        for role, choose in (("attn_q", self.query), ("attn_k", self.key), ("attn_output", self.attention_output)):
            types |= dict.fromkeys(by_role[role], choose())
        return {name: types.get(name) or usual for name in names}

    def head(self, name: str) -> str:
        width = next(t.shape[-1] for t in self.layout.tensors if t.name == name)
        if self.layout.architecture == "falcon" or width % GGML_FORMATS[MIXES[self.name]].super_block:
            return "Q8_0"
        return "Q5_K" if self.name in ("IQ3_XXS", "IQ2_M") else "Q6_K"

    def table(self) -> str | None:
        return "IQ3_S" if self.name in ("IQ3_XXS", "IQ2_M") else None

    def query(self) -> str | None:
        return "IQ2_S" if self.name == "IQ3_XXS" else None

    def key(self) -> str | None:
        if self.experts == 8:  # attention is then so small a part of the file that it gets wider types still
            return "Q4_K" if self.name == "IQ2_M" else "Q8_0"
        return self.query()

    def value(self, place: _Place) -> str | None:
        has_few_keys = self.queries_per_key >= 4
        if self.name == "IQ2_M":
            return "Q4_K" if has_few_keys or self.experts >= 4 else "IQ3_S"
        if self.experts == 8:
            return "Q8_0"
        wanted = {
            "Q2_K": "Q4_K" if has_few_keys else "Q3_K",
            "IQ3_XXS": "Q4_K" if has_few_keys else None,
            "IQ3_M": "Q4_K",
            "Q3_K_M": "Q5_K" if place.number < 2 else "Q4_K",
            "Q4_K_S": "Q5_K" if place.number < 4 else None,
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if has_few_keys else None),
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if place.is_favoured else None),
        }.get(self.name) or MIXES[self.name]
        is_70b = self.layers == 80 and self.queries_per_key > 1 and not self.experts
        return "Q5_K" if is_70b and wanted in ("Q3_K", "Q4_K") else wanted

    def attention_output(self) -> str | None:
        if self.experts == 8:
            return None if self.name in ("Q6_K", "Q5_K_M", "Q5_0", "Q4_0") else "Q5_K"
        return {"IQ2_M": "IQ3_S", "Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "Q3_K_M": "Q4_K", "IQ3_M": "Q4_K"}.get(self.name)

    def down(self, place: _Place) -> str | None:
        early = {"IQ2_M": "IQ3_S", "IQ3_M": "Q4_K", "Q4_K_S": "Q5_K", "Q4_0": "Q4_1", "Q5_0": "Q5_1"}
        favoured = {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K", **({"IQ3_M": "Q4_K"} if self.experts == 8 else {})}
        return {
            "Q2_K": "Q3_K",
            "Q3_K_M": "Q5_K" if place.number < place.count // 16 else "Q4_K",
            **(early if place.is_early else {}),
            **(favoured if place.is_favoured else {}),
        }.get(self.name)


def _layer(name: str) -> int:
    return int(found[1]) if (found := re.search(r"blk\.(\d+)", name)) else 0
