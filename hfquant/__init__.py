"""Quantize Hugging Face models: smaller, faster and faithful at once, with the proof on the card.

Importing hfquant is instant. It teaches transformers to load its checkpoints, whichever is imported first.

The package has two halves. Imports go down this list, so running a checkpoint imports nothing that makes one.

    Making a checkpoint
        cli          parses, calls and prints
        pipeline     convert, compare, export, benchmark and sync, from end to end
        targets      a folder for each runtime: the formats that it holds, its writer, and how it runs the files
        workbench    the source model and its data, as every target uses them
        hub          fetching and publishing
        report       measurements, the model card and its plots
        recipes      what to do to each weight, and doing it
        methods      ways of choosing the codes: rounding, GPTQ, k-means, fine-tuning
        tasks        inputs and metrics for each kind of model
        source       the float model as its users load it: tokenizer, chat template, stop tokens, pooling
        data         readers of data files, and the built-in texts and images
    Running one
        loader       all that touches transformers' loading
        codec        int8 and binary codes for an embedder's output vectors
        checkpoint   the manifest, the writer and the strict reader
        engine       whole models as lists of native ops
        layers       quantized modules: the reference, and the path for gradients and GPUs
        kernels      products on a CPU or a GPU
        formats      how one weight matrix is stored
    Both use
        architectures  a file for each model family, which says what each module is for
        common         atomic files, untrusted text and YAML, progress
        registration   the hook by which transformers finds the loader
        errors         the exceptions, and the wording that messages share
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hfquant import registration
from hfquant.errors import CheckpointError, HfquantError, InputError, RequirementError

if TYPE_CHECKING:
    from hfquant.checkpoint.single_file import restore, save
    from hfquant.codec import EmbeddingCodec
    from hfquant.engine.attach import set_kv_cache_bits
    from hfquant.engine.explanation import explain
    from hfquant.loader.config import HfquantConfig
    from hfquant.loader.pretrained import from_pretrained
    from hfquant.methods.training.noise import QuantNoise
    from hfquant.pipeline.convert import convert
    from hfquant.pipeline.export import export
    from hfquant.pipeline.in_memory import quantize
    from hfquant.pipeline.iterative_pq import IterativePQ
    from hfquant.report.in_memory import benchmark

__version__ = "0.2.0"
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
    "explain",
    "export",
    "from_pretrained",
    "quantize",
    "restore",
    "save",
    "set_kv_cache_bits",
]

_HOMES = {
    "EmbeddingCodec": "codec",
    "HfquantConfig": "loader.config",
    "IterativePQ": "pipeline.iterative_pq",
    "QuantNoise": "methods.training.noise",
    "benchmark": "report.in_memory",
    "convert": "pipeline.convert",
    "explain": "engine.explanation",
    "export": "pipeline.export",
    "from_pretrained": "loader.pretrained",
    "quantize": "pipeline.in_memory",
    "restore": "checkpoint.single_file",
    "save": "checkpoint.single_file",
    "set_kv_cache_bits": "engine.attach",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hfquant' has no attribute {name!r}")
    return getattr(import_module(f"hfquant.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


registration.register_with_transformers()
