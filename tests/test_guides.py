"""The manual is true: its guides run word for word, its links resolve, and its plot shows its figures.

A new page in docs/guides is run as it stands. It needs a line here only for a model or data that no other guide names.
"""

import json
import re
import runpy
from pathlib import Path
from urllib.parse import unquote, urlsplit

import gguf_models
import numpy as np
import pytest
import tiny
import torch
import yaml
from guides import GUIDES, ROOT, Reader
from markdown_it import MarkdownIt
from safetensors.numpy import load_file

import hfquant
from hfquant.architectures import architectures
from hfquant.report.results import Report

# The loopback Hub serves a tiny model under each real name.
STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "reranker",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "llama",
    "microsoft/resnet-50": "resnet",
}
CHAT_TEMPLATE = b"{% for message in messages %}{{ message.content }} {% endfor %}"
PHOTO_FOLDERS = ("calibration-images", "images")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def check_embeddings(names, steps, hub, source):
    index, passages = names["index"], names["passages"]
    expected = names["SentenceTransformer"](str(source("bert")), device="cpu").encode(passages)
    assert 0 < tiny.error(torch.tensor(index), torch.tensor(expected)) < 0.14  # the page's cosine of 0.99, as a chord
    assert [hit["text"] for hit in names["search"](passages[2], candidates=1)] == [passages[2]]
    assert names["codes"].dtype == np.int8 and names["codes"].shape == index.shape


def check_chat(names, steps, hub, source):
    assert names["model"].config.quantization_config.quant_method == "hfquant"
    assert names["tokens"].shape[1] > names["prompt"]["input_ids"].shape[1] > 0
    assert "Throughput, prefill" in steps[0].printed and "Throughput, decode" in steps[0].printed
    assert "int4" in steps[-1].printed and not list(Path().glob("*int4*"))  # a dry run writes nothing


def check_images(names, steps, hub, source):
    manifest = json.loads(Path("resnet/config.json").read_text())["quantization_config"]
    assert manifest["folded"] and "int8-static" in {entry["format"]["name"] for entry in manifest["weights"].values()}
    original, quantized = (line.split()[-1] for line in steps[-1].printed.splitlines())
    assert original == quantized


def check_github_actions(names, steps, hub, source):
    syncs = [step.printed for step in steps if step.code.startswith("hfquant sync")]
    assert [printed.splitlines()[-1].split()[1] for printed in syncs] == ["stale", "pushed", "current"]
    assert [name for name in hub.repos if name.startswith("me/")] == ["me/all-MiniLM-L6-v2-int8-dynamic"]
    assert tiny.error(*map(tiny.output, (hfquant.from_pretrained([*hub.repos][-1]), tiny.build("bert")))) < 0.14
    given = yaml.safe_load(Path(".github/workflows/quantize.yml").read_text())["jobs"]["sync"]["steps"][-1]["with"]
    assert given.keys() <= yaml.safe_load((ROOT / "action.yml").read_text())["inputs"].keys()
    assert Path(given["fleet"]).exists()


def check_gguf(names, steps, hub, source):
    files = hub.repos["me/SmolLM2-GGUF"].files()
    assert {name for name in files if name.endswith(".gguf")} == {
        f"SmolLM2-135M-Instruct-{name}.gguf" for name in ("Q4_K_M", "Q8_0")
    }
    assert b"ollama run hf.co/me/SmolLM2-GGUF:Q4_K_M" in files["README.md"]
    assert steps[-1].printed.splitlines()[-1].split()[1] == "current"


def check_onnx(names, steps, hub, source):
    inputs = {name: torch.tensor(value) for name, value in names["inputs"].items()}
    expected, tokens = tiny.build("bert")(**inputs)[0].detach(), inputs["attention_mask"].bool()
    assert 0 < tiny.error(torch.tensor(names["outputs"][0])[tokens], expected[tokens]) < 0.063  # a cosine of 0.998
    assert {"onnx/model.onnx", "onnx/model_quantized.onnx"} <= hub.repos["me/MiniLM-onnx"].files().keys()
    assert steps[-1].printed.splitlines()[-1].split()[1] == "current"


def check_mlx(names, steps, hub, source):
    assert names["model"].model.layers[0].self_attn.q_proj.bits == 4 and steps[1].printed.startswith("Reply:")
    assert "3-bit/32" in steps[-1].printed and "6-bit/32" in steps[-1].printed


