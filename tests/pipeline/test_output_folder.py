"""Output appears whole or not at all, and replaces nothing but an earlier result."""

import errno
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny

from hfquant import InputError
from hfquant.common import atomic


@pytest.fixture
def earlier(converted, copy_of):
    return copy_of(converted("bert"), "out")


@pytest.mark.parametrize("can_exchange", [True, False])
def test_an_earlier_result_is_replaced_only_when_asked(source, earlier, run, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda a, b: False)
    assert "--overwrite" in run("convert", source("llama"), "-o", earlier, code=2).err
    run("convert", source("llama"), "-o", earlier, "--overwrite", "--no-benchmark")
    assert '"llama"' in (earlier / "config.json").read_text()
    assert [path.name for path in earlier.parent.iterdir()] == ["out"]


def test_overwrite_spares_the_source_and_other_files(source, earlier, copy_of, run, tmp_path):
    (earlier / "notes.txt").write_text("mine")
    own = copy_of(source("bert"), "own")
    before = tiny.contents(tmp_path)
    for model, output, message in (
        (own, earlier, "notes.txt"),
        (own, own, "holds the source"),
        (own, tmp_path, "holds the source"),
        (source("bert"), own, "no hfquant result"),
        (own, own / "config.json", "is a file"),
    ):
        assert message in run("convert", model, "-o", output, "--overwrite", code=2).err
    assert tiny.contents(tmp_path) == before


def test_overwrite_spares_a_file_that_a_person_edited(source, earlier, run):
    tiny.edit_json(earlier / "tokenizer_config.json", lambda config: config.update(chat_template="mine"))
    command = ("convert", source("bert"), "-o", earlier, "--overwrite", "--no-benchmark")
    assert "tokenizer_config.json" in run(*command, code=2).err
    (earlier / "tokenizer_config.json").rename("mine.json")
    run(*command)


@pytest.mark.parametrize(("failure", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 2)])
def test_an_interruption_leaves_the_earlier_result(source, earlier, run, monkeypatch, failure, code):
    def fail(*arguments):
        raise failure

    before = tiny.contents(earlier.parent)
    monkeypatch.setattr("hfquant.checkpoint.writer.ShardWriter.finish", fail)
    run("convert", source("llama"), "-o", earlier, "--overwrite", "--no-benchmark", code=code)
    assert tiny.contents(earlier.parent) == before


def test_a_second_run_is_refused_and_a_killed_one_leaves_no_harm(source, earlier, run):
    script = """import sys, hfquant.pipeline.build, hfquant.cli
hfquant.pipeline.build.write_card = lambda *arguments: (print("nearly done", file=sys.__stdout__, flush=True), input())
hfquant.cli.main()"""
    arguments = ["convert", str(source("llama")), "-o", str(earlier), "--overwrite", "--no-benchmark"]
    before = tiny.contents(earlier)
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        assert first.stdout.readline() == b"nearly done\n"
        assert "Another hfquant" in run(*arguments, code=2).err
        first.kill()
    assert tiny.contents(earlier) == before
    run(*arguments)
    assert [path.name for path in earlier.parent.iterdir()] == ["out"]


def test_too_little_disk_is_refused_before_the_download(hub, source, run, monkeypatch):
    hub.add("them/model", source("bert"))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=100_000))
    assert "Too little disk space" in run("convert", "them/model", code=2).err
    assert "model.safetensors" not in hub.downloads()


@pytest.mark.parametrize("mine", ["notes.txt", "__pycache__/notes.txt", ".git/HEAD"])
def test_no_folder_name_turns_the_guard_off(source, converted, copy_of, run, tmp_path, mine):
    folder = copy_of(converted("bert"), "__pycache__/out")
    (folder / mine).parent.mkdir(exist_ok=True)
    (folder / mine).write_text("mine")
    before = tiny.contents(tmp_path)
    assert mine in run("convert", source("bert"), "-o", folder, "--overwrite", code=2).err
    assert tiny.contents(tmp_path) == before


@pytest.mark.parametrize(("has_report", "mine"), [(False, "notes.txt"), (True, "mine.safetensors")])
def test_updating_the_card_claims_none_of_the_users_files(source, earlier, run, has_report, mine):
    if not has_report:
        (earlier / "hfquant_report.json").unlink()
        (earlier / "hfquant_recipe.yaml").unlink()
    (earlier / mine).write_text("mine")
    run("benchmark", earlier, "--source", source("bert"), "--update-card")
    assert mine in run("convert", source("bert"), "-o", earlier, "--overwrite", code=2).err


