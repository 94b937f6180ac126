"""The time, memory and disk that calibration needs, from shapes alone, and the default effort that follows."""

import re
import timeit
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from hfquant import kernels
from hfquant.common.devices import total_memory, work_device
from hfquant.layers.find import Weight
from hfquant.methods.calibration import sampling
from hfquant.methods.calibration.effort import (
    EFFORTS,
    Effort,
    EffortName,
    distillation_flops_per_token,
    routed_share,
)
from hfquant.methods.calibration.offloading import ACTIVATION_BYTES
from hfquant.methods.calibration.output_hessian import gains_from_output_hessian, outputs_of
from hfquant.methods.calibration.stand_in import has_integer_kernels, rows_in_int8
from hfquant.methods.slabs import SLAB_WEIGHTS
from hfquant.methods.sweeps import SWEEPS

TOKENS_PER_BATCH = 512  # roughly
GRADIENT_BATCHES_FOR_COARSE = 8  # twice those of `medium`, like the tokens
SECONDS_FOR_HIGH = 5 * 60  # `high` is the default if it takes no longer, at NOMINAL_FLOPS
NOMINAL_FLOPS, FLOPS_OF_A_GPU = 55e9, 10e12  # in float32: of one thread, and a guess for a GPU
# Work that is no matrix product, in the time of that many float32 operations. They are fitted to profiles on a CPU.
FLOPS_PER_WEIGHT = 14e3  # to read a weight, round it, write it and check it
FLOPS_PER_ACTIVATION = 250  # for each input and output of a layer in one pass: norms, attention, copies
PRODUCT_EFFICIENCY = 0.8  # of the products inside calibration, against one large one


class Rates(NamedTuple):
    """Operations a second, in matrix products."""

    floats: float
    integers: float


