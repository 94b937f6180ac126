"""A push or a conversion adds GGUF types beside the earlier ones, and removes no other weights unless it is told to."""

import json
import shlex
from functools import cache
from pathlib import Path

import gguf_models
import pytest
import tiny
import yaml
from hub_rules import card_errors

import hfquant
from hfquant.report.results import Report
from hfquant.targets.gguf.runtime import llama_cpp

GGUF = ("--to", "gguf", "--no-benchmark", "--recipe")


@pytest.fixture(autouse=True)
def without_llama_cpp(monkeypatch):
    monkeypatch.setattr(llama_cpp, "is_installed", lambda program: False)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    gguf_models.save(folder := tmp_path_factory.mktemp("models") / "m", "bert", pooling="cls")
    return folder


@pytest.fixture(scope="module")
def typed(embedder, tmp_path_factory):
    """The shared folder of the embedder in these GGUF types."""
    return cache(
        lambda types: (
            hfquant.convert(embedder, types, tmp_path_factory.mktemp("out"), to="gguf", benchmark=False).folder
        )
    )


def weights(files):
    return {name: data for name, data in files.items() if name.endswith((".gguf", ".safetensors", ".onnx"))}


def retrained(folder):
    data = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(data[:-4] + b"\0\0\0\x3e")
    return folder


@pytest.mark.parametrize(
    ("options", "ref"),
    [((), "main"), (("--overwrite-repo",), "main"), (("--branch", "b"), "b"), (("--create-pr",), "refs/pr/1")],
)
def test_a_pushed_type_is_added_beside_the_others(hub, typed, run, options, ref):
    before = tiny.contents(typed("Q8_0"))
    run("push", typed("F16"), "me/m")
    repo = hub.repos["me/m"]
    repo.commit(repo.files() | {"README.md": repo.files()["README.md"] + b"\nMy own words.\n"})
    run("push", typed("Q8_0"), "me/m", *options)
    assert weights(repo.files(ref)) == weights(tiny.contents(typed("F16")) | before)
    card = repo.files(ref)["README.md"].decode()
    assert "| `m-F16.gguf` |" in card and "| `m-Q8_0.gguf` |" in card and card.endswith("My own words.\n")
    assert "hf.co/me/m:Q8_0" in card and b"F16" in repo.files(ref)["hfquant_files.svg"] and card_errors(card) == []
    assert tiny.contents(typed("Q8_0")) == before


def test_the_order_of_the_pushes_does_not_matter(hub, typed, run):
    for types in ("Q8_0", "F16"):
        run("push", typed(types), "me/m")
    assert not any(run("push", typed(types), "me/m", "--json").json["changed"] for types in ("Q8_0", "F16", "Q8_0"))
    assert [one["name"] for one in run("inspect", "me/m", "--verify", "--json").json["variants"]] == ["F16", "Q8_0"]
    repo = hub.repos["me/m"]
    assert yaml.safe_load(repo.files()["hfquant_recipe.yaml"])["types"] == ["F16", "Q8_0"]
    repo.commit({name: data for name, data in repo.files().items() if name != "m-F16.gguf"})
    run("push", typed("Q8_0"), "me/m")
    assert b"m-F16.gguf" not in repo.files()["README.md"] + repo.files()["hfquant_report.json"]


def test_each_file_keeps_its_own_figures_and_requirements(hub, embedder, run):
    hub.add("them/m", embedder)
    Path("own.txt").write_text("the ferry leaves at noon\nthe bridge is closed")
    convert = ("convert", "them/m", "--push", "me/m", "--json", *GGUF)
    first = run(*convert, "F16", "--require", "cosine>=0.5").json
    limit = first["variants"][0]["bytes"] - 1
    second = run(*convert, "Q8_0", "--require", "cosine>=0.6", "--max-size", f"{limit}B", "--eval-data", "own.txt").json
    found = run("inspect", "me/m", "--verify", "--json").json
    assert [one["figures"] for one in found["variants"]] == [first["figures"], second["figures"]]
    assert [check["variant"] for check in found["requirements"] if check["met"]] == ["F16", "Q8_0", "Q8_0"]
    card = hub.repos["me/m"].files()["README.md"].decode()
    half, eight = card.split("### F16")[1].split("### Q8_0")
    assert "own.txt" in eight and "own.txt" not in half and "not all measured on the same data" in card


