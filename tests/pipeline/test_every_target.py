"""What the one build gives every target: rescaled weights, and `auto`."""

import json
import re

import gguf_models
import onnxruntime
import pytest
import tiny
import tiny_decoders
import torch
import transformers
from safetensors.torch import load_file

import hfquant
from hfquant.errors import InputError
from hfquant.report.results import Report

QUICK = {"calibration_tokens": 512, "sampled_text": False, "effort": "low"}
NEAREST = {"extends": "int4-uniform", "options": {"feedback": False, "group": 32}, **QUICK}
pytestmark = pytest.mark.usefixtures("no_gradients")


def uneven(kind):
    """A model with a few large columns in the matrices that read the values. Their rows make up for it."""
    model = tiny.build(kind)
    layers = dict(model.named_modules())
    values = [layer for name, layer in layers.items() if name.endswith(("v_proj", "self.value"))]
    outputs = [layer for name, layer in layers.items() if name.endswith(("o_proj", "attention.output.dense"))]
    for value, output in zip(values, outputs, strict=True):
        value.weight *= 20  # so that attention is most of the residual stream
        value.weight[::16] /= 30
        output.weight[:, ::16] *= 30
        if value.bias is not None:
            value.bias[::16] /= 30
    return model


def output_of(folder, to, model):
    if to != "onnx":
        return tiny.output(type(model).from_pretrained(folder, dtype=torch.float32))
    ids = tiny.inputs(model)["input_ids"]
    feed = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    return torch.from_numpy(session.run(None, {x.name: feed[x.name].numpy() for x in session.get_inputs()})[0])


@pytest.mark.parametrize(("to", "kind"), [(None, "llama"), ("compressed-tensors", "llama"), ("onnx", "bert")])
def test_rescaling_evens_out_the_columns(to, kind, tmp_path):
    """A column 30 times the others sets its group's step, and they round to zero. Rescaling leaves it under 3 times."""
    source, errors = tiny.save(model := uneven(kind), tmp_path / "source"), []
    for rescales in (False, True):
        recipe = NEAREST | {"rescale_weights": rescales}
        folder = hfquant.convert(source, recipe, tmp_path / str(rescales), to=to, benchmark=False).folder
        errors.append(tiny.error(output_of(folder, to, model), tiny.output(model)))
        assert ("LoRA" in (folder / "README.md").read_text()) == rescales
        assert ("rescale_weights" in (folder / "hfquant_recipe.yaml").read_text()) == rescales
        assert bool(Report.read(folder).calibration) == rescales
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_moe", "lfm2", "qwen3_5_text"])
def test_mixtures_and_hybrids_are_rescaled_where_they_have_attention(family, tmp_path):
    model = tiny_decoders.decoder(family, vocab_size=tiny.VOCABULARY)
    recipe = {"method": "int8", "rescale_weights": True, **QUICK}
    folder = hfquant.convert(tiny.save(model, tmp_path / "source"), recipe, tmp_path / "out", benchmark=False).folder
    assert "LoRA" in (folder / "README.md").read_text()  # which it says only once the edited model has proved equal


def test_rescaled_weights_keep_their_dtype_and_are_measured_against_the_source(tmp_path):
    source = tiny.save(tiny.build("llama").bfloat16(), tmp_path / "source")
    plain, rescaled = (
        hfquant.convert(source, recipe, tmp_path / str(i), benchmark=False, require="kl<0.001")
        for i, recipe in enumerate([{"method": "int8"}, {"method": "int8", "rescale_weights": True, **QUICK}])
    )
    before, after = (load_file(result.folder / "model.safetensors") for result in (plain, rescaled))
    assert {name: t.dtype for name, t in before.items()} == {name: t.dtype for name, t in after.items()}
    assert not torch.equal(*(tensors["model.layers.0.input_layernorm.weight"] for tensors in (before, after)))


def test_a_model_that_trains_starts_from_the_rescaled_weights(source, tmp_path):
    recipe = {"method": "int8", "rescale_weights": True, "finetune": {"updates": 1, "tokens": 512}, **QUICK}
    folder = hfquant.convert(source("llama"), recipe, tmp_path / "out", benchmark=False, require="kl<0.001").folder
    norm = load_file(folder / "model.safetensors")["model.layers.0.input_layernorm.weight"]
    assert (norm - 1).abs().max() > 0.01  # one update moves it by at most the learning rate


