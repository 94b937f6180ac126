"""Estimates from measured progress, and the lines that piped output gets."""

import logging
import time

from hfquant.cli import terminal
from hfquant.common import progress


def test_the_time_left_goes_by_the_recent_steps_and_not_by_those_that_were_saved(monkeypatch):
    ends = iter([0, *[100] * 40, 400, 460, 520])
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(ends))
    with progress.Meter("Rounding", 100) as meter:
        assert progress.status() == "Rounding: 0 of 100 done"
        for _ in range(43):
            meter.advance()
        assert progress.status() == "Rounding: 43 of 100 done, about 57 minutes left"
    assert progress.status() == "Still working"


def test_piped_output_gets_a_line_while_one_step_goes_on(monkeypatch, capsys):
    log = logging.getLogger("hfquant")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    monkeypatch.setattr(terminal, "SECONDS_OF_SILENCE", 0.01)
    terminal.show_progress()
    printed, deadline = "", time.monotonic() + 60
    for _ in progress.track([1], "Rounding"):
        while "Rounding: 0 of 1 done" not in printed and time.monotonic() < deadline:
            time.sleep(0.01)
            printed += capsys.readouterr().err
    terminal.end_progress()
    assert "Rounding: 0 of 1 done" in printed
