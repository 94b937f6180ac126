"""`convert --to onnx` and `export --to onnx`, on tiny models. tests/exports/onnx covers the graph's insides."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer

import hfquant
from hfquant.data.built_in import built_in_pairs
from hfquant.errors import HfquantError
from hfquant.hub.model_files import locate
from hfquant.report.results import Report
from hfquant.targets.onnx import repo
from hfquant.targets.onnx.check import check_graph, run_probes
from hfquant.targets.onnx.processor_files import complete_image_processor, token_limit, write_tokenizer
from hfquant.workbench.source_model import SourceModel

TO = ("--to", "onnx")
TEXTS = ["The ferry leaves at noon.", "The boat sails at twelve."]
QUESTIONS = ["When does the ferry leave?", "When does the boat sail?"]


@pytest.fixture(scope="module")
def sentence_source(source, tmp_path_factory):
    folder = shutil.copytree(source("bert"), tmp_path_factory.mktemp("source") / "sentences")
    dense = {"in_features": 64, "out_features": 24, "activation_function": "torch.nn.modules.activation.Tanh"}
    steps = {"Transformer": None, "Pooling": {"embedding_dimension": 64, "pooling_mode": "mean"}, "Dense": dense}
    modules = []
    for index, (kind, config) in enumerate(steps.items()):
        path = f"{index}_{kind}" if config else ""
        modules.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))
    save_file(
        {f"linear.{k}": t for k, t in torch.nn.Linear(64, 24).state_dict().items()}, folder / path / "model.safetensors"
    )
    return folder


@pytest.fixture(scope="module")
def graph(source, sentence_source, images, tmp_path_factory):
    """A converted folder. It is shared, since each export takes seconds."""

    @cache
    def convert(kind, recipe=None):
        folder, data = sentence_source if kind == "sentences" else source(kind), images if kind == "resnet" else None
        return hfquant.convert(folder, recipe, tmp_path_factory.mktemp("onnx"), to="onnx", calibration=data).folder

    return convert


def run_snippet(folder, monkeypatch):
    """The names that the card's Python leaves behind."""
    code, names = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], {}
    assert "hfquant" not in code and "torch" not in code
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code, names)
    return names


@torch.no_grad()
def float_output(model, names):
    return model(**{name: torch.as_tensor(value) for name, value in names["inputs"].items()})[0]


def test_a_sentence_transformers_repo_gives_its_own_vectors(graph, sentence_source, monkeypatch):
    from sentence_transformers import SentenceTransformer

    folder = graph("sentences")
    expected = SentenceTransformer(str(sentence_source), device="cpu").encode(TEXTS, convert_to_tensor=True)
    found = torch.tensor(run_snippet(folder, monkeypatch)["sentence_embedding"])
    assert found.shape == (2, 24) and 0 < tiny.error(found, expected) < 0.03

    files, report = tiny.contents(folder), Report.read(folder)
    assert files["onnx/model.onnx"] == files["onnx/model_quantized.onnx"] and "model.safetensors" not in files
    assert report.weight_bytes == len(files["onnx/model.onnx"]) + len(files["2_Dense/model.safetensors"])
    assert "quantization_config" not in json.loads(files["config.json"])
    measured = report.measurements
    assert measured.runtime == "ONNX Runtime" and "onnxruntime" in measured.versions and measured.memory is None
    assert 0.999 < report.figures["cosine"] < 1 and {"batch_speedup", "single_speedup"} <= report.figures.keys()


def test_the_dry_run_is_called_an_estimate_and_plans_the_same_layers(graph, sentence_source, run):
    report = Report.read(graph("sentences"))
    planned = run("convert", sentence_source, *TO, "--dry-run", "--json").json
    assert planned["estimate"] and 0.6 < planned["figures"]["megabytes"] / report.figures["megabytes"] < 1.1
    assert {layer["name"] for layer in planned["layers"]} == {layer.name for layer in report.layers}
    Path("skips.yaml").write_text("{extends: int8-dynamic, to: onnx, rules: [{name: query, skip: true}]}")
    printed = run("convert", sentence_source, "--recipe", "skips.yaml", "--dry-run").out
    assert "an estimated" in printed and re.search(r"query.weight .* skipped by the recipe", printed)
    assert [path.name for path in Path().iterdir()] == ["skips.yaml"]


