"""Quantizes embedding vectors to int8 or to bits, with fixed ranges, so that a code never depends on its batch."""

from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import ArrayLike

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import read_json
from hfquant.errors import InputError, suggest

PRECISIONS = ("float32", "int8", "uint8", "binary", "ubinary")
SIGNED = ("int8", "binary")  # a signed code is the unsigned one minus 128
# For the ranges of vectors that are normalised after truncation:
DEVIATIONS = 3  # how many standard deviations a range is taken to reach on each side of its middle
LENGTH_SPREAD = 1.25  # how many times longer or shorter than the usual one a truncated vector may be
Array = TypeVar("Array", np.ndarray, torch.Tensor)


class EmbeddingCodec:
    """Converts a model's output vectors to and from int8 or binary codes, for a smaller vector index.

    Given the same ranges, the codes equal those of sentence-transformers' `quantize_embeddings`.

    Codes are for storage. Decode them before a search, and keep the query float: each dimension has its own offset
    and step, so the dot product of two int8 codes does not rank as that of their vectors does.

    Args:
        ranges: Of shape [2, dimensions]: each dimension's low end, then its high end. Kept as `self.ranges`.

    Raises:
        InputError: The ranges have another shape, are not finite, or have a low end above its high end.
    """

    def __init__(self, ranges: ArrayLike | torch.Tensor) -> None:
        self.ranges = _as_numpy(ranges).astype(np.float32)
        if self.ranges.ndim != 2 or len(self.ranges) != 2:
            raise InputError(f"Ranges must be of shape [2, dimensions], and these are {list(self.ranges.shape)}.")
        if not np.isfinite(self.ranges).all() or (self.ranges[0] > self.ranges[1]).any():
            raise InputError("Ranges must be finite, with each low end before its high end.")

    @classmethod
    def from_pretrained(cls, id_or_folder: str | PathLike[str], **hub_arguments: Any) -> "EmbeddingCodec":
        """Reads the ranges that `convert` stored with an embedding model. Only config.json is downloaded.

        Args:
            id_or_folder: The checkpoint's Hub id or folder.
            **hub_arguments: Passed to `hf_hub_download`: `revision`, `token`, `cache_dir` and so on.

        Returns:
            The codec for that model's vectors.

        Raises:
            CheckpointError: This is not an hfquant checkpoint.
            InputError: The checkpoint has no embedding ranges.
        """
        path = Path(id_or_folder, "config.json")
        if not path.parent.is_dir():
            path = Path(str(hf_hub_download(str(id_or_folder), "config.json", **hub_arguments)))
        ranges = Manifest.parse(read_json(path).get("quantization_config")).embedding_ranges
        if ranges is None:
            raise InputError(f"{id_or_folder} has no embedding ranges. Convert an embedding model, with --calibration.")
        return cls(ranges)

    def truncated(self, dimensions: int, *, normalized: bool) -> "EmbeddingCodec":
        """The codec for the first `dimensions` values of each vector, as a Matryoshka model's are used.

        `encode` and `decode` take truncated vectors without this, unless they were normalised after the cut, or are
        stored as bits and `dimensions` is not a multiple of 8.

        Args:
            dimensions: How many are kept.
            normalized: Whether the vectors are scaled to length 1 after the cut. The ranges are then scaled to match,
                by an estimate of a truncated vector's length, and widened since that length varies.

        Returns:
            A codec to both encode and decode with.

        Raises:
            InputError: `dimensions` is not a whole number from 1 to the model's own.
        """
        if not isinstance(dimensions, Integral) or not 1 <= dimensions <= self.ranges.shape[1]:
            raise InputError(f"This model's vectors keep 1 to {self.ranges.shape[1]} dimensions, not {dimensions!r}.")
        ranges = self.ranges[:, :dimensions]
        if not normalized:
            return EmbeddingCodec(ranges)
        length = np.linalg.norm([ranges.mean(0), (ranges[1] - ranges[0]) / (2 * DEVIATIONS)]) or 1
        ends = np.concatenate([ranges / LENGTH_SPREAD, ranges * LENGTH_SPREAD]) / length
        return EmbeddingCodec([ends.min(0), ends.max(0)])

    def encode(self, vectors: Array, precision: str) -> Array:
        """Quantizes vectors. A value outside its dimension's range gets the nearest code.

        Args:
            vectors: A NumPy array or a tensor, of shape [..., dimensions]. They may be truncated to their first
                dimensions, as `truncate_dim` leaves them.
            precision: `"int8"` or `"uint8"` for a byte per dimension, `"binary"` or `"ubinary"` for its sign as one
                bit, or `"float32"` for no quantization.

        Returns:
            The codes, as an array or a tensor like `vectors`. Bits are packed into int8 (`binary`) or uint8
                (`ubinary`), so their last axis is ceil(dimensions / 8) long.

        Raises:
            InputError: The precision is unknown, the last axis is too long, or a value to quantize is NaN. Or the
                vectors were normalised after truncation, so that only the ranges of `truncated` fit them.
        """
        values = _as_numpy(vectors).astype(np.float32)
        self._check(values, precision, self.ranges.shape[1])
        if precision == "float32":
            return _like(values, vectors)
        if np.isnan(values).any():
            raise InputError("These vectors hold NaN, which has no code.")
        if precision.endswith("binary"):
            codes = np.packbits(values > 0, axis=-1)
        else:
            self._refuse_renormalized(values)
            low, _, steps = self._grid(values.shape[-1])
            with np.errstate(over="ignore"):
                codes = np.floor((values - low) / steps).clip(0, 255).astype(np.uint8)
        return _like((codes ^ 128).view(np.int8) if precision in SIGNED else codes, vectors)

    def decode(self, codes: Array, precision: str) -> Array:
        """Turns codes back into approximate vectors, which is what a search compares a query with.

        Args:
            codes: What `encode` returned.
            precision: The precision that they were encoded with.

        Returns:
            float32 values of shape [..., dimensions], as an array or a tensor like `codes`. A byte becomes the middle
                of its interval, and a bit becomes ±1. The bits of a truncated vector give 8 dimensions a byte.

        Raises:
            InputError: The precision is unknown, or the codes' dtype, values or last axis do not match it.
        """
        values, width = _as_numpy(codes), self.ranges.shape[1]
        self._check(values, precision, -(-width // 8) if precision.endswith("binary") else width)
        if precision == "float32":
            return _like(values.astype(np.float32), codes)
        if not precision.endswith("binary") and 1 < values.shape[-1] == -(-width // 8):
            raise InputError(
                f"These codes are as long as this model's binary ones. If they are {precision} codes of truncated "
                f"vectors, decode with codec.truncated({values.shape[-1]}, normalized=False)."
            )
        unsigned = values.astype(np.int64) + 128 * (precision in SIGNED) if values.dtype.kind in "iu" else None
        if unsigned is None or values.dtype == ("uint8" if precision in SIGNED else "int8") or (unsigned >> 8).any():
            raise InputError(
                f"These {values.dtype} values are not {precision} codes. Name the precision that made them."
            )
        if precision.endswith("binary"):
            bits = np.unpackbits(unsigned.astype(np.uint8), axis=-1, count=min(width, 8 * values.shape[-1]))
            return _like(bits.astype(np.float32) * 2 - 1, codes)
        low, high, steps = self._grid(values.shape[-1])
        return _like(np.minimum(low + (unsigned.astype(np.float32) + 0.5) * steps, high), codes)

    def _grid(self, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the low ends, high ends and steps of the first `width` dimensions."""
        low, high = self.ranges[:, :width]
        steps = (high - low) / 255
        return low, high, np.where(steps == 0, np.float32(1), steps)

    def _refuse_renormalized(self, values: np.ndarray) -> None:
        """Raises for vectors that were normalised after truncation: those of length 1 with a tenth or more cut off."""
        width = values.shape[-1]
        if not values.size or width > 0.9 * self.ranges.shape[1]:
            return
        if (abs(np.linalg.norm(values.astype(np.float64), axis=-1) - 1) < 0.005).all():
            raise InputError(
                "These vectors have length 1, so they were normalised after truncation, and the ranges would clip "
                f"them. Encode and decode with codec.truncated({width}, normalized=True)."
            )

    @staticmethod
    def _check(values: np.ndarray, precision: str, width: int) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"Unknown precision {precision!r}. {suggest(str(precision), PRECISIONS)}")
        if not values.ndim or not 0 < values.shape[-1] <= width:
            raise InputError(
                f"The last axis must be {width} long for this model, or less if truncated, and the shape is "
                f"{list(values.shape)}."
            )


def fit_ranges(vectors: torch.Tensor, percentile: float) -> tuple[list[float], list[float]]:
    """Returns each dimension's low and high percentile, as the shortest decimals that give back the same float32."""
    low, high = np.percentile(_as_numpy(vectors), [100 - percentile, percentile], axis=0).astype(np.float32)
    return [float(str(value)) for value in low], [float(str(value)) for value in high]


def _as_numpy(values: ArrayLike | torch.Tensor) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def _like(values: np.ndarray, given: Any) -> Any:
    return torch.from_numpy(values).to(given.device) if isinstance(given, torch.Tensor) else values
