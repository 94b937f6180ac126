"""Brings a report that an earlier release saved up to today's fields. No other code knows of earlier reports.

A field that was only added needs nothing here: its default in `results` must be true of a report that lacks it.
"""

import re
from typing import Any

from hfquant.recipes.figures import FIGURES
from hfquant.recipes.requirements import Requirement

_TORCH_TAGS = ["transformers", "safetensors", "pytorch", "text-embeddings-inference"]


def migrated(data: Any) -> Any:
    """Returns a report's JSON as today's release would have written it. Damage is left for validation to name.

    A migrated report keeps its `hfquant_version` when it is saved, so migrating it again must change nothing.
    """
    if not isinstance(data, dict) or data.get("hfquant_version") != "0.1.0":
        return data
    data = {"packaging": _packaging(data)} | _with_units(data)
    return data | ({"asked": _with_units(data["asked"])} if isinstance(data.get("asked"), dict) else {})


def _packaging(report: dict[str, Any]) -> dict[str, Any]:
    """Returns the `packaging` that 0.1.0 worked out from the target's name, each time that it wrote a card."""
    match report.get("exported"):
        case "gguf":
            dropped = [*_TORCH_TAGS, "sentence-transformers"]
            summary = "It is in llama.cpp's own types, so llama.cpp, Ollama and LM Studio run it without hfquant."
            return {"summary": summary, "library": "gguf", "tags": ["llama.cpp", "hfquant"], "dropped_tags": dropped}
        case "onnx":
            summary = "It is a graph for ONNX Runtime, which needs no hfquant and no custom operator."
            if report.get("javascript"):
                summary += (
                    " `onnx/model.onnx` and `onnx/model_quantized.onnx` are the same file, "
                    "under the names that different clients look for."
                )
            return {
                "summary": summary,
                "library": "onnx",
                "tags": [*(["transformers.js"] if report.get("javascript") else []), "hfquant"],
                "dropped_tags": _TORCH_TAGS,
                "weight_files": ["onnx/model.onnx", "onnx/model.onnx_data"],
                "copies": ["onnx/model_quantized.onnx"],
            }
        case "compressed-tensors":
            return {"summary": "It is in the compressed-tensors layout, which loads without hfquant."}
        case "float":
            return {
                "summary": "The quantized weights are written out in float, "
                "so it has their error and none of their savings."
            }
    return {}


def _with_units(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the record with its `require` and `expect` spelled so that they keep the bounds which 0.1.0 applied."""
    lists = {key: record[key] for key in ("require", "expect") if isinstance(record.get(key), list)}
    return record | {key: list(map(_with_unit, texts)) for key, texts in lists.items()}


def _with_unit(text: Any) -> Any:
    """0.1.0 saved a bare bound in the figure's own unit. So its `wer<=1`, which is now refused, is `wer<=100%`."""
    found = re.fullmatch(r"(\w+)([<>]=?)(-?\d+(?:\.\d+)?(?:e[-+]\d\d)?)", str(text))
    return str(Requirement(found[1], found[2], float(found[3]))) if found and found[1] in FIGURES else text