def check_add_a_format(names, steps, hub, source):
    """Decodes the file with NumPy alone. Rounding to nearest is off by at most half a step."""
    saved, original = load_file("int5/model.safetensors"), load_file(source("bert") / "model.safetensors")
    quantized = json.loads(Path("int5/config.json").read_text())["quantization_config"]["weights"]
    assert {original[name].shape[1] for name in quantized} == {64, 136}  # whole groups, and a short last one
    for name in quantized:
        rows, columns = original[name].shape
        bits = np.unpackbits(saved[f"{name}_codes"], axis=1, count=5 * columns, bitorder="little")
        levels = bits.reshape(rows, columns, 5) @ 2 ** np.arange(5) - 15
        step = saved[f"{name}_scale"].repeat(32, axis=1)[:, :columns]
        assert np.abs(levels - original[name] / step).max() <= 0.5 and np.abs(levels).max() == 15


def check_add_an_architecture(names, steps, hub, source):
    assert "ministral" not in architectures(), "hfquant now describes the guide's family. Show another one."
    assert steps[-1].printed.startswith("MinistralForCausalLM runs in the engine")
    assert 0 < float(steps[-1].printed.split()[-1]) < 0.05  # the bound that docs/models.md gives for int8


def check_add_a_target(names, steps, hub, source):
    """The files hold the source's tensors in float, with the error of 4 bits in each linear layer."""
    saved, original = load_file("simulated/model.safetensors"), load_file(source("bert") / "model.safetensors")
    assert "quantization_config" not in json.loads(Path("simulated/config.json").read_text())
    assert {name: t.shape for name, t in saved.items()} == {name: t.shape for name, t in original.items()}
    rounded = [name for name in original if name.startswith("encoder.") and name.endswith("dense.weight")]
    errors = [np.linalg.norm(saved[name] - original[name]) / np.linalg.norm(original[name]) for name in rounded]
    assert min(errors) > 0 and max(errors) < 0.19  # 16 levels leave 0.10 of a normal weight, and 8 leave 0.19
    assert Report.read(Path("simulated")).figures["cosine"] < 1


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_runs_word_for_word(page, hub, run, source):
    text = page.read_text()
    for name, kind in STAND_INS.items():
        if name in text and page.stem == "gguf":  # which needs a tokenizer that llama.cpp has
            gguf_models.save(Path("stand-in"), kind, max_position_embeddings=128)
            hub.add(name, Path("stand-in"))
        elif name in text:
            template = {"chat_template.jinja": CHAT_TEMPLATE} if kind == "llama" else {}
            hub.add(name, tiny.contents(source(kind)) | template)
    for seed, folder in enumerate(PHOTO_FOLDERS):
        tiny.save_images(Path(folder), 16, seed)

    reader = Reader(in_process=run)
    steps = reader.follow(page)

    assert any(step.output_lines for step in steps)
    for step in steps:
        if step.output_lines:
            assert step.printed, f"This printed nothing:\n{step.code}"
            assert text.splitlines()[step.output_lines], "An output block is empty: run record_guides.py."
    if check := globals().get(f"check_{page.stem.replace('-', '_')}"):
        check(reader.names, steps, hub, source)


def test_every_check_has_its_guide():
    checked = {name.removeprefix("check_").replace("_", "-") for name in globals() if name.startswith("check_")}
    assert checked <= {page.stem for page in GUIDES}


def links(page):
    inline = (token for block in MarkdownIt().enable("table").parse(page.read_text()) for token in block.children or ())
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in inline)
    return [urlsplit(unquote(target)) for target in targets if target and not urlsplit(target).scheme]


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = MarkdownIt().parse(page.read_text())
    headings = (tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    for link in links(page):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {ROOT / link.path for link in links(ROOT / "README.md")}


def test_the_readme_plot_shows_the_benchmarks_figures(tmp_path):
    script = runpy.run_path(ROOT / "benchmarks" / "plot_peers.py")
    script["draw"](script["read_rows"](script["PAGE"].read_text()), tmp_path / "plot.svg")
    fresh, kept = (re.findall(r">([^<]+)</text>", path.read_text()) for path in (tmp_path / "plot.svg", script["PLOT"]))
    assert fresh and fresh == kept, "Run benchmarks/plot_peers.py."