def test_rescaling_that_cannot_be_done_is_not_claimed(source, tmp_path, caplog):
    recipe = {"method": "int8", "rescale_weights": True, **QUICK}
    folder = hfquant.convert(source("t5"), recipe, tmp_path / "out", benchmark=False).folder
    assert "not rescaled" in caplog.text and "LoRA" not in (folder / "README.md").read_text()
    with pytest.raises(InputError, match=r"Use hfquant\.convert"):
        hfquant.quantize(tiny.build("llama"), recipe)


def convert_twice(source, folder, to, **goal):
    """The result of `auto`, once its saved recipe is known to write the same weights without a search."""
    best = hfquant.convert(source, {"extends": "auto", **QUICK}, folder / "auto", to=to, benchmark=False, **goal)
    again = hfquant.convert(source, best.folder / "hfquant_recipe.yaml", folder / "again", benchmark=False)
    name = "onnx/model.onnx" if to == "onnx" else "model.safetensors"
    assert (again.folder / name).read_bytes() == (best.folder / name).read_bytes()
    assert best.figures["megabytes"] == (best.folder / name).stat().st_size / 1e6
    return best, Report.read(best.folder)


def test_auto_gives_the_layers_that_vllm_fuses_one_scheme(tmp_path):
    """Queries and keys hardly matter in a random model, so alone they would take fewer bits than the values."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.DECODER, tie_word_embeddings=True))
    best, report = convert_twice(
        tiny.save(model, tmp_path / "source"), tmp_path, "compressed-tensors", max_size="165kB"
    )
    assert best.figures["megabytes"] <= 0.165 and not report.caveats  # no layer was rounded a second time
    assert {layer.format for layer in report.layers} == {"W4A16", "W8A16"}
    assert [layer.name for layer in report.float_layers] == ["model.embed_tokens.weight"]
    scales = {name: x.shape[1] for name, x in load_file(best.folder / "model.safetensors").items() if "_scale" in name}
    for fused in (r"0\.self_attn\.[qkv]", r"1\.self_attn\.[qkv]", r"0\.mlp\.(gate|up)", r"1\.mlp\.(gate|up)"):
        assert len({(x.format, scales[f"{x.name}_scale"]) for x in report.layers if re.search(fused, x.name)}) == 1
    assert 0 < tiny.error(output_of(best.folder, None, model), tiny.output(model.eval())) < 0.2


def test_auto_gives_one_scheme_to_a_model_that_is_decoded_as_it_loads(tmp_path):
    """sentence-transformers reaches the layers before the hook that would unpack them."""
    gguf_models.save(source := tmp_path / "source", "bert", pooling="mean")
    _, report = convert_twice(source, tmp_path, "compressed-tensors", require="cosine>=0.999")
    config = json.loads((tmp_path / "auto/config.json").read_text())["quantization_config"]
    assert (
        len(config["config_groups"]) == 1
        and report.figures["cosine"] >= 0.999
        and config["dequantize"]
        and not report.caveats
    )


def test_auto_fits_a_graph_whose_size_is_known_only_once_it_is_written(source, tmp_path):
    best, report = convert_twice(source("masked"), tmp_path, "onnx", max_size="128kB", require="cosine>=0.99")
    assert best.figures["megabytes"] <= 0.128 and {layer.format[:4] for layer in report.layers} == {"int4", "int8"}
    assert "encoder alone" in report.caveats[0]


@pytest.mark.parametrize(("to", "recipe"), [("mlx", "4bit"), ("compressed-tensors", "W8A8")])
def test_files_too_large_to_decode_in_memory_get_the_same_figures(to, recipe, source, tmp_path, monkeypatch):
    def figures(name):
        return hfquant.convert(source("llama"), {"extends": recipe, **QUICK}, tmp_path / name, to=to).figures

    in_memory = figures("in-memory")
    monkeypatch.setattr("hfquant.workbench.source_model.free_memory", lambda: 0)
    assert in_memory["kl"] > 0 and figures("on-disk") == pytest.approx(in_memory, rel=1e-3)
