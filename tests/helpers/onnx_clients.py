"""Installs the real clients of an ONNX repo. An install that fails is a failure of the test that needed it.

The clients go under HFQUANT_TEST_CLIENTS, which keeps them between runs, or else in a temporary folder.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def printed(*command, folder=None):
    """Runs a command, which must succeed, and returns what it printed."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def _clients(tmp_path_factory):
    return Path(os.environ.get("HFQUANT_TEST_CLIENTS") or tmp_path_factory.getbasetemp() / "clients").resolve()


def transformers_js(tmp_path_factory):
    """Returns a folder whose node_modules has transformers.js."""
    if not (npm := shutil.which("npm")):
        pytest.skip("needs Node.js")
    (folder := _clients(tmp_path_factory) / "js").mkdir(parents=True, exist_ok=True)
    # The install scripts would fetch CUDA libraries.
    printed(npm, "install", "--prefix", folder, "--ignore-scripts", "@huggingface/transformers")
    return folder


def python_with(tmp_path_factory, name, requirements):
    """Returns the interpreter of a virtual environment that has the requirements, and no hfquant."""
    folder = _clients(tmp_path_factory) / name
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not folder.exists():
        printed(sys.executable, "-m", "venv", folder)
    printed(python, "-m", "pip", "install", *requirements)
    return python