def test_a_folder_gains_a_type_and_replaces_one_only_when_asked(embedder, typed, copy_of, run):
    out = copy_of(typed("F16"), "out")
    with (out / "README.md").open("a") as card:
        card.write("\nMy own words.\n")
    moved = copy_of(embedder, "elsewhere/m")
    (moved / "README.md").write_text("A card is no part of the model.")
    run("convert", moved, "-o", out, *GGUF, "Q8_0")
    both = weights(tiny.contents(typed("F16")) | tiny.contents(typed("Q8_0")))
    assert weights(tiny.contents(out)) == both
    assert "--overwrite to replace m-Q8_0.gguf" in run("convert", moved, "-o", out, *GGUF, "Q8_0", code=2).err
    run("convert", moved, "-o", out, *GGUF, "Q8_0", "--overwrite")
    assert weights(tiny.contents(out)) == both and run("inspect", out, "--verify", "--json").json["verified"]
    card = (out / "README.md").read_text()
    assert "| `m-F16.gguf` |" in card and "| `m-Q8_0.gguf` |" in card and card.endswith("My own words.\n")

    assert "`auto`" in run("convert", moved, "-o", out, *GGUF, "auto", "--max-size", "1MB", code=2).err
    assert "same files" in run("convert", retrained(moved), "-o", out, *GGUF, "Q4_0", code=2).err
    run("convert", moved, "-o", out, *GGUF, "F16", "--overwrite")
    assert list(weights(tiny.contents(out))) == ["m-F16.gguf"]


def test_a_changed_file_is_not_listed_with_its_old_figures(hub, embedder, typed, copy_of, run):
    out = copy_of(typed("F16"), "out")
    run("push", out, "me/m")
    (out / "m-F16.gguf").write_bytes(b"mine")
    assert "m-F16.gguf in" in run("convert", embedder, "-o", out, *GGUF, "Q8_0", "--overwrite", code=2).err
    repo = hub.repos["me/m"]
    intact = repo.files()
    for name in ("m-F16.gguf", "m-Q8_0.gguf"):
        repo.commit(intact | {name: b"mine"})
        assert name in run("push", typed("Q8_0"), "me/m", code=2).err
        assert name in run("convert", embedder, "-o", "new", "--push", "me/m", *GGUF, "Q8_0", code=2).err
    assert not Path("new").exists()


def test_the_rest_is_pushed_once_a_file_that_missed_is_deleted(hub, embedder, typed, run):
    limit = (typed("Q8_0") / "m-Q8_0.gguf").stat().st_size
    done = run("convert", embedder, "-o", "out", *GGUF, "F16,Q8_0", "--max-size", f"{limit}B", code=3)
    assert "delete m-F16.gguf" in done.err and "delete m-F16.gguf" in run("push", "out", "me/m", code=3).err
    Path("out/m-F16.gguf").unlink()
    run("push", "out", "me/m")
    assert b"F16" not in hub.repos["me/m"].files()["README.md"].partition(b"## Method")[0]
    assert run("inspect", "me/m", "--verify", "--json").json["recommended"] == "m-Q8_0.gguf"


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("them/other", (), "another model, them/m"),
        ("them/m", ("--revision", "next"), "another commit"),
        ("them/m", ("--recipe", "int4-rounded"), "another recipe"),
        ("them/m", (*GGUF, "F16"), "made for hfquant itself"),
    ],
)
def test_any_other_replacement_is_refused_before_the_work(hub, embedder, copy_of, run, name, options, cause):
    changed = tiny.contents(retrained(copy_of(embedder)))
    hub.add("them/m", embedder).commit(changed, "next")
    hub.add("them/other", changed)
    run("convert", "them/m", "--no-benchmark", "-o", "first", "--push", "me/m")
    repo, convert = hub.repos["me/m"], ("convert", name, "--no-benchmark", "-o", "out", *options)
    repo.refs["old"], commits = repo.refs["main"], len(repo.commits)
    places = [(), ("--branch", "old"), ("--create-pr",), *([("--branch", "new")] if name == "them/other" else [])]
    for place in places:
        assert cause in run(*convert, "--push", "me/m", "--force", *place, code=2).err and not Path("out").exists()
    run(*convert)
    for place in places:
        assert "remove them: model.safetensors" in run("push", "out", "me/m", *place, code=2).err
    assert len(repo.commits) == commits and repo.refs.keys() == {"main", "old"}
    if name == "them/m":
        run("push", "out", "me/m", "--branch", "new")
    run("push", "out", "me/m", "--overwrite-repo")
    assert weights(repo.files()) == weights(tiny.contents(Path("out")))


