"""A quantized weight that trains: its codes stay fixed, and its centroids and scales move."""

import torch
from torch import Tensor, nn

from hfquant.formats import Matrix, Parts
from hfquant.formats.pq import AdditivePq, PlainPq, Pq, ProductCodes
from hfquant.formats.rotated import LEVEL_LIMIT, RotatedFormat, rotate
from hfquant.layers.geometry import Encoding
from hfquant.methods.additive import SUM_LIMIT, round_sums
from hfquant.methods.base import snap

# Each parameter is the change from a part's clustered value, so weight decay pulls towards that value, not zero.
# The change is multiplied by a rate, so that one learning rate suits these and ordinary weights alike. Adam moves a
# parameter by about the learning rate whatever its size, and an ordinary weight is about 1/20: a scale's logarithm
# needs 20 times that step, and the codebook, whose integer levels are about 20, needs 20 times more again.
RELATIVE_RATE = 20.0
RATES = {"codebook": 20 * RELATIVE_RATE, "offset": 1.0, "outlier_values": 1.0}
SCALES = ("scale", "column_scale")


class TrainableWeight(nn.Module):
    """A quantized weight's parts, as buffers, and a trainable change to each of the continuous ones.

    It is empty until `set`, but all its tensors exist from the start, so an optimizer, DDP or a checkpoint never sees
    the model change shape. With `trains_centroids`, PQ formats train all such parts, and other formats none. Without
    it, every rotated format trains its scales, offset and outliers.
    """

    def __init__(self, encoding: Encoding, trains_centroids: bool = True) -> None:
        super().__init__()
        self.encoding, self.changes = encoding, nn.ParameterDict()
        self.register_buffer("is_set", torch.tensor(False))
        trains = isinstance(encoding.format, ProductCodes if trains_centroids else RotatedFormat)
        for name, slot in encoding.layout.items():
            self.register_buffer(name, torch.zeros(slot.shape, dtype=slot.dtype))
            if trains and name in (*RATES, *SCALES) and (trains_centroids or name != "codebook"):
                self.changes[name] = nn.Parameter(torch.zeros(slot.shape))

    @torch.no_grad()
    def set(self, parts: Parts) -> None:
        self.get_buffer("is_set").fill_(True)
        for name, part in parts.items():
            self.get_buffer(name).copy_(part)
        for change in self.changes.values():
            change.zero_()

    def current(self) -> Parts:
        """Returns the parts with their trained changes applied, as differentiable floats."""
        parts = {name: self.get_buffer(name) for name in self.encoding.layout}
        for name, change in self.changes.items():
            if name in SCALES:
                parts[name] = parts[name] * (RELATIVE_RATE * change).exp()
            else:
                parts[name] = parts[name] + (1.0 if isinstance(self.encoding.format, PlainPq) else RATES[name]) * change
        return parts

    def forward(self, rows: Tensor | None = None) -> Tensor:
        """Decodes the matrix, or only the rows with the given indices."""
        format = self.encoding.format
        matrix = Matrix(format, self.encoding.rows, self.encoding.columns, self.current())
        parts = (matrix if rows is None else matrix.take(rows)).parts
        if not isinstance(format, ProductCodes):
            return format.decode(parts, matrix.columns)
        # This repeats the format's `decode` with `gather`, whose backward pass is many times faster than F.embedding's.
        indices = format.indices(parts, matrix.columns).long()
        blocks = format.all_centroids(parts["codebook"].float()).T.gather(
            1, indices.view(1, -1).expand(format.block, -1)
        )
        weight = format.join(blocks.T.unflatten(0, indices.shape), matrix.columns)
        if isinstance(format, PlainPq):
            return weight
        weight = torch.addcmul(parts["offset"], rotate(weight) * parts["scale"][:, None], parts["column_scale"])
        if "outlier_values" in parts:
            weight = weight.scatter_add(1, parts["outlier_columns"].long(), parts["outlier_values"])
        return weight

    @torch.no_grad()
    def final(self) -> Parts:
        """Returns the trained parts as the format stores them: integer centroids in range, and bfloat16 scales."""
        parts = self.current()
        if "codebook" in self.changes and isinstance(format := self.encoding.format, Pq | AdditivePq):
            # Centroids that have grown past the limit are scaled down, and the row scales make up for it.
            limit, rounded = (LEVEL_LIMIT, torch.round) if isinstance(format, Pq) else (SUM_LIMIT, round_sums)
            shrink = limit / format.all_centroids(parts["codebook"]).abs().max().clamp(min=limit)
            parts |= {"codebook": rounded(parts["codebook"] * shrink), "scale": parts["scale"] / shrink}
        parts |= {name: snap(parts[name]) for name in (*SCALES, "offset") if name in self.changes}
        return {name: parts[name].to("cpu", slot.dtype) for name, slot in self.encoding.layout.items()}
