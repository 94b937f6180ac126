"""A config as GGUF metadata. llama.cpp ignores what it does not know, so each option it lacks is refused here."""

from typing import Any

from transformers import PreTrainedConfig

from hfquant.exports.gguf.families import Family
from hfquant.exports.gguf.header import Header
from hfquant.exports.gguf.refusal import NotInLlamaCppError

# Options that llama.cpp has no key for, with the value that it behaves as. They are checked wherever a config has them.
FIXED_OPTIONS = {
    "is_causal": True,
    "is_heterogeneous": False,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
}
FIXED_BY_ARCHITECTURE: dict[str, dict[str, Any]] = {
    "gpt2": {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    "bert": {"is_causal": False, "is_decoder": False, "position_embedding_type": "absolute"},
}
# For each Gemma: one layer in this many is global, and this many layers make llama.cpp take it for the 27B model.
GEMMA_PERIOD_AND_27B_DEPTH = {"gemma2": (2, 46), "gemma3": (6, 62)}


def head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def first_position(config: PreTrainedConfig) -> int:
    """The first token's row in the position table. XLM-R counts from after the padding token's id."""
    return config.pad_token_id + 1 if config.model_type == "xlm-roberta" else 0


def add_hyperparameters(header: Header, config: PreTrainedConfig, family: Family) -> None:
    _check_options(config, family)
    header.add_block_count(config.num_hidden_layers)
    header.add_context_length(_context_length(header, config, family))
    header.add_embedding_length(config.hidden_size)
    header.add_head_count(config.num_attention_heads)
    if family.architecture == "gpt2":
        header.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        header.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    header.add_feed_forward_length(config.intermediate_size)
    if family.architecture == "bert":
        header.add_layer_norm_eps(config.layer_norm_eps)
        header.add_causal_attention(False)
        header.add_token_type_count(config.type_vocab_size)
        return
    header.add_head_count_kv(config.num_key_value_heads)
    header.add_key_length(head_width(config))
    header.add_value_length(head_width(config))
    header.add_layer_norm_rms_eps(config.rms_norm_eps)
    header.add_vocab_size(config.vocab_size)
    if family.architecture in GEMMA_PERIOD_AND_27B_DEPTH:
        _add_gemma(header, config, family.architecture)
    elif family.architecture == "phi3":
        header.add_sliding_window(0)  # older releases require the key, and none applies a window correctly


def _check_options(config: PreTrainedConfig, family: Family) -> None:
    for option, fixed in (FIXED_OPTIONS | FIXED_BY_ARCHITECTURE.get(family.architecture, {})).items():
        if (value := getattr(config, option, None)) not in (None, fixed):
            raise NotInLlamaCppError(f"its config sets {option} to {value!r}, and llama.cpp always runs as {fixed!r}")
    options = ("activation_function", "hidden_activation", "hidden_act")
    option = next(option for option in options if hasattr(type(config), option))
    if (activation := getattr(config, option)) not in family.activations:
        raise NotInLlamaCppError(
            f"its {option} is {activation!r}, and llama.cpp's {family.architecture} always uses {family.activations[0]}"
        )
    is_square = head_width(config) * config.num_attention_heads == config.hidden_size
    if family.architecture in ("qwen2", "phi3") and not is_square:
        raise NotInLlamaCppError(
            f"its head_dim is {head_width(config)}, and llama.cpp's {family.architecture} needs the heads to add up "
            "to hidden_size"
        )


def _context_length(header: Header, config: PreTrainedConfig, family: Family) -> int:
    """The longest input on which llama.cpp and transformers compute the same function."""
    length = config.max_position_embeddings - first_position(config)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's configs leave the unscaled length in place
        length = max(length, int(rope["factor"] * rope["original_max_position_embeddings"]))
    slides = config.model_type in ("mistral", "phi3") or (
        config.model_type in ("qwen2", "qwen3") and "sliding_attention" in config.layer_types
    )
    if slides and config.sliding_window and config.sliding_window < length:
        header.caveats.append(
            f"llama.cpp's {family.architecture} has no sliding window, so the file's context length is the "
            f"sliding_window of {config.sliding_window}, not {length}."
        )
        return config.sliding_window
    return length


def _add_gemma(header: Header, config: PreTrainedConfig, architecture: str) -> None:
    period, depth_of_27b = GEMMA_PERIOD_AND_27B_DEPTH[architecture]
    depth = config.num_hidden_layers
    pattern = ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(depth)]
    if list(config.layer_types) != pattern or not config.sliding_window:
        raise NotInLlamaCppError(
            f"llama.cpp's {architecture} has a sliding_window in all but the last of every {period} layers, and this "
            "model's layer_types differ"
        )
    header.add_sliding_window(config.sliding_window)

    scalar = config.hidden_size // config.num_attention_heads if depth == depth_of_27b else head_width(config)
    if config.query_pre_attn_scalar != scalar:
        raise NotInLlamaCppError(
            f"its query_pre_attn_scalar is {config.query_pre_attn_scalar}, and llama.cpp would use {scalar}"
        )

    if architecture == "gemma2":
        for option in ("attn_logit_softcapping", "final_logit_softcapping"):
            if not getattr(config, option):
                raise NotInLlamaCppError(f"it has no {option}, which llama.cpp's gemma2 always applies")
        header.add_attn_logit_softcapping(config.attn_logit_softcapping)
    elif config.attn_logit_softcapping:
        raise NotInLlamaCppError("it sets attn_logit_softcapping, which llama.cpp's gemma3 never applies")
    if config.final_logit_softcapping:
        header.add_final_logit_softcapping(config.final_logit_softcapping)
