"""The real client against a loopback Hub: fetching, pushing, gates and faults."""

import json

import pytest
import tiny
import torch
from loopback_hub import READ_TOKEN, WRITE_TOKEN

import hfquant


@pytest.fixture
def folder(converted):
    return converted("bert", benchmark=True)


def test_from_a_hub_id_to_a_pushed_id_that_loads(hub, source, run, tmp_path):
    junk = dict.fromkeys(("pytorch_model.bin", "onnx/model.onnx", "tf_model.h5"), b"unneeded")
    commit = hub.add("them/model", tiny.contents(source("llama")) | junk).refs["main"]
    done = run("convert", "them/model", "-o", "out", "--push", "me/small", "--json")
    repo = hub.repos["me/small"]
    assert not set(hub.downloads()) & set(junk)
    assert all(commit in path for _, path in hub.requests if path.startswith("/them/model/resolve"))
    assert (len(repo.commits), done.json["commit"], done.json["source"]["commit"]) == (2, repo.refs["main"], commit)
    assert torch.equal(*(tiny.output(hfquant.from_pretrained(place)) for place in ("me/small", tmp_path / "out")))

    card = repo.files()["README.md"].decode()
    assert 'model_id = "me/small"' in card and "base_model: them/model" in card and "hfquant benchmark me/small" in card
    assert not any(WRITE_TOKEN.encode() in data for data in (*repo.files().values(), done.err.encode()))
    assert run("inspect", "me/small", "--json").json["figures"] == done.json["figures"]
    assert run("benchmark", "me/small", "--json").json["figures"]["kl"] == pytest.approx(done.json["figures"]["kl"])


def test_a_revision_is_honoured(hub, source, run):
    repo = hub.add("them/model", source("bert"))
    repo.refs["v1"] = repo.refs["main"]
    hub.add("them/model", {"README.md": b"gone"})
    assert (
        run("convert", "them/model", "--revision", "v1", "--no-benchmark", "--json").json["source"]["commit"]
        == repo.refs["v1"]
    )
    assert "no revision 'v2'" in run("convert", "them/model", "--revision", "v2", code=2).err


def test_sources_that_cannot_be_read(hub, source, run, monkeypatch):
    hub.add("them/secret", source("bert"), private=True)
    hub.add("them/gated", source("bert"), gated=True)
    monkeypatch.delenv("HF_TOKEN")
    for name, message in (
        ("them/absent", "no such model"),
        ("them/secret", "private"),
        ("them/gated", "Accept its terms"),
        ("./a/b", "neither a folder"),
    ):
        assert message in run("convert", name, code=2).err
    monkeypatch.setenv("HFQUANT_SOURCE_TOKEN", READ_TOKEN)
    assert run("convert", "them/gated", "--no-benchmark", "--json").json["source"]["gated"]
    hub.fail("/api/models", *["drop"] * 6)
    assert "Cannot reach the Hub" in run("convert", "them/absent", code=2).err
    assert "cached copy" in run("convert", "them/gated", "--no-benchmark", "-o", "offline").err


@pytest.mark.parametrize(
    ("token", "repo"), [(None, "me/new"), (READ_TOKEN, "me/new"), (READ_TOKEN, "me/old"), (WRITE_TOKEN, "other/new")]
)
def test_write_access_is_checked_before_any_work(hub, source, run, monkeypatch, token, repo):
    hub.add("them/model", source("bert"))
    hub.add("me/old")
    monkeypatch.setenv("HF_TOKEN", token or "")
    assert "access" in run("convert", "them/model", "--push", repo, code=2).err
    assert not hub.downloads()


def test_an_unchanged_push_makes_no_commit(hub, folder, run):
    first, second = (run("push", folder, "me/small", "--json").json for _ in range(2))
    assert (first["changed"], second["changed"], first["commit"]) == (True, False, second["commit"])
    assert len(hub.repos["me/small"].commits) == 2


