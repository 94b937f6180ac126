"""Progress goes to the `hfquant` logger, and on a terminal to a bar."""

import logging
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Self, TypeVar

from tqdm.auto import tqdm

log = logging.getLogger("hfquant")
Item = TypeVar("Item")

_running: list["Meter"] = []


class Meter:
    """Counts the steps of one piece of work, and from their measured times tells how long the rest will take."""

    def __init__(self, description: str, total: int | None) -> None:
        self.description, self.total = description, total
        self.times = [time.monotonic()]  # of the start, and of each step's end

    def __enter__(self) -> Self:
        log.info("%s", self.description)
        self.bar = tqdm(total=self.total, leave=False, disable=None if log.isEnabledFor(logging.INFO) else True)
        _running.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _running.remove(self)
        self.bar.close()

    def advance(self) -> None:
        self.times.append(time.monotonic())
        self.bar.update()

    def seconds_left(self) -> float | None:
        """The first quarter of the time is left out. It holds the setting up, and any steps that were saved earlier."""
        times = list(self.times)
        recent = [end for end in times[1:] if end >= times[0] + (times[-1] - times[0]) / 4]
        if self.total is None or len(recent) < 2:
            return None
        return (recent[-1] - recent[0]) / (len(recent) - 1) * (self.total - len(times) + 1)

    def __str__(self) -> str:
        done, left = f"{len(self.times) - 1:,}" + (f" of {self.total:,}" if self.total else ""), self.seconds_left()
        return f"{self.description}: {done} done" + ("" if left is None else f", about {duration(left)} left")


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    with Meter(description, len(items) if isinstance(items, Sized) else total) as meter:
        for item in items:
            yield item
            meter.advance()


def status() -> str:
    """Says what is being done now."""
    return next((str(meter) for meter in _running[-1:]), "Still working")


def duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
