"""A checkpoint behaves as its float source does, everywhere that transformers takes one."""

import copy
import json
import pickle

import pytest
import tiny
import torch
import transformers as tf
from references import int8_error_bound
from safetensors.torch import load_file, save_file

import hfquant
from hfquant.layers.base import QuantizedLayer
from hfquant.layers.swap import quantized_weights


@pytest.mark.parametrize("kind", tiny.MODELS)
def test_loads_as_the_source_class_and_agrees_with_it(converted, kind):
    model, source = hfquant.from_pretrained(converted(kind)), tiny.build(kind)
    assert type(model) is type(source)
    # The reranker's weights are ten times the usual size, so its bound is worked out from the format's rounding steps.
    bound = int8_error_bound(source, tiny.output) if kind == "reranker" else 0.05
    assert 0 < tiny.error(tiny.output(model), tiny.output(source)) < min(bound, 0.1)
    assert torch.equal(tiny.output(hfquant.quantize(source)), tiny.output(model))


@pytest.mark.parametrize("imports", ["import hfquant, transformers", "import transformers.modeling_utils, hfquant"])
def test_a_new_process_gives_identical_outputs_in_either_import_order(converted, python, imports):
    script = f"""{imports}, sys, torch
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model(torch.tensor([[5, 6, 7]])).logits[0, -1].tolist())
making = "cli pipeline exports hub report recipes methods tasks data".split()
print([name for name in making if "hfquant." + name in sys.modules])
"""
    logits, modules = python(script, converted("gpt2")).splitlines()
    assert (
        json.loads(logits)
        == hfquant.from_pretrained(converted("gpt2"))(torch.tensor([[5, 6, 7]])).logits[0, -1].tolist()
    )
    assert modules == "[]"


def test_without_hfquant_loading_raises(converted, python, tmp_path):
    hfquant.from_pretrained(converted("llama")).save_pretrained(tmp_path / "saved")
    script = """import sys, transformers
for folder in sys.argv[1:]:
    try:
        transformers.AutoModel.from_pretrained(folder)
    except RuntimeError:
        print("raised")
"""
    folders = converted("bert"), converted("gpt2"), converted("resnet"), tmp_path / "saved"
    assert python(script, *folders).split() == ["raised"] * 4


@pytest.mark.parametrize("kind", ["llama", "gpt2", "masked", "t5"])
def test_a_tied_embedding_is_stored_once_and_stays_tied(converted, kind):
    embeddings = [
        name for name, t in load_file(converted(kind) / "model.safetensors").items() if t.shape == (tiny.VOCABULARY, 64)
    ]
    model = hfquant.from_pretrained(converted(kind))
    model.tie_weights()
    assert len(embeddings) == 1
    assert model.get_input_embeddings().weight_codes is model.get_output_embeddings().weight_codes


def test_loading_builds_no_float_weights(converted, monkeypatch):
    monkeypatch.setattr("hfquant.layers.editing.decode", lambda *_: pytest.fail("a weight was decoded"))
    model = hfquant.from_pretrained(converted("llama"))
    model.generate(torch.tensor([[5, 6]]), max_new_tokens=3)
    assert sum(p.nbytes for p in model.parameters()) < (converted("llama") / "model.safetensors").stat().st_size


def test_other_heads_load_as_they_do_for_float(converted, source):
    bare = tf.AutoModel.from_pretrained(converted("masked"))
    assert tiny.error(tiny.output(bare), tiny.output(tf.AutoModel.from_pretrained(source("masked")))) < 0.03

    classifier = tf.AutoModelForSequenceClassification.from_pretrained(converted("bert"), num_labels=7)
    assert type(classifier.classifier) is torch.nn.Linear
    assert 0.01 < classifier.classifier.weight.std() < 0.03
    classifier(**tiny.inputs(classifier), labels=torch.tensor([0, 1, 6])).loss.backward()
    assert classifier.classifier.weight.grad.abs().sum() > 0


def test_a_head_of_another_size_starts_as_float(converted):
    model = tf.AutoModelForImageClassification.from_pretrained(
        converted("resnet"), num_labels=3, ignore_mismatched_sizes=True
    )
    assert tiny.output(model).shape == (3, 3)
    assert not isinstance(model.classifier[1], QuantizedLayer)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "mixtral", "masked", "resnet"])
def test_copies_and_saved_models_are_identical(converted, kind, tmp_path):
    model = hfquant.from_pretrained(converted(kind))
    expected = tiny.output(model)
    model.save_pretrained(tmp_path / "again", max_shard_size="40KB")
    hfquant.quantize(tiny.build(kind)).save_pretrained(tmp_path / "from-memory")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for other in (*copies, *(hfquant.from_pretrained(tmp_path / name) for name in ("again", "from-memory"))):
        assert torch.equal(tiny.output(other), expected)


