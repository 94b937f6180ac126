"""A config as GGUF metadata. llama.cpp ignores what it does not know, so each option it lacks is refused here."""

from transformers import PreTrainedConfig

from hfquant.architectures.base import Architecture, LlamaCpp
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError

# Options that llama.cpp has no key for, with the value that it behaves as. They are checked wherever a config has them.
FIXED_OPTIONS = {
    "is_causal": True,
    "is_heterogeneous": False,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
}


def head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def first_position(config: PreTrainedConfig) -> int:
    """The first token's row in the position table. XLM-R counts from after the padding token's id."""
    return config.pad_token_id + 1 if config.model_type == "xlm-roberta" else 0


def add_hyperparameters(header: Header, config: PreTrainedConfig, family: Architecture) -> None:
    runtime = family.llama_cpp
    assert runtime is not None
    _check_options(config, runtime)
    header.add_block_count(config.num_hidden_layers)
    header.add_context_length(_context_length(header, config, family, runtime))
    header.add_embedding_length(config.hidden_size)
    header.add_head_count(config.num_attention_heads)
    if runtime.name == "gpt2":
        header.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        header.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    header.add_feed_forward_length(config.intermediate_size)
    if runtime.name == "bert":
        header.add_layer_norm_eps(config.layer_norm_eps)
        header.add_causal_attention(False)
        header.add_token_type_count(config.type_vocab_size)
        return
    header.add_head_count_kv(config.num_key_value_heads)
    header.add_key_length(head_dim(config))
    header.add_value_length(head_dim(config))
    header.add_layer_norm_rms_eps(config.rms_norm_eps)
    header.add_vocab_size(config.vocab_size)
    multipliers = family.multipliers
    for add, option in (
        (header.add_embedding_scale, multipliers.embedding),
        (header.add_attention_scale, multipliers.attention),
        (header.add_residual_scale, multipliers.residual),
        (header.add_logit_scale, multipliers.logit_divisor),
    ):
        if option:
            add(float(getattr(config, option)))
    if runtime.global_every:
        _add_gemma(header, config, runtime)
    elif runtime.name == "phi3":
        header.add_sliding_window(0)  # older releases require the key, and none applies a window correctly


def _check_options(config: PreTrainedConfig, runtime: LlamaCpp) -> None:
    for option, fixed in {**FIXED_OPTIONS, **runtime.fixed_options}.items():
        if (value := getattr(config, option, None)) not in (None, fixed):
            raise NotInLlamaCppError(f"its config sets {option} to {value!r}, and llama.cpp always runs as {fixed!r}")
    options = ("activation_function", "hidden_activation", "hidden_act")
    option = next(option for option in options if hasattr(type(config), option))
    if (activation := getattr(config, option)) not in runtime.activations:
        raise NotInLlamaCppError(
            f"its {option} is {activation!r}, and llama.cpp's {runtime.name} always uses {runtime.activations[0]}"
        )
    is_square = head_dim(config) * config.num_attention_heads == config.hidden_size
    if runtime.derives_head_dim and not is_square:
        raise NotInLlamaCppError(
            f"its head_dim is {head_dim(config)}, and llama.cpp's {runtime.name} needs the heads to add up "
            "to hidden_size"
        )


def _context_length(header: Header, config: PreTrainedConfig, family: Architecture, runtime: LlamaCpp) -> int:
    """The longest input on which llama.cpp and transformers compute the same function."""
    length = config.max_position_embeddings - first_position(config)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's configs leave the unscaled length in place
        length = max(length, int(rope["factor"] * rope["original_max_position_embeddings"]))
    has_window = family.window == "always" or (
        family.window == "by_layer_type" and "sliding_attention" in config.layer_types
    )
    slides = has_window and not runtime.global_every
    if slides and config.sliding_window and config.sliding_window < length:
        header.caveats.append(
            f"llama.cpp's {runtime.name} has no sliding window, so the file's context length is the "
            f"sliding_window of {config.sliding_window}, not {length}."
        )
        return config.sliding_window
    return length


def _add_gemma(header: Header, config: PreTrainedConfig, runtime: LlamaCpp) -> None:
    architecture, period = runtime.name, runtime.global_every or 1
    layers = config.num_hidden_layers
    pattern = ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)]
    if list(config.layer_types) != pattern or not config.sliding_window:
        raise NotInLlamaCppError(
            f"llama.cpp's {architecture} has a sliding_window in all but the last of every {period} layers, and this "
            "model's layer_types differ"
        )
    header.add_sliding_window(config.sliding_window)

    scalar = config.hidden_size // config.num_attention_heads if layers == runtime.wide_scale_at else head_dim(config)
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
