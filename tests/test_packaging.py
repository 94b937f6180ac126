"""Installed copies work away from the checkout: recipes, template, texts and kernels included."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_main_job(way, source, python, tmp_path):
    if way == "wheel":  # built from the sdist, as a release's is
        checkout = shutil.copytree(
            ROOT,
            tmp_path / "checkout",
            ignore=shutil.ignore_patterns(".*", "*.so", "*.dll", "*.egg-info", "out", "tests", "build"),
        )
        (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -Og\n')  # optimizing would take minutes
        compiler.chmod(0o755)
        subprocess.run(
            [sys.executable, "-m", "build", "--no-isolation", checkout, "-o", tmp_path / "dist"],
            env=os.environ | ({} if sys.platform == "win32" else {"CC": str(compiler)}),
            check=True,
            capture_output=True,
        )
    package = next((tmp_path / "dist").glob("*.whl")) if way == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", package], check=True
    )
    script = """import hfquant.cli, hfquant.report.machine_load, pathlib, sys
hfquant.report.machine_load.TOLERATED = float("inf")  # as in conftest.py
assert "site" in pathlib.Path(hfquant.__file__).parts
hfquant.cli.main(["convert", sys.argv[1], "-o", "out", "--json"])"""
    assert json.loads(python(script, source("bert"), PYTHONPATH=str(tmp_path / "site")))["figures"]["cosine"] > 0.99
    card = (tmp_path / "out" / "README.md").read_text()
    assert "kernel `" in card and "kernel `torch`" not in card
    script = "import hfquant; print(hfquant.explain(hfquant.from_pretrained('out')))"
    assert "runs in the engine" in python(script, PYTHONPATH=str(tmp_path / "site"))
