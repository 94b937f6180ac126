"""A push loses nothing that a person did on the Hub, and publishes nothing damaged."""

import json
import re
from functools import cache

import pytest
import tiny

import hfquant
from hfquant.hub.publish import Destination

NOTE = b"\n\n\n## Intended use\r\nLegal search only.\r\n"


@pytest.fixture(scope="module")
def calibrated(source, tmp_path_factory):
    """One source and recipe, calibrated in different ways. A push of one such folder may replace another."""

    @cache
    def convert(word, lines, **settings):
        data = tmp_path_factory.mktemp("data") / f"{word}.txt"
        data.write_text("".join(f"the {word} {'and a dog ' * count}\n" for count in range(lines)))
        options = {"calibration": data, "effort": "low", "benchmark": False, "require": "cosine>0.5"}
        return hfquant.convert(source("bert"), "int4", tmp_path_factory.mktemp("out"), **options, **settings).folder

    return convert


@pytest.fixture
def first(calibrated):
    return calibrated("cat", 4)


@pytest.fixture
def other(calibrated):
    return calibrated("river", 9, sampled_text=False)


@pytest.fixture
def repo(hub, first):
    Destination("me/small").publish(first)
    return hub.repos["me/small"]


def edit(repo, name, change):
    repo.commit(repo.files() | {name: change(repo.files().get(name, b""))})
    return repo.files()[name]


def with_key(data):
    return json.dumps(json.loads(data) | {"mine": len(data)}).encode()


@pytest.mark.parametrize(
    ("options", "ref"), [((), "main"), (("--branch", "next"), "next"), (("--create-pr",), "refs/pr/1")]
)
def test_the_hubs_card_edits_are_kept(repo, first, other, run, options, ref):
    edit(repo, "README.md", lambda card: card.replace(b"---\n", b"---\nthumbnail: a.png\n", 1) + NOTE)
    assert not run("push", first, "me/small", *options, "--json").json["changed"]
    changed = [run("push", other, "me/small", *options, "--json").json["changed"] for _ in range(2)]
    card = repo.files(ref)["README.md"].decode()
    assert changed == [True, False] and len(repo.commits) == 4
    assert card.count("Legal search only.") == 1 and "thumbnail: a.png" in card and "cat.txt" not in card
    assert 'model_id = "me/small"' in card


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("README.md", lambda card: card.replace(b"<!-- hfquant:end", b"Mine.\n<!-- hfquant:end")),
        ("model.safetensors", lambda weights: weights[:-1] + b"\1"),
    ],
)
def test_an_edit_that_cannot_be_kept_is_refused_before_the_work(repo, source, other, run, tmp_path, name, change):
    edited = edit(repo, name, change)
    assert name in run("convert", source("bert"), "-o", "out", "--push", "me/small", code=2).err
    assert not (tmp_path / "out").exists()
    assert name in run("push", other, "me/small", "--force", code=2).err
    assert repo.files()[name] == edited


def test_other_edited_files_are_kept_or_refused(repo, first, other, run):
    tokenizer = edit(repo, "tokenizer_config.json", with_key)
    assert not run("push", first, "me/small", "--json").json["changed"]
    assert "Keeping the Hub's edited tokenizer_config.json" in run("push", other, "me/small").err
    assert repo.files()["tokenizer_config.json"] == tokenizer
    assert re.search(rb"measured without the edits .* tokenizer.*config.json", repo.files()["README.md"])
    assert not run("push", other, "me/small", "--json").json["changed"]

    edit(repo, "config.json", with_key)
    assert "config.json" in run("push", first, "me/small", code=2).err
    run("push", first, "me/small", "--overwrite-repo")
    assert repo.files()["config.json"] == (first / "config.json").read_bytes()


def test_a_folders_own_edits_can_be_pushed_again_and_again(repo, first, copy_of, run):
    folder = copy_of(first)
    for version in ("one", "two"):
        (folder / "notes.md").write_text(version)
        (folder / "hfquant_recipe.yaml").write_text(f"method: int8  # {version}")
        assert [run("push", folder, "me/small", "--json").json["changed"] for _ in range(2)] == [True, False]
        assert repo.files()["notes.md"] == version.encode()
    edit(repo, "notes.md", lambda _: b"three")
    assert "notes.md" in run("push", folder, "me/small", code=2).err


def test_the_card_says_that_the_folder_was_edited_after_it_was_measured(repo, first, copy_of, run):
    config = copy_of(first) / "config.json"
    config.write_bytes(with_key(config.read_bytes()))
    run("push", config.parent, "me/small")
    assert b"made by hand to config.json" in repo.files()["README.md"]


def test_a_folder_without_a_report(repo, tmp_path, run):
    hfquant.quantize(tiny.build("bert", seed=1)).save_pretrained(tmp_path / "saved")
    assert "model.safetensors" in run("push", "saved", "me/small", code=2).err
    run("push", "saved", "me/small", "--overwrite-repo")
    assert "hfquant_report.json" not in repo.files()
    (tmp_path / "saved/tokenizer.json").write_bytes(b'{"a":\0\0\0\0\0')
    assert "tokenizer.json is not valid JSON" in run("push", "saved", "me/small", code=2).err


def test_a_gitignore_does_not_leave_the_weights_out(repo, other, run):
    edit(repo, ".gitignore", lambda _: b"*.safetensors\n")
    assert "excludes model.safetensors" in run("push", other, "me/small", code=2).err
    edit(repo, ".gitignore", lambda _: b"*.log\n")
    run("push", other, "me/small")
    assert repo.files()["model.safetensors"] == (other / "model.safetensors").read_bytes()


def test_no_file_with_a_second_half_of_zeros_is_published(hub, converted, copy_of, run):
    folder = copy_of(converted("bert"))
    for name, data in tiny.contents(folder).items():
        (folder / name).write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
        assert name in run("push", folder, "me/small", "--force", code=2).err
        (folder / name).write_bytes(data)
    assert not hub.repos
