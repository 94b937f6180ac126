"""Runs llama.cpp's programs on a GGUF file, on the CPU, and reads what they print."""

import itertools
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfquant.errors import HfquantError, InputError
from hfquant.targets.gguf.file.reader import read_gguf
from hfquant.targets.gguf.file.shards import shards_of

PERPLEXITY, SERVER, BENCH, TOKENIZE = "llama-perplexity", "llama-server", "llama-bench", "llama-tokenize"
FEWEST_SCORED_TOKENS = 100  # llama-perplexity prints no statistics for fewer
LOG_PROBABILITY_RANGE = 16.0  # below the top token's, in the base file; llama-perplexity ignores rarer tokens
BASE_SECONDS, SECONDS_PER_GB = 600, 3600  # a program's time limit grows with the file
CPU_ONLY = ("-ngl", "0", "-dev", "none")
# The programs print from a logging thread, and exit without waiting for it. So the end of their output can be lost,
# and they are then run again.
ATTEMPTS = 5
SECONDS_OF_ATTEMPTS = 20  # on a busy machine a short run loses its end most of the time, so it is tried more often
CAUSE = re.compile(r"error|fail|assert|exceeds", re.IGNORECASE)  # in a line of the log


class Printed(NamedTuple):
    status: int
    out: str
    log: str


class Divergence(NamedTuple):
    kl: float
    agreement: float
    losses: list[float]  # each window's mean cross-entropy


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def version(program: str) -> str:
    printed = _start(program, ["--version"], Path(), BASE_SECONDS)
    found = re.search(r"(?m)^version: (.{1,60})", printed.out + printed.log)
    return found[1].strip() if found else "of an unknown version"


def uses_blas(program: str) -> bool:
    """Whether the program is built with BLAS.

    A build with BLAS multiplies 32 tokens or more in float, whatever `-dev` says, and so rounds no activations.
    """
    printed = _start(program, ["--list-devices"], Path(), BASE_SECONDS)
    return bool(re.search(r"(?m)^\s*BLAS:", printed.out + printed.log))


