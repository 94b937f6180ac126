"""Exports load in a process that has no hfquant."""

import json

import pytest
import tiny
import torch

import hfquant
from hfquant.report.results import Report

MIXED = {
    "method": "row-int8",
    "rules": [{"name": "mlp", "method": "int4-uniform"}, {"name": "o_proj", "method": "fp8"}],
}
LOAD = """import json, sys, torch, transformers
sys.modules["hfquant"] = None
for folder in sys.argv[1:]:
    config = transformers.AutoConfig.from_pretrained(folder)
    model, info = getattr(transformers, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), (folder, info)
    torch.save(model(**torch.load(f"{folder}.in"))[0].detach(), f"{folder}.out")
"""


def test_exports_agree_with_their_checkpoints(converted, source, run, python, tmp_path):
    mixed = hfquant.convert(source("llama"), MIXED, tmp_path / "mixed", benchmark=False).folder
    smoothed = hfquant.convert(
        source("llama"), "cuda-int8", tmp_path / "smoothed", benchmark=False, calibration=["the town"]
    ).folder
    recipes = ("cuda-int8", "cuda-int8-weight-only", "cuda-fp8", "int4-uniform", "int8-dynamic")
    cases = [
        (folder, "compressed-tensors") for folder in (*(converted("llama", name) for name in recipes), mixed, smoothed)
    ]
    cases += [(converted(kind), "float") for kind in ("gpt2", "mixtral", "t5")]
    cases += [(converted("resnet", "int8-static"), "float"), (converted("llama", "pq-2bit"), "float")]
    models = [hfquant.from_pretrained(folder) for folder, _ in cases]
    for model in models:
        hfquant.set_kv_cache_bits(model, 32)  # as the exports have in transformers
    for i, ((folder, to), model) in enumerate(zip(cases, models, strict=True)):
        run("export", folder, "--to", to, "-o", f"e{i}", "--no-benchmark")
        torch.save(tiny.inputs(model), tmp_path / f"e{i}.in")
    python(LOAD, *(tmp_path / f"e{i}" for i in range(len(cases))))
    errors = [tiny.error(torch.load(tmp_path / f"e{i}.out"), tiny.output(model)) for i, model in enumerate(models)]
    assert max(errors) < 0.06 and max(errors[1], errors[3]) < 1e-5, errors

    assert (
        json.loads((tmp_path / "e2" / "config.json").read_text())["quantization_config"]["format"] == "float-quantized"
    )
    assert "model.embed_tokens.weight" in [layer.name for layer in Report.read(tmp_path / "e4").float_layers]
    assert "rounded a second time" in (tmp_path / "e6" / "README.md").read_text()


@pytest.mark.parametrize("to", ["float", "compressed-tensors"])
def test_an_export_has_its_own_measured_card_and_can_be_pushed(hub, source, run, tmp_path, to):
    hub.add("them/model", source("llama"))
    run("convert", "them/model", "--recipe", "cuda-int8", "-o", "out", "--no-benchmark")
    figures = run("export", "out", "--to", to, "-o", "exported", "--json").json["figures"]
    assert (
        0 < figures["kl"] < 0.01
        and figures["megabytes"] == (tmp_path / "exported" / "model.safetensors").stat().st_size / 1e6
    )
    run("push", "exported", "me/exported")
    card = hub.repos["me/exported"].files()["README.md"].decode()
    assert "LlamaForCausalLM.from_pretrained(model_id)" in card and "import hfquant" not in card


def test_what_cannot_be_exported_is_refused(converted, run):
    assert (
        "can express no layer"
        in run("export", converted("gpt2"), "--to", "compressed-tensors", "-o", "out", code=2).err
    )
    assert "int8-static" in run("export", converted("bert"), "--to", "hpvm-calib", "-o", "out", code=2).err
    assert "Did you mean 'float'" in run("export", converted("bert"), "--to", "flaot", "-o", "out", code=2).err
