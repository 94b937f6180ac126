"""RoPE and its scaling as GGUF metadata. Derived figures come from transformers' own functions."""

from math import log
from typing import Any

import torch
from gguf import RopeScalingType
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hfquant.architectures.base import LlamaCpp
from hfquant.targets.gguf.file.contents import FileTensor, constant
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError
from hfquant.targets.gguf.file.hyperparameters import head_dim

FIXED_YARN_OPTIONS = {"beta_fast": 32, "beta_slow": 1}
OLLAMA_KEYS = {
    "llama_4_scaling_beta": "scaling_beta",
    "mscale": "scaling.mscale",
    "mscale_all_dim": "scaling.mscale_all_dim",
}
STANDSTILL = 1e30  # a divisor that keeps a pair of channels from rotating


def add_rope(header: Header, config: PreTrainedConfig, runtime: LlamaCpp, trunk: Any) -> list[FileTensor]:
    """Adds RoPE's keys, and returns the tensors that its scaling needs: each holds a divisor for every frequency.

    Dynamic scaling needs nothing, since it only starts beyond the context length that the file declares.
    """
    if not runtime.rope_types:
        return []
    rope = config.rope_parameters
    if "full_attention" in rope:
        local, rope = rope["sliding_attention"], rope["full_attention"]
        if local.get("rope_type", "default") != "default":
            raise NotInLlamaCppError("its sliding layers' rope_type is not default, and llama.cpp never scales those")
        header.add_rope_freq_base_swa(local["rope_theta"])
    kind, fraction = rope.get("rope_type", "default"), rope.get("partial_rotary_factor") or 1.0
    if kind not in runtime.rope_types:
        raise NotInLlamaCppError(f"its rope_type is {kind!r}, which hfquant cannot write for {runtime.name}")
    header.add_rope_freq_base(rope["rope_theta"])
    if "proportional" in runtime.rope_types:
        return [_proportional(header, config, fraction if kind == "proportional" else 1.0, rope.get("factor", 1.0))]
    if fraction != 1 and not runtime.partial_rope:
        raise NotInLlamaCppError(f"it sets partial_rotary_factor, which llama.cpp's {runtime.name} lacks")
    header.add_rope_dimension_count(width := int(head_dim(config) * fraction))
    if sections := getattr(trunk.rotary_emb, "mrope_section", None):  # the frequencies of time, height and width
        header.add_rope_dimension_sections([*sections, 0])
    if beta := rope.get("llama_4_scaling_beta") if runtime.name == "mistral3" else None:
        header.add_attn_temperature_scale(beta)
        if kind != "yarn":
            header.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if runtime.name == "mistral3":  # Ollama's own engine reads these, and ignores llama.cpp's keys for them
        for option, key in OLLAMA_KEYS.items():
            header.add_float32(f"mistral3.rope.{key}", rope.get(option) or 0.0)

    if kind == "linear":
        header.add_rope_scaling_type(RopeScalingType.LINEAR)
        header.add_rope_scaling_factor(rope["factor"])
    elif kind == "yarn":
        _add_yarn(header, config, runtime)
    elif kind == "llama3":
        unscaled = rope["rope_theta"] ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
        return [_divisors("rope_freqs", unscaled / ROPE_INIT_FUNCTIONS[kind](config)[0])]
    elif kind == "longrope":
        if runtime.name == "llama":  # phi3 looks for the tensors without being told
            header.add_rope_scaling_type(RopeScalingType.LONGROPE)
        header.add_rope_scaling_orig_ctx_len(original := rope["original_max_position_embeddings"])
        header.caveats.append(
            f"The source changes its RoPE factors once a text passes {original:,} tokens, and llama.cpp if it is "
            f"started with a longer context than that. For short texts, start it with -c {original}."
        )
        header.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[kind](config)[1])
        return [_divisors(f"rope_factors_{span}", torch.tensor(rope[f"{span}_factor"])) for span in ("long", "short")]
    return []


def _proportional(header: Header, config: PreTrainedConfig, fraction: float, factor: float) -> FileTensor:
    """Gemma 4's global layers space their frequencies over the whole head, and rotate only the fastest."""
    header.add_rope_dimension_count(width := head_dim(config))
    header.add_rope_dimension_count_swa(head_dim(config, "sliding_attention"))
    return _divisors(
        "rope_freqs", torch.where(torch.arange(width // 2) < int(fraction * width // 2), factor, STANDSTILL)
    )


def _add_yarn(header: Header, config: PreTrainedConfig, runtime: LlamaCpp) -> None:
    rope = config.rope_parameters
    for option, fixed in FIXED_YARN_OPTIONS.items():
        if rope.get(option) not in (None, fixed):
            raise NotInLlamaCppError(f"its YaRN sets {option} to {rope[option]}, and llama.cpp would use {fixed}")
    if rope.get("truncate") is False:
        if runtime.name != "gpt-oss":
            raise NotInLlamaCppError("its YaRN sets truncate to False, and llama.cpp always truncates")
        header.caveats.append(
            "llama.cpp rounds the range of frequencies that YaRN blends to whole channels, and the source does not. "
            "That is so in every GGUF file of gpt-oss."
        )
    original = rope["original_max_position_embeddings"]
    factor = rope["factor"] or config.max_position_embeddings / original
    if factor < 1:
        raise NotInLlamaCppError(f"its YaRN factor is {factor}, below the 1 that llama.cpp assumes")
    header.add_rope_scaling_type(RopeScalingType.YARN)
    header.add_rope_scaling_factor(factor)
    header.add_rope_scaling_orig_ctx_len(original)
    own_factor = 1 + 0.1 * log(factor)  # of llama.cpp, which multiplies it by the key that follows
    if all_dims := rope.get("mscale_all_dim") if runtime.name == "mistral3" else None:
        header.add_rope_scaling_yarn_log_mul(all_dims)
        own_factor /= 1 + 0.1 * all_dims * log(factor)
    header.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["yarn"](config)[1] / own_factor)


def _divisors(name: str, values: Tensor) -> FileTensor:
    return constant(f"{name}.weight", values)
