"""Measures compressed-tensors files as vLLM computes with them: decoded weights, times each scheme's rounded inputs."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hfquant.checkpoint.reader import Stored, open_tensors, read_json, weight_files
from hfquant.hub.model_files import ModelFiles
from hfquant.targets.compressed_tensors.activations import round_inputs, watching_inputs
from hfquant.targets.compressed_tensors.layout import read_layout
from hfquant.targets.decoded.runtime import DecodedWeights


class AsInVllm(DecodedWeights):
    name = "PyTorch, with the weights decoded and the activations rounded as each scheme says"
    no_speed = "these files are for vLLM on a GPU"

    def read(self, folder: Path) -> dict[str, Stored]:
        return read_layout(open_tensors(weight_files(folder)), self.source.skeleton)[0]

    def load(self, result: ModelFiles) -> PreTrainedModel:
        model, functions = super().load(result), {}
        groups = read_json(result.folder / "config.json")["quantization_config"]["config_groups"].values()
        for name, tensors in read_layout(open_tensors(weight_files(result.folder)), self.source.skeleton)[1].items():
            if rounding := next((own for group in groups if (own := _rounding_for(tensors, group))), None):
                global_scale = float(tensors["input_global_scale"].load()) if "input_global_scale" in tensors else 1.0
                functions[name] = partial(round_inputs, rounding, global_scale)
        vars(model)["input_rounding"] = watching_inputs(model, functions)  # which lasts while something refers to it
        return model


def _rounding_for(tensors: dict[str, Stored], group: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the group's `input_activations`, if a layer with these tensors is in its scheme."""
    codes, scales = tensors.get("weight"), tensors["weight_scale"]
    fits = {
        "int-quantized": codes is not None and codes.dtype == torch.int8,
        "float-quantized": codes is not None
        and codes.dtype == torch.float8_e4m3fn
        and (scales.shape[0] < codes.shape[0]) == (group["weights"]["strategy"] == "block"),
        "nvfp4-pack-quantized": "input_global_scale" in tensors,
        "mxfp4-pack-quantized": scales.dtype == torch.uint8,
    }
    return group["input_activations"] if fits.get(group["format"]) else None


RUNTIME = AsInVllm
