"""MLX folders, held to mlx-lm's own logits and MLX's own decoding."""

import json

import gguf_models
import numpy as np
import pytest
import tiny
import torch
from safetensors import safe_open

import hfquant
from hfquant.architectures import mlx_ports
from hfquant.errors import InputError
from hfquant.hub.model_files import locate
from hfquant.report.card import for_repo
from hfquant.report.results import Report
from hfquant.targets.mlx.runtime import DecodedMlx
from hfquant.workbench.source_model import SourceModel

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")
mx.disable_compile()  # on a CPU it would run a C++ compiler for each activation function

QUICK = {"calibration_tokens": 512, "sampled_text": False, "effort": "low"}
IDS = torch.randint(5, 200, (1, 21), generator=torch.Generator().manual_seed(0))
NO_WINDOW = {"sliding_window": 512}  # where mlx-lm has none
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 300.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 300.0}
CASES = [
    *((family, {}) for family in gguf_models.ALL_FAMILIES if family not in (*gguf_models.ENCODERS, "gemma2")),
    ("gemma2", NO_WINDOW),
    ("qwen3", {"kind": "GemmaForCausalLM", "style": "gemma"}),
    ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("qwen3", {"rope_parameters": YARN}),
    ("gpt_oss", {"rope_parameters": YARN}),
    ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}),
    ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ("qwen2_moe", {"tie_word_embeddings": True}),
]
CASES.remove(("granitemoeshared", {}))


def nearest(bits=8, group=32, **keys):
    return {"method": "affine", "to": "mlx", "options": {"bits": bits, "group": group, "feedback": False}, **keys}


def in_mlx(folder):
    model, _ = mlx_lm.utils.load_model(folder)
    return torch.from_numpy(np.array(model(mx.array(IDS.numpy())).astype(mx.float32)))


@torch.no_grad()
def as_measured(source, folder):
    model = DecodedMlx(SourceModel(locate(source)), folder).load(locate(folder))
    model.set_attn_implementation("eager")  # the others skip Gemma 2's soft cap
    return model(IDS).logits


@pytest.mark.parametrize(("family", "options"), CASES)
def test_mlx_lm_computes_what_the_card_measures(family, options, tmp_path):
    gguf_models.save(source := tmp_path / "source", family, **options)
    planned = hfquant.convert(source, nearest(), tmp_path / "out", benchmark=False)
    report = Report.read(planned.folder)
    assert (
        tiny.error(in_mlx(planned.folder), as_measured(source, planned.folder)) < 1e-3
    )  # the two GELUs differ by 5e-4
    assert max(layer.error for layer in report.layers) < 0.01  # a step is under 6 sigma / 255, and errs by step / 3.46
    assert report.weight_bytes == (planned.folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_mlx_lm_runs_a_calibrated_bfloat16_model_in_float16(family, tmp_path):
    gguf_models.save(source := tmp_path / "source", family)
    gguf_models.build(family).bfloat16().save_pretrained(source)
    folder = hfquant.convert(
        source, {"extends": "4bit", "to": "mlx", **QUICK}, tmp_path / "out", benchmark=False
    ).folder
    model, expected = mlx_lm.utils.load_model(folder)[0], as_measured(source, folder)
    assert model(mx.array(IDS.numpy())).dtype == mx.float16
    model.set_dtype(mx.bfloat16)
    coarser = torch.from_numpy(np.array(model(mx.array(IDS.numpy())).astype(mx.float32)))
    assert tiny.error(in_mlx(folder), expected) < tiny.error(coarser, expected) / 2  # three more bits


def test_every_family_that_is_offered_is_tested():
    tested = {gguf_models.build(family, **options).config.model_type for family, options in CASES}
    assert tested == {name for name, port in mlx_ports().items() if port.name}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (4, 128), (5, 32), (6, 64), (8, 128)])
def test_each_width_decodes_in_mlx_and_is_closer_than_its_own_rounding(bits, group, dtype, tmp_path):
    model = gguf_models.build("llama", hidden_size=128, intermediate_size=128, num_hidden_layers=1).to(dtype)
    model.save_pretrained(source := tmp_path / "source")
    folder = hfquant.convert(source, nearest(bits, group), tmp_path / "out", benchmark=False).folder
    tensors, name = mx.load(str(folder / "model.safetensors")), "model.layers.0.mlp.down_proj"
    weight = mx.load(str(source / "model.safetensors"))[f"{name}.weight"]

    def error(codes, scales, biases):
        decoded = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group, bits)
        return float(mx.linalg.norm(decoded - weight) / mx.linalg.norm(weight.astype(mx.float32)))

    ours, theirs = (
        [tensors[f"{name}.{part}"] for part in ("weight", "scales", "biases")],
        mx.quantize(weight, group, bits),
    )
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
    reported = next(layer.error for layer in Report.read(folder).layers if layer.name == f"{name}.weight")
    assert error(*ours) == pytest.approx(reported, abs=1e-5) and error(*ours) < error(*theirs)
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "mlx"}


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gpt2"])
def test_layers_may_differ_in_width_or_stay_float(family, tmp_path):
    gguf_models.save(source := tmp_path / "source", family)
    rules = [{"name": "0", "options": {"bits": 3, "group": 64}}, {"name": "1.mlp", "skip": True}]
    folder = hfquant.convert(source, nearest(6, rules=rules), tmp_path / "out", benchmark=False).folder
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    assert {own["bits"] for own in (settings, *settings.values()) if isinstance(own, dict)} == {3, 6}
    assert tiny.error(in_mlx(folder), as_measured(source, folder)) < 1e-3


