"""Accumulates a layer's Hessian, and corrects its weights for the errors of the layers before it.

Let x be a layer's input in the float model, and q the same token's input once earlier layers are quantized. Both are
rows of [columns]. Averaged over the calibration tokens:

    hessian = E[q^T q]          GPTQ's H, less a constant factor
    drift   = E[(x - q)^T q]    how the error already in the input correlates with the input

Only W @ drift is needed. For a layer that narrows, it is cheaper to sum that directly, from the error in its outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from hfquant.checkpoint.reader import Stored
from hfquant.common.devices import work_device
from hfquant.common.ranks import Ranks
from hfquant.errors import InputError
from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import input_rows, without_padding
from hfquant.methods.calibration.products import Products
from hfquant.methods.cholesky import damped_factor
from hfquant.tasks import Batch

# A language model's first token can have inputs a thousand times the others' (Sun et al., 2024, arXiv:2402.17762). It
# would make up nearly all of the Hessian's diagonal, and damping in proportion to that would drown the rest. So no
# token counts for more than this many median ones. What that takes off the diagonal is kept apart, as the *excess*,
# which tells the search for a block's scale what columns must come out nearly exact.
HEAVIEST_TOKEN = 32
# In causal attention, most queries rest on the first token (Xiao et al., 2023, arXiv:2309.17453). An error in its key
# or its value reaches them all, and in SmolLM2-1.7B costs a thousand times another token's. So there it counts as this
# share of its sequence. That is cheap, since such tokens have nearly the same input in every sequence.
SINK_SHARE = 0.25
# Where first tokens are all alike, their gradients weigh more still. So their mean input, the *sink*, counts as this
# many times all tokens, which costs one direction. It is kept apart, since only unrotated formats gain from it.
MEAN_SINK_SHARE = 4
# Much of an input's error cannot be told from the input, and a regression that fits it does harm on other text. So the
# ridge is this times columns / tokens.
RIDGE_PER_COLUMN, LEAST_RIDGE = 16, 0.1
MOST_CORRECTED = 1 << 28  # weights that are held in float32. A larger matrix is corrected each time that it is read

Item = TypeVar("Item")


@dataclass(frozen=True)
class LayerInput:
    """What one batch is about to pass to a module."""

    module: nn.Module
    x: Tensor
    batch: Batch
    others: tuple[object, ...] = ()  # the call's further arguments

    def rows(self) -> Tensor:
        return input_rows(self.module, self.x, self.batch).to(work_device(), torch.float32)

    def sink_weights(self) -> Tensor:
        """Returns a weight for each of `rows`, as [tokens, 1], which favours the first token of each sequence."""
        if self.x.ndim != 3:
            return torch.ones(1, 1, device=work_device())
        sequences = torch.arange(len(self.x), device=self.x.device)[:, None, None].expand(-1, self.x.shape[1], 1)
        lengths = without_padding(sequences, self.batch)[:, 0].unique_consecutive(return_counts=True)[1].cpu()
        weights = torch.ones(int(lengths.sum()), dtype=torch.float32)
        weights[lengths.cumsum(0) - lengths] = (SINK_SHARE * lengths).clamp(min=1).float()
        return weights[:, None].to(work_device())

    @property
    def is_conv(self) -> bool:
        return isinstance(self.module, nn.Conv1d | nn.Conv2d)

    @property
    def is_routed(self) -> bool:
        """Whether x is one expert's share of the tokens, which may differ between the float and quantized models."""
        ids = self.batch.arguments.get("input_ids")
        return self.x.ndim == 2 and ids is not None and len(self.x) not in (len(ids), ids.numel())


