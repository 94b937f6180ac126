"""Product quantization: each row is cut into blocks, and each is stored as an index into the matrix's codebook."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot, ceil_div
from hfquant.formats.bits import unpack_bits
from hfquant.formats.rotated import LEVEL_LIMIT, RotatedFormat

Block = Annotated[int, Field(ge=1, le=64)]
Centroids = Annotated[int, Field(ge=2, le=65536)]
Outliers = Annotated[int, Field(ge=0, le=64)]


@dataclass(frozen=True)
class ProductCodes(Format):
    """The base of both PQ formats. If `block` does not divide a row, the row's last centroid is cut short."""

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

    def chosen_centroids(self, parts: Parts, columns: int) -> Tensor:
        blocks = torch.nn.functional.embedding(self.indices(parts, columns), parts["codebook"])
        return blocks.flatten(1)[:, :columns]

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
class Pq(ProductCodes, RotatedFormat):
    """PQ with integer centroids in the rotated basis, and sparse float corrections that restore each row's outliers."""

    name: Literal["pq"] = "pq"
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
        if parts["codebook"].int().abs().max() > LEVEL_LIMIT:
            return f"a centroid is beyond ±{LEVEL_LIMIT}"
        if self.outliers and not 0 <= parts["outlier_columns"].min() <= parts["outlier_columns"].max() < columns:
            return "an outlier lies outside its row"
        return super().fault(parts, columns)
