"""A forward pass that pauses before each of some modules, and lets the caller decide what they return."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet
from torch import nn

from hfquant.methods.calibration.hessian import LayerInput
from hfquant.methods.calibration.torch_state import keeping_torch_state
from hfquant.tasks import Batch

Run = Callable[[Batch], object]  # a forward pass
Result = TypeVar("Result")


@dataclass(frozen=True)
class Call:
    """A module that is about to run on one batch."""

    module: nn.Module
    forward: Callable[..., Any]  # the module's own
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch: Batch

    @property
    def input(self) -> LayerInput:
        x, *others = (*self.args, *self.kwargs.values())
        return LayerInput(self.module, x, self.batch, tuple(others))

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)


class BatchRunner(greenlet):
    """One batch's forward pass, in a greenlet: a coroutine with its own stack.

    Greenlets share their thread's torch settings, so each side of a switch puts its own back on regaining control.
    Threads would each have their own, but also a pool of OpenMP workers for every batch.
    """

    def __init__(self, run: Run, batch: Batch) -> None:
        super().__init__(partial(self._to_the_end, run))
        self.gr_context = copy_context()
        self.batch = batch
        self.waiting: Call | None = None  # the call at which it is paused; None at the end
        self.is_inside = False  # whether it is running a function for `inside`, and so does not pause
        self.mail: list[Any] = []  # between the two sides. An argument of `switch` would stay alive on the paused one

    def inside(self, function: Callable[[Call], Result]) -> Result:
        """Applies a function to the paused call, under the settings that the model has there, such as its autocast."""
        self.mail, self.is_inside = [function], True
        self._switch()
        self.is_inside = False
        return self.mail.pop()

    def resume(self, result: Any = None) -> None:
        """Makes the paused call return `result`, and runs on to the next pause."""
        self.mail = [result]
        self._switch()

    def abandon(self) -> None:
        with keeping_torch_state():
            self.throw()
        self.waiting = None

    def pause(self, call: Call) -> Any:
        self.waiting = call
        while True:
            with keeping_torch_state():
                self.parent.switch()
            if not self.is_inside:
                return self.mail.pop()
            self.mail.append(self.mail.pop()(call))

    def _to_the_end(self, run: Run) -> None:
        run(self.batch)
        self.waiting = None

    def _switch(self) -> None:
        with keeping_torch_state():
            self.switch()


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Gives one module another `forward` for the block. Its hooks still run."""
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        vars(module).update(forward=before) if before else vars(module).pop("forward")


@contextmanager
def pausing_at(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Makes runners pause before each call of these modules."""

    def pause(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(runner := getcurrent(), BatchRunner) and not runner.is_inside:
            return runner.pause(Call(module, forward, args, kwargs, runner.batch))
        return forward(*args, **kwargs)

    with ExitStack() as cleanup:
        for module in modules:
            cleanup.enter_context(forward_replaced(module, partial(pause, module, module.forward)))
            # nn.TransformerEncoderLayer has a fused path that calls none of its layers, unless one has a hook.
            cleanup.enter_context(module.register_forward_pre_hook(lambda *_: None))
        yield


@contextmanager
def started(run: Run, batches: list[Batch]) -> Iterator[list[BatchRunner]]:
    """Gives a runner for each batch, at its first pause, and unwinds those that are unfinished when the block ends."""
    runners = [BatchRunner(run, batch) for batch in batches]
    with ExitStack() as cleanup:
        for runner in runners:
            cleanup.callback(runner.abandon)
            runner.resume()
        yield runners


def each_input(modules: Collection[nn.Module], run: Run, batches: Iterable[Batch]) -> Iterator[LayerInput]:
    """Runs the batches one after another, and yields what is passed to each call of these modules."""
    with pausing_at(modules):
        for batch in batches:
            with started(run, [batch]) as (runner,):
                while runner.waiting:
                    yield runner.waiting.input
                    runner.resume(runner.inside(Call.run))