def test_a_masked_language_model_becomes_its_encoder(graph, monkeypatch):
    folder, encoder = graph("masked", "int8-static"), tiny.build("masked").bert
    names, card = run_snippet(folder, monkeypatch), (folder / "README.md").read_text()
    assert 0 < tiny.error(torch.tensor(names["last_hidden_state"]), float_output(encoder, names)) < 0.03
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["BertModel"]
    assert "encoder alone" in card and "pipeline_tag: feature-extraction" in card and "rounded at run time" in card
    assert Report.read(folder).source_bytes == sum(weight.nbytes for weight in encoder.parameters())


def test_the_graph_is_calibrated_on_the_data_that_the_card_names(graph, sentence_source, run):
    Path("mine.txt").write_text("\n".join(f"The boat {number} sails at noon." for number in range(40)))
    assert (
        "no use for"
        not in run("convert", sentence_source, *TO, "--calibration", "mine.txt", "-o", "out", "--no-benchmark").err
    )
    default, mine = tiny.contents(graph("sentences")), tiny.contents(Path("out"))
    assert default["onnx/model.onnx"] != mine["onnx/model.onnx"]
    assert re.search(rb"Calibrated on hfquant.*s calibration text\.", default["README.md"])
    assert re.search(rb"Calibrated on mine.*txt and hfquant.*s calibration text\.", mine["README.md"])


def test_int4_is_the_same_from_a_recipe_and_from_its_checkpoint(graph, source, converted, run, monkeypatch):
    checkpoint = converted("reranker", "int4-uniform")
    done = run("export", checkpoint, *TO, "-o", "out", "--source", source("reranker"), "--json").json
    assert done["measurements"]["runtime"] == "ONNX Runtime" and done["figures"]["correlation"] > 0.5
    exported, direct = (run_snippet(folder, monkeypatch) for folder in (Path("out"), graph("reranker", "int4-uniform")))
    assert np.array_equal(exported["logits"], direct["logits"])

    # The snippet's three logits may all lie near zero, so the relative error is taken over many pairs.
    pairs, saved = built_in_pairs().items, onnx.load("out/onnx/model.onnx")
    inputs = tiny.tokenizer()([p.value for p in pairs], [p.second for p in pairs], padding=True, truncation=True)
    expected = float_output(hfquant.from_pretrained(checkpoint), {"inputs": inputs})

    def error():
        session = onnxruntime.InferenceSession(saved.SerializeToString())
        (logits,) = session.run(None, {x.name: np.array(inputs[x.name]) for x in session.get_inputs()})
        return tiny.error(torch.tensor(logits), expected)

    assert error() < 0.1
    levels = [a for node in saved.graph.node for a in node.attribute if a.name == "accuracy_level"]
    for level in levels:
        level.i = 1  # MatMulNBits then leaves its inputs in float, and only float32's error remains
    assert levels and error() < 1e-4
    assert "second time" not in Path("out/README.md").read_text()


def test_an_export_says_that_it_rounded_again(converted, run, monkeypatch):
    assert "rounded a second time" in run("export", converted("masked"), *TO, "-o", "out").err
    names, card = run_snippet(Path("out"), monkeypatch), Path("out/README.md").read_text()
    assert "rounded a second time" in card and "encoder alone" in card and "hfquant export CHECKPOINT --to onnx" in card
    assert tiny.error(torch.tensor(names["last_hidden_state"]), float_output(tiny.build("masked").bert, names)) < 0.04
    assert re.search(r"Calibrated on hfquant.*s calibration text\.", card)
    assert "embeddings.word_embeddings.weight" in {layer.name for layer in Report.read(Path("out")).layers}


def test_an_export_refuses_a_generative_model_and_a_float_one(source, converted, run):
    assert "--to gguf" in run("export", converted("llama"), *TO, "-o", "out", code=2).err
    run("export", source("bert"), *TO, "-o", "out", code=2)
    assert not Path("out").exists()


