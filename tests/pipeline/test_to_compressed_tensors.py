"""`convert --to compressed-tensors`."""

import json
from pathlib import Path

import tiny
import transformers

import hfquant

TO = ("--to", "compressed-tensors")


def test_it_writes_what_convert_and_export_write_and_measures_that(source, converted, run):
    planned = run("convert", source("llama"), *TO, "--dry-run", "--json").json
    done = run("convert", source("llama"), *TO, "--no-benchmark", "--require", "kl<=0.01", "--json").json
    folder = Path(done["output"])
    assert folder.name.endswith("-cuda-int8-weight-only-compressed-tensors")
    hfquant.export(converted("llama", "cuda-int8-weight-only"), "compressed-tensors", "exported")
    ours, exported = tiny.contents(folder), tiny.contents(Path("exported"))
    assert all(ours[name] == exported[name] for name in ("model.safetensors", "config.json"))
    assert planned["figures"]["megabytes"] == done["figures"]["megabytes"] == len(ours["model.safetensors"]) / 1e6
    assert 0 < done["figures"]["kl"] < 0.01 and done["requirements"][0]["met"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert 0 < tiny.error(tiny.output(model), tiny.output(tiny.build("llama"))) < 0.02

    run("convert", source("llama"), "--recipe", folder / "hfquant_recipe.yaml", "--no-benchmark", "-o", "again")
    assert Path("again/model.safetensors").read_bytes() == ours["model.safetensors"]


def test_gates_apply_to_the_export_and_not_to_the_checkpoint(source, converted, run):
    """The export leaves int8's embeddings in float, so it is the larger."""
    limit = (converted("llama") / "model.safetensors").stat().st_size + 1000
    options = ("--recipe", "int8-dynamic", "--max-size", f"{limit}B", "--no-benchmark", "-o", "out")
    assert "misses megabytes" in run("convert", source("llama"), *TO, *options, code=3).err


def test_what_the_layout_cannot_hold_is_refused_before_the_work(source, run):
    assert "can express no layer" in run("convert", source("llama"), *TO, "--recipe", "pq-2bit", code=2).err
    assert "nearest" in run("convert", source("llama"), *TO, "--recipe", "auto", "--max-size", "1kB", code=2).err
    assert not list(Path().iterdir())


def test_sync_knows_an_export_from_a_checkpoint(hub, source, run):
    hub.add("them/a", source("bert"))

    def sync(entry, *options):
        Path("models.yaml").write_text(json.dumps([{"source": "them/a", "destination": "me/a"} | entry]))
        return run("sync", "models.yaml", "--json", *options).json

    assert [sync({"to": "compressed-tensors"})[0]["status"] for _ in range(2)] == ["pushed", "current"]
    config = json.loads(hub.repos["me/a"].files()["config.json"])
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert sync({"recipes": "cuda-int8-weight-only"}, "--plan")["include"][0]["reason"] == "the target changed"


def test_a_speed_is_neither_claimed_nor_required(source, run):
    assert "no figure speedup" in run("convert", source("llama"), *TO, "--require", "speedup>=1", code=2).err
    done = run("convert", source("llama"), "--recipe", "FP8", "--json").json
    assert done["figures"]["kl"] > 0 and not {"speedup", "memory_megabytes"} & done["figures"].keys()
    assert "these files are for vLLM on a GPU" in Path(done["output"], "README.md").read_text()