def test_the_default_recipe_is_calibrated_and_measured_and_chats(run, tmp_path):
    gguf_models.save(source := tmp_path / "source", "qwen3_moe", eos_token_id=7)
    planned = run("convert", source, "--to", "mlx", "--dry-run", "--json").json
    (recipe := tmp_path / "quick.yaml").write_text(json.dumps({"extends": "4BIT", **QUICK}))
    done = run("convert", source, "--recipe", recipe, "-o", "out", "--json").json
    assert planned["figures"]["megabytes"] == done["figures"]["megabytes"]
    assert done["figures"]["kl"] > 0 and not {"speedup", "memory_megabytes"} & done["figures"].keys()
    assert "4-bit/64" in run("inspect", "out", "--verify").out

    model, tokenizer = mlx_lm.load("out")
    assert tokenizer.eos_token_ids == {7, gguf_models.tokenizer("qwen2").eos_token_id}
    card = (tmp_path / done["output"] / "README.md").read_text()
    assert "library_name: mlx" in card and "because these files are for MLX on a Mac" in card
    assert 'mlx_lm.generate --model me/it --prompt "' in for_repo(card, "me/it")
    assert tokenizer.chat_template == gguf_models.tokenizer("qwen2").chat_template
    assert len(list(mlx_lm.stream_generate(model, tokenizer, "hello", max_tokens=1))) == 1


@pytest.mark.usefixtures("no_gradients")
def test_auto_mixes_widths_within_a_size(tmp_path):
    gguf_models.save(source := tmp_path / "source", "llama")
    limit = hfquant.convert(source, nearest(4), tmp_path / "plain", benchmark=False).figures["megabytes"]
    recipe = {"extends": "auto", **QUICK}
    best = hfquant.convert(source, recipe, tmp_path / "auto", to="mlx", benchmark=False, max_size=f"{limit}MB")
    assert best.figures["megabytes"] <= limit and len({layer.format for layer in Report.read(best.folder).layers}) > 1
    assert tiny.error(in_mlx(best.folder), as_measured(source, best.folder)) < 1e-3


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("bert", {}, "cannot write 'bert' models for MLX, .* It knows gemma, "),
        ("granitemoeshared", {}, "cannot write 'granitemoeshared'"),
        ("llama", {"kind": "LlamaForSequenceClassification"}, "write text"),
        ("llama", {"hidden_act": "relu"}, "no 'relu' activation"),
        ("mixtral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "no 'linear' RoPE"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2_moe", {"norm_topk_prob": True}, "takes norm_topk_prob to be False"),
        ("gemma2", {"tie_word_embeddings": False}, "no head"),
        ("qwen3_5", {"layer_types": ["full_attention", "linear_attention"]}, "last of every"),
    ],
)
def test_what_mlx_lm_would_not_run_rightly_is_refused(family, options, cause, tmp_path):
    gguf_models.save(source := tmp_path / "source", family, **options)
    with pytest.raises(InputError, match=cause):
        hfquant.convert(source, None, tmp_path / "out", to="mlx")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "options", "said"),
    [
        ("gemma2", {}, "beyond 8 tokens"),
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": False}}, "ignores truncate"),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}, "at every length"),
    ],
)
def test_where_mlx_lm_departs_from_a_published_model_the_card_says_so(family, options, said, tmp_path):
    gguf_models.save(source := tmp_path / "source", family, **options)
    folder = hfquant.convert(source, nearest(), tmp_path / "out", benchmark=False).folder
    assert said in (folder / "README.md").read_text()
    assert tiny.error(in_mlx(folder), as_measured(source, folder)) > 0.01  # or else mlx-lm has been mended


def test_recipes_and_targets_that_do_not_fit_are_refused(source, run):
    assert "Choose 2bit" in run("convert", source("llama"), "--to", "mlx", "--recipe", "int4", code=2).err
    assert "to: mlx" in run("convert", source("llama"), "--to", "onnx", "--recipe", "4bit", code=2).err
    assert "SOURCE --to mlx" in run("export", source("llama"), "--to", "mlx", "-o", "out", code=2).err
    with pytest.raises(InputError, match="only mlx files hold method affine"):
        hfquant.convert(source("llama"), {"method": "affine"}, "out")


def test_sync_pushes_it_once(hub, source, run, tmp_path):
    hub.add("them/a", source("llama"))
    entry = {"source": "them/a", "destination": "me/a", "to": "mlx", "recipes": "8bit"}
    (fleet := tmp_path / "models.yaml").write_text(json.dumps([entry]))
    assert [run("sync", fleet, "--json").json[0]["status"] for _ in range(2)] == ["pushed", "current"]
    assert b"mlx_lm.server --model me/a " in hub.repos["me/a"].files()["README.md"]
