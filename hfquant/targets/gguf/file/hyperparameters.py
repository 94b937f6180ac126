"""A config as GGUF metadata. llama.cpp ignores what it does not know, so each option it lacks is refused here."""

import re
from typing import Any

from transformers import PreTrainedConfig

from hfquant.architectures.base import Architecture, LlamaCpp
from hfquant.targets.gguf.file.contents import FileTensor
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError
from hfquant.targets.gguf.file.windows import add_windows, within_window

EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")
LAYER_NORMED = ("gpt2", "bert", "modern-bert", "nomic-bert")  # the others have RMS norms


def by_layer(config: PreTrainedConfig) -> list[Any]:
    """Each layer's config. They differ only in a heterogeneous model, such as Gemma 4."""
    count = config.num_hidden_layers
    return [config.per_layer_config[index] for index in range(count)] if config.is_heterogeneous else [config] * count


def head_dim(config: PreTrainedConfig, layer_type: str = "full_attention") -> int:
    if config.is_heterogeneous:
        config = by_layer(config)[config.layer_types.index(layer_type)]
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def first_position(config: PreTrainedConfig) -> int:
    """The first token's row in the position table. XLM-R counts from after the padding token's id."""
    return config.pad_token_id + 1 if config.model_type == "xlm-roberta" else 0


def check_options(config: PreTrainedConfig, family: Architecture, runtime: LlamaCpp) -> None:
    """Refuses a config with an option that llama.cpp has no key for, unless it has the value that llama.cpp assumes."""
    fixed_options = {"is_causal": runtime.causal, "add_cross_attention": False, **runtime.fixed_options}
    if runtime.global_layers != "listed":
        fixed_options["is_heterogeneous"] = False
    if getattr(config, "use_bidirectional_attention", None) != "vision":  # which holds only among an image's tokens
        fixed_options["use_bidirectional_attention"] = not runtime.causal
    for option, fixed in fixed_options.items():
        if (value := getattr(config, option, None)) not in (None, fixed):
            raise NotInLlamaCppError(
                f"its config sets {option} to {value!r}, and llama.cpp's {runtime.name} runs as if it were {fixed!r}"
            )
    options = ("activation_function", "hidden_activation", "hidden_act")
    option = next((option for option in options if hasattr(type(config), option)), "")
    if (activation := family.activation or getattr(config, option)) not in runtime.activations:
        raise NotInLlamaCppError(
            f"its {option} is {activation!r}, and hfquant writes {runtime.name} only with {runtime.activations[0]}"
        )
    if runtime.derives_head_dim and head_dim(config) * config.num_attention_heads != config.hidden_size:
        raise NotInLlamaCppError(
            f"its head_dim is {head_dim(config)}, and llama.cpp's {runtime.name} needs the heads to add up "
            "to hidden_size"
        )


def add_hyperparameters(
    header: Header, config: PreTrainedConfig, family: Architecture, runtime: LlamaCpp, tensors: list[FileTensor]
) -> None:
    """The widths are those of the `tensors`, since each family has its own options and rules for them."""
    blocks: dict[int, dict[str, tuple[int, ...]]] = {}
    for tensor in tensors:
        if found := re.fullmatch(r"blk\.(\d+)\.(.*)\.weight", tensor.name):
            blocks.setdefault(int(found[1]), {})[found[2]] = tensor.shape
    header.add_block_count(len(blocks))
    if drafts := len(blocks) - config.num_hidden_layers:
        header.add_nextn_predict_layers(drafts)
    header.add_context_length(within_window(header, config, family, runtime, _context_length(config)))
    header.add_embedding_length(config.hidden_size)
    header.add_head_count(config.num_attention_heads)
    _add_mlp(header, config, list(blocks.values()))
    epsilon = next(getattr(config, option) for option in EPSILONS if hasattr(type(config), option))
    if not runtime.causal:
        header.add_causal_attention(False)
    if "token_type_embedding" in family.before:
        header.add_token_type_count(config.type_vocab_size)
    for key, option in runtime.keys.items():
        header.add_uint32(f"{runtime.name}.{key}", getattr(config, option) or 0)
    add_windows(header, config, runtime)
    if runtime.name in LAYER_NORMED:
        header.add_layer_norm_eps(epsilon)
        return
    header.add_layer_norm_rms_eps(epsilon)
    header.add_vocab_size(config.vocab_size)
    _add_heads(header, config, runtime)
    _add_multipliers(header, config, family, runtime)
    if "delta_qkv" in family.block:
        _add_delta_net(header, config)


