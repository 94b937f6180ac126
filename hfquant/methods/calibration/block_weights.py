"""One block's weights in memory, as the float model has them and as they have been rounded so far."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hfquant import kernels
from hfquant.common.devices import work_device
from hfquant.formats import Matrix, Parts
from hfquant.formats.rotated import RotatedFormat
from hfquant.layers.experts import has_standard_experts, mix_experts
from hfquant.layers.lazy import LazyTensor
from hfquant.methods.base import Job
from hfquant.methods.calibration.runner import Call, forward_replaced
from hfquant.methods.calibration.stand_in import has_integer_kernels, stand_in_for
from hfquant.methods.calibration.torch_state import without_autocast

KERNEL_PAYS_FROM = 256 * 256  # for a matrix with fewer weights, calling an integer kernel costs more than it saves

Place = tuple[nn.Module, str]  # a module, and the name of one of its parameters
Operand = Matrix | Tensor  # a matrix for an integer kernel, or else the parameter's float values
Operands = dict[Place, Operand]


class BlockWeights:
    """The operands of the block's two paths. Each is made when a path first needs it.

    A rounded weight multiplies in its own kernel, as the loaded model will. With `may_stand_in`, a float weight, or a
    rounded one whose format has no kernel, multiplies as an int8 stand-in.
    """

    def __init__(self, block: nn.Module, job_at: dict[Place, Job], may_stand_in: bool) -> None:
        self.block, self.may_stand_in = block, may_stand_in
        self.job_at = job_at
        self.parts: dict[str, Parts] = {}  # of the weights that are rounded
        self._operands: dict[tuple[Place, bool], Operand] = {}

    @property
    def pending(self) -> dict[Place, Job]:
        """The jobs that are still to be rounded."""
        return {place: job for place, job in self.job_at.items() if job.weight.name not in self.parts}

    def operand(self, place: Place, is_rounded: bool) -> Operand:
        job = self.job_at.get(place)
        parts = self.parts.get(job.weight.name) if job and is_rounded else None
        if (key := (place, parts is not None)) not in self._operands:
            self._operands[key] = self._make(place, job, parts)
        return self._operands[key]

    def path(self, is_rounded: bool) -> Callable[[Call], Any]:
        """Returns a function that runs a call of the block with one path's weights."""
        on_disk = [
            (module, name)
            for module in self.block.modules()
            for name, parameter in module._parameters.items()
            if isinstance(parameter, LazyTensor)
        ]
        operands = {place: self.operand(place, is_rounded) for place in dict.fromkeys([*self.job_at, *on_disk])}
        forwards = {
            module: _in_kernels(module, {name: x for (owner, name), x in operands.items() if owner is module})
            for (module, _), operand in operands.items()
            if isinstance(operand, Matrix)
        }
        floats = {place: operand for place, operand in operands.items() if isinstance(operand, Tensor)}

        def run(call: Call) -> Any:
            with ExitStack() as cleanup:
                for (module, name), values in floats.items():
                    cleanup.enter_context(_parameter_replaced(module, name, values))
                for module, forward in forwards.items():
                    cleanup.enter_context(forward_replaced(module, forward))
                return replace(call, forward=forwards.get(call.module, call.forward)).run()

        return run

    @without_autocast()
    def _make(self, place: Place, job: Job | None, parts: Parts | None) -> Operand:
        own = place[0]._parameters[place[1]]
        assert own is not None
        matrix = job.matrix(parts) if job and parts else None
        if job and self._takes_kernels(place[0]):
            is_stacked = has_standard_experts(place[0])  # its two weights are both in kernels, or neither is
            has_kernel = matrix and isinstance(matrix.format, RotatedFormat) and _fits_strips(job, matrix)
            if matrix and has_kernel and (self.may_stand_in or not is_stacked):
                return matrix
            if self.may_stand_in:
                return stand_in_for(job, matrix)
        if job and matrix:
            return job.encoding.from_matrix(matrix.decode()).to(own.device, own.dtype)
        return own.materialize() if isinstance(own, LazyTensor) else own

    def _takes_kernels(self, module: nn.Module) -> bool:
        jobs = [job for (owner, _), job in self.job_at.items() if owner is module]
        if has_standard_experts(module):
            is_known = len(jobs) == 2 and not module._is_expert_parallel
        else:
            is_known = type(module).forward in (nn.Linear.forward, Conv1D.forward)
        are_large = all(job.encoding.rows * job.encoding.columns >= KERNEL_PAYS_FROM for job in jobs)
        return is_known and are_large and has_integer_kernels(work_device()) and next(module.parameters()).is_cpu


def multiply(operand: Operand, job: Job, expert: int | None, rows: Tensor) -> Tensor:
    """Multiplies float32 rows by the job's weight, or by one of its experts, with no bias."""
    geometry = job.weight.geometry
    if isinstance(operand, Matrix):
        size = geometry.rows // geometry.shape[0]
        return kernels.bind(
            operand if expert is None else operand.take(slice(expert * size, (expert + 1) * size))
        ).linear(rows)
    weight = (operand if expert is None else operand[expert]).to(rows)
    return rows @ (weight if geometry.axes == "in_out" else weight.T)


def _fits_strips(job: Job, matrix: Matrix) -> bool:
    """Whether each of a stack's experts starts a strip of interleaved rows, as the kernel needs."""
    shape = job.weight.geometry.shape
    return len(shape) == 2 or matrix.rows // shape[0] % matrix.format.strip == 0


def _in_kernels(module: Any, operands: dict[str, Operand]) -> Callable[..., Tensor]:
    """Returns the forward of a linear layer or of stacked experts, through the integer kernels."""
    bound = {name: kernels.bind(operand) for name, operand in operands.items() if isinstance(operand, Matrix)}

    def linear(*args: Tensor, **kwargs: Tensor) -> Tensor:
        y = bound["weight"].linear(*args, *kwargs.values())
        return y if module.bias is None else y.add_(module.bias)

    def experts(*args: Tensor, **kwargs: Tensor) -> Tensor:
        x, *tables = (*args, *kwargs.values())
        chosen, weights = sorted(tables, key=Tensor.is_floating_point)
        y = mix_experts(module, bound, x, chosen, weights)
        return type(module).forward(module, *args, **kwargs) if y is None else y

    return experts if has_standard_experts(module) else linear


@contextmanager
def _parameter_replaced(module: nn.Module, name: str, values: Tensor) -> Iterator[None]:
    own, module._parameters[name] = module._parameters[name], values  # type: ignore[assignment]
    try:
        yield
    finally:
        module._parameters[name] = own
