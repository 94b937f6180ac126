"""Sliding windows as GGUF metadata: which layers have one, and how wide it is."""

from transformers import PreTrainedConfig

from hfquant.architectures.base import Architecture, LlamaCpp
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError


def within_window(
    header: Header, config: PreTrainedConfig, family: Architecture, runtime: LlamaCpp, length: int
) -> int:
    """Returns the context length, cut to a window that llama.cpp lacks, since beyond it the two would differ."""
    has_window = family.window == "always" or (
        family.window == "by_layer_type" and "sliding_attention" in config.layer_types
    )
    if has_window and not runtime.global_layers and config.sliding_window and config.sliding_window < length:
        header.caveats.append(
            f"llama.cpp's {runtime.name} has no sliding window, so the file's context length is the "
            f"sliding_window of {config.sliding_window}, not {length}."
        )
        return config.sliding_window
    return length


def add_windows(header: Header, config: PreTrainedConfig, runtime: LlamaCpp) -> None:
    if runtime.name == "phi3":
        header.add_sliding_window(0)  # older releases require the key, and none applies a window correctly
    if not (rule := runtime.global_layers):
        return
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    layers = range(len(slides))
    if rule == "listed":
        header.add_sliding_window_pattern(slides)
        own = len(slides) - config.num_kv_shared_layers
        if own < len(slides) and slides[own - 2 : own] != [True, False]:
            raise NotInLlamaCppError("its layer_types share the keys of other layers than the last two that have any")
    elif rule == "first":
        period = [*slides[1:], False].index(False) + 1
        if slides != [layer % period > 0 for layer in layers]:
            raise NotInLlamaCppError("its layer_types do not start with a global layer and repeat at an even interval")
        header.add_sliding_window_pattern(period)
    elif slides != [(layer + 1) % rule > 0 for layer in layers] or not config.sliding_window:
        raise NotInLlamaCppError(
            f"llama.cpp's {runtime.name} has a sliding_window in all but the last of every {rule} layers, and this "
            "model's layer_types differ"
        )
    # Without a causal mask, llama.cpp's window is the whole span, and transformers' is the reach to one side.
    header.add_sliding_window(config.sliding_window if runtime.causal else 2 * config.sliding_window)