def _context_length(config: PreTrainedConfig) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    length = config.max_position_embeddings - first_position(config)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's configs leave the unscaled length in place
        return max(length, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return length


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _add_mlp(header: Header, config: PreTrainedConfig, blocks: list[dict[str, tuple[int, ...]]]) -> None:
    first = blocks[0]
    header.add_feed_forward_length(
        _one_or_each([(block.get("ffn_down") or block["ffn_down_exps"])[-1] for block in blocks])
    )
    if experts := first.get("ffn_down_exps"):
        header.add_expert_count(experts[0])
        header.add_expert_used_count(getattr(config, "num_experts_per_tok", None) or config.top_k_experts)
        header.add_expert_feed_forward_length(experts[-1])
    if shared := first.get("ffn_down_shexp"):
        header.add_expert_shared_feed_forward_length(shared[-1])


def _add_heads(header: Header, config: PreTrainedConfig, runtime: LlamaCpp) -> None:
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    layers = zip(by_layer(config), kinds, strict=True)
    # llama.cpp knows LFM2's convolutions by their having no keys.
    header.add_head_count_kv(_one_or_each([layer.num_key_value_heads * (kind != "conv") for layer, kind in layers]))
    header.add_key_length(head_dim(config))
    header.add_value_length(head_dim(config))
    if runtime.global_layers == "listed":
        header.add_key_length_swa(head_dim(config, "sliding_attention"))
        header.add_value_length_swa(head_dim(config, "sliding_attention"))


def _add_multipliers(header: Header, config: PreTrainedConfig, family: Architecture, runtime: LlamaCpp) -> None:
    multipliers = family.multipliers
    for add, option in (
        (header.add_embedding_scale, multipliers.embedding),
        (header.add_attention_scale, multipliers.attention),
        (header.add_residual_scale, multipliers.residual),
        (header.add_logit_scale, multipliers.logit_divisor),
    ):
        if option:
            add(float(getattr(config, option)))
    if given := getattr(config, "query_pre_attn_scalar", None) if runtime.name != "gemma4" else None:
        is_wide = config.num_hidden_layers == runtime.wide_scale_at
        if given != (scalar := config.hidden_size // config.num_attention_heads if is_wide else head_dim(config)):
            raise NotInLlamaCppError(f"its query_pre_attn_scalar is {given}, and llama.cpp would use {scalar}")
    if runtime.name == "gemma2":
        for option in ("attn_logit_softcapping", "final_logit_softcapping"):
            if not getattr(config, option):
                raise NotInLlamaCppError(f"it has no {option}, which llama.cpp's gemma2 always applies")
        header.add_attn_logit_softcapping(config.attn_logit_softcapping)
    elif getattr(type(config), "attn_logit_softcapping", False) is None and config.attn_logit_softcapping:
        raise NotInLlamaCppError(f"it sets attn_logit_softcapping, which llama.cpp's {runtime.name} never applies")
    if hasattr(type(config), "final_logit_softcapping") and config.final_logit_softcapping:
        header.add_final_logit_softcapping(config.final_logit_softcapping)


def _add_delta_net(header: Header, config: PreTrainedConfig) -> None:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise NotInLlamaCppError("its linear_key_head_dim and linear_value_head_dim differ, and llama.cpp has one size")
    header.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)
    attends = [kind == "full_attention" for kind in config.layer_types]
    interval = [*attends, True].index(True) + 1
    if attends != [(layer + 1) % interval == 0 for layer in range(len(attends))]:
        raise NotInLlamaCppError("its layer_types have full attention at uneven intervals")
    header.add_full_attention_interval(interval)
