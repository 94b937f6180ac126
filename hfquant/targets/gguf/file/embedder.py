"""An embedder's sentence-transformers settings in a GGUF file, which holds a pooling type, a length and little else."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from gguf import PoolingType
from torch import nn

from hfquant.targets.gguf.file.contents import FileTensor, constant
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError

if TYPE_CHECKING:
    from hfquant.source.sentence_model import SentenceModel

POOLING_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
DENSE = ("dense_2", "dense_3")


def dense_tensors(header: Header, sentence: "SentenceModel") -> list[FileTensor]:
    """EmbeddingGemma's two projections after pooling, which widen a vector and narrow it again."""
    layers = [module for module in sentence.head if type(module).__name__ == "Dense"]
    are_plain = all(
        layer.linear.bias is None and isinstance(layer.activation_function, nn.Identity) for layer in layers
    )
    if header.arch != "gemma-embedding" or len(layers) != 2 or not are_plain:
        return []
    if layers[0].in_features != layers[1].out_features:
        return []
    for name, layer in zip(DENSE, layers, strict=True):
        header.add_dense_features_dims(name, layer.in_features, layer.out_features)
    return [constant(f"{name}.weight", layer.linear.weight, False) for name, layer in zip(DENSE, layers, strict=True)]


def add_pooling(header: Header, sentence: "SentenceModel", tensors: list[FileTensor]) -> None:
    """Refuses a repo whose vectors llama.cpp would not reproduce, and notes what its users have to do themselves."""
    kinds = [kind for module in sentence.head if (kind := type(module).__name__) != "Dropout"]
    held = ["Dense" for tensor in tensors if tensor.name.removesuffix(".weight") in DENSE]
    kinds = kinds[:1] + kinds[1 + len(held) :] if kinds[1 : 1 + len(held)] == held else kinds
    if other := [kind for kind in kinds if kind not in ("Pooling", "Normalize")]:
        raise NotInLlamaCppError(
            f"the file would lack its sentence-transformers {other[0]} module",
            "hfquant writes Pooling, Normalize, and the two Dense modules of EmbeddingGemma.",
        )
    if sentence.pooling is None or not sentence.runs_trunk:
        raise NotInLlamaCppError("llama.cpp cannot reproduce its vector for each token")
    if kinds[0] != "Pooling":
        raise NotInLlamaCppError("its Normalize module comes before pooling, and llama.cpp normalizes after")
    modes = sentence.pooling.pooling_mode
    if (mode := modes if isinstance(modes, str) else " and ".join(modes)) not in POOLING_TYPES:
        raise NotInLlamaCppError(f"it pools by {mode}, and llama.cpp pools by one of {', '.join(POOLING_TYPES)}")
    if sentence.truncate_dim:
        raise NotInLlamaCppError("it sets truncate_dim, and llama.cpp returns whole vectors")
    if cause := sentence.beyond_other_runtimes():
        raise NotInLlamaCppError(cause)
    header.add_pooling_type(POOLING_TYPES[mode])

    if "Normalize" not in kinds:
        header.caveats.append(
            "The source does not normalize its vectors. Ollama does, and so does llama.cpp without --embd-normalize -1."
        )
    header.caveats += sentence.client_duties()


def within_length(header: Header, tensors: list[FileTensor], length: int) -> list[FileTensor]:
    """Declares the source's limit as the context length, which is where Ollama cuts a text.

    llama.cpp takes the rows of a position table from that key, so the table loses those that are never used.
    """
    header.add_context_length(length)
    header.caveats.append(
        f"It reads up to {length:,} tokens. The source and Ollama cut a longer text there. For llama.cpp's own "
        "programs, cut it yourself."
    )

    def cut(table: FileTensor) -> FileTensor:
        rows = torch.arange(length) if table.rows is None else table.rows[:length]
        return replace(table, shape=(length, *table.shape[1:]), rows=rows)

    return [cut(t) if t.name == "position_embd.weight" and t.shape[0] > length else t for t in tensors]