def test_stale_shards_go_in_the_same_commit_and_the_owners_files_stay(hub, folder, source, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hfquant.checkpoint.writer.SHARD_BYTES", 30_000)
        run("convert", source("llama"), "--no-benchmark", "--push", "me/small")
    repo = hub.add("me/small", hub.repos["me/small"].files() | {"notes.md": b"mine"})
    run("push", folder, "me/small", "--overwrite-repo")
    assert repo.files().keys() == {*tiny.contents(folder), ".gitattributes", "notes.md"}
    assert len(repo.commits) == 4


def test_branches_tags_and_pull_requests(hub, folder, converted, run):
    run("push", folder, "me/small", "--branch", "quant/int8", "--tag", "v1", "--private")
    repo = hub.repos["me/small"]
    assert repo.private and list(repo.files()) == [".gitattributes"] and repo.refs["v1"] == repo.refs["quant/int8"]
    run("push", folder, "me/small", "--branch", "quant/int8", "--tag", "v1")
    assert "already has a tag" in run("push", converted("llama"), "me/small", "--tag", "v1", code=2).err

    hub.fail("/commit/", "land then drop")
    first, second = (run("push", folder, "me/small", "--create-pr", "--json").json for _ in range(2))
    assert first["pull_request"] == second["pull_request"] == f"{hub.url}/me/small/discussions/1"
    assert len(repo.commits) == 3 and list(repo.files()) == [".gitattributes"]


@pytest.mark.parametrize(
    "route", ["/commit/", "/preupload/", "/objects/batch", "/upload/", "/validate-yaml", "/repos/create"]
)
@pytest.mark.parametrize("fault", [429, 503, "drop", "land then drop"])
def test_passing_faults_are_retried_to_exactly_one_commit(hub, folder, run, route, fault):
    hub.fail(route, fault)
    assert run("push", folder, "me/small", "--json").json["changed"]
    assert not hub.faults and len(hub.repos["me/small"].commits) == 2
    assert hub.repos["me/small"].files()["model.safetensors"] == (folder / "model.safetensors").read_bytes()


def test_after_a_failed_push_the_folder_stays_and_is_pushed_alone(hub, source, run):
    hub.fail("/commit/", *[500] * 6)
    assert (
        "hfquant push"
        in run("convert", source("bert"), "-o", "out", "--no-benchmark", "--push", "me/small", code=1).err
    )
    run("push", "out", "me/small")
    assert b"were not measured" in hub.repos["me/small"].files()["README.md"]


@pytest.mark.parametrize("moment", ["/auth-check/", "/commit/"])
def test_a_concurrent_change_is_not_overwritten(hub, folder, run, moment):
    repo = hub.add("me/small")
    hub.fail(moment, lambda: hub.add("me/small", {"README.md": b"theirs"}))
    assert "changed meanwhile" in run("push", folder, "me/small", code=1).err
    assert repo.files()["README.md"] == b"theirs"


def test_the_source_and_foreign_repos_are_protected(hub, source, folder, run):
    hub.add("me/model", source("bert"))
    assert "the source itself" in run("convert", "me/model", "--push", "ME/Model", code=2).err
    assert "did not make" in run("push", folder, "me/model", "--force", code=2).err
    assert len(hub.repos["me/model"].commits) == 1
    run("push", folder, "me/model", "--overwrite-repo")


@pytest.mark.parametrize("closed", ["private", "gated"])
def test_a_closed_source_is_not_made_public_by_default(hub, source, run, closed):
    hub.add("them/model", source("bert"), **{closed: True})
    hub.add("me/open")
    run("convert", "them/model", "-o", "out", "--no-benchmark")
    run("push", "out", "me/new")
    assert hub.repos["me/new"].private
    assert "--public" in run("push", "out", "me/open", code=2).err
    run("push", "out", "me/open", "--public")


def test_a_missed_requirement_keeps_the_folder_and_blocks_the_push(hub, source, run):
    options = "--no-benchmark", "--require", "cosine>=1", "--require", "megabytes<5", "--push", "me/small", "--json"
    done = run("convert", source("bert"), "-o", "out", *options, code=3)
    assert [check["met"] for check in done.json["requirements"]] == [False, True]
    assert "cosine>=1 (measured 0.9" in run("push", "out", "me/small", code=3).err
    assert not hub.repos
    run("push", "out", "me/small", "--force")
    assert b"misses a requirement" in hub.repos["me/small"].files()["README.md"]


RUINOUS = "extends: int8-dynamic\nmethod: pq\noptions: {plain: true, centroids: 2}"


def test_a_ruined_model_is_kept_and_exits_with_3_from_every_entry(hub, source, run, tmp_path, monkeypatch):
    hub.add("them/model", source("bert"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "bad.yaml").write_text(RUINOUS)
    (tmp_path / "models.yaml").write_text("- {source: them/model, destination: me/small, recipes: bad.yaml}")
    convert = ("convert", "them/model", "--recipe", "bad.yaml")
    assert "may be ruined" in run(*convert, "-o", "out", code=3).err
    assert "cosine>=0.98" in run("push", "out", "me/small", code=3).err
    with pytest.raises(hfquant.RequirementError, match="may be ruined"):
        hfquant.convert("them/model", "bad.yaml", "python", push="me/small")
    assert "may be ruined" in run("export", "out", "--to", "float", "-o", "float", code=3).err
    assert "bad misses cosine" in run("compare", *convert[1:], "-o", "all", code=3).err
    [synced] = run("sync", "models.yaml", "--json", code=3).json
    for kept in ("out", "python", "float", "all/bad", synced["folder"]):
        assert (tmp_path / kept / "model.safetensors").is_file()
    assert list(hub.repos) == ["them/model"]
    run(*convert, "-o", "accepted", "--no-benchmark", "--require", "cosine>=-0.99")
    run(*convert, "-o", "forced", "--push", "me/small", "--force")


def test_weights_that_changed_after_they_were_measured_are_not_pushed(hub, folder, source, copy_of, run):
    changed = copy_of(folder)
    hfquant.quantize(tiny.build("bert", seed=1)).save_pretrained(changed)
    assert "--update-card" in run("push", changed, "me/small", code=2).err
    run("benchmark", changed, "--source", source("bert"), "--update-card")
    run("push", changed, "me/small", code=3)


def test_models_saved_from_python_can_be_pushed(hub, folder, run, python, tmp_path):
    python("import hfquant, sys; hfquant.from_pretrained(sys.argv[1]).push_to_hub('me/direct')", folder)
    model = hfquant.from_pretrained(folder)
    model.save_pretrained(tmp_path / "saved")
    run("push", "saved", "me/saved")
    for repo in ("me/direct", "me/saved"):
        assert json.loads(hub.repos[repo].files()["config.json"])["quantization_config"]["format_version"] == 1
        assert torch.equal(tiny.output(hfquant.from_pretrained(repo)), tiny.output(model))
