"""An embedder's sentence-transformers modules as llama.cpp's pooling type, which is all that a file can hold."""

from pathlib import Path
from typing import Any

from gguf import PoolingType

from hfquant.checkpoint.reader import read_json, sentence_modules
from hfquant.exports.gguf.refusal import NotInLlamaCppError
from hfquant.tasks.pooling import SentenceHead, UnknownModuleError

POOLING_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
HONOURED_MODULES = ("Transformer", "Pooling", "Normalize", "Dropout")  # llama.cpp's programs normalize by default


def pooling_type(folder: Path, lowers_case: bool) -> PoolingType:
    """Mean pooling where there is no modules.json. `lowers_case` is whether llama.cpp's tokenizer will."""
    if not (modules := sentence_modules(folder)):
        return PoolingType.MEAN
    for kind, path in modules:
        if kind not in HONOURED_MODULES:
            raise NotInLlamaCppError(f"llama.cpp would skip its sentence-transformers {kind} module")
        if kind == "Pooling" and not read_json(folder / path / "config.json").get("include_prompt", True):
            raise NotInLlamaCppError("its pooling sets include_prompt to false, and llama.cpp pools every token")
    try:
        head = SentenceHead(folder)
    except UnknownModuleError as error:
        raise NotInLlamaCppError(f"llama.cpp cannot reproduce its {error}") from None
    if head.token_steps:
        raise NotInLlamaCppError("its Normalize module comes before pooling, and llama.cpp normalizes after")
    if len(head.modes) != 1 or head.modes[0] not in POOLING_TYPES:
        modes = " and ".join(head.modes)
        raise NotInLlamaCppError(f"it pools by {modes}, and llama.cpp pools by one of {', '.join(POOLING_TYPES)}")

    settings = _settings(folder / "config_sentence_transformers.json")
    if settings.get("truncate_dim"):
        raise NotInLlamaCppError("it sets truncate_dim, and llama.cpp returns whole vectors")
    if (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        raise NotInLlamaCppError(
            "it sets default_prompt_name, and llama.cpp adds no prompt",
            "Remove that setting, and put the prompt before each text yourself.",
        )
    if _settings(folder / "sentence_bert_config.json").get("do_lower_case") and not lowers_case:
        raise NotInLlamaCppError("sentence_bert_config.json sets do_lower_case, and llama.cpp would keep the case")
    return POOLING_TYPES[head.modes[0]]


def _settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
