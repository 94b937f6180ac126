"""The method for GGUF's types."""

import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.formats import Format, Matrix
from hfquant.formats.blocks import BlockFormat
from hfquant.formats.ggml import GGML_FORMATS, Reordered
from hfquant.layers.find import Use, Weight
from hfquant.layers.geometry import Geometry
from hfquant.methods.base import Job
from hfquant.methods.blocks import BlockMethod


class RoundGgml(BlockMethod):
    type: str
    column_order: tuple[int, ...] | None = None  # if the file's is not the model's

    def grid(self) -> BlockFormat:
        return GGML_FORMATS[self.type]

    def format(self) -> Format:
        return Reordered(self.type, self.grid(), self.column_order) if self.column_order else self.grid()

    def order_of_columns(self) -> list[int] | slice:
        return list(self.column_order) if self.column_order else slice(None)


def round_matrix(type: str, rows: Tensor, hessian: Tensor | None = None) -> Matrix:
    """Quantizes a bare matrix, which is no module's weight, to the GGUF type `type`."""
    weight = Weight((Use("", torch.nn.Module(), "matrix", "linear"),), Geometry(tuple(rows.shape), "out_in"))
    job = Job(weight, RoundGgml(type=type), Stored.of(rows))
    return job.matrix(job.method.encode(job, hessian))
