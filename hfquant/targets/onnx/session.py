"""An ONNX file in ONNX Runtime, called as the transformers model that it was made from."""

from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from hfquant.errors import InputError
from hfquant.report.bench import OtherRuntime
from hfquant.tasks import Task


class Session(OtherRuntime):
    """Runs on the CPU, with as many threads as torch has, so that the two can be timed against each other."""

    runtime, package, version = "ONNX Runtime", "onnxruntime", onnxruntime.__version__
    kernel = "CPUExecutionProvider"

    def __init__(self, path: Path, task: Task) -> None:
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # its errors are raised as well as printed
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow torch's turn
        options.add_session_config_entry("session.strict_shape_type_inference", "1")  # as the WebAssembly build is
        self.session = onnxruntime.InferenceSession(str(path), options, providers=[self.kernel])
        self.config = task.config
        self.input_names = [value.name for value in self.session.get_inputs()]
        self.output_names = [value.name for value in self.session.get_outputs()]

    @property
    def base_model(self) -> "Session":
        return self

    def outputs(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        if "input_ids" in arguments:  # ready-made batches may leave these to the model's defaults
            ids = arguments["input_ids"].long()
            arguments = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)} | arguments
        if missing := [name for name in self.input_names if name not in arguments]:
            raise InputError(f"The data has no {missing[0]}, which the ONNX graph takes.")
        given = {name: arguments[name] for name in self.input_names}
        feed = {name: (t.float() if t.is_floating_point() else t.long()).numpy() for name, t in given.items()}
        return dict(zip(self.output_names, map(torch.from_numpy, self.session.run(None, feed)), strict=True))

    def forward(self, **arguments: Any) -> Tensor | ModelOutput:
        """A task takes a bare tensor for finished vectors, so the graph's own pooling is what gets measured."""
        outputs = self.outputs(arguments)
        return outputs["sentence_embedding"] if "sentence_embedding" in outputs else ModelOutput(outputs)
