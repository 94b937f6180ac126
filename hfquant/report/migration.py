"""Brings a report that an earlier release saved up to today's fields. This is the one place that knows of those."""

from typing import Any

_TORCH_TAGS = ["transformers", "safetensors", "pytorch", "text-embeddings-inference"]


def migrated(data: Any) -> Any:
    """0.1.0 worked a result's `packaging` out from its target's name, each time that it wrote a card."""
    if not isinstance(data, dict) or "packaging" in data:
        return data
    if data.get("exported") == "gguf":
        dropped = [*_TORCH_TAGS, "sentence-transformers"]
        return data | {"packaging": {"library": "gguf", "tags": ["llama.cpp", "hfquant"], "dropped_tags": dropped}}
    if data.get("exported") == "onnx":
        packaging = {
            "library": "onnx",
            "tags": [*(["transformers.js"] if data.get("javascript") else []), "hfquant"],
            "dropped_tags": _TORCH_TAGS,
            "weight_files": ["onnx/model.onnx", "onnx/model.onnx_data"],
            "copies": ["onnx/model_quantized.onnx"],
        }
        return data | {"packaging": packaging}
    return data
