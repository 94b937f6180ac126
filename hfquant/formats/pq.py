"""Product quantization: each row is cut into blocks, and each is stored as an index into the matrix's codebook."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot, ceil_div, split_columns
from hfquant.formats.bits import unpack_bits
from hfquant.formats.rotated import GROUP, LEVEL_LIMIT, RotatedFormat
from hfquant.formats.strips import separate

Block = Annotated[int, Field(ge=1, le=64)]
Centroids = Annotated[int, Field(ge=2, le=65536)]
Outliers = Annotated[int, Field(ge=0, le=64)]


@dataclass(frozen=True)
class ProductCodes(Format):
    """The base of the PQ formats. If `block` does not divide a row, the row's last centroid is cut short."""

    block: Block = 4
    centroids: Centroids = 256

    @property
    def bits(self) -> int:
        return (self.centroids - 1).bit_length()

    @property
    def label(self) -> str:
        return f"{self.name} {self.bits / self.block:.3g}-bit"

    def code_slots(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Slot]:
        row_bytes = ceil_div(ceil_div(columns, self.block) * self.bits, 8)
        return {
            "codes": Slot((rows, row_bytes), torch.uint8, per_row=True),
            "codebook": Slot((self.centroids, self.block), dtype),
        }

    def indices(self, parts: Parts, columns: int) -> Tensor:
        """Returns each block's index in the codebook, as [rows, blocks]."""
        return unpack_bits(parts["codes"], self.bits, ceil_div(columns, self.block))

    def all_centroids(self, codebook: Tensor) -> Tensor:
        """Returns the centroid that each index names, as [centroids, block]."""
        return codebook

    def split(self, rows: Tensor) -> Tensor:
        """Cuts [rows, columns] into [rows, blocks, block], with zeros for padding."""
        return split_columns(rows, self.block)

    def join(self, blocks: Tensor, columns: int) -> Tensor:
        """Undoes `split`."""
        return blocks.flatten(1)[:, :columns]

    def chosen_centroids(self, parts: Parts, columns: int) -> Tensor:
        centroids = self.all_centroids(parts["codebook"])
        return self.join(torch.nn.functional.embedding(self.indices(parts, columns), centroids), columns)

    def fault(self, parts: Parts, columns: int) -> str | None:
        if self.indices(parts, columns).max() >= self.centroids:
            return f"a code is beyond its {self.centroids} centroids"
        return None


@dataclass(frozen=True)
class PlainPq(ProductCodes):
    """PQ with float centroids of the raw weights, and no rotation or scales."""

    name: Literal["pq-plain"] = "pq-plain"

    proportional_parts: ClassVar = ("codebook",)

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        return self.code_slots(rows, columns, torch.float32)

    def decode(self, parts: Parts, columns: int) -> Tensor:
        return self.chosen_centroids(parts, columns).float()


@dataclass(frozen=True)
class RotatedPq(ProductCodes, RotatedFormat):
    """PQ with integer centroids in the rotated basis, and sparse float corrections that restore each row's outliers."""

    outliers: Outliers = 1

    def packing(self, rows: int, columns: int) -> dict[str, Slot]:
        slots = self.code_slots(rows, columns, torch.int8)
        if self.outliers:
            slots["outlier_columns"] = Slot((rows, self.outliers), torch.int32, per_row=True)
            slots["outlier_values"] = Slot((rows, self.outliers), torch.float32, per_row=True)
        return slots

    def integers(self, parts: Parts, columns: int) -> Tensor:
        return self.chosen_centroids(parts, columns)

    def decode(self, parts: Parts, columns: int) -> Tensor:
        weight = super().decode(parts, columns)
        if self.outliers:
            weight = weight.scatter_add(1, parts["outlier_columns"].long(), parts["outlier_values"].float())
        return weight

    def fault(self, parts: Parts, columns: int) -> str | None:
        if self.all_centroids(parts["codebook"].int()).abs().max() > LEVEL_LIMIT:
            return f"a centroid is beyond ±{LEVEL_LIMIT}"
        if self.outliers and not 0 <= parts["outlier_columns"].min() <= parts["outlier_columns"].max() < columns:
            return "an outlier lies outside its row"
        return super().fault(parts, columns)


@dataclass(frozen=True)
class Pq(RotatedPq):
    """Rotated PQ whose centroids are all free."""

    name: Literal["pq"] = "pq"


@dataclass(frozen=True)
class AdditivePq(RotatedPq):
    """Rotated PQ whose 256 centroids come from two codebooks of 16, which fit a CPU's byte shuffles.

    A centroid is the sum of an entry of each, as in additive quantization (Babenko and Lempitsky, 2014). Bits 0 to 3 of
    a code index the first, and bits 2 to 5 the second. Since the two share bits, the 64 sums fall in four patches, each
    with its own spacing. Bit 7 mirrors the first half of the block about -1/2, and bit 6 the second half.
    """

    name: Literal["pq-additive"] = "pq-additive"
    block: Literal[2, 4] = 4
    centroids: Literal[256] = 256

    strip: ClassVar[int] = 16

    def code_slots(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Slot]:
        return {
            "codes": Slot((rows, ceil_div(columns, GROUP) * GROUP // self.block), torch.uint8, per_row=True),
            "codebook": Slot((self.block, 2, 16), dtype),
        }

    def indices(self, parts: Parts, columns: int) -> Tensor:
        return separate(parts["codes"], self.strip).int()

    def all_centroids(self, codebook: Tensor) -> Tensor:
        codes = torch.arange(64, device=codebook.device)
        sums = (codebook[:, 0, codes & 15] + codebook[:, 1, codes >> 2]).T
        first, second = ((half, -1 - half) for half in sums.chunk(2, 1))
        return torch.cat([torch.cat([one, other], 1) for one in first for other in second])

    def split(self, rows: Tensor) -> Tensor:
        """A block is evenly spaced columns of one run, so that a kernel finds them in the trellis format's order."""
        pairs = split_columns(rows, GROUP).unflatten(2, (2, self.block, -1, 2))  # [rows, group, run, field, word, 2]
        return pairs.permute(0, 1, 4, 2, 5, 3).flatten(1, 4)

    def join(self, blocks: Tensor, columns: int) -> Tensor:
        pairs = blocks.unflatten(1, (-1, GROUP // 4 // self.block, 2, 2))  # [rows, group, word, run, 2, field]
        return pairs.permute(0, 1, 3, 5, 2, 4).flatten(1)[:, :columns]
