"""`convert --to gguf`, up to the Hub. Files are measured decoded, unless a test needs llama.cpp."""

import json
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import gguf
import gguf_models
import pytest
import tiny
import torch
import transformers

import hfquant
from hfquant.data import built_in_text
from hfquant.data.built_in import KINDS
from hfquant.errors import HfquantError, InputError
from hfquant.report.results import Report
from hfquant.source.client import Client
from hfquant.targets.gguf import target as build
from hfquant.targets.gguf.file.describe import describe
from hfquant.targets.gguf.runtime import llama_cpp
from hfquant.targets.gguf.runtime.server import serving
from hfquant.tasks.outputs import kl_divergence, token_losses

TO = ("--to", "gguf")
QUICK = (*TO, "--no-benchmark")
KIND_FIGURES = [f"{kind}_kl" for kind in KINDS]
needs_llama_cpp = pytest.mark.skipif(not shutil.which(llama_cpp.PERPLEXITY), reason="llama.cpp is not on PATH")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def save(family):
        folder = tmp_path_factory.mktemp("models") / family
        gguf_models.save(folder, family, pooling="cls" if family == "bert" else None, max_position_embeddings=128)
        (folder / "LICENSE").write_text("Use it freely.")
        return folder

    return save


@pytest.fixture(autouse=True)
def without_llama_cpp(request, monkeypatch):
    if needs_llama_cpp.mark not in request.node.own_markers:
        monkeypatch.setattr(llama_cpp, "is_installed", lambda program: False)


def gguf_names(names):
    return sorted(name for name in names if name.endswith(".gguf"))


def test_several_types_make_one_folder_with_the_sizes_of_the_dry_run(model, run):
    types = ("--recipe", "q4_0,F16,Q8_0", "--no-sampled-text")
    planned = run("convert", model("llama"), *TO, *types, "--dry-run", "--json").json
    assert not list(Path().iterdir())
    done = run("convert", model("llama"), *TO, *types, "--json").json
    files = tiny.contents(folder := Path(done["output"]))
    assert folder.name == "llama-GGUF"
    assert gguf_names(files) == ["llama-F16.gguf", "llama-Q4_0.gguf", "llama-Q8_0.gguf"]
    others = {"LICENSE", "README.md", "hfquant_files.svg", "hfquant_recipe.yaml", "hfquant_report.json"}
    assert files.keys() - set(gguf_names(files)) == others | {"Modelfile", "template", "params"}
    for variants in (planned["variants"], done["variants"]):
        assert {one["file"]: one["bytes"] for one in variants} == {name: len(files[name]) for name in gguf_names(files)}

    kl = {one["name"]: one["figures"]["kl"] for one in done["variants"]}
    assert kl["F16"] < kl["Q8_0"] / 10 and kl["Q8_0"] < kl["Q4_0"] / 10
    assert done["figures"] == next(one["figures"] for one in done["variants"] if one["file"] == done["recommended"])
    assert done["figures"]["kl"] == pytest.approx(sum(done["figures"][name] for name in KIND_FIGURES) / len(KINDS))
    card = files["README.md"].decode()
    assert "| KL divergence on | Prose |" in card and "The other figures" not in card
    assert "decoded and run in transformers" in card and "Speed was not measured" in card and "- Calibrated on" in card
    assert "--to gguf --recipe F16,Q8_0,Q4_0 --no-sampled-text" in card and done["recipe"]["sampled_text"] is False
    assert "token_embd.weight" in run("inspect", folder, "--verify").out


def test_the_default_is_q4_k_m_and_a_dry_run_fetches_no_weights(hub, model, run):
    hub.add("them/a", model("llama"))
    assert "as Q4_K_M" in run("convert", "them/a", *TO, "--dry-run").out
    assert not list(Path().rglob("*.safetensors"))


def test_a_file_that_misses_a_gate_blocks_the_push_of_all(hub, model, run):
    limit = run("convert", model("llama"), *TO, "--recipe", "Q8_0", "--dry-run", "--json").json["variants"][0]["bytes"]
    options = ("--recipe", "Q8_0,F16", "--max-size", f"{limit}B", "-o", "out", "--push", "me/a", "--json")
    done = run("convert", model("llama"), *QUICK, *options, code=3)
    assert {check["variant"]: check["met"] for check in done.json["requirements"]} == {"F16": False, "Q8_0": True}
    assert "for F16" in done.err and "for F16" in run("push", "out", "me/a", code=3).err and not hub.repos


