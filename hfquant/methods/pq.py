"""Product quantization (Jégou et al., 2011) without training: k-means finds a codebook, and GPTQ assigns the blocks.

Each row's outliers are set aside, and the rest is Hadamard-rotated and normalised, so that one codebook fits all rows.
"""

from functools import partial
from itertools import starmap
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.bits import pack_bits
from hfquant.formats.pq import AdditivePq, Block, Centroids, Outliers, PlainPq, Pq
from hfquant.formats.rotated import GROUP, LEVEL_LIMIT, rotate
from hfquant.layers.find import Weight
from hfquant.methods.additive import additive_codebook
from hfquant.methods.base import Job, Method, snap, snap_up
from hfquant.methods.basis import GROUP_REACH, Basis, row_scales
from hfquant.methods.gptq import Gptq, GptqMethod, best_scale
from hfquant.methods.kmeans import kmeans, nearest
from hfquant.methods.rows import EncodeChunks, encode_rows
from hfquant.methods.slabs import SLAB_WEIGHTS, Chunk, map_in_slabs

PEAK_REACH = 3.0  # the largest magnitude in a normalised row at 4 bits a weight or more; twice this at fewer
CENTROID_RANGE = 4.0  # centroids of normalised rows are clamped to this, so that their integer steps stay fine
# At 4 bits an additive codebook has up to 2% more error than a free one. Trying each row at two sizes wins that back.
STRETCHES = (1.0, 1.06)


