"""Sources of every kind convert, or are refused with the cause."""

import json
import shutil

import pytest
import tiny
import torch
import transformers as tf
from fake_timing import SPEEDUPS, use_known_speedups
from references import int8_error_bound
from safetensors.torch import load_file, save_file

import hfquant
from hfquant.report.results import Report


def convert(source, output, **options):
    return hfquant.convert(source, output=output, benchmark=False, **options).folder


def test_the_same_input_gives_the_same_bytes_at_any_thread_count(source, converted, tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert tiny.contents(convert(source("llama"), tmp_path / "again")) == tiny.contents(converted("llama"))
    finally:
        torch.set_num_threads(threads)


def test_companions_are_copied_exactly_and_nothing_else_is(source, copy_of, tmp_path):
    folder = copy_of(source("llama"))
    kept = {
        "LICENSE.txt": b"terms\r\n",
        "chat_template.jinja": b"{{ messages }}",
        "additional_chat_templates/a.jinja": b"a",
    }
    for name, data in (
        kept | dict.fromkeys((".env", "notes.txt", "training_args.bin", "run.py", "model.onnx"), b"x")
    ).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    tiny.edit_json(folder / "config.json", lambda config: config.update(_name_or_path=str(folder)))
    before, after = tiny.contents(folder), tiny.contents(convert(folder, tmp_path / "out"))
    same = {name for name in before if after.get(name) == before[name]}
    assert same == {*kept, "tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert not any(str(tmp_path).encode() in data for data in after.values())


@pytest.mark.parametrize("layout", ["shards", "bin", "old bin", "bin shards"])
def test_every_layout_of_weights_gives_the_same_checkpoint(converted, tmp_path, layout):
    model = tiny.build("llama")
    folder = tiny.save(model, tmp_path / "source", max_shard_size="50KB" if layout == "shards" else "1GB")
    if "bin" in layout:
        (folder / "model.safetensors").unlink()
        state = model.state_dict()
        files = {
            name: f"part{i % 2}.bin" if "shards" in layout else "pytorch_model.bin" for i, name in enumerate(state)
        }
        for file in set(files.values()):
            part = {name: tensor for name, tensor in state.items() if files[name] == file}
            torch.save(part, folder / file, _use_new_zipfile_serialization=layout != "old bin")
        if "shards" in layout:
            (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    found = convert(folder, tmp_path / "out") / "model.safetensors"
    assert found.read_bytes() == (converted("llama") / "model.safetensors").read_bytes()


def test_large_results_are_sharded(source, converted, tmp_path, monkeypatch):
    monkeypatch.setattr("hfquant.checkpoint.writer.SHARD_BYTES", 30_000)
    folder = convert(source("llama"), tmp_path / "out")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert torch.equal(*(tiny.output(hfquant.from_pretrained(path)) for path in (folder, converted("llama"))))


def test_conversion_streams(tmp_path, monkeypatch):
    """No tensor is read whole, once it is larger than a piece."""
    monkeypatch.setattr("hfquant.checkpoint.reader.PIECE_BYTES", 8_000)
    load = hfquant.checkpoint.reader.Stored.load
    monkeypatch.setattr(
        "hfquant.checkpoint.reader.Stored.load", lambda s: load(s) if s.nbytes < 30_000 else pytest.fail("read whole")
    )
    model = tiny.build("llama")
    folder = convert(tiny.save(model, tmp_path / "source"), tmp_path / "out")
    assert tiny.error(tiny.output(hfquant.from_pretrained(folder)), tiny.output(model)) < 0.03


def test_unknown_tensors_are_carried_and_obsolete_ones_dropped(source, copy_of, tmp_path):
    folder = copy_of(source("gpt2"))
    tensors, extra = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}, torch.randn(3, 64)
    learned = sum(tensor.nbytes for tensor in tensors.values()) + extra.nbytes
    tensors |= {"value_head.weight": extra, "transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64).tril()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    output = convert(folder, tmp_path / "out")
    report = Report.read(output)
    assert torch.equal(load_file(output / "model.safetensors")["value_head.weight"], extra)
    assert (report.dropped, report.source_bytes) == (["transformer.h.0.attn.bias"], learned)
    assert "| `value_head.weight` | 1 | 0.8 kB | unknown to the model's class" in (output / "README.md").read_text()


def test_a_folder_with_no_tokenizer_converts_and_says_what_it_could_not_measure(tmp_path, monkeypatch):
    use_known_speedups(monkeypatch)
    tiny.build("llama").save_pretrained(tmp_path / "bare")
    result = hfquant.convert(tmp_path / "bare", output=tmp_path / "out")
    assert "kl" not in result.figures
    speedups = [result.figures[name] for name in ("prefill_speedup", "decode_speedup", "speedup")]
    assert speedups == [SPEEDUPS["prefill"], SPEEDUPS["decode"], SPEEDUPS["decode"]]
    assert "Fidelity was not measured, because it has no tokenizer" in (result.folder / "README.md").read_text()


def test_a_source_too_large_for_memory_is_measured_from_disk(source, converted, tmp_path, monkeypatch):
    expected = Report.read(converted("llama", benchmark=True)).figures["kl"]
    monkeypatch.setattr("hfquant.workbench.source_model.free_memory", lambda: 0)
    result = hfquant.convert(source("llama"), output=tmp_path / "out")
    assert result.figures["kl"] == pytest.approx(expected, rel=0.01) and "speedup" not in result.figures
    assert "does not fit" in (result.folder / "README.md").read_text()


@pytest.mark.parametrize("pickled", [False, True])
def test_sentence_transformers_with_a_dense_module(source, tmp_path, pickled):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [
        modules.Transformer(str(source("bert"))),
        modules.Pooling(64, "cls"),
        modules.Dense(64, 24),
        modules.Normalize(),
    ]
    original = SentenceTransformer(modules=parts, device="cpu")
    original.save(str(tmp_path / "source"), create_model_card=False)
    if pickled:
        dense = tmp_path / "source" / "2_Dense" / "model.safetensors"
        torch.save(load_file(dense), dense.with_name("pytorch_model.bin"))
        dense.unlink()
    folder = hfquant.convert(tmp_path / "source", output=tmp_path / "out").folder
    texts = ["the town was founded", "a man is in the water"]
    vectors = SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True)
    assert 0 < tiny.error(vectors, original.encode(texts, convert_to_tensor=True)) < 0.03
    assert not list(folder.rglob("*.bin"))
    low, high = torch.from_numpy(hfquant.EmbeddingCodec.from_pretrained(folder).ranges)
    assert ((low - 0.01 < vectors) & (vectors < high + 0.01)).all()


@torch.no_grad()
def test_a_rerankers_error_is_what_its_rounding_steps_predict(converted):
    """Its random weights are ten times the usual size, so it amplifies rounding more than the other tiny models do.

    It gives one score an input, so a stable relative error takes many inputs.
    """
    ids, source = torch.randint(5, tiny.VOCABULARY, (256, 11)), tiny.build("reranker")

    def scores(model):
        return model(ids).logits

    found = scores(hfquant.from_pretrained(converted("reranker")))
    assert 0 < tiny.error(found, scores(source)) < int8_error_bound(source, scores)


def test_an_adapter_is_merged_in_float_first(source, tmp_path):
    import peft

    base = tf.AutoModelForCausalLM.from_pretrained(source("llama"))
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    folder = convert(tmp_path / "adapter", tmp_path / "out")
    found, expected = tiny.output(hfquant.from_pretrained(folder)), tiny.output(adapted)
    merged = adapted.merge_and_unload()
    bound = int8_error_bound(merged, tiny.output)
    assert tiny.error(found, expected) < 0.05 < tiny.error(found, tiny.output(tiny.build("llama"))) / 5
    assert tiny.error(found, expected) < bound < tiny.error(found, tiny.output(tiny.build("llama"))) / 5
    assert torch.equal(found, tiny.output(hfquant.quantize(merged)))  # so the merge itself adds no error
    assert (folder / "tokenizer.json").exists() and "license: mit" in (folder / "README.md").read_text()


def test_remote_code_runs_only_when_trusted(source, copy_of, run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = copy_of(source("bert"))
    (folder / "custom.py").write_text(
        "from transformers import BertConfig, BertModel\n"
        "class OwnConfig(BertConfig):\n    model_type = 'own'\n"
        "class OwnModel(BertModel):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "custom.OwnConfig", "AutoModel": "custom.OwnModel"}
    tiny.edit_json(
        folder / "config.json", lambda c: c.update(model_type="own", architectures=["OwnModel"], auto_map=auto_map)
    )
    assert "--trust-remote-code" in run("convert", folder, "-o", "out", code=2).err
    run("convert", folder, "-o", "out", "--trust-remote-code")
    model = hfquant.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert tiny.error(tiny.output(model), tiny.output(tiny.build("bert"))) < 0.03


def poison(folder, name):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors[name].view(-1)[3] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def pickle_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": shutil.which}, folder / "pytorch_model.bin")


FAULTS = {
    "pooler.dense.weight holds NaN": lambda f: poison(f, "pooler.dense.weight"),
    "pooler.dense.bias holds NaN": lambda f: poison(f, "pooler.dense.bias"),
    "only GGUF": lambda f: (f / "model.safetensors").rename(f / "model.gguf"),
    "only ONNX": lambda f: (f / "model.safetensors").rename(f / "model.onnx"),
    "no weights": lambda f: (f / "model.safetensors").unlink(),
    "no config.json": lambda f: (f / "config.json").unlink(),
    "not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "truncated": lambda f: (f / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1"),
    "already quantized": lambda f: tiny.edit_json(
        f / "config.json", lambda c: c.update(quantization_config={"quant_method": "gptq"})
    ),
    "do not belong together": lambda f: tiny.edit_json(f / "config.json", lambda c: c.update(intermediate_size=8)),
    "weights lack": lambda f: tiny.edit_json(f / "config.json", lambda c: c.update(num_hidden_layers=3)),
    "cannot read this config": lambda f: tiny.edit_json(f / "config.json", lambda c: c.update(model_type="unheard")),
    "its own folder": lambda f: (f / "modules.json").write_text('[{"path": "../elsewhere", "type": "Dense"}]'),
    "unsafe to load": pickle_code,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_source_is_refused_with_its_cause(source, copy_of, run, tmp_path, message):
    FAULTS[message](folder := copy_of(source("bert")))
    assert message in run("convert", folder, "-o", "out", code=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def test_a_broken_result_is_never_a_success(source, run, tmp_path, monkeypatch):
    from hfquant.methods import int8

    honest = int8.round_rows
    monkeypatch.setattr(int8, "round_rows", lambda rows: honest(rows.flip(0)))
    assert "came out broken" in run("convert", source("bert"), "-o", "out", "--no-benchmark", code=1).err
    assert not (tmp_path / "out").exists()


def test_a_model_that_cannot_be_fed_is_kept_unmeasured_unless_only_the_result_fails(source, run, monkeypatch):
    def fail(*arguments, **options):
        raise ValueError("needs boxes")

    with monkeypatch.context() as patch:
        patch.setattr("hfquant.layers.embedding.QuantizedEmbedding.forward", fail)
        assert "fails where its source runs" in run("convert", source("bert"), "-o", "out", code=1).err
    monkeypatch.setattr(tf.BertModel, "forward", fail)
    assert "the source too raises ValueError" in run("convert", source("bert"), "-o", "out").err


def test_two_towers_with_no_image_processor_are_measured_on_text(tmp_path, monkeypatch):
    use_known_speedups(monkeypatch)
    vision = {**tiny.SIZES, "image_size": 32, "patch_size": 8}
    model = tf.CLIPModel(
        tf.CLIPConfig(text_config=tiny.TEXT | {"eos_token_id": 3}, vision_config=vision, projection_dim=32)
    )
    with pytest.raises(hfquant.RequirementError, match="did not reach 15 quantized layers"):  # the vision tower's
        hfquant.convert(tiny.save(model, tmp_path / "clip"), output=tmp_path / "out")
    figures = Report.read(tmp_path / "out").figures
    assert 0.99 < figures["cosine"] < 1
    assert (figures["batch_speedup"], figures["single_speedup"]) == (SPEEDUPS["batch"], SPEEDUPS["single"])


def test_a_dry_run_predicts_the_size_and_fetches_no_weights(hub, source, converted, run):
    hub.add("them/model", source("mixtral"))
    plan = run("convert", "them/model", "--dry-run", "--json").json
    assert plan["figures"]["megabytes"] == (converted("mixtral") / "model.safetensors").stat().st_size / 1e6
    assert "model.safetensors" not in hub.downloads()
    assert "no quantized form of this layer" in run("convert", "them/model", "--dry-run").out
