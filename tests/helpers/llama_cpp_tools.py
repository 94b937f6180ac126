"""Runs llama.cpp's own programs, found on PATH, as the reference for what a GGUF file means."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch


def program(name):
    if path := shutil.which(name):
        return path
    pytest.skip(f"needs {name}, from conda-forge")


def run(name, *arguments):
    command = [program(name), *map(str, arguments)]
    environment = os.environ | {"LLAMA_ARG_LOG_VERBOSITY": "4"}  # or later builds do not log what they load
    done = subprocess.run(command, capture_output=True, input=b"", timeout=300, env=environment)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done


def _tokenize(path, text, *options):
    with TemporaryDirectory() as scratch:
        (prompt := Path(scratch) / "prompt").write_bytes(text.encode())
        return run("llama-tokenize", "-m", path, "-f", prompt, "--no-escape", *options)


def tokens(path, text):
    """The ids of a text, with special tokens parsed and added."""
    return json.loads(_tokenize(path, text, "--ids", "--log-disable").stdout)


def pieces(path, text):
    """What llama.cpp prints for a text's tokens, one line each."""
    return _tokenize(path, text, "--log-disable").stdout.decode(errors="replace")


def loading_log(path):
    return _tokenize(path, "a").stderr.decode(errors="replace")


def _evaluate(path, text, context, *options):
    """The cache stays in float32, so that only the weights' type limits the precision."""
    with TemporaryDirectory() as scratch:
        sizes = ("-c", context, "-b", context, "-ub", context, "-t", 1, "--fit", "off", "--no-warmup")
        exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
        saving = ("--save-logits", "--logits-output-dir", scratch)
        run("llama-debug", "-m", path, "-p", text, "--no-escape", *sizes, *exact, *saving, *options)
        (ids,) = Path(scratch).glob("*-tokens.bin")
        values = np.fromfile(ids.with_name(ids.name.replace("-tokens.bin", ".bin")), np.float32)
        return np.fromfile(ids, np.int32).tolist(), torch.from_numpy(values)


def last_logits(path, text, context=256, lora=None):
    """The ids that llama.cpp read, and its logits after the last of them."""
    return _evaluate(path, text, context, *(("--lora", lora) if lora else ()))


def embedding(path, text, context=256):
    """The ids that llama.cpp read, and its vector, pooled as the file says and not normalized."""
    return _evaluate(path, text, context, "--embedding", "--embd-normalize", -1)
