"""A model's `GenerationConfig` as the sampling defaults that llama.cpp reads from a file."""

from transformers import GenerationConfig

from hfquant.errors import some
from hfquant.targets.gguf.file.header import Header

# transformers' values where the author set none. llama.cpp's own are 0.8, 40, 0.95 and 0.05.
UNSET = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# llama.cpp's samplers, with the temperature before the cut-offs as in transformers. Its own order puts that last.
ORDER = "penalties;dry;top_n_sigma;temperature;top_k;top_p;min_p;typ_p;xtc"
# The settings that change a reply and that a file has no key for, each with the value at which it does nothing.
NOT_HELD: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "guidance_scale": 1,
    "stop_strings": [],
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


def add_sampling(header: Header, generation: GenerationConfig, context_length: int | None) -> None:
    """Adds the author's sampling settings. If the author chose none, llama.cpp's usual ones stay."""
    chosen = {name: value for name in UNSET if (value := getattr(generation, name)) is not None}
    if generation.do_sample is False:
        header.add_sampling_temp(0.0)  # llama.cpp then takes the likeliest token
    elif generation.do_sample or chosen:
        settings = UNSET | chosen
        header.add_sampling_sequence(ORDER)
        header.add_sampling_temp(float(settings["temperature"]))
        header.add_sampling_top_k(int(settings["top_k"]))
        header.add_sampling_top_p(float(settings["top_p"]))
        header.add_sampling_min_p(float(settings["min_p"]))
    if generation.repetition_penalty not in (None, 1):
        header.add_sampling_penalty_repeat(float(generation.repetition_penalty))
        if context_length:  # transformers penalizes every earlier token, and llama.cpp otherwise the last 64
            header.add_sampling_penalty_last_n(context_length)
    if lost := [name for name, idle in NOT_HELD.items() if getattr(generation, name, None) not in (None, idle)]:
        header.caveats.append(
            f"The source generates with {some(lost, len(lost))} set, and a GGUF file has no place for that."
        )