def test_a_large_model_keeps_its_weights_beside_the_graph(source, run, monkeypatch):
    monkeypatch.setattr("hfquant.targets.onnx.graph.write.LARGEST_FILE", 0)
    figures = run("convert", source("answers"), *TO, "-o", "out", "--json").json["figures"]
    sizes = {path.name: path.stat().st_size for path in Path("out/onnx").iterdir()}
    assert sizes.keys() == {"model.onnx", "model.onnx_data"} and figures["megabytes"] == sum(sizes.values()) / 1e6
    names = run_snippet(Path("out"), monkeypatch)
    assert 0 < tiny.error(torch.tensor(names["start_logits"]), float_output(tiny.build("answers"), names)) < 0.05
    assert figures["kl"] < 0.001 and "```js" not in Path("out/README.md").read_text()


def test_a_convolutional_network_takes_fixed_ranges(graph, converted, run, monkeypatch):
    folder = graph("resnet", "int8-static")
    report = Report.read(folder)
    assert report.calibration and report.figures["kl"] < 0.01 and report.figures["compression"] > 1.5
    assert run_snippet(folder, monkeypatch)["logits"].shape == (1, 5)
    assert "hfquant convert" in run("export", converted("resnet", "int8-static"), *TO, "-o", "out", code=2).err


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", (), "--to gguf"),
        ("t5", (), "only for encoders"),
        ("bert", ("--recipe", "int4"), "method int4, which has no form in ONNX"),
        ("bert", ("--recipe", "auto", "--max-size", "1kB"), "MB, or a little more"),
        ("bert", ("--recipe", "pq-iterative"), "fine-tunes"),
        ("bert", ("--recipe", "mixed.yaml"), "method pq"),
        ("bert", ("--require", "memory_megabytes<=1"), "no figure memory_megabytes"),
        ("masked", ("--require", "kl<=1"), "no figure kl"),
        ("resnet", (), "Use --recipe int8-static"),
        ("resnet", ("--recipe", "int8-static"), "needs data"),
        ("resnet", ("--recipe", "clipped.yaml"), "Remove clipping"),
    ],
)
def test_what_a_graph_cannot_follow_is_refused_before_the_work(source, run, kind, options, message):
    Path("mixed.yaml").write_text("{method: int8, rules: [{kind: embedding, method: pq}]}")
    Path("clipped.yaml").write_text("{extends: int8-static, options: {clipping: percentile}}")
    assert message in run("convert", source(kind), *TO, *options, "-o", "out", code=2).err
    assert not Path("out").exists()


def test_a_sparse_encoder_is_not_passed_off_as_a_dense_one(source, copy_of, run):
    folder = copy_of(source("masked"))
    (folder / "modules.json").write_text(json.dumps([{"type": "a.MLMTransformer"}, {"type": "a.SpladePooling"}]))
    assert "ends in a SpladePooling module" in run("convert", folder, *TO, code=2).err


def ignoring_the_mask(model):
    for node in model.graph.node:
        node.input[:] = ["ones" if name == "attention_mask" else name for name in node.input]
    one = onnx.helper.make_node("Constant", [], ["one"], value_int=1)
    model.graph.node.insert(0, onnx.helper.make_node("Max", ["attention_mask", "one"], ["ones"]))
    model.graph.node.insert(0, one)


