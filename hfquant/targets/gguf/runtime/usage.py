"""The commands on a GGUF result's card."""

from hfquant.report.card import SOME_REPO
from hfquant.report.results import Variant


def gguf_usage(variant: Variant, embeds: bool, chats: bool, pooling: list[str]) -> str:
    """The card's commands for one GGUF file. `pooling` holds llama.cpp's options for a file that names none."""
    remote, sentence = f"{SOME_REPO}:{variant.label}", '"The ferry leaves at noon."'
    if embeds:
        options = "".join(f" {word}" for word in pooling)
        lines = [] if pooling else [f"ollama run hf.co/{remote} {sentence}"]
        lines += [f"llama-server -hf {remote} --embeddings{options}"]
        lines += [f"llama-embedding -m {variant.file}{options} -p {sentence}  # the downloaded file"]
    else:
        lines = [f"ollama run hf.co/{remote}", f"llama-cli -hf {remote}"]
        lines += [] if chats else [f"llama-completion -hf {remote} -n 64 -p {sentence}  # it has no chat template"]
        lines += [f"llama-cli -m {variant.file}  # the downloaded file"]
    return "\n".join(lines)