@pytest.mark.parametrize("lacking", [(), ("exchange", "links")])
def test_the_folder_stays_the_same_folder(source, earlier, run, monkeypatch, lacking):
    def no_links(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    if lacking:
        monkeypatch.setattr(atomic, "_exchange", lambda a, b: False)
        monkeypatch.setattr(os, "link", no_links)
    (earlier / "logs" / "today").mkdir(parents=True)
    (earlier / "config.json").chmod(0o600)
    earlier.chmod(0o2750)
    inode = earlier.stat().st_ino
    monkeypatch.chdir(earlier)
    run("convert", source("llama"), "-o", ".", "--overwrite", "--no-benchmark")
    assert (earlier.stat().st_ino, earlier.stat().st_mode & 0o7777) == (inode, 0o2750)
    assert (earlier / "config.json").stat().st_mode & 0o777 == 0o600 and (earlier / "logs" / "today").is_dir()
    assert (
        run("inspect", ".", "--verify", "--json").json["verified"] and "llama" in (earlier / "config.json").read_text()
    )
    assert list(earlier.parent.iterdir()) == [earlier]


def fill(output, text):
    with atomic.staged(output, lambda: None, lambda folder: None) as folder:
        for name in ("a", "b", text):
            (folder / name).write_text(text)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_step_leaves_one_whole_result(tmp_path, python, can_exchange):
    script = """import os, sys
from pathlib import Path
from hfquant.common import atomic
if sys.argv[1] == "False":
    atomic._exchange = lambda a, b: False
for step in range(40):
    if os.fork():
        os.wait()
        continue
    with atomic.staged(Path(f"out{step}"), lambda: None, lambda folder: None) as folder:
        for name in ("a", "b", "new"):
            (folder / name).write_text("new")
        left = iter(range(step))
        changes = ("os.rename", "os.link", "os.remove", "os.rmdir")
        sys.addaudithook(lambda event, _: event in changes and next(left, None) is None and os._exit(9))
    os._exit(0)"""

    def refuse():
        raise InputError("only recover")

    outputs = [tmp_path / f"out{step}" for step in range(40)]
    for output in outputs:
        fill(output, "old")
    python(script, can_exchange)
    whole = [dict.fromkeys(("a", "b", text), text.encode()) for text in ("old", "new")]
    assert all(tiny.contents(output) in whole or not (can_exchange or output.exists()) for output in outputs)
    for output in outputs:
        with pytest.raises(InputError), atomic.staged(output, refuse, lambda folder: None):
            pass
        assert tiny.contents(output) in whole
    assert tiny.contents(outputs[-1]) == whole[1] and sorted(tmp_path.iterdir()) == sorted(outputs)


def test_a_symlinked_folder_or_file_stays_a_link(tmp_path):
    fill(tmp_path / "real", "old")
    (tmp_path / "folder").symlink_to("real")
    fill(tmp_path / "folder", "new")
    assert (tmp_path / "folder").is_symlink() and sorted(tiny.contents(tmp_path / "real")) == ["a", "b", "new"]

    target = tmp_path / "real" / "a"
    target.chmod(0o600)
    (tmp_path / "file").symlink_to(target)
    with atomic.replacing(tmp_path / "file") as partial:
        partial.write_text("newer")
    assert (tmp_path / "file").is_symlink() and (target.read_text(), target.stat().st_mode & 0o777) == ("newer", 0o600)


def test_updating_a_card_in_the_hubs_cache_leaves_the_blobs(source, earlier, run, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for blob in earlier.iterdir():
        (tmp_path / "snapshot" / blob.name).symlink_to(blob)
    before = tiny.contents(earlier)
    run("benchmark", "snapshot", "--source", source("bert"), "--update-card")
    assert tiny.contents(earlier) == before and "Latency" in (tmp_path / "snapshot" / "README.md").read_text()


def test_windows_writes_a_folder_and_refuses_the_current_one(tmp_path, monkeypatch):
    def unsupported(path):
        raise NotImplementedError("Path.is_mount() is unsupported on this system")

    monkeypatch.setattr("pathlib.Path.is_mount", unsupported)
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
    for text in ("old", "new"):
        fill(tmp_path / "out", text)
    monkeypatch.chdir(tmp_path / "out")
    with pytest.raises(InputError, match="current folder"):
        fill(tmp_path / "out", "newer")
    assert sorted(tiny.contents(tmp_path)) == ["out/a", "out/b", "out/new"]
