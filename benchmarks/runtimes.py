"""Runtimes outside PyTorch, each behind as much of a transformers model's interface as the benchmarks use.

Each one makes its files in `folder`, unless they are there already. Its package is imported only when it is used.
"""

import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput, SequenceClassifierOutput

from hfquant.workbench.source_model import SourceModel

CALIBRATION_TOKENS = 32768
Feed = dict[str, np.ndarray]


class Runtime(torch.nn.Module):
    size: int  # of its weights on disk, in bytes

    def __init__(self, source: SourceModel) -> None:
        super().__init__()
        self.config = source.config

    @property
    def base_model(self) -> "Runtime":
        return self


class ExportedGraph(Runtime):
    """A text encoder or an image classifier, which reaches its runtime by way of ONNX."""

    def __init__(self, source: SourceModel) -> None:
        super().__init__(source)
        if source.skeleton.can_generate():
            raise NotImplementedError("generation needs an export with a KV cache")
        self.reads_images = source.task.inputs.modality == "image"
        self.names = ["pixel_values"] if self.reads_images else ["input_ids", "attention_mask"]

    def export(self, source: SourceModel, folder: Path) -> Path:
        if (path := folder / "float32.onnx").exists():
            return path
        model = source.bench.reference
        has_head = source.task.name == "masked language modelling"  # its fidelity is also on the last hidden state

        def forward(*values: Tensor) -> tuple[Tensor, ...]:
            result = model(**dict(zip(self.names, values, strict=True)), output_hidden_states=has_head)
            return (result[0], result.hidden_states[-1]) if has_head else (result[0],)

        wrapper = torch.nn.Sequential(model).eval()
        wrapper.forward = forward
        example = tuple(source.bench.batches[0].arguments[name] for name in self.names)
        axes = {name: [0] if self.reads_images else [0, 1] for name in self.names}
        torch.onnx.export(wrapper, example, path, input_names=self.names, dynamic_axes=axes, dynamo=False)
        return path

    def feed(self, arguments: dict[str, Any]) -> Feed:
        return {name: arguments[name].numpy() for name in self.names}

    def calibration_feeds(self, source: SourceModel) -> list[Feed]:
        return [self.feed(batch.arguments) for batch in source.calibration(CALIBRATION_TOKENS).batches]

    def infer(self, feed: Feed) -> Any:
        """The graph's outputs, as a sequence of arrays."""
        raise NotImplementedError

    def forward(self, **arguments: Any) -> Any:
        first, *states = map(torch.from_numpy, self.infer(self.feed(arguments)))
        return SequenceClassifierOutput(logits=first, hidden_states=tuple(states))


class OnnxRuntime(ExportedGraph):
    """Per-channel int8: dynamic for a text encoder, and static for an image classifier."""

    def __init__(self, source: SourceModel, folder: Path) -> None:
        import onnxruntime

        super().__init__(source)
        if not (path := folder / "int8.onnx").exists():
            self.quantize(source, self.export(source, folder), path)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        self.size, self.session = path.stat().st_size, onnxruntime.InferenceSession(path, settings)

    def quantize(self, source: SourceModel, exported: Path, path: Path) -> None:
        from onnxruntime import quantization

        options = {"per_channel": True, "reduce_range": True}
        if self.reads_images:
            feeds = iter(self.calibration_feeds(source))
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(exported, path, reader, activation_type=unsigned, **options)
        else:
            quantization.quantize_dynamic(exported, path, **options)

    def infer(self, feed: Feed) -> Any:
        return self.session.run(None, feed)


class OpenVino(ExportedGraph):
    """Static int8 by NNCF, compiled for latency."""

    def __init__(self, source: SourceModel, folder: Path) -> None:
        sys.modules.setdefault("openvino_telemetry", None)  # without it, OpenVINO and NNCF send no usage statistics
        import openvino

        super().__init__(source)
        if not (path := folder / "openvino.xml").exists():
            import nncf

            feeds = self.calibration_feeds(source)
            quantized = nncf.quantize(
                openvino.convert_model(self.export(source, folder)),
                nncf.Dataset(feeds),
                subset_size=len(feeds),
                model_type=None if "resnet" in self.config.model_type else nncf.ModelType.TRANSFORMER,
            )
            openvino.save_model(quantized, path, compress_to_fp16=False)
        hints = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
        self.request = openvino.Core().compile_model(path, "CPU", hints).create_infer_request()
        self.size = path.with_suffix(".bin").stat().st_size

    def infer(self, feed: Feed) -> Any:
        return self.request.infer(feed).to_tuple()


