"""A bfloat16 model is written in float16 only where all its values fit."""

import json

import gguf_models
import pytest
import torch
from safetensors.torch import load_file

import hfquant

QUICK = {"extends": "4bit", "to": "mlx", "calibration_tokens": 512, "sampled_text": False, "effort": "low"}


def converted(model, tmp_path, family="llama"):
    """Returns the dtype in config.json, and those of the file's float tensors."""
    gguf_models.save(source := tmp_path / "source", family)
    model.save_pretrained(source)
    folder = hfquant.convert(source, QUICK, tmp_path / "out", benchmark=False).folder
    tensors = load_file(folder / "model.safetensors").values()
    return json.loads((folder / "config.json").read_text())["dtype"], {
        x.dtype for x in tensors if x.is_floating_point()
    }


def test_a_model_that_fits_is_all_float16(tmp_path):
    assert converted(gguf_models.build("llama").bfloat16(), tmp_path) == ("float16", {torch.float16})


@pytest.mark.parametrize(
    "gains",
    [
        {"mlp.down_proj": 1e5},  # the hidden state
        {"mlp.up_proj": 1e5, "mlp.down_proj": 1e-5},  # inside the MLP alone
        {"mlp.up_proj": 1e-6, "mlp.down_proj": 1e6},  # subnormal there
        {"self_attn.q_proj": 300, "self_attn.k_proj": 300},  # attention's scores alone
    ],
)
def test_one_value_out_of_range_keeps_bfloat16(gains, tmp_path):
    model = gguf_models.build("llama")
    for layer, gain in gains.items():
        model.model.layers[0].get_submodule(layer).weight.data *= gain
    assert converted(model.bfloat16(), tmp_path) == ("bfloat16", {torch.bfloat16})


def test_a_first_token_that_no_text_has_is_tried_too(tmp_path):
    model = gguf_models.build("llama")
    model.model.embed_tokens.weight.data[-1] *= 1e6  # a row beyond the tokenizer's
    assert converted(model.bfloat16(), tmp_path) == ("bfloat16", {torch.bfloat16})


@pytest.mark.parametrize("family", ["mixtral", "lfm2"])
def test_a_model_whose_values_cannot_all_be_seen_keeps_bfloat16(family, tmp_path):
    assert converted(gguf_models.build(family).bfloat16(), tmp_path, family) == ("bfloat16", {torch.bfloat16})


def test_a_float32_model_stays_so(tmp_path):
    assert converted(gguf_models.build("llama"), tmp_path) == ("float32", {torch.float32})
