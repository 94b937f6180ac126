"""From a plan to the parts of each weight, by whichever route its methods need."""

from collections.abc import Callable, Iterator
from itertools import chain

from hfquant.formats import Parts
from hfquant.methods.base import Job
from hfquant.methods.calibration import Calibration, encode_calibrated
from hfquant.plan import Plan
from hfquant.ranges import settle_ranges

Encoded = Iterator[tuple[Job, Parts]]


def encode(plan: Plan, calibration: Callable[[], Calibration]) -> tuple[Plan, Encoded]:
    """The plan as the data has settled it, and its weights, made one at a time. Data is asked for only if needed."""
    if any(job.method.observes == "ranges" for job in plan.jobs):
        plan = settle_ranges(plan, calibration())
    in_turn = [job for job in plan.jobs if job.method.observes == "moments"]
    alone = ((job, job.method.encode(job, job.observed)) for job in plan.jobs if job.method.observes != "moments")
    return plan, chain(encode_calibrated(in_turn, calibration()) if in_turn else (), alone)
