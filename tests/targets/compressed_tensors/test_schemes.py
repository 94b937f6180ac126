"""Each scheme's files, held to llm-compressor's layout and to the compressed-tensors package's arithmetic."""

import json
import re
from pathlib import Path

import gguf_models
import pytest
import scheme_models
import tiny
import tiny_vision_language
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from record_llm_compressor import RECORD, summary
from safetensors.torch import load_file
from scheme_models import MODELS, SCHEMES

import hfquant
from hfquant.hub.model_files import locate
from hfquant.report.card import for_repo
from hfquant.report.results import Report
from hfquant.targets.compressed_tensors import schemes
from hfquant.targets.compressed_tensors.activations import round_inputs
from hfquant.targets.compressed_tensors.runtime import AsInVllm
from hfquant.workbench.source_model import SourceModel

QUICK = {"calibration_tokens": 512, "sampled_text": False, "effort": "low"}
IDS = torch.randint(5, 200, (1, 24), generator=torch.Generator().manual_seed(0))
# The relative error of rounding normal values to nearest, by the RMS of half a step: 4 bits span 5 sigma in 16 steps,
# e4m3 has 8 steps to an octave, and E2M1 under a power of two loses up to half its range.
WORST_ERRORS = {"W4A16": 0.12, "W8A16": 0.01, "W8A8": 0.01, "FP8": 0.036, "FP8_BLOCK": 0.036, "MXFP4": 0.13}


def convert(model, scheme, folder, **keys):
    source = tiny.save(model, folder / "source")
    nearest = {"options": {"feedback": False}} if "4" in scheme else {}
    recipe = {"extends": scheme, **QUICK, **nearest, **keys}
    return source, hfquant.convert(source, recipe, folder / "out", benchmark=False).folder


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def as_measured(source, folder):
    return AsInVllm(SourceModel(locate(source)), folder).load(locate(folder))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", MODELS)
def test_the_files_are_laid_out_as_llm_compressors_and_decode_in_its_package(kind, scheme, tmp_path):
    model = scheme_models.build(kind, torch.bfloat16)
    source, folder = convert(model, scheme, tmp_path)
    # Mixtral's experts keep their published names, which transformers reads too. vLLM takes either.
    ours = re.sub(
        r"\.w([123])\.", lambda w: f".{('gate', 'down', 'up')[int(w[1]) - 1]}_proj.", json.dumps(summary(folder))
    )
    assert json.loads(ours) == json.loads(RECORD.read_text())[f"{kind} {scheme}"]

    tensors, (group,) = load_file(folder / "model.safetensors"), settings_of(folder)["config_groups"].values()
    compressor = BaseCompressor.get_value_from_registry(group["format"])

    def decompressed(layer):
        own = {key.removeprefix(f"{layer}."): x for key, x in tensors.items() if key.startswith(f"{layer}.weight")}
        return compressor.decompress(own, QuantizationScheme.model_validate(group))["weight"].float()

    measured, report = as_measured(source, folder).state_dict(), Report.read(folder)
    layers = [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]
    experts = {"gate_up_proj": ("gate_proj|w1", "up_proj|w3"), "down_proj": ("down_proj|w2",)}
    for layer in report.layers:
        pieces = [layer.name.removesuffix(".weight")]
        if leaves := experts.get(layer.name.rpartition(".")[2]):
            patterns = [rf".*experts\.{expert}\.({leaf})" for expert in range(2) for leaf in leaves]
            pieces = [next(name for name in layers if re.fullmatch(pattern, name)) for pattern in patterns]
        theirs = torch.cat([decompressed(piece) for piece in pieces]).view_as(measured[layer.name])
        assert tiny.error(theirs, measured[layer.name]) < 2**-8  # the package decodes to bfloat16
        assert tiny.error(theirs, model.get_parameter(layer.name).float()) < WORST_ERRORS.get(scheme, 0.1)
    assert {layer.format for layer in report.layers} == {scheme}
    assert report.weight_bytes == (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "scheme", [schemes.W8A8, schemes.FP8, schemes.FP8_BLOCK, schemes.NVFP4, schemes.MXFP4], ids=str
)
def test_activations_are_rounded_as_the_package_rounds_them(scheme):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 9, 256, generator=generator) * torch.randn(256, generator=generator).exp()
    rounding = QuantizationScheme.model_validate(scheme.config_group([])).input_activations
    global_scale = torch.tensor([37.0]) if scheme == schemes.NVFP4 else None
    scale, zero = compute_dynamic_scales_and_zp(x, rounding, torch.nn.Identity(), global_scale)
    theirs, ours = (
        fake_quantize(x, scale, zero, rounding, global_scale=global_scale),
        round_inputs(scheme.input_activations, 37.0, x),
    )
    if scheme == schemes.W8A8:  # the package's step is the peak / 127.5, and vLLM's is the peak / 127
        assert tiny.error(ours, x) == pytest.approx(tiny.error(theirs, x), rel=0.05)
    else:
        assert tiny.error(ours, theirs) < 1e-6


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_the_card_offers_transformers_only_if_that_loads_the_weights(kind, scheme, tmp_path):
    source, folder = convert(model := scheme_models.build(kind, torch.bfloat16), scheme, tmp_path)
    card = (folder / "README.md").read_text()
    assert "vllm serve me/it\n" in for_repo(card, "me/it") and f"{scheme} needs an NVIDIA GPU" in card.replace(
        "&#95;", "_"
    )
    is_offered = kind == "llama" or (kind != "granitemoe" and scheme in ("W4A16", "W8A16", "FP8"))
    assert ("from_pretrained" in card) == is_offered != ("library_name: vllm" in card)
    if is_offered:
        loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(info.values()) and loaded(IDS).logits.isfinite().all()
        for name, ours in as_measured(source, folder).named_parameters():
            assert tiny.error(loaded.get_parameter(name).float(), ours) < 2**-8


