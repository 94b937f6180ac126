"""trellis: trellis-coded quantization (Marcellin and Fischer, 1990) at 2 to 5 bits a weight, in the rotated basis.

A weight's code picks one of 2 ** bits levels, and a *parity* says whether that level is mirrored. So there are twice as
many values as the bits could name. The parity is not stored. It comes from the codes of neighbouring weights, through
Ungerboeck's convolutional code of 64 states, and the encoder searches for the sequence that fits best.

A byte holds a field of each of several weights, and the convolution is an exclusive or of whole bytes. So each field is
a *stream* of its own, and a kernel decodes them all with a few vector instructions and no sequential step. A stream
runs through byte 0 of each of the row's words, then through byte 1, and so on.
"""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Literal

import torch
from torch import Tensor

from hfquant.formats.base import Parts, Slot, ceil_div
from hfquant.formats.rotated import GROUP, LEVEL_LIMIT, RotatedFormat
from hfquant.formats.strips import WORD, separate

CODE_TAPS, PARITY_TAPS = (0, 1, 6), (2, 4)  # how many steps further on in the stream; past its end they are zeros
SNAPPED_PARTS = ("scale", "column_scale", "offset")  # methods round these to bfloat16


@dataclass(frozen=True)
class Trellis(RotatedFormat):
    """A row's codes are a bit plane of 2 or 4 bits a weight. At 3 or 5 bits, a plane of their lowest bits follows."""

    name: Literal["trellis"] = "trellis"
    bits: Literal[2, 3, 4, 5] = 3

    strip: ClassVar[int] = 16

    @property
    def label(self) -> str:
        return f"{self.name} {self.bits}-bit"

    @property
    def field_bits(self) -> int:
        """The bits that each weight has in a row's first bit plane: 2 or 4."""
        return self.bits - self.bits % 2

    def packing(self, rows: int, columns: int) -> dict[str, Slot]:
        row_bytes = ceil_div(columns, GROUP) * GROUP * self.bits // 8
        return {
            "codes": Slot((rows, row_bytes), torch.uint8, per_row=True),
            "levels": Slot((2**self.bits,), torch.int8),
        }

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        """Returns the layout with scales and offsets stored in bfloat16. In float32 they are 3% of a small model."""
        slots = super().layout(rows, columns)
        return slots | {name: slots[name]._replace(file_dtype=torch.bfloat16) for name in SNAPPED_PARTS}

    def integers(self, parts: Parts, columns: int) -> Tensor:
        rows = separate(parts["codes"], self.strip)
        plane, lowest_bits = rows.tensor_split([rows.shape[1] // self.bits * self.field_bits], 1)
        codes = _fields(_convolve(plane, CODE_TAPS), self.field_bits)
        parities = _fields(_convolve(plane, PARITY_TAPS), self.field_bits) >> self.field_bits - 1
        if self.bits % 2:
            codes = codes << 1 | _fields(lowest_bits, 1)
        return both_parities(parts["levels"])[(parities << self.bits | codes)[:, :columns].int()]

    def fault(self, parts: Parts, columns: int) -> str | None:
        if both_parities(parts["levels"].int()).abs().max() > LEVEL_LIMIT:
            return f"a level or its mirror image is beyond ±{LEVEL_LIMIT}"
        return None

    def streams(self, columns: int) -> Tensor:
        """Returns each stream's columns as [streams, steps], reversed so that each depends only on earlier ones."""
        by_field = _by_field(torch.arange(ceil_div(columns, GROUP) * GROUP)[None], self.field_bits)
        return torch.cat([_in_stream_order(field) for field in by_field]).flip(1)

    def pack(self, codes: Tensor) -> Tensor:
        """Packs uint8 codes of [rows, groups * 64] into rows of bytes, which are not yet interleaved."""
        convolved = _in_stream_order(_plane(codes >> self.bits % 2, self.field_bits))
        length, steps = convolved.shape[1], torch.nn.functional.pad(convolved, (0, max(CODE_TAPS))).T.contiguous()
        for step in reversed(range(length)):
            for tap in CODE_TAPS[1:]:
                steps[step] ^= steps[step + tap]
        plane = _in_word_order(steps[:length].T)
        return torch.cat([plane, _plane(codes & 1, 1)], 1) if self.bits % 2 else plane


def both_parities(levels: Tensor) -> Tensor:
    """Returns the levels, then their mirror images about -1/2, which a kernel gets by inverting their bits."""
    return torch.cat([levels, -1 - levels])


def _convolve(plane: Tensor, taps: tuple[int, ...]) -> Tensor:
    padded = torch.nn.functional.pad(_in_stream_order(plane), (0, max(taps)))
    return _in_word_order(reduce(torch.bitwise_xor, (padded[:, tap : tap + plane.shape[1]] for tap in taps)))


def _in_stream_order(plane: Tensor) -> Tensor:
    return plane.unflatten(1, (-1, WORD)).mT.flatten(1)


def _in_word_order(steps: Tensor) -> Tensor:
    return steps.unflatten(1, (WORD, -1)).mT.flatten(1)


def _by_field(values: Tensor, bits: int) -> list[Tensor]:
    """Splits values of [rows, groups * 64] into a tensor of [rows, groups * 8 * bits] for each bit field of a byte.

    A group's columns take their places two at a time from each run in turn: 0, 1, 32, 33, 2, 3, 34, 35 and so on. The
    first 8 * bits places are the lowest fields of the group's bytes, and the next as many are the fields above.
    """
    places = values.unflatten(1, (-1, 2, GROUP // 4, 2)).transpose(2, 3).flatten(2)
    return [field.flatten(1) for field in places.split(8 * bits, 2)]


def _plane(values: Tensor, bits: int) -> Tensor:
    """Packs values of `bits` bits each, [rows, groups * 64], into a bit plane of [rows, groups * 8 * bits] bytes."""
    return reduce(torch.bitwise_or, (field << bits * number for number, field in enumerate(_by_field(values, bits))))


def _fields(plane: Tensor, bits: int) -> Tensor:
    """Undoes `_plane`."""
    groups = plane.unflatten(1, (-1, 8 * bits))
    places = torch.cat([groups >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2)
    return places.unflatten(2, (-1, 2, 2)).transpose(2, 3).flatten(1)
