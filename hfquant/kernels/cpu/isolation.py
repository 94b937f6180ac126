"""Runs a check of the kernels where none of the caller's modes reach it: autocast, tracing, a default device."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread

import torch


def isolated(check: Callable[[], bool]) -> bool:
    """Runs `check` in a new thread, which has none of the caller's torch modes, and returns its result.

    It uses a plain Thread because an executor refuses work once the main thread has returned.
    """
    outcome: Future[bool] = Future()

    def run() -> None:
        try:
            outcome.set_result(check())
        except BaseException as error:
            outcome.set_exception(error)

    thread = Thread(target=run, name="hfquant self-check")
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 and later start no thread at shutdown, and a container may have none to spare
        with _modes_suspended():
            return check()
    thread.join()
    return outcome.result()


@contextmanager
def _modes_suspended() -> Iterator[None]:
    """Turns torch's modes off in this thread. This is the last resort, since most have only private switches."""
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with (
            torch._C.DisableTorchFunction(),  # a default device
            torch._C._DisableTorchDispatch(),  # fake tensors, counters of operations
            torch._C._DisableFuncTorch(),  # vmap, grad
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]
