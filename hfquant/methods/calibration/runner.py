"""A forward pass that can be paused at a layer's input, and resumed."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from hfquant.methods.calibration.hessian import LayerInput
from hfquant.methods.calibration.torch_state import keeping_torch_state
from hfquant.tasks import Batch

Run = Callable[[Batch], object]  # a forward pass


class BatchRunner(greenlet):
    """One batch's forward pass, in a greenlet: a coroutine with its own stack.

    Greenlets share their thread's torch settings, so each side of a switch puts its own back on regaining control.
    Threads would each have their own, but also a pool of OpenMP workers for every batch.
    """

    def __init__(self, run: Run, batch: Batch) -> None:
        def to_the_end() -> None:
            run(batch)

        super().__init__(to_the_end)
        self.gr_context = copy_context()
        self.batch = batch
        self.waiting: LayerInput | None = None  # the input of the layer at which it is paused; None at the end

    def advance(self) -> None:
        with keeping_torch_state():
            self.waiting = self.switch()

    def abandon(self) -> None:
        with keeping_torch_state():
            self.throw()


@contextmanager
def pausing_at(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Makes runners pause before each call of these modules."""

    def pause(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if isinstance(runner := getcurrent(), BatchRunner):
            with keeping_torch_state():
                x, *others = (*args, *kwargs.values())
                runner.parent.switch(LayerInput(module, x, runner.batch, tuple(others)))

    with ExitStack() as cleanup:
        for module in modules:
            cleanup.enter_context(module.register_forward_pre_hook(pause, with_kwargs=True))
        yield


@contextmanager
def started(run: Run, batches: list[Batch]) -> Iterator[list[BatchRunner]]:
    """Gives a runner for each batch, at its first pause, and unwinds those that are unfinished when the block ends."""
    runners = [BatchRunner(run, batch) for batch in batches]
    with ExitStack() as cleanup:
        for runner in runners:
            cleanup.callback(runner.abandon)
            runner.advance()
        yield runners


def each_input(modules: Collection[nn.Module], run: Run, batches: Iterable[Batch]) -> Iterator[LayerInput]:
    """Runs the batches one after another, and yields what is passed to each call of these modules."""
    with pausing_at(modules):
        for batch in batches:
            with started(run, [batch]) as (runner,):
                while runner.waiting:
                    yield runner.waiting
                    runner.advance()
