"""The commands on a GGUF result's card."""

from gguf import Keys, PoolingType

from hfquant.report.card import SOME_REPO
from hfquant.report.results import Variant
from hfquant.targets.gguf.file.contents import Contents, setting
from hfquant.targets.gguf.file.shards import SHARD_NAME
from hfquant.targets.gguf.runtime.server import pooled_options

SENTENCE = '"The ferry leaves at noon."'
ASK = """curl http://127.0.0.1:8080/v1/{} -d '{}'  # in another terminal"""


def gguf_usage(variant: Variant, layout: Contents, generates: bool) -> str:
    """The card's commands for one GGUF file. They use only the programs that llama.cpp's release builds have."""
    remote, metadata = f"{SOME_REPO}:{variant.label}", layout.metadata
    pooling = setting(metadata, Keys.LLM.POOLING_TYPE)
    # Ollama has no reranking, no option for a file's pooling, and takes no shards.
    in_ollama = (generates or pooling not in (None, PoolingType.RANK)) and not SHARD_NAME.fullmatch(variant.file)
    ollama = [f"ollama run hf.co/{remote}{'' if generates else f' {SENTENCE}'}"] if in_ollama else []
    created = ["ollama create my-model -f Modelfile  # in the downloaded folder"] if in_ollama else []
    if generates:
        lines = [f"llama-cli -hf {remote}"]
        if Keys.Tokenizer.CHAT_TEMPLATE not in metadata:
            lines.append(f"llama-completion -hf {remote} -n 64 -p {SENTENCE}  # it has no chat template")
        lines.append(f"llama-cli -m {variant.file}  # the downloaded file")
        if layout.projector:
            files = f"-m {variant.file} --mmproj {variant.other_files[-1]}"
            lines.append(f'llama-mtmd-cli {files} --jinja --image photo.jpg -p "Describe this image."')
        return "\n".join([*ollama, *lines, *created])
    options = " ".join(pooled_options(metadata, setting(metadata, Keys.LLM.CONTEXT_LENGTH)))
    lines = [f"llama-server -hf {remote} {options}", f"llama-server -m {variant.file} {options}  # the downloaded file"]
    if pooling == PoolingType.RANK:
        lines.append(ASK.format("rerank", f'{{"query": "When does it leave?", "documents": [{SENTENCE}]}}'))
    else:
        lines.append(ASK.format("embeddings", f'{{"input": {SENTENCE}}}'))
    return "\n".join([*ollama, *lines, *created])