def test_auto_fits_its_size_under_a_name_that_ollama_knows(model, run):
    sizes = run("convert", model("llama"), *TO, "--recipe", "Q8_0,Q4_0", "--dry-run", "--json").json["variants"]
    limit = sum(one["bytes"] for one in sizes) // 2
    result = hfquant.convert(model("llama"), "auto", to="gguf", max_size=limit, sampled_text=False)
    [variant] = Report.read(result.folder).variants
    assert sizes[1]["bytes"] < (result.folder / f"llama-{variant.label}.gguf").stat().st_size <= limit
    card = (result.folder / "README.md").read_text()
    assert f"MOSTLY_{variant.label}" in gguf.LlamaFileType.__members__ and f"REPO:{variant.label}\n" in card
    assert "a search chose" in card and result.figures["kl"] > 0


def taught(folder, text):
    """A copy of the model that has learnt enough of the text to beat a guess, so that its perplexity can judge."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[0, :1024].view(8, -1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(5):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(copy := shutil.copytree(folder, Path(folder.name)))
    return copy


@pytest.mark.parametrize(("goal", "bound"), [("code_kl", 0.002), ("perplexity_drop", 0.005)])
def test_auto_aims_at_a_kind_of_text_or_at_a_drop(model, run, goal, bound):
    Path("own.txt").write_text("\n".join(sample.value for sample in built_in_text("probe").items))
    Path("auto.yaml").write_text("to: gguf\ntypes: [auto]\ncalibration_tokens: 1024\nsampled_text: false")
    options = (
        "--recipe",
        "auto.yaml",
        "--eval-data",
        "own.txt",
        "--require",
        f"{goal}<={bound:%}" if "drop" in goal else f"{goal}<={bound}",
    )
    source = taught(model("llama"), Path("own.txt").read_text()) if "drop" in goal else model("llama")
    done = run("convert", source, *TO, *options, "-o", "out", "--json")
    figures = done.json["figures"]
    assert figures[goal] <= bound and re.search(rf"Tried .* MB: .*{goal} {figures[goal]:.4g}", done.err)
    assert figures["compression"] > 2.5 and set(KIND_FIGURES) <= figures.keys()
    assert "probe text. The other figures are on own.txt" in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--recipe", "auto"), "needs a goal"),
        (("--recipe", "auto", "--max-size", "1kB"), "The nearest is --max-size"),
        (("--recipe", "auto", "--max-size", "1MB", "--dry-run"), "has no dry run"),
        (("--require", "cosine>=0.9"), "has no figure cosine"),
        (("--require", "perplexity<9"), "--eval-data"),
        (("--require", "decode_speedup>1"), "llama-bench was not installed"),
        (("--gguf-base", "absent.gguf"), "is not a file"),
        (("--eval-data", "short.txt"), "a longer text"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(model, run, monkeypatch, options, message):
    Path("short.txt").write_text("The ferry leaves at noon.")
    monkeypatch.setattr(build.Encoder, "write", None)
    assert message in run("convert", model("llama"), *TO, *options, code=2).err
    assert [path.name for path in Path().iterdir()] == ["short.txt"]


def test_a_missing_extra_and_an_export_are_refused(model, converted, run, monkeypatch):
    assert "convert SOURCE --to gguf" in run("export", converted("llama"), *TO, "-o", "out", code=2).err
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "`gguf` extra" in run("convert", model("llama"), *TO, code=2).err


def test_overwrite_is_atomic_and_keeps_a_persons_text(model, run, monkeypatch):
    command = ("convert", model("llama"), *QUICK, "-o", "out", "--recipe")
    run(*command, "F16")
    with Path("out/README.md").open("a") as card:
        card.write("\nMy own words.\n")
    before = tiny.contents(Path("out"))
    assert "--overwrite" in run(*command, "F16", code=2).err
    with monkeypatch.context() as patch:
        patch.setattr(build, "copy_licences", lambda *arguments: sys.exit(9))  # after the new file is written
        run(*command, "Q8_0", "--overwrite", code=9)
    assert tiny.contents(Path("out")) == before and [path.name for path in Path().iterdir()] == ["out"]
    run(*command, "Q8_0", "--overwrite")
    after = tiny.contents(Path("out"))
    assert gguf_names(after) == ["llama-F16.gguf", "llama-Q8_0.gguf"]
    assert after["README.md"].endswith(b"My own words.\n")


def test_a_damaged_file_is_not_pushed(hub, model, run):
    run("convert", model("llama"), *QUICK, "--recipe", "Q8_0", "-o", "out")
    with Path("out/llama-Q8_0.gguf").open("ab") as file:
        file.write(b"more")
    assert "llama-Q8_0.gguf changed" in run("push", "out", "me/a", code=2).err and not hub.repos


def test_a_base_file_gives_the_same_tensors(model, run, copy_of):
    awkward = copy_of(model("llama"), "-a, b's $(model)")
    base = hfquant.convert(awkward, "F16", "base", to="gguf", benchmark=False).folder / "a-b-s-model-F16.gguf"
    found = []
    for output, options in (("own", {}), ("based", {"gguf_base": base})):
        folder = hfquant.convert(model("llama"), "Q8_0", output, to="gguf", benchmark=False, **options).folder
        found.append({t.name: t.data.tobytes() for t in gguf.GGUFReader(folder / "llama-Q8_0.gguf").tensors})
    assert found[0] == found[1] and "--gguf-base a-b-s-model-F16.gguf\n" in Path("based/README.md").read_text()
    assert "--gguf-base" in run("benchmark", "based", "--source", model("llama"), code=2).err
    assert "on PATH" in run("benchmark", "own", "--source", model("llama"), code=2).err


def test_sync_pushes_what_is_stale_and_keeps_edits(hub, model, run):
    hub.add("them/a", model("llama"))

    def sync(recipes, *options, **entry):
        entry = {"source": "them/a", "destination": "me/a", "to": "gguf", "recipes": recipes} | entry
        Path("models.yaml").write_text(json.dumps([entry]))
        found = run("sync", "models.yaml", "--json", *options).json
        return [row["reason"] for row in (found["include"] if options else found)]

    assert sync("F16,Q8_0") == ["it is new"] and sync("q8_0,f16", "--plan") == []
    files = hub.repos["me/a"].files()
    assert gguf_names(files) == ["a-F16.gguf", "a-Q8_0.gguf"]
    assert b"\nollama run hf.co/me/a:Q8_0\nllama-cli -hf me/a:Q8_0\n" in files["README.md"]
    assert [one["name"] for one in run("inspect", "me/a", "--verify", "--json").json["variants"]] == ["F16", "Q8_0"]

    Path("base.gguf").write_bytes(files["a-F16.gguf"])
    assert sync("F16,Q8_0", "--plan", gguf_base="base.gguf") == ["the base GGUF file changed"]
    assert sync("F16,Q8_0", "--plan", require="kl<1") == ["the requirements changed"]
    assert sync("int4", "--plan", to=None) == ["the target changed"]
    hub.add("me/a", files | {"README.md": files["README.md"] + b"\nMy own words.\n", "mmproj.gguf": b"mine"})
    assert sync("Q8_0") == ["the recipe changed"]
    files = hub.repos["me/a"].files()
    assert gguf_names(files) == ["a-Q8_0.gguf", "mmproj.gguf"] and files["README.md"].endswith(b"My own words.\n")
    hub.add("them/a", tiny.contents(model("llama")) | {"NOTICE": b"new"})
    assert sync("Q8_0", "--plan") == ["the source changed"]


def both_ways(monkeypatch, tmp_path, *arguments, **options):
    """The reports of one conversion, measured in llama.cpp and then decoded."""
    native = hfquant.convert(*arguments, tmp_path / "a, b" / "native", to="gguf", sampled_text=False, **options)
    with monkeypatch.context() as patch:
        patch.setattr(llama_cpp, "is_installed", lambda program: False)
        decoded = hfquant.convert(*arguments, tmp_path / "decoded", to="gguf", sampled_text=False, **options)
    return Report.read(native.folder), Report.read(decoded.folder)


@needs_llama_cpp
def test_llama_cpp_and_decoding_agree_on_a_language_model(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CACHE_TYPE_K", "q4_0")  # which would spoil the F16 file's figures
    texts = [sample.value for sample in built_in_text("probe").items]
    native, decoded = both_ways(monkeypatch, tmp_path, model("llama"), "F16,Q4_0", eval_data=texts)
    (exact, rounded), (_, expected) = ([part.figures for part in report.parts] for report in (native, decoded))
    assert exact["kl"] < rounded["kl"] / 100 and exact["perplexity_ratio"] == pytest.approx(1, abs=2e-3)
    assert rounded["kl"] == pytest.approx(expected["kl"], rel=0.1)
    assert rounded["agreement"] == pytest.approx(expected["agreement"], abs=0.05)
    assert rounded["perplexity"] == pytest.approx(expected["perplexity"], rel=0.01)
    for name in KIND_FIGURES:
        assert rounded[name] == pytest.approx(expected[name], rel=0.1) and exact[name] < rounded[name] / 100
    assert len({rounded[name] for name in ("kl", *KIND_FIGURES)}) == 1 + len(KINDS)
    (low, high), other = (report.variants[1].measurements.intervals["perplexity_drop"] for report in (native, decoded))
    assert low < rounded["perplexity_drop"] < high and (low, high) == pytest.approx(other, abs=0.01)
    assert exact["speedup"] == 1 and rounded["prefill_speedup"] > 0 and rounded["decode_speedup"] > 0
    card = (tmp_path / "a, b" / "native" / "README.md").read_text()
    assert "as llama.cpp runs it" in card and "Ratios are to an F16 GGUF" in card and "decoded" not in card
    assert ("through BLAS" in card) == ("BLAS" in native.measurements.speeds[0].kernel)


@needs_llama_cpp
def test_llama_cpp_and_decoding_agree_on_an_embedder(model, tmp_path, monkeypatch):
    texts = [sample.value for sample in built_in_text("probe").items[:12]]
    texts[0] = "two lines\nand a \\n " + texts[0] * 9
    # A random model's cosines nearly tie, and rounding reorders them. With two labels, only the groups' order counts.
    pairs = [{"sentence1": a, "sentence2": b[:40], "score": 0.0} for a, b in zip(texts, texts[::-1], strict=True)]
    pairs += [{"sentence1": a[:100], "sentence2": a[:100] + " a", "score": 4.5} for a in texts[1:7]]
    native, decoded = both_ways(monkeypatch, tmp_path, model("bert"), "Q4_0", eval_data=pairs)
    assert 1 - native.figures["cosine"] == pytest.approx(1 - decoded.figures["cosine"], rel=0.1)
    assert native.figures["spearman"] == pytest.approx(decoded.figures["spearman"], abs=0.1)
    low, high = native.measurements.intervals["spearman_drop"]
    assert low <= native.figures["spearman_drop"] <= high
    assert native.figures["single_speedup"] > 0 and "llama-server -m bert-Q4_0.gguf --embeddings" in native.usage


@pytest.mark.parametrize("runtime", [None, pytest.param("llama.cpp", marks=needs_llama_cpp)])
def test_an_embedder_gets_the_retrieval_metrics_of_its_checkpoint(tmp_path, runtime):
    gguf_models.save(folder := tmp_path / "bert", "bert", pooling="mean")
    prompts = {"prompts": {"query": "hello there: ", "document": "the island: "}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    texts = [sample.value[:60] for sample in built_in_text("probe").items[:12]]
    rows = [{"query": a, "passage": b, "relevance": int(a == b)} for a in texts for b in texts]
    options = {"eval_data": rows, "benchmark": False, "require": ["ndcg_drop<=90%"]}
    expected = hfquant.convert(folder, output=tmp_path / "checkpoint", **options).figures
    result = hfquant.convert(folder, "F16", tmp_path / "gguf", to="gguf", **options)
    for name in ("ndcg", "mrr", "recall"):
        assert result.figures[f"float_{name}"] == pytest.approx(expected[f"float_{name}"])
        assert result.figures[f"{name}_drop"] == 0
    card = (result.folder / "README.md").read_text()
    assert "| nDCG" in card and "95% interval" in card and Report.read(result.folder).measurements.runtime == runtime


@needs_llama_cpp
def test_the_base_file_holds_the_logits_that_it_is_given(model, tmp_path):
    """Against logits that are not the model's, llama.cpp's KL is large, and known."""
    path = (
        hfquant.convert(model("llama"), "F16", tmp_path / "out", to="gguf", benchmark=False).folder / "llama-F16.gguf"
    )
    source = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    windows = torch.randint(5, source.config.vocab_size, (4, 61))
    with torch.no_grad():
        logits = source(windows).logits[:, llama_cpp.scored_positions(61)].flatten(0, 1)
    other = logits + torch.randn_like(logits)
    with (tmp_path / "base").open("wb") as file:
        llama_cpp.write_base_header(file, windows, logits.shape[1])
        llama_cpp.write_base_rows(file, other)
    found = llama_cpp.divergence(path, tmp_path / "base", 61)
    assert found.kl == pytest.approx(float(kl_divergence(other, logits).mean()), rel=0.01)
    losses = token_losses(logits, windows[:, 1:][:, llama_cpp.scored_positions(61)].flatten()).view(4, -1).mean(1)
    assert found.losses == pytest.approx(losses.tolist(), abs=2e-3)

    path.write_bytes(path.read_bytes()[:-1000])
    cause = r"cannot run llama-F16.gguf: .* exited with status 1.*\nllama-F16.gguf is damaged or incomplete"
    with pytest.raises(HfquantError, match=cause):
        llama_cpp.divergence(path, tmp_path / "base", 61)


@needs_llama_cpp
def test_benchmark_adds_llama_cpps_figures_to_a_card(model, run):
    run("convert", model("llama"), *QUICK, "--recipe", "Q8_0", "-o", "out")
    assert "were not measured" in Path("out/README.md").read_text()
    figures = run("benchmark", "out", "--source", model("llama"), "--update-card", "--json").json["figures"]
    assert 0 <= figures["kl"] < 0.01 and figures == run("inspect", "out", "--verify", "--json").json["figures"]
    card = Path("out/README.md").read_text()
    assert "Decode, tokens/s" in card and "tokenizes" not in card


@needs_llama_cpp
def test_a_base_file_with_the_wrong_tokenizer_is_noticed(model, run, tmp_path):
    weights = gguf_models.float_weights(model("llama"))
    layout = describe(weights, Client(model("llama")), "llama")
    layout.metadata["tokenizer.ggml.pre"] = gguf.GGUFValue("deepseek-coder", gguf.GGUFValueType.STRING)
    base = gguf_models.write_float(tmp_path / "base.gguf", layout, weights)
    done = run(
        "convert", model("llama"), *QUICK, "--recipe", "F16", "--gguf-base", base, "--require", "kl<1", "-o", "out"
    )
    assert "of the tokens differ" in done.err and "of the tokens differ" in Path("out/README.md").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
def test_a_program_that_fails_says_why_and_one_that_hangs_is_ended(tmp_path, monkeypatch):
    def stand_in(name, script):
        (program := tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return program

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(HfquantError, match=re.escape("exited with status 1. It said: failed to load")):
        serving(stand_in(llama_cpp.SERVER, "echo failed to load >&2; exit 1"), []).__enter__()
    monkeypatch.setattr(llama_cpp, "BASE_SECONDS", 0.2)
    with pytest.raises(HfquantError, match="did not finish"):
        serving(stand_in(llama_cpp.SERVER, "exec sleep 30"), []).__enter__()
    with pytest.raises(HfquantError, match="did not finish"):
        llama_cpp.bench(stand_in(llama_cpp.BENCH, "exec sleep 30"), 1, 1, embeds=False)


def test_a_model_that_is_neither_a_language_model_nor_an_embedder_is_refused(source, tmp_path):
    with pytest.raises(InputError, match="GGUF"):
        hfquant.convert(source("t5"), output=tmp_path / "out", to="gguf")