class CTranslate2(Runtime):
    """Whisper in int8."""

    def __init__(self, source: SourceModel, folder: Path) -> None:
        import ctranslate2

        super().__init__(source)
        if self.config.model_type != "whisper":
            raise NotImplementedError("it is run on Whisper only")
        if not (path := folder / "ctranslate2").exists():
            converter = ctranslate2.converters.TransformersConverter(str(source.files.folder))
            converter.convert(str(path), quantization="int8")
        self.whisper = ctranslate2.models.Whisper(str(path), compute_type="int8", intra_threads=torch.get_num_threads())
        self.size, self.as_storage = (path / "model.bin").stat().st_size, ctranslate2.StorageView.from_array

    def generate(self, input_features: Tensor, language: str, task: str, num_beams: int, **_: Any) -> list[list[int]]:
        prompt = [f"<|{word}|>" for word in ("startoftranscript", language, task, "notimestamps")]
        (result,) = self.whisper.generate(self.as_storage(input_features.numpy()), [prompt], beam_size=num_beams)
        return result.sequences_ids


class LlamaCpp(Runtime):
    """A GGUF file, through llama.cpp's C API with its default settings."""

    def __init__(self, source: SourceModel, path: Path, flash_attention: bool) -> None:
        import llama_cpp as api

        super().__init__(source)
        api._logger.set_verbose(False)
        api.llama_backend_init()
        if not (model := api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())):
            raise ValueError(f"llama.cpp could not load {path}.")
        self.api, self.model, self.flash_attention, self.size = api, model, flash_attention, path.stat().st_size

    def context(self, sequences: int, length: int) -> "LlamaContext":
        return LlamaContext(self, sequences, length)

    def forward(self, input_ids: Tensor, **_: Any) -> Any:
        logits = self.context(*input_ids.shape).logits(input_ids.numpy(), 0, input_ids.shape[1])
        return CausalLMOutput(logits=torch.from_numpy(logits))


class LlamaContext:
    """llama.cpp's KV cache and buffers, for some sequences of up to `length` tokens each."""

    def __init__(self, runtime: LlamaCpp, sequences: int, length: int) -> None:
        self.api, self.length, api = runtime.api, 0, runtime.api
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = sequences * length
        settings.n_seq_max = sequences
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        if not runtime.flash_attention:
            settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.context = api.llama_init_from_model(runtime.model, settings)
        self.batch = api.llama_batch_init(sequences * length, 0, 1)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(runtime.model))
        weakref.finalize(self, api.llama_free, self.context)

    def logits(self, ids: np.ndarray, start: int, count: int = 1) -> np.ndarray:
        """Runs [sequences, length] ids after the first `start` tokens of the cache. Returns the last `count` logits."""
        api, batch, (sequences, length) = self.api, self.batch, ids.shape
        if start < self.length:
            api.llama_memory_seq_rm(api.llama_get_memory(self.context), -1, start, -1)
        self.length = start + length
        batch.n_tokens = ids.size
        for i, token in enumerate(ids.flatten().tolist()):
            batch.token[i], batch.pos[i], batch.logits[i] = token, start + i % length, i % length >= length - count
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, i // length
        if status := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        return np.ctypeslib.as_array(api.llama_get_logits(self.context), (sequences, count, self.vocabulary)).copy()

    def continue_greedily(self, ids: np.ndarray, steps: int, cached: int = 0) -> np.ndarray:
        """Returns `ids` with the next `steps` tokens. The first `cached` must be in the cache from an earlier call."""
        for _ in range(steps):
            following = self.logits(ids[:, cached:], cached).argmax(-1)
            cached, ids = ids.shape[1], np.concatenate([ids, following], 1)
        return ids