class ProductQuantize(GptqMethod):
    block: Block = 4
    centroids: Centroids = 256
    outliers: Outliers = 1
    # A codebook that a CPU decodes several times faster. By default it is used wherever it takes no more bytes.
    additive: bool | None = None
    plain: bool = False  # a baseline: k-means on the raw weights, with no rotation, scales, outliers or GPTQ
    iterations: Annotated[int, Field(ge=1, le=1000)] = 10
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @model_validator(mode="after")
    def _check_additive(self) -> Self:
        if self.additive and not self.may_be_additive:
            raise ValueError("an additive codebook has 256 centroids and blocks of 2 or 4, and is not plain")
        return self

    @property
    def may_be_additive(self) -> bool:
        return self.centroids == 256 and self.block in (2, 4) and not self.plain

    @property
    def observes(self) -> Literal["hessian"] | None:
        return "hessian" if self.feedback and not self.plain else None

    @property
    def rounds_two_sided(self) -> bool:
        return self.observes is not None

    def format(self) -> Pq | AdditivePq | PlainPq:
        if self.plain:
            return PlainPq(block=self.block, centroids=self.centroids)
        if self.may_be_additive and self.additive is not False:
            return AdditivePq(block=2 if self.block == 2 else 4, outliers=self.outliers)
        return Pq(block=self.block, centroids=self.centroids, outliers=self.outliers)

    def for_weight(self, weight: Weight) -> Method:
        columns = weight.geometry.columns
        changes = {"outliers": min(self.outliers, columns)}
        if self.additive is None and columns % GROUP:
            changes["additive"] = False  # it would pad the last group
        return super().for_weight(weight).model_copy(update=changes)

    def encode(self, job: Job, observed: Tensor | None) -> Parts:
        if self.plain:
            codebook = self._cluster(job.sample())
            chunks = (self._pack(self._assign(rows, codebook)[0]) for rows in job.chunks())
            return job.gather({"codebook": codebook}, chunks)

        sample, format = job.sample(), self.format()
        basis = Basis.fit(sample, observed, job.chunks())
        unit_sample = self._unit_rows(self._without_outliers(sample, basis)[0])[0]
        codebook, gain = self._integer_codebook(unit_sample)
        centroids = format.all_centroids(codebook)
        stretches = torch.tensor(STRETCHES if isinstance(format, AdditivePq) and self.block == 2 else (1.0,))

        def normalize(rows: Tensor) -> Chunk:
            rotated, columns = self._without_outliers(rows, basis)
            unit, rms = self._unit_rows(rotated)
            return unit[:, None] * stretches[:, None], rms[:, None] / stretches, rows, columns

        def assign(gptq: Gptq | None, units: Tensor, rms: Tensor, *rest: Tensor) -> Chunk:
            """Rounds each row at each of its sizes, given as [rows, sizes, columns], and keeps the best."""
            indices, costs = self._assign(units.flatten(0, 1) * gain, centroids, gptq)
            best = torch.arange(len(rms), device=rms.device), (costs.view_as(rms) * (rms / rms[:, :1]) ** 2).argmin(1)
            return indices.unflatten(0, rms.shape)[best], units[best], rms[best], *rest

        def pack_rows(indices: Tensor, unit: Tensor, rms: Tensor, rows: Tensor, columns: Tensor) -> Parts:
            integers = format.join(centroids[indices], rows.shape[1])
            scale = snap(rms * best_scale(unit, integers, None)) if observed is None else snap(rms / gain)
            parts = {**self._pack(indices), "scale": scale}
            if self.outliers:
                decoded = rotate(integers.double()) * scale[:, None] * basis.column_scale + basis.offset
                parts |= {"outlier_columns": columns, "outlier_values": (rows - decoded).gather(1, columns)}
            return parts

        def encoder_for(hessian: Tensor | None, _: Tensor | None) -> EncodeChunks:
            gptq = None
            if hessian is not None:
                in_block_order = format.split(format.split(basis.hessian(hessian)).flatten(1).T).flatten(1).T
                gptq = Gptq.prepare(in_block_order, self.block, self.damping)
            assigned = partial(map_in_slabs, partial(assign, gptq), size=SLAB_WEIGHTS // 4 if gptq else 0)
            return lambda chunks: starmap(pack_rows, assigned(map(normalize, chunks)))

        return encode_rows(job, {**basis.parts, "codebook": codebook}, observed, encoder_for)

    def _without_outliers(self, rows: Tensor, basis: Basis) -> tuple[Tensor, Tensor]:
        """Returns the rotated rows with their outliers removed, and the outliers' columns as [rows, outliers]."""
        columns = ((rows - basis.offset) / basis.column_scale).abs().topk(self.outliers).indices
        return basis.weights(rows.scatter(1, columns, basis.offset[columns].float())), columns

    def _integer_codebook(self, unit_rows: Tensor) -> tuple[Tensor, float]:
        """Returns the format's codebook, and the gain from the rows' units to its integers."""
        if isinstance(format := self.format(), AdditivePq):
            return additive_codebook(format.split(unit_rows).flatten(0, 1), self.iterations, self.seed)
        codebook = self._cluster(unit_rows).clamp(-CENTROID_RANGE, CENTROID_RANGE)
        gain = LEVEL_LIMIT / float(codebook.abs().max().clamp(min=1))
        return (codebook * gain).round(), gain

    def _cluster(self, rows: Tensor) -> Tensor:
        blocks = self.format().split(rows).flatten(0, 1)
        size = blocks.abs().max().clamp(min=1e-30)  # squares of huge weights would overflow
        return kmeans(blocks / size, self.centroids, self.iterations, self.seed) * size

    def _assign(self, rows: Tensor, codebook: Tensor, gptq: Gptq | None = None) -> tuple[Tensor, Tensor]:
        """Returns the index of each block's centroid, as [rows, blocks], and each row's cost: its squared error."""
        blocks = self.format().split(rows)
        if gptq is None:
            size = codebook.abs().max().clamp(min=1e-30)
            indices = nearest(blocks.flatten(0, 1) / size, codebook / size).view(blocks.shape[:2])
            return indices, (blocks - codebook[indices]).square().sum((1, 2))
        codebook, costs = codebook.to(gptq.feedback), gptq.feedback.new_zeros(len(rows))
        if self.block == 1:
            return _assign_scalars(rows, codebook[:, 0], gptq), costs.cpu()  # these are tried at one size only
        indices = torch.empty(blocks.shape[:2], dtype=torch.int64, device=codebook.device)

        def round_block(number: int, values: Tensor, factor: Tensor) -> Tensor:
            metric = factor.inverse()  # in these coordinates, Euclidean distance is GPTQ's cost
            points, centroids = values @ metric, codebook @ metric
            indices[:, number] = chosen = nearest(points, centroids)
            costs.add_((points - centroids[chosen]).square().sum(1))
            return codebook[chosen]

        gptq.round(blocks.flatten(1), round_block)
        return indices.cpu(), costs.cpu()

    def _pack(self, indices: Tensor) -> Parts:
        return {"codes": pack_bits(indices, self.format().bits)}

    def _unit_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows, scaled until their RMS and their peaks suit the codebook, and the scales.

        A peak beyond the codebook is clipped. That is a larger share of a fine codebook's error, so its reach is less.
        """
        reach = PEAK_REACH if self.format().bits >= 4 * self.block else 2 * PEAK_REACH
        size = torch.maximum(row_scales(rows, 1, GROUP, GROUP_REACH), snap_up(rows.abs().amax(1) / reach))
        return (rows / size[:, None]).float(), size


def _assign_scalars(rows: Tensor, centroids: Tensor, gptq: Gptq) -> Tensor:
    """Returns each weight's centroid by GPTQ, for blocks of one weight, where bisection finds the nearest."""
    levels, order = centroids.cpu().sort(stable=True)
    midpoints = (levels[:-1] + levels[1:]) / 2
    ranks = torch.empty(rows.T.shape, dtype=torch.int64)
    gptq.round_columns(rows, lambda i, column: levels.take(torch.bucketize(column, midpoints, out=ranks[i])))
    return order[ranks.T]