def test_half_precision_sources_compute_in_float32_unless_asked(tmp_path):
    source = tiny.save(tiny.build("llama").bfloat16(), tmp_path / "half")
    folder = hfquant.convert(source, output=tmp_path / "out", benchmark=False).folder
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    expected = tiny.output(model)
    assert expected.dtype == torch.float32
    for half in (hfquant.from_pretrained(folder, dtype=torch.bfloat16), model.to(torch.bfloat16)):
        assert tiny.output(half).dtype == torch.bfloat16
        assert tiny.error(tiny.output(half), expected) < 0.05
    model.save_pretrained(tmp_path / "saved-in-half")
    assert tiny.output(hfquant.from_pretrained(tmp_path / "saved-in-half")).dtype == torch.float32


@pytest.mark.parametrize("offloaded", [[], ["model.layers.1"], ["model.embed_tokens", "lm_head"]])
def test_device_maps(converted, offloaded, tmp_path):
    names = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = {name: "disk" if name in offloaded else "cpu" for name in names} if offloaded else "auto"
    model = hfquant.from_pretrained(converted("llama"), device_map=device_map, offload_folder=tmp_path)
    assert tiny.error(tiny.output(model), tiny.output(hfquant.from_pretrained(converted("llama")))) < 0.01


def test_pipelines(converted, source):
    found, expected = (
        tf.pipeline("text-classification", str(f("classifier")))("the town")[0] for f in (converted, source)
    )
    assert found["label"] == expected["label"]
    assert found["score"] == pytest.approx(expected["score"], abs=0.01)


def test_quantizing_as_a_float_model_loads(converted, source):
    model = tf.AutoModelForCausalLM.from_pretrained(source("llama"), quantization_config=hfquant.HfquantConfig())
    assert torch.equal(tiny.output(model), tiny.output(hfquant.from_pretrained(converted("llama"))))
    with pytest.raises(hfquant.CheckpointError, match="not an hfquant checkpoint"):
        hfquant.from_pretrained(source("llama"))


def test_fused_experts_are_quantized(converted):
    names = [name for name, _, _ in quantized_weights(hfquant.from_pretrained(converted("mixtral")))]
    assert "model.layers.0.mlp.experts.gate_up_proj" in names


@pytest.mark.parametrize("kind", ["llama", "bert", "t5", "resnet"])
def test_compiles_without_graph_breaks(converted, kind):
    hfquant.set_kv_cache_bits(model := hfquant.from_pretrained(converted(kind)), 32)  # as the compiled layers have
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert tiny.error(tiny.output(compiled), tiny.output(model)) < 0.01


QUERY = "encoder.layer.0.attention.self.query.weight"
DAMAGE = {
    "lacks": lambda t: t.pop(f"{QUERY}_scale"),
    "lacks .*bias": lambda t: t.pop("pooler.dense.bias"),
    "must be torch.int8": lambda t: t.update({f"{QUERY}_codes": t[f"{QUERY}_codes"].float()}),
    r"must be .*\[64\]": lambda t: t.update({f"{QUERY}_scale": t[f"{QUERY}_scale"][:-1].clone()}),
    "must be floating": lambda t: t.update({"pooler.dense.bias": t["pooler.dense.bias"].long()}),
    "not finite": lambda t: t[f"{QUERY}_scale"].fill_(torch.nan),
    "LayerNorm.weight is not finite": lambda t: t["embeddings.LayerNorm.weight"][:1].fill_(torch.nan),
    "bias is not finite": lambda t: t["pooler.dense.bias"][:1].fill_(torch.inf),
    "norm over": lambda t: t[f"{QUERY}_codes"].fill_(127),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_tensors_raise(converted, copy_of, message):
    path = copy_of(converted("bert")) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    DAMAGE[message](tensors)
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(hfquant.CheckpointError, match=message):
        tf.AutoModel.from_pretrained(path.parent)


def test_a_truncated_file_raises(converted, copy_of):
    path = copy_of(converted("bert")) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(hfquant.CheckpointError, match="truncated"):
        hfquant.from_pretrained(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "Upgrade hfquant"),
        (lambda manifest: manifest["weights"][QUERY].update(shape=[32, 128]), "must be"),
        (lambda manifest: manifest["weights"][QUERY]["format"].update(name="int3"), "later hfquant"),
        (lambda manifest: manifest["weights"].pop(QUERY), "does not list"),
    ],
)
def test_a_wrong_manifest_raises(converted, copy_of, change, message):
    folder = copy_of(converted("bert"))
    tiny.edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))
    with pytest.raises(hfquant.CheckpointError, match=message):
        hfquant.from_pretrained(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_reach_outside_its_folder(converted, copy_of, tmp_path, absolute):
    folder = copy_of(converted("bert"))
    outside = (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    shard = str(outside) if absolute else "../outside.safetensors"
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(outside), shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(hfquant.CheckpointError, match="outside its folder"):
        hfquant.from_pretrained(folder)