def test_a_local_source_is_known_by_its_files(hub, embedder, typed, copy_of, run):
    run("push", typed("F16"), "me/m")
    with pytest.raises(hfquant.InputError, match="not known to have the same files"):
        hfquant.convert(retrained(copy_of(embedder, "m")), "Q8_0", to="gguf", push="me/m")
    repo = hub.repos["me/m"]
    report = json.loads(repo.files()["hfquant_report.json"])
    del report["source_digest"]  # as an earlier release wrote it
    repo.commit(repo.files() | {"hfquant_report.json": json.dumps(report).encode()})
    run("push", typed("Q8_0"), "me/m", code=2)
    hfquant.convert("m", "Q8_0", to="gguf", benchmark=False, push="me/m", overwrite_repo=True)
    assert list(weights(repo.files())) == ["m-Q8_0.gguf"]


def test_a_conversion_may_be_repeated_with_other_data(hub, source, run):
    found = []
    for word, lines in (("short", 4), ("long", 9)):
        Path("own.txt").write_text("".join(f"the cat {'and a dog ' * count}\n" for count in range(lines)))
        options = ("--recipe", "int4", "--effort", "low", "--calibration", "own.txt", "--no-benchmark", "-o", word)
        run("convert", source("bert"), *options, "--push", "me/m")
        found.append(weights(hub.repos["me/m"].files()))
    assert found[0] != found[1] == weights(tiny.contents(Path("long")))


def test_sync_replaces_only_what_it_made(hub, embedder, copy_of, run, monkeypatch, tmp_path):
    def sync(recipes, *options, source="them/m", code=0):
        entry = {"source": source, "destination": "me/m", "to": "gguf", "recipes": recipes}
        Path("models.yaml").write_text(json.dumps([entry]))
        return run("sync", "models.yaml", "--json", *options, code=code).json[0]

    def names():
        return sorted(weights(hub.repos["me/m"].files()))

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    hub.add("them/m", embedder)
    sync("F16")
    run("convert", "them/m", "--push", "me/m", *GGUF, "Q8_0")
    assert sync("F16")["status"] == "current"
    assert sync("F16", "--force")["status"] == "pushed" and names() == ["m-F16.gguf", "m-Q8_0.gguf"]

    hub.add("them/m", retrained(copy_of(embedder)))
    assert "Q8_0 file that the fleet does not list" in sync("F16", code=2)["reason"]
    sync("Q8_0")
    assert names() == ["m-Q8_0.gguf"]

    hub.add("them/n", embedder)
    hub.fail("/commit/", 400)
    run(*shlex.split(sync("F16", source="them/n", code=1)["reason"].split("`")[1])[1:])
    assert names() == ["n-F16.gguf"]

    run("convert", "them/m", "--push", "me/m", "--overwrite-repo", *GGUF, "F16")
    assert "another model" in sync("F16", source="them/n", code=2)["reason"] and names() == ["m-F16.gguf"]
    sync("F16", "--overwrite-repo", source="them/n")
    assert Report.model_validate_json(hub.repos["me/m"].files()["hfquant_report.json"]).source.id == "them/n"


def test_weights_under_an_unreadable_report_are_kept(hub, typed, run):
    run("push", typed("F16"), "me/m")
    repo = hub.repos["me/m"]
    report = json.loads(repo.files()["hfquant_report.json"]) | {"variants": "in a later form"}
    repo.commit(repo.files() | {"hfquant_report.json": json.dumps(report).encode()})
    before = repo.files()
    assert "no readable record" in " ".join(run("push", typed("Q8_0"), "me/m", code=2).err.split())
    assert repo.files() == before
