"""An embedder's sentence-transformers settings in a GGUF file, which holds only a pooling type and a length."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from gguf import PoolingType

from hfquant.targets.gguf.file.contents import FileTensor
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError

if TYPE_CHECKING:
    from hfquant.source.sentence_model import SentenceModel

POOLING_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}


def add_pooling(header: Header, sentence: "SentenceModel") -> None:
    """Refuses a repo whose vectors llama.cpp would not reproduce, and notes what its users have to do themselves."""
    if sentence.is_reranker:
        raise NotInLlamaCppError("it is a reranker, and hfquant writes language models and embedders")
    kinds = [kind for module in sentence.head if (kind := type(module).__name__) != "Dropout"]
    if other := [kind for kind in kinds if kind not in ("Pooling", "Normalize")]:
        raise NotInLlamaCppError(f"llama.cpp would skip its sentence-transformers {other[0]} module")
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