def test_nvfp4s_fused_layers_share_global_scales_that_clip_nothing(tmp_path):
    model = scheme_models.build("llama")
    model.model.layers[0].self_attn.k_proj.weight.data *= 8
    _, folder = convert(model, "NVFP4", tmp_path)
    tensors, attention = load_file(folder / "model.safetensors"), "model.layers.0.self_attn"
    for ending in ("weight_global_scale", "input_global_scale"):
        assert len({float(tensors[f"{attention}.{leaf}_proj.{ending}"]) for leaf in "qkv"}) == 1
    peak = float(model.get_submodule(attention).k_proj.weight.abs().max())
    assert float(tensors[f"{attention}.v_proj.weight_global_scale"]) == pytest.approx(448 * 6 / peak)
    inputs = model.model.layers[0].input_layernorm(model.model.embed_tokens.weight)
    assert 448 * 6 / 4 < float(tensors[f"{attention}.v_proj.input_global_scale"] * inputs.abs().max()) < 448 * 6


@pytest.mark.parametrize("scheme", ["W4A16", "NVFP4A16", "NVFP4", "MXFP4"])
@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_each_4_bit_scheme_gains_from_calibration(kind, scheme, tmp_path):
    """With a vocabulary of 8 words, the first layers' inputs span 8 dimensions, in which GPTQ cancels the errors."""
    model, errors = scheme_models.build(kind), []
    model.model.embed_tokens.weight.data = model.model.embed_tokens.weight.data[:8].repeat(40, 1)
    for feedback in (False, True):
        source, folder = convert(model, scheme, tmp_path / str(feedback), options={"feedback": feedback})
        weights, inputs = (
            AsInVllm(SourceModel(locate(source)), folder).read(folder),
            model.model.embed_tokens.weight[:8],
        )
        name = "model.layers.0.self_attn.v_proj.weight"
        errors.append(tiny.error(inputs @ weights[name].load().T, inputs @ model.get_parameter(name).T))
    assert errors[1] < errors[0] / 2


def test_widths_that_do_not_suit_a_scheme_take_the_nearest_that_they_do(tmp_path):
    model = gguf_models.build("llama", hidden_size=192, intermediate_size=384, vocab_size=tiny.VOCABULARY)
    (group,) = settings_of(convert(model, "W4A16", tmp_path / "groups")[1])["config_groups"].values()
    assert group["weights"]["group_size"] == 64
    model = gguf_models.build("llama", hidden_size=128, intermediate_size=192, num_key_value_heads=4, vocab_size=320)
    source, folder = convert(model, "FP8_BLOCK", tmp_path / "tiles")
    assert {("mlp" in x.name, x.format) for x in Report.read(folder).layers} == {(False, "FP8_BLOCK"), (True, "FP8")}
    with torch.no_grad():
        assert (
            tiny.error(as_measured(source, folder)(IDS).logits, type(model).from_pretrained(folder)(IDS).logits) < 0.02
        )