class HessianSum:
    """A Hessian and a drift that are added up call by call.

    With `may_round`, the products may be in int8. With `layer`, which multiplies rows by the weight, `drift` is that of
    the layer's outputs.
    """

    def __init__(self, may_round: bool = False, layer: Callable[[Tensor], Tensor] | None = None) -> None:
        self.products, self.layer = Products(may_round), layer
        self.count = 0
        self.drift: Tensor | None = None  # set by `mean`
        self.excess: Tensor | None = None  # [columns], see HEAVIEST_TOKEN. `mean` turns this sum into a mean too
        self.sink: Tensor | None = None  # [columns], see MEAN_SINK_SHARE. It is a sum until `mean`, like the excess

    def add(self, given: LayerInput, in_float: LayerInput | None = None, has_sinks: bool = False) -> None:
        """Adds one call's inputs. `in_float` is the same call in the float model. For `has_sinks`, see SINK_SHARE."""
        rows, errors = given.rows(), None
        if in_float is not None and in_float.x.shape == given.x.shape and not given.is_routed:
            errors = in_float.rows() - rows
        weights = given.sink_weights() if has_sinks else rows.new_ones(1, 1)
        if has_sinks and (is_first := weights[:, 0] > 1).any():
            # Each first token stands for the length of its sequence.
            lengths = weights[is_first] / SINK_SHARE * token_weights(rows, HEAVIEST_TOKEN)[is_first].sqrt()
            sink = lengths[:, 0] @ rows[is_first]
            self.sink = sink if self.sink is None else self.sink + sink
        self.add_rows(rows, errors, weights, caps=not given.is_conv)

    def add_rows(self, rows: Tensor, errors: Tensor | None, weights: Tensor, caps: bool = True) -> None:
        """Adds q and x - q, of [tokens, columns], with each token's weight of [tokens, 1]."""
        if caps:
            kept = token_weights(rows, HEAVIEST_TOKEN, errors)
            is_heavy = kept[:, 0] < 1
            excess = (weights * (1 - kept))[is_heavy, 0] @ rows[is_heavy].square()
            weights, self.excess = weights * kept, excess if self.excess is None else self.excess + excess
        self.products.add(rows, self.layer(errors) if self.layer and errors is not None else errors, weights.sqrt())
        self.count += len(rows)

    def mean(self, name: str, ranks: Ranks = Ranks()) -> Tensor | None:  # noqa: B008
        """Ends all ranks' sums, and returns the Hessian, or None if it has no tokens or its values are subnormal."""
        (products := self.products).finish()
        hessian, drift, count = ranks.sum(products.square), ranks.sum(products.cross), sum(ranks.gather(self.count))
        self.products, self.count, excess, sink = Products(), count, ranks.sum(self.excess), ranks.sum(self.sink)
        if hessian is None or not count:
            return None
        if not all(bound.isfinite() for bound in hessian.aminmax()):
            raise InputError(f"The inputs of {name} are not finite on the calibration data.")
        hessian, self.drift = hessian.div_(count), None if drift is None else drift.div_(count)
        self.excess = None if excess is None else excess.div_(count)
        self.sink = None if sink is None else sink.mul_(MEAN_SINK_SHARE**0.5 / count)
        # Subnormal numbers have too few bits to keep it positive definite. The layer is then rounded to nearest.
        return None if 0 < hessian.diagonal().mean() < torch.finfo(hessian.dtype).tiny else hessian


def token_weights(rows: Tensor, heaviest: float, errors: Tensor | None = None) -> Tensor:
    """Returns weights of [rows, 1] that cap each row's squared norm at `heaviest` times the median row's.

    They cap the `errors` there too. A token that is massive only in the float model would otherwise decide the drift.
    """
    squares = torch.linalg.vector_norm(rows, dim=1, keepdim=True).square_()
    limit = heaviest * squares[squares > 0].median()
    if errors is not None:
        squares = squares.maximum(torch.linalg.vector_norm(errors, dim=1, keepdim=True).square_())
    return torch.where(squares > limit, limit / squares, 1)


def within_memory(items: list[Item], width: Callable[[Item], int], limit: int) -> list[list[Item]]:
    """Splits items into consecutive groups whose float32 Hessians fit `limit` bytes. A larger item goes alone."""
    groups: list[list[Item]] = []
    for item in items:
        if groups and sum(4 * width(one) ** 2 for one in (*groups[-1], item)) <= limit:
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def regression(drift: Tensor, hessian: Tensor, tokens: float) -> Tensor:
    """Returns drift @ inverse(hessian + ridge * its mean diagonal * I), in `drift`'s own memory."""
    ridge = max(LEAST_RIDGE, RIDGE_PER_COLUMN * len(hessian) / tokens)
    factor, size = damped_factor(hessian, ridge), hessian.diagonal().mean().clamp(min=1e-30)
    for rows in drift.split(1024):
        halfway = torch.linalg.solve_triangular(factor.T, (rows / size).to(factor), upper=False, left=False)
        rows.copy_(torch.linalg.solve_triangular(factor, halfway, upper=True, left=False))
    return drift


def correct_drift(job: Job, correction: Tensor, is_of_outputs: bool) -> Job:
    """Returns the job with float weights W' that best reproduce the float model's outputs from quantized inputs.

    This is ridge regression of x W^T on q, pulled towards W:  W' = W + W @ regression(drift, hessian). The objective is
    that of GPTAQ's asymmetric calibration (Li et al., 2025), here solved once before rounding. `correction` is that
    regression, of the inputs' drift or of the outputs'.
    """
    geometry, start = job.weight.geometry, 0
    if not is_of_outputs and geometry.axes == "out_in" and geometry.rows * geometry.columns > MOST_CORRECTED:

        def read(some: slice) -> Tensor:
            rows = job.stored.read(some).to(correction)
            return (rows @ correction).add_(rows).cpu()

        return replace(job, stored=Stored(job.stored.shape, torch.float32, read))
    matrix = correction.cpu() if is_of_outputs else torch.empty(geometry.rows, geometry.columns, dtype=torch.float32)
    for rows in job.chunks():
        place = matrix[start : (start := start + len(rows))]
        if is_of_outputs:
            place += rows
        else:
            place.copy_(torch.addmm(rows := rows.to(correction), rows, correction))
    return replace(job, stored=Stored.of(geometry.from_matrix(matrix)))
