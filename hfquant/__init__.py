"""Quantize Hugging Face models: smaller, faster and faithful at once, with the proof on the card.

Importing hfquant is instant. It teaches transformers to load its checkpoints, whichever is imported first.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hfquant import registration
from hfquant.errors import CheckpointError, HfquantError, InputError, RequirementError

if TYPE_CHECKING:
    from hfquant.checkpoint.modules import restore, save
    from hfquant.codec import EmbeddingCodec
    from hfquant.conversion import convert
    from hfquant.exporting import export
    from hfquant.in_memory import quantize
    from hfquant.integration import HfquantConfig, from_pretrained
    from hfquant.iterative import IterativePQ
    from hfquant.report.modules import benchmark
    from hfquant.training.noise import QuantNoise

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "EmbeddingCodec",
    "HfquantConfig",
    "HfquantError",
    "InputError",
    "IterativePQ",
    "QuantNoise",
    "RequirementError",
    "benchmark",
    "convert",
    "export",
    "from_pretrained",
    "quantize",
    "restore",
    "save",
]

_HOMES = {
    "EmbeddingCodec": "codec",
    "HfquantConfig": "integration",
    "IterativePQ": "iterative",
    "QuantNoise": "training.noise",
    "export": "exporting",
    "benchmark": "report.modules",
    "convert": "conversion",
    "from_pretrained": "integration",
    "quantize": "in_memory",
    "restore": "checkpoint.modules",
    "save": "checkpoint.modules",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hfquant' has no attribute {name!r}")
    return getattr(import_module(f"hfquant.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


registration.register_with_transformers()