def scored_positions(width: int) -> slice:
    """The positions of a window whose predictions llama-perplexity scores: the second half, less the last."""
    return slice(width // 2, width - 1)


def write_base_header(file: BinaryIO, windows: Tensor, vocabulary: int) -> None:
    """Starts the file that `--kl-divergence-base` reads, with the token ids [windows, width]."""
    count, width = windows.shape
    file.write(b"_logits_" + np.array([width, vocabulary, count], np.int32).tobytes())
    file.write(windows.to(torch.int32).numpy().tobytes())


def write_base_rows(file: BinaryIO, logits: Tensor) -> None:
    """Adds logits [positions, vocabulary] to the base file.

    A row is a float32 step and a float32 floor, then for each token a uint16 count of steps from the floor to its log
    probability, padded to an even number of tokens.
    """
    log_probabilities = logits.float().log_softmax(-1)
    top = log_probabilities.amax(-1, keepdim=True)
    floor = log_probabilities.amin(-1, keepdim=True).maximum(top - LOG_PROBABILITY_RANGE)
    step = ((top - floor) / 65535).clamp(min=1e-30)
    counts = ((log_probabilities - floor) / step).round().clamp(0, 65535).numpy().astype(np.uint16)
    scales = torch.cat([step, floor], 1).numpy().view(np.uint16)
    file.write(np.concatenate([scales, np.pad(counts, ((0, 0), (0, counts.shape[1] % 2)))], 1).tobytes())


def divergence(model: Path, base: Path, width: int) -> Divergence:
    """How far the model's predictions are from those in the base file."""
    # The ids must run as they are. Otherwise the first is replaced by BOS, and a model that adds EOS is refused.
    as_given = ",".join(f"tokenizer.ggml.add_{token}_token=bool:false" for token in ("bos", "eos"))
    options = ["--kl-divergence-base", base.resolve(), "--kl-divergence", "--override-kv", as_given]
    windows = int(np.fromfile(base, np.int32, 1, offset=16)[0])  # the last number of the header
    deadline = time.monotonic() + SECONDS_OF_ATTEMPTS
    for attempt in itertools.count(1):
        printed = _run(PERPLEXITY, model, [*options, "-c", width, "-b", width])
        if mismatch := re.search(r"inconsistent vocabulary \((\d+) vs (\d+)\)", printed.log):
            raise HfquantError(f"{model.name} has {mismatch[2]} tokens, but its source predicts {mismatch[1]}.")
        labels = (r"Mean +KLD", r"Same top p", r"Mean PPL\(Q\)")
        found = [re.search(rf"{label} *: *(-?(?:[\d.]+|nan|inf))", printed.out + printed.log) for label in labels]
        so_far = re.findall(r"(?m)^ *\d+ +([\d.]+|-?nan|inf) +±", printed.out + printed.log)
        if all(found) and len(so_far) == windows:
            kl, percent, perplexity = (float(match[1]) for match in found if match)
            # A window's row has the perplexity of all the windows up to it. The summary has the last with more digits.
            totals = [count * math.log(float(one)) for count, one in enumerate([*so_far[:-1], perplexity], 1)]
            losses = [after - before for before, after in pairwise([0.0, *totals])]
            return Divergence(max(kl, 0.0), percent / 100, losses)  # the base file's rounding can take 0 below
        if attempt >= ATTEMPTS and time.monotonic() > deadline:
            break
    raise failure(PERPLEXITY, model, "printed no result", printed.log)


def token_ids(model: Path, text: str, scratch: Path) -> list[int]:
    """The text as llama.cpp tokenizes it, with no special tokens added."""
    (prompt := scratch.resolve() / "text.txt").write_bytes(text.encode())
    options = ["-m", model.resolve(), "-f", prompt, "--ids", "--no-bos", "--no-escape"]
    printed = _start(TOKENIZE, options, scratch, BASE_SECONDS)
    if printed.status or not (found := re.search(r"(?m)^\[[\d, ]*\]", printed.out)):
        raise failure(TOKENIZE, model, "printed no tokens", printed.log)
    return list(json.loads(found[0]))


def bench(model: Path, prompt: int, generated: int, embeds: bool) -> list[dict[str, Any]]:
    """llama-bench's records: one for processing a prompt, then one for generating, if `generated` is not 0."""
    options = ["-p", prompt, "-n", generated, "-embd", int(embeds), "-r", 5 if embeds else 1, "-o", "json"]
    printed = _run(BENCH, model, options)
    try:
        records = json.loads(printed.out)
    except ValueError:
        records = []
    if len(records) != 1 + bool(generated) or not all(record.get("avg_ns") for record in records):
        raise failure(BENCH, model, "printed no timings", printed.log)
    return list(records)


def time_limit(model: Path) -> float:
    return BASE_SECONDS + SECONDS_PER_GB * sum(shard.stat().st_size for shard in shards_of(model)) / 1e9


def model_options(model: Path) -> list[Any]:
    """The options of a program that is started in the model's folder."""
    return ["-m", f"./{model.name}", "-t", torch.get_num_threads(), *CPU_ONLY]


def command(program: str, arguments: list[Any]) -> list[str]:
    return [str(Path(shutil.which(program) or program).absolute()), *map(str, arguments)]


def environment() -> dict[str, str]:
    """LLAMA_ variables set options, such as the pooling or the cache's type, which would change what is measured."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}


def _run(program: str, model: Path, options: list[Any]) -> Printed:
    """Runs a program on a model, from the model's folder, since llama-bench would split a path at any comma."""
    limit, arguments = time_limit(model), [*model_options(model), *options]
    for _ in range(ATTEMPTS):
        printed = _start(program, arguments, model.parent, limit)
        if not printed.status:
            return printed
        if printed.status < 0 or CAUSE.search(printed.log):  # or else the cause was lost with the end of the log
            break
    raise failure(program, model, f"exited with status {printed.status}", printed.log)


def _start(program: str, arguments: list[Any], folder: Path, limit: float) -> Printed:
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:  # a full pipe would hold the logger up
        try:
            done = subprocess.run(
                command(program, arguments),
                cwd=folder,
                env=environment(),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                timeout=limit,
            )
        except subprocess.TimeoutExpired:
            raise HfquantError(f"{program} did not finish in {limit:.0f} s. --no-benchmark does without it.") from None
        except OSError as error:
            raise HfquantError(f"{program} is on PATH, but cannot be run: {error.strerror}. Reinstall it.") from None
        out.seek(0)
        log.seek(0)
        return Printed(done.returncode, out.read().decode(errors="replace"), log.read().decode(errors="replace"))


def failure(program: str, model: Path, what: str, printed: str) -> HfquantError:
    lines = [line.strip() for line in printed.splitlines() if line.strip()]
    causes = [line for line in lines if CAUSE.search(line)]
    said = " / ".join(line[:200] for line in causes[:3] or lines[-3:]) or "nothing"
    message = f"llama.cpp cannot run {model.name}: {program} {what}. It said: {said}"
    try:  # the line that names a damaged file is the last, and so the likeliest to be lost
        for shard in shards_of(model):
            read_gguf(shard)
    except InputError as error:
        message += f"\n{error}"
    return HfquantError(message)
