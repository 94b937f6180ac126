"""Sources that are published only in block FP8 or MXFP4, against transformers' own decoders."""

import json

import gguf
import gguf_models
import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import hfquant

pytestmark = pytest.mark.usefixtures("no_gradients")

BLOCK = (32, 48)  # 64 columns then end with part of a block


def publish(folder, family, quantization, encode):
    """Saves a quantized source, and beside it the float one that it decodes to. `encode` gives a tensor both ways."""
    gguf_models.save(twin := folder / "twin", family).bfloat16().save_pretrained(twin)
    gguf_models.save(source := folder / "source", family).bfloat16().save_pretrained(source)
    stored, floats = {}, {}
    for name, values in load_file(source / "model.safetensors").items():
        codes, floats[name] = encode(name, values) or ({name: values}, values)
        stored |= codes
    save_file(stored, source / "model.safetensors"), save_file(floats, twin / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return source, twin


def in_fp8(name, values):
    if not name.endswith("proj.weight"):
        return None
    scales = (1 + torch.rand([-(-size // side) for size, side in zip(values.shape, BLOCK, strict=True)])) / 256
    spread = torch.kron(scales, torch.ones(BLOCK))[: values.shape[0], : values.shape[1]]
    codes = (values / spread).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, (codes.float() * spread).bfloat16()


def in_mxfp4(name, values):
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    experts, inputs, outputs = values.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales).contiguous()


FP8 = {"quant_method": "fp8", "weight_block_size": list(BLOCK), "activation_scheme": "dynamic"}
SOURCES = [("qwen3", FP8, in_fp8), ("qwen3_moe", FP8, in_fp8), ("gpt_oss", {"quant_method": "mxfp4"}, in_mxfp4)]


@pytest.mark.parametrize(("family", "quantization", "encode"), SOURCES)
def test_a_checkpoint_is_that_of_the_decoded_source(family, quantization, encode, tmp_path):
    source, twin = publish(tmp_path, family, quantization, encode)
    found, expected = (
        hfquant.convert(one, "int8-dynamic", tmp_path / f"{one.name}-out", benchmark=False, require="kl<9")
        for one in (source, twin)
    )
    ids = torch.arange(5, 25)[None]
    assert torch.equal(*(hfquant.from_pretrained(result.folder)(ids).logits for result in (found, expected)))
    assert found.figures["kl"] == pytest.approx(expected.figures["kl"], rel=1e-3)
    assert found.figures["compression"] < expected.figures["compression"]  # from the size that was published
    assert "The source is itself in" in (found.folder / "README.md").read_text()


@pytest.mark.parametrize(("to", "recipe"), [("compressed-tensors", "cuda-fp8"), ("gguf", "Q8_0")])
def test_other_targets_take_a_decoded_source(to, recipe, tmp_path):
    found, expected = (
        hfquant.convert(one, recipe, tmp_path / f"{one.name}-out", to=to, benchmark=False).folder
        for one in publish(tmp_path, *SOURCES[0])
    )
    if to == "gguf":
        found, expected = (gguf.GGUFReader(next(folder.glob("*.gguf"))).tensors for folder in (found, expected))
        assert all(np.array_equal(a.data, b.data) for a, b in zip(found, expected, strict=True))
    else:
        for name in ("model.safetensors", "config.json"):
            assert (found / name).read_bytes() == (expected / name).read_bytes()


def test_mxfp4_experts_go_into_a_gguf_file_unchanged(tmp_path):
    source, twin = publish(tmp_path, *SOURCES[2])
    recipe = {"to": "gguf", "types": ["Q4_K_M"], "calibration_tokens": 512, "sampled_text": False}
    folder = hfquant.convert(source, recipe, tmp_path / "out", benchmark=False).folder
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "source-Q4_K_M.gguf").tensors}
    experts = transformers.AutoModelForCausalLM.from_pretrained(twin).model.layers[1].mlp.experts
    for role, expected in (
        ("gate", experts.gate_up_proj[..., ::2]),
        ("up", experts.gate_up_proj[..., 1::2]),
        ("down", experts.down_proj),
    ):
        tensor = written[f"blk.1.ffn_{role}_exps.weight"]
        assert tensor.tensor_type.name == "MXFP4"
        assert tiny.error(torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)), expected.mT) == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda scales: None, "lack .*weight_scale_inv"), (lambda scales: scales.repeat(2, 1), "do not fit blocks")],
)
def test_missing_or_misshapen_scales_are_refused(damage, cause, tmp_path):
    source, _ = publish(tmp_path, *SOURCES[0])
    stored = load_file(source / "model.safetensors")
    name = next(name for name in stored if name.endswith("_scale_inv"))
    stored[name] = damage(stored[name])
    save_file({key: x for key, x in stored.items() if x is not None}, source / "model.safetensors")
    with pytest.raises(hfquant.InputError, match=cause):
        hfquant.convert(source, "int8-dynamic", tmp_path / "out")