def with_a_fixed_batch(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4


@pytest.mark.parametrize(
    ("spoil", "message"), [(ignoring_the_mask, "On a padded batch"), (with_a_fixed_batch, "fails on one short text")]
)
def test_the_check_finds_what_an_exporter_may_bake_in(graph, sentence_source, tmp_path, spoil, message):
    task, model = SourceModel(locate(sentence_source)).task, onnx.load(graph("sentences") / "onnx/model.onnx")
    probes = run_probes(tiny.build("bert"), task, {}, [])
    assert {(1, 1), (1, 2), (2, 64)} <= {tuple(probe.arguments["input_ids"].shape) for probe in probes}
    spoil(model)
    onnx.save(model, tmp_path / "spoilt.onnx")
    with pytest.raises(HfquantError, match=message):
        check_graph(tmp_path / "spoilt.onnx", task, probes)


@pytest.fixture
def exporting(monkeypatch):
    """Makes conversions take a finished folder's graph, which spares an export."""

    def use(folder):
        def write(model, task, weights, calibration, path):
            path.parent.mkdir()
            shutil.copyfile(folder / "onnx/model.onnx", path)
            return Report.read(folder).layers

        monkeypatch.setattr(repo, "write_onnx", write)

    return use


def test_a_wrong_graph_is_not_kept_even_without_a_benchmark(graph, exporting, run, tmp_path):
    exporting(graph("sentences"))
    other = tiny.save(tiny.build("bert", seed=1), tmp_path / "other")
    assert "does not match the float model" in run("convert", other, *TO, "--no-benchmark", "-o", "out", code=1).err
    assert not Path("out").exists()


def test_gates_overwriting_verifying_and_measuring_again(graph, sentence_source, exporting, run):
    exporting(graph("sentences"))
    convert = ("convert", sentence_source, *TO, "--no-benchmark")
    assert "misses cosine" in run(*convert, "--require", "cosine>=1", code=3).err
    folder = Path(run(*convert, "--overwrite", "--json").json["output"])
    assert folder.name == "sentences-int8-dynamic-onnx" and Report.read(folder).measurements is None
    size = Report.read(folder).weight_bytes
    run("benchmark", folder, "--source", sentence_source, "--update-card")
    assert Report.read(folder).figures["cosine"] > 0.999 and Report.read(folder).weight_bytes == size
    assert run("inspect", folder, "--verify", "--json").json["verified"]
    for name in ("model_quantized.onnx", "model.onnx"):
        (folder / "onnx" / name).write_text("not a graph")
        assert f"onnx/{name}" in run("inspect", folder, "--verify", code=2).err
    assert "cannot load" in run("benchmark", folder, "--source", sentence_source, code=2).err


def test_sync_pushes_a_repo_that_names_itself(graph, sentence_source, exporting, hub, run):
    exporting(graph("sentences"))
    hub.add("them/a", sentence_source)
    Path("models.yaml").write_text("- {source: them/a, destination: me/a, to: onnx}")
    assert [run("sync", "models.yaml", "--json").json[0]["status"] for _ in range(2)] == ["pushed", "current"]
    files = hub.repos["me/a"].files()
    assert files["onnx/model.onnx"] == files["onnx/model_quantized.onnx"]
    assert b'model_id = "me/a"' in files["README.md"] and b'const modelId = "me/a";' in files["README.md"]
    assert run("inspect", "me/a", "--verify", "--json").json["verified"]
    assert run("benchmark", "me/a", "--json").json["figures"]["cosine"] > 0.999


def test_an_old_tokenizer_gets_the_files_that_other_clients_read(source, copy_of):
    folder, vocabulary = copy_of(source("bert")), tiny.tokenizer().get_vocab()
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    expected = transformers.AutoTokenizer.from_pretrained(folder)(QUESTIONS[0], TEXTS[0])
    model = SourceModel(locate(folder))
    write_tokenizer(folder, model.task.inputs, token_limit(model.skeleton, model.task.inputs))
    found = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(QUESTIONS[0], TEXTS[0])
    assert (found.ids, found.type_ids) == (expected.input_ids, expected.token_type_ids)
    settings, special = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("tokenizer_config", "special_tokens_map")
    )
    assert settings["tokenizer_class"].startswith("BertTokenizer") and settings["model_max_length"] <= 64
    assert settings["pad_token"] == special["pad_token"] == "[PAD]" and settings["do_lower_case"]


def test_an_old_image_processor_is_written_out_in_full(source, copy_of):
    folder = copy_of(source("resnet"))
    old = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, "crop_pct": 0.875}
    (folder / "preprocessor_config.json").write_text(json.dumps(old))
    before = SourceModel(locate(folder)).task.inputs
    complete_image_processor(folder, before)
    found = json.loads((folder / "preprocessor_config.json").read_text())
    assert found["size"] == {"shortest_edge": 32} and found["do_rescale"] and found["crop_pct"] == 0.875
    after = SourceModel(locate(folder)).task.inputs
    assert torch.equal(after.stand_in(1)["pixel_values"], before.stand_in(1)["pixel_values"])