@torch.no_grad()
def test_smoothquant_is_folded_into_the_norms(tmp_path):
    """One channel in each norm is 100 times the others, and so would leave them about one step of int8."""
    model = scheme_models.build("llama")
    (block,) = model.model.layers
    for norm, reader in ((block.input_layernorm, block.self_attn), (block.post_attention_layernorm, block.mlp)):
        norm.weight[7] *= 100
        for name, layer in reader.named_children():
            if name in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                layer.weight[:, 7] /= 100
    source, errors = tiny.save(model, tmp_path / "source"), []
    for name, data in (("plain", None), ("smoothed", ["the town was small and it had one road"] * 40)):
        folder = hfquant.convert(source, "w8a8", tmp_path / name, calibration=data, benchmark=False).folder
        errors.append(tiny.error(type(model).from_pretrained(folder)(IDS).logits, model(IDS).logits))
        assert [("SmoothQuant" in caveat) for caveat in Report.read(folder).caveats] == [True] * bool(data)
    assert errors[1] < errors[0] / 4


def test_a_cpu_recipe_is_rounded_once_from_the_source(tmp_path):
    source = tiny.save(scheme_models.build("llama"), tmp_path / "source")
    skipping = {"rules": [{"kind": "head", "skip": True}], "to": "compressed-tensors"}
    folders = [
        hfquant.convert(source, {"extends": name, **skipping}, tmp_path / name, benchmark=False).folder
        for name in ("int8-dynamic", "cuda-int8-weight-only")
    ]
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 1


def test_experts_that_stay_float_beside_quantized_ones_are_ignored(tmp_path):
    model = gguf_models.build("mixtral", vocab_size=320)
    source, folder = convert(model, "FP8", tmp_path, rules=[{"name": "0.mlp.experts.down_proj", "skip": True}])
    patterns = [entry[3:] for entry in settings_of(folder)["ignore"] if entry.startswith("re:")]
    for block, dtype in enumerate((torch.float32, torch.float8_e4m3fn)):
        layer = f"model.layers.{block}.block_sparse_moe.experts.0.w1"
        assert load_file(folder / "model.safetensors")[f"{layer}.weight"].dtype == dtype
        assert any(re.match(pattern, layer) for pattern in patterns) == (dtype == torch.float32)
    with torch.no_grad():
        assert as_measured(source, folder)(IDS).logits.isfinite().all()


def test_a_tower_is_one_row_of_what_stays_float(run, tmp_path):
    tower = {"hidden_size": 64, "intermediate_size": 64}
    source = tiny.save(tiny_vision_language.vision_language("idefics3", vocab_size=320, **tower), tmp_path / "source")
    shown = run("convert", source, "--recipe", "fp8", "--dry-run").out
    assert shown.count("vision_model") < 4 and "model.vision_model.*" in shown
    done = run("convert", source, "--recipe", "Fp8", "--no-benchmark", "--json").json
    assert done["output"].endswith("-FP8-compressed-tensors")
    card = Path(done["output"], "README.md").read_text()
    assert "`model.vision_model.*`" in card and "--recipe FP8" in card


@torch.no_grad()
def test_the_card_is_measured_with_both_inputs_of_each_expert_rounded(tmp_path):
    source, folder = convert(scheme_models.build("qwen3_moe"), "FP8", tmp_path)
    model, x = as_measured(source, folder), torch.randn(5, 256, generator=torch.Generator().manual_seed(0))
    experts = model.model.layers[0].mlp.experts

    def rounded(values):
        scale = values.abs().amax(1, keepdim=True) / 448
        return (values / scale).to(torch.float8_e4m3fn).float() * scale

    gate, up = (rounded(x) @ experts.gate_up_proj[1].T).chunk(2, 1)
    expected = rounded(torch.nn.functional.silu(gate) * up) @ experts.down_proj[1].T
    assert tiny.error(experts(x, torch.ones(5, 1, dtype=torch.int64), torch.ones(5, 1)), expected) < 1e-5
