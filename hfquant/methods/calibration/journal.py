"""Saves calibration's progress, so that the same command goes on after an interruption and gives the same bytes.

A *step* is one visit to a block. Each step's codes are saved, which is enough: a later run can take the batches through
the finished blocks again. The hidden states after a recent step are saved too, to spare it that.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hfquant.common.atomic import replacing
from hfquant.common.ranks import Ranks
from hfquant.data.samples import digest
from hfquant.errors import HfquantError
from hfquant.formats import Parts

SECONDS_BETWEEN_STATES, DAYS_KEPT = 30, 14
STATES, FINISHED = "states.safetensors", "finished.safetensors"


def progress_folder(name: str | Path) -> Path:
    """Returns where the conversions to one output folder, or one repo, save their progress. It may not exist yet."""
    return Path(constants.HF_ASSETS_CACHE).expanduser() / "hfquant" / "progress" / digest(os.fsencode(name))[:32]


@contextmanager
def removed_on_success(folder: Path) -> Iterator[None]:
    """Also removes the progress of other conversions that nobody has gone on with for DAYS_KEPT."""
    for other in folder.parent.glob("*"):
        with suppress(OSError):  # another process may be removing it
            touched = max(path.stat().st_mtime for path in (other, *other.glob("*/*")))
            if other != folder and touched < time.time() - DAYS_KEPT * 86400:
                shutil.rmtree(other)
    yield
    shutil.rmtree(folder, ignore_errors=True)


class Journal:
    """The saved steps of one calibration, in a folder whose name covers all that they depend on. None saves nothing."""

    def __init__(self, folder: Path | None, ranks: Ranks) -> None:
        self.folder, self.ranks = folder if ranks.is_first else None, ranks
        self.states_saved_at = time.monotonic()

    def parts(self, step: int) -> dict[str, Parts] | None:
        """Returns the parts of each weight that the step rounded, or None if the step was not finished."""
        tensors = self.ranks.from_first(self._read(f"{step}.safetensors"))
        if tensors is None:
            return None
        found: dict[str, Parts] = {}
        for key, tensor in tensors.items():
            weight, part, packing = key.rsplit("/", 2)
            found.setdefault(weight, {})[part] = _unpacked(tensor) if packing else tensor
        return found

    def save_parts(self, step: int, parts: dict[str, Parts]) -> None:
        if self.folder:
            named = ((f"{weight}/{part}/", x) for weight, own in parts.items() for part, x in own.items())
            tensors = dict((f"{key}nibbles", _packed(x)) if _has_nibbles(x) else (key, x) for key, x in named)
            self._write(f"{step}.safetensors", tensors)

    def states(self) -> dict[str, Tensor]:
        """Returns what `save_states` was last given, or nothing."""
        return self._read(STATES) or {}

    @property
    def wants_states(self) -> bool:
        """Ranks save none: each would have to trust its own, and together they are quick to run the blocks again."""
        is_due = time.monotonic() >= self.states_saved_at + SECONDS_BETWEEN_STATES
        return is_due and self.folder is not None and self.ranks.count == 1

    def save_states(self, states: dict[str, Tensor]) -> None:
        self._write(STATES, states)
        self.states_saved_at = time.monotonic()

    def finish(self, steps: int) -> None:
        if self.folder:
            self._write(FINISHED, {"steps": torch.tensor(steps)})
            (self.folder / STATES).unlink(missing_ok=True)

    def finished_steps(self) -> int | None:
        """Returns how many steps there are, if all of them were finished."""
        found = self.ranks.from_first(self._read(FINISHED))
        return int(found["steps"]) if found else None

    def _read(self, name: str) -> dict[str, Tensor] | None:
        try:
            return load_file(self.folder / name, backend="pread") if self.folder else None
        except (OSError, SafetensorError):
            return None

    def _write(self, name: str, tensors: dict[str, Tensor]) -> None:
        assert self.folder is not None
        with naming_a_full_disk(self.folder), replacing(self.folder / name) as partial:
            save_file({key: tensor.contiguous().cpu() for key, tensor in tensors.items()}, partial)


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise HfquantError(
            f"Calibration cannot write to {folder}: {error}. Free some space there, and run the same command to go on. "
            "Or set HF_ASSETS_CACHE to a folder on another disk, to start again there."
        ) from None


def _has_nibbles(x: Tensor) -> bool:
    """Whether a tensor takes a byte for each code of four bits or fewer, as those of ggml's types do."""
    return x.dtype is torch.uint8 and x.ndim == 2 and x.shape[1] % 2 == 0 and x.numel() > 0 and int(x.max()) < 16


def _packed(x: Tensor) -> Tensor:
    low, high = x.chunk(2, 1)
    return low | high << 4


def _unpacked(x: Tensor) -> Tensor:
    return torch.cat([x & 15, x >> 4], 1)
