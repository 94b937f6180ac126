"""`--gguf-base`: the layout of an existing float GGUF file, for an architecture that hfquant cannot describe."""

from math import prod
from pathlib import Path
from typing import cast

from gguf import MODEL_ARCH_NAMES, GGUFValue, GGUFValueType, Keys
from transformers import PreTrainedModel

from hfquant.errors import InputError, some
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.gguf.file.base_names import LAYER, missing_tensors, require_known_names, require_right_names
from hfquant.targets.gguf.file.contents import Contents
from hfquant.targets.gguf.file.matching import Matcher
from hfquant.targets.gguf.file.reader import FLOAT_TYPES, GgufFile, read_gguf
from hfquant.targets.gguf.file.tensor_names import left_out, text_modules

# These describe how the base file is stored, and would be false of the new one.
STORAGE_KEYS = (
    Keys.General.FILE_TYPE,
    Keys.General.QUANTIZATION_VERSION,
    Keys.General.ALIGNMENT,
    "split.",
    "quantize.",
)


def layout_from_base(path: Path, float_weights: FloatWeights) -> Contents:
    """The contents of a float GGUF file, with each tensor traced to a weight of this model.

    Every weight is read, to prove that the file holds this model. The file's metadata is taken on trust.
    """
    base = read_gguf(path)
    architecture = _check_usable(base, path.name)
    require_known_names(base.tensors, architecture, path.name)
    matcher = Matcher(float_weights, architecture, base.tensors)
    tensors = [matcher.match(name) for name in base.tensors]
    require_right_names(tensors, float_weights, architecture, path.name)
    is_embedder = Keys.LLM.POOLING_TYPE.format(arch=architecture) in base.metadata
    lost = left_out(float_weights, tensors, text_modules(cast(PreTrainedModel, float_weights.model), not is_embedder))
    lost = [key for key in lost if not _is_a_setting(key, float_weights, base)]
    if lost := lost or missing_tensors(tensors, float_weights, architecture):
        raise InputError(f"{path.name} lacks {some(lost)}, which this model uses. Give a GGUF file of the same model.")
    metadata = {
        key: entry for key, entry in base.metadata.items() if not key.startswith(STORAGE_KEYS) and not _is_empty(entry)
    }
    return Contents(architecture, metadata, tensors)


def _check_usable(base: GgufFile, name: str) -> str:
    """Raises unless the file holds one whole float model. Returns the name of its architecture."""
    if (parts := base.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT)) and parts.value not in (0, 1):
        raise InputError(f"{name} is one of {parts.value} parts. Join them with `llama-gguf-split --merge`.")
    if quantized := sorted({tensor.kind.name for tensor in base.tensors.values() if tensor.kind not in FLOAT_TYPES}):
        raise InputError(f"{name} holds {some(quantized)} tensors. --gguf-base needs an F32, F16 or BF16 file.")
    architecture = base.metadata.get(Keys.General.ARCHITECTURE)
    if architecture is None or not isinstance(architecture.value, str) or not architecture.value or not base.tensors:
        raise InputError(f"{name} holds no model: it has no {Keys.General.ARCHITECTURE}, or no tensors.")
    if architecture.value == "clip":
        raise InputError(f"{name} is an mmproj file. Give the language model's file, made without --mmproj.")
    is_known = architecture.value in MODEL_ARCH_NAMES.values()
    if not is_known and Keys.LLM.BLOCK_COUNT.format(arch=architecture.value) not in base.metadata:
        raise InputError(f"{name} is damaged: it has no settings for its architecture, {architecture.value[:80]!a}.")
    return architecture.value


def _is_a_setting(key: str, float_weights: FloatWeights, base: GgufFile) -> bool:
    """Whether this parameter is one number, which the metadata lists for its layer, as for Apertus's activations."""
    if prod(float_weights.tensors[key].shape) != 1 or not (found := LAYER.search(key)):
        return False
    layer, value = int(found[0]), float(float_weights.tensors[key].load().float())
    lists = (entry.value for entry in base.metadata.values() if entry.sub_type == GGUFValueType.FLOAT32)
    return any(list(values[layer : layer + 1]) == [value] for values in lists)


def _is_empty(entry: GGUFValue) -> bool:
    """Whether the entry is an empty array, which the `gguf` package cannot write."""
    return entry.type == GGUFValueType.ARRAY and not entry.value