@dataclass(frozen=True)
class Work:
    """One calibration by GPTQ. `sampler` is the config of a language model that writes its own text, if it does."""

    weights: Sequence[Weight]
    effort: Effort
    sampler: Any = None
    stands_in: bool = True  # whether its formats allow int8 stand-ins

    @cached_property
    def tokens(self) -> int:
        return self.effort.tokens(self.weights)

    def seconds(self, rates: Rates | None = None) -> float:
        """Estimates the time if every token goes through every block, at these rates or else at measured ones."""
        rates, drift = rates or measured_rates(), self.effort.corrects_drift
        sweeps = SWEEPS * self.effort.refines
        in_passes = rates.integers if self._uses_int8 else rates.floats
        forward, activations = self._per_token
        passes = 1.7 + 1.1 * drift  # the rounded path repeats most of each branch, to reach its last layer
        hessians = sum(
            columns * min(columns * (1 + 2 * drift), columns + 4 * rows * drift) * share
            for rows, columns, share in self._inputs
        )
        factoring = sum(
            stack * (columns**3 * (1 + drift) / 3 + rows * columns**2 * (1 + 2 * drift + 2 * sweeps))
            for stack, rows, columns in self._matrices
        )
        if self.effort.refines:  # a dense MLP has two layers that widen, and only one is two-sided
            widening = [(n if n > 1 else 0.5, rows, columns) for n, rows, columns in self._matrices if rows >= columns]
            factoring += sum(n * rows**2 * (rows / 3 + 3 * columns) for n, rows, columns in widening)
        gradients = 2 * TOKENS_PER_BATCH * (self.effort.gradient_batches + 1) * forward
        distillation = self.effort.distillation_tokens(self.weights) * distillation_flops_per_token(self.weights)
        samples = self.tokens * (self.sampler is not None)
        in_float = factoring + gradients + distillation + FLOPS_PER_WEIGHT * (1 + sweeps / 2) * self._size
        in_float += FLOPS_PER_ACTIVATION * activations * (passes * self.tokens + samples)
        products = self.tokens * (passes * forward + hessians) / in_passes + 1.3 * samples * forward / rates.integers
        return (in_float / rates.floats + products) / PRODUCT_EFFICIENCY

    def search_seconds(self, tokens: int) -> float:
        """Estimates the time that `auto` takes to measure sensitivities on this many tokens."""
        hessians = sum(columns**2 * share for _, columns, share in self._inputs)
        factoring = sum(stack * columns**3 for stack, _, columns in self._matrices)
        return (tokens * (4 * self._per_token[0] + hessians) + factoring) / measured_rates().floats

    def memory(self, hidden_share: float = 1.0) -> int:
        """Estimates the peak on the work device, beyond what the process holds already, and leaving out sampling."""
        widest = max((columns for _, _, columns in self._matrices), default=0)
        largest = max((rows * columns for _, rows, columns in self._matrices), default=0)
        in_block = Counter[str]()
        for weight in self.weights:
            in_block[re.sub(r"(\.\d+\.).*", r"\1", weight.name)] += prod(weight.geometry.shape)
        block = max((size for name, size in in_block.items() if name.endswith(".")), default=0)
        # The Hessian, its rotation and its factor; a block's two paths; a corrected matrix; the solver's slabs.
        solving = (
            12 * widest**2 + block * (3 if self._uses_int8 else 9) + 4 * block // 2 + 24 * min(largest, SLAB_WEIGHTS)
        )
        # A pass outside the blocks holds the largest matrix, often the head, as stored and in float32, and its outputs.
        outputs = max((rows for _, rows, _ in self._matrices), default=0)
        one_pass = 8 * largest + 20 * TOKENS_PER_BATCH * outputs + min(ACTIVATION_BYTES, 64 * self._size)
        distillation = 24 * self._size * bool(self.effort.distillation_tokens(self.weights))
        return int(max(solving + hidden_share * self.hidden_bytes, one_pass, distillation))

    def least_memory(self) -> int:
        """On a CPU, all hidden states can go to disk but the first block's inputs."""
        return self.memory(1 / 3 if work_device().type == "cpu" else 1.0)

    def sampling_memory(self) -> int:
        """Estimates the host's memory for sampling from an int8 copy."""
        return 0 if self.sampler is None else sampling.memory(self.sampler, self._size, 8)

    def disk(self, code_bytes: int) -> int:
        """Estimates the saved progress: codes, gradients, and hidden states or a backward pass's activations."""
        batches = self.effort.gradient_batches
        gradients = (
            2 * batches * TOKENS_PER_BATCH * sum(map(outputs_of, filter(gains_from_output_hessian, self.weights)))
        )
        return int(
            code_bytes + gradients + max(self.hidden_bytes, 4 * TOKENS_PER_BATCH * self._per_token[1] * bool(batches))
        )

    @property
    def hidden_bytes(self) -> int:
        """Each path holds the first block's input, the current block's, and one branch's result, for every token."""
        widths = Counter(columns for _, _, columns in self._matrices).most_common(1)
        return 12 * (1 + self.effort.corrects_drift) * self.tokens * sum(width for width, _ in widths)

    @property
    def _uses_int8(self) -> bool:
        return self.stands_in and self.effort.may_stand_in and has_integer_kernels(work_device())

    @cached_property
    def _size(self) -> int:
        return sum(prod(weight.geometry.shape) for weight in self.weights)

    @cached_property
    def _layers(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.kinds != {"embedding"}]

    @cached_property
    def _matrices(self) -> list[tuple[int, int, int]]:
        """For each layer: how many matrices it stacks, and the rows and columns of one."""
        stacks = (weight.geometry.shape[0] if weight.kinds == {"experts"} else 1 for weight in self._layers)
        return [
            (n, weight.geometry.rows // n, weight.geometry.columns)
            for n, weight in zip(stacks, self._layers, strict=True)
        ]

    @cached_property
    def _inputs(self) -> list[tuple[int, int, float]]:
        """For each layer: its rows and columns, and how many Hessians a token adds to. About two layers share each."""
        return [
            (rows, columns, stack * routed_share(weight) if stack > 1 or 2 * rows < columns else 0.5)
            for (stack, rows, columns), weight in zip(self._matrices, self._layers, strict=True)
        ]

    @cached_property
    def _per_token(self) -> tuple[float, float]:
        """The operations of one token's forward pass, and the values that its layers read and write."""
        used = [
            (stack * routed_share(weight), rows, columns)
            for (stack, rows, columns), weight in zip(self._matrices, self._layers, strict=True)
        ]
        return sum(2 * n * rows * columns for n, rows, columns in used), sum(
            n * (rows + columns) for n, rows, columns in used
        )


def nominal_rates() -> Rates:
    """Returns rates that depend on the machine's size alone. int8 is as on AVX2, where it gains least."""
    on_gpu = work_device().type == "cuda"
    floats = FLOPS_OF_A_GPU if on_gpu else NOMINAL_FLOPS * torch.get_num_threads()
    return Rates(floats, floats if on_gpu else 2.5 * floats)


def measured_rates() -> Rates:
    return nominal_rates() if work_device().type == "cuda" else cpu_rates()


def cpu_rates() -> Rates:
    return _timed_rates(torch.get_num_threads())


@cache
def _timed_rates(threads: int) -> Rates:
    x = torch.linspace(-1, 1, 1 << 20, dtype=torch.float32, device="cpu").sin_().view(1024, 1024)
    products = [lambda: x @ x]
    if has_integer_kernels(x.device):
        kernel = kernels.bind(rows_in_int8(x))
        products.append(lambda: kernel.linear(x))
    rates = [2 * len(x) ** 3 / min(timeit.repeat(product, number=1, repeat=3)) for product in products]
    return Rates(rates[0], rates[-1])


def choose_effort(
    name: EffortName | None, weights: Sequence[Weight], bits: float | None, tokens: int | None = None
) -> Effort:
    """Returns the effort for layers of `bits` a weight. Without `bits`, it keeps its drift correction regardless.

    `name` and `tokens` are the recipe's, if it gives them. Where there are too few tokens for drift correction, it
    takes twice as many and rounds as `high` does, and leaves drift correction out if they are still too few.
    """
    effort = EFFORTS[name] if name else _default_effort(weights)
    effort = effort.with_tokens(tokens) if tokens else effort
    if bits is None or not effort.corrects_drift or effort.drift_pays(bits, weights):
        return effort
    effort = effort.with_tokens(tokens or 2 * effort.tokens(weights))
    effort = replace(effort, gradient_batches=max(effort.gradient_batches, GRADIENT_BATCHES_FOR_COARSE))
    return replace(effort, corrects_drift=effort.drift_pays(bits, weights), refines=True)


def _default_effort(weights: Sequence[Weight]) -> Effort:
    """Returns `high` for a small model, `medium` if that fits in memory, and otherwise `low`.

    The choice goes by the machine's size and not by its load, so that a second run gives the same files.
    """
    room = 0.8 * total_memory(work_device())
    high, medium = Work(weights, EFFORTS["high"]), Work(weights, EFFORTS["medium"])
    if high.seconds(nominal_rates()) <= SECONDS_FOR_HIGH and high.memory() <= room / 2:
        return high.effort
    return medium.effort if medium.least_memory() <= room else EFFORTS["low"]
