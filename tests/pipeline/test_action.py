"""The Action's own shell steps, run as a runner would run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import typer
import yaml
from loopback_hub import WRITE_TOKEN

from hfquant import cli
from hfquant.pipeline.fleet import read_fleet

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
SWITCHES = {name for name, settings in ACTION["inputs"].items() if settings["default"] in ("true", "false")} | {
    "private"
}


def test_the_examples_use_only_what_exists():
    assert len(read_fleet(ROOT / "examples" / "models.yaml")) == 3
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])
    for path in (ROOT / "examples" / "workflows").iterdir():
        steps = [step for job in yaml.safe_load(path.read_text())["jobs"].values() for step in job["steps"]]
        assert all(step["with"].keys() <= ACTION["inputs"].keys() for step in steps if "hfquant" in step["uses"])


@pytest.fixture
def action(tmp_path):
    """Runs the shell steps. Python is a stand-in that takes notes, and so is hfquant unless `real`.

    As in a container, neither starts unless it is told where libpython is.
    """
    temporary = tmp_path / "runner temp"
    programs, notes = temporary / "hfquant-venv" / "bin", temporary / "notes"
    programs.mkdir(parents=True)
    finds_library = f'case "$LD_LIBRARY_PATH" in "{programs.parent}/lib"*) ;; *) exit 127 ;; esac'
    scripts = {
        "python": f'printf "%s\\n" "$@" >> "{notes}"',
        "hfquant": f'[ "$REAL" ] && exec "{sys.executable}" -m hfquant "$@"\n'
        f'printf "%s\\n" "$@"; env | grep "^HF" >> "{notes}"',
    }
    for name, line in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{finds_library}\n{line}\n")
        (programs / name).chmod(0o755)

    def run(inputs, real=False, checkout=ROOT):
        values = {f"inputs.{name}": inputs.get(name, given["default"]) for name, given in ACTION["inputs"].items()}
        values |= {"steps.python.outputs.python-path": programs / "python"}
        values |= {"github.action_repository": "them/wrapper", "github.action_ref": "v9"}
        files = {"GITHUB_OUTPUT": temporary / "output", "GITHUB_STEP_SUMMARY": temporary / "summary"}
        runner = files | {"RUNNER_TEMP": temporary, "GITHUB_ACTION_PATH": checkout, "REAL": "1" if real else ""}
        runner |= {"HF_TOKEN": "", "HFQUANT_INSTALL": "", "GITHUB_SERVER_URL": "https://github.com"}
        notes.write_text("")
        steps = {}
        for step in (step for step in ACTION["runs"]["steps"] if "run" in step):
            for path in files.values():
                path.write_text("")
            own = {name: values[re.fullmatch(r"\$\{\{ (.+) }}", value)[1]] for name, value in step["env"].items()}
            command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
            done = subprocess.run(command, cwd=tmp_path, env=os.environ | runner | own, capture_output=True, text=True)
            written, done.summary = (path.read_text() for path in files.values())
            assert WRITE_TOKEN not in done.stdout + done.stderr + written + done.summary
            assert step["id"] == "run" or done.returncode == 0, done.stderr
            done.outputs = dict(line.split("=", 1) for line in written.splitlines())
            values |= {f"steps.{step['id']}.outputs.{name}": value for name, value in done.outputs.items()}
            steps[step["id"]] = done
        return SimpleNamespace(**steps, notes=notes.read_text(), downloads=temporary / "hfquant-downloads")

    return run


@pytest.mark.parametrize(
    ("mode", "refused"),
    [
        ({"source": "them/a"}, "plan only force"),
        (
            {"fleet": "models.yaml"},
            "source to recipe gguf-base revision output push tag trust-remote-code "
            "calibration effort eval-data column label-column encoding",
        ),
    ],
)
def test_every_input_applies_or_is_refused(action, mode, refused):
    commands = typer.main.get_command(cli.app).commands
    for name in ACTION["inputs"].keys() - {"fleet", *mode}:
        job = action(mode | {name: "true" if name in SWITCHES else "given-value"})
        if name in refused.split():
            assert (job.run.returncode, job.run.stdout) == (2, "") and f"the input {name} " in job.run.stderr
            continue
        assert job.run.returncode == 0, job.run.stderr
        command, *flags, _, operand = job.run.stdout.splitlines()
        known = {flag for option in commands[command].params for flag in option.opts}
        assert {flag.partition("=")[0] for flag in flags} <= known and [operand] == list(mode.values())
        if name == "cache":
            assert any("inputs.cache == 'true'" in step.get("if", "") for step in ACTION["runs"]["steps"])
        elif name in ("token", "trusted-repo", "source-token", "extras"):
            assert "given-value" in job.notes and "given-value" not in job.run.stdout
        else:
            switch = "--no-push" if name == "measure-only" else f"--{name}"
            assert (switch if name in SWITCHES else f"--{name}=given-value") in flags
    for name in SWITCHES:
        assert f"{name} must be true or false" in action(mode | {name: "yes; touch made"}).run.stderr
    assert "--public" in action(mode | {"private": "false"}).run.stdout
    assert action(mode | {"token": "a", "trusted-repo": "me/a"}).run.returncode == 2


def test_a_targets_packages_are_installed_wherever_it_is_named(action, tmp_path):
    (tmp_path / "models.yaml").write_text("- {source: them/a, destination: me/a, to: gguf}")
    for inputs in ({"source": "them/a", "to": "GGUF"}, {"fleet": "models.yaml"}):
        assert f"{ROOT}[data,peft,gguf]" in action(inputs).notes.splitlines()
    assert f"{ROOT}[gguf]" in action({"to": "gguf", "extras": ""}).notes.splitlines()
    assert f"{ROOT}[data,peft,onnx]" in action({"to": "onnx"}).notes.splitlines()
    assert f"{ROOT}[data,peft]" in action({"to": "mlx"}).notes.splitlines()  # which needs none


def test_the_install_line_names_the_actions_own_checkout(action):
    job = action({"source": "them/a"}, checkout="/work/_actions/me/hfquant/release/v1")
    assert 'HFQUANT_INSTALL=pip install "hfquant @ git+https://github.com/me/hfquant@release/v1"' in job.notes


def test_the_cache_key_changes_with_the_weights_alone_and_fits_one_model(action):
    asked = [{"source": "them/a"}, {"source": "them/a-large"}, {"source": "them/a", "revision": "v1"}]
    asked += [{"fleet": name, "only": "me/a,b"} for name in ("one.yaml", "two.yaml")]
    prefixes = [action(inputs).models.outputs["prefix"] for inputs in asked]
    assert all(sum(other.startswith(prefix) for other in prefixes) == 1 and "," not in prefix for prefix in prefixes)
    downloads = action(asked[0]).downloads

    def key_after(commit, name, blob):
        (snapshot := downloads / "models--them--a" / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
        return action(asked[0]).weights.outputs.get("key")

    assert key_after("first", "config.json", "c") is None
    assert (key := key_after("first", "model.safetensors", "w")).startswith(prefixes[0])
    assert key_after("second", "README.md", "r") == key_after("second", "model.safetensors", "w") == key
    assert key_after("third", "model.safetensors", "retrained") != key


def test_the_action_converts_and_pushes_with_awkward_inputs(hub, action, source, copy_of, tmp_path):
    name = '-a "model" $(touch made) `touch made`; it\'s *'
    copy_of(source("bert"), name)
    inputs = {"source": name, "push": "me/small", "token": WRITE_TOKEN, "private": "true", "tag": "v1"}
    job = action(inputs | {"install-line": name, "require": "cosine >= 0.9\r\n\n  megabytes<5\n"}, real=True)
    assert job.run.returncode == 0, job.run.stderr
    assert f"{ROOT}[data,peft]" in job.notes.splitlines()
    repo, outputs = hub.repos["me/small"], job.run.outputs
    assert (outputs["repo"], outputs["commit"], repo.private) == ("me/small", repo.refs["v1"], True)
    assert json.loads(outputs["figures"])["cosine"] > 0.9
    assert "| Weight files |" in job.run.summary and "Meets `megabytes<5" in job.run.summary
    assert tiny.contents(Path(outputs["folder"]))["model.safetensors"] == repo.files()["model.safetensors"]
    assert name.encode() in repo.files()["README.md"] and not (tmp_path / "made").exists()


def test_the_action_plans_a_fleet_and_measures_without_pushing(hub, source, action, tmp_path):
    hub.add("them/a", source("bert"))
    (tmp_path / "models.yaml").write_text(
        "- {source: them/a, destination: 'me/{recipe}', recipes: [int8-dynamic, int4]}"
    )
    outputs = action({"fleet": "models.yaml", "plan": "true"}, real=True).run.outputs
    assert outputs["stale"] == "true"
    only = json.loads(outputs["matrix"])["include"][0]["destination"]
    job = action({"fleet": "models.yaml", "only": only, "measure-only": "true"}, real=True)
    assert job.run.returncode == 0, job.run.stderr
    assert "### a, int8-dynamic" in job.run.summary and list(hub.repos) == ["them/a"]
    assert job.weights.outputs["key"].startswith(job.models.outputs["prefix"])
