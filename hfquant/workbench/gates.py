"""Refuses, before any weight is converted, a requirement that could not be decided afterwards."""

from collections.abc import Iterable

from hfquant.common.progress import log
from hfquant.errors import InputError, suggest
from hfquant.recipes.figures import METRICS, PART_FIDELITY, QUALITY, base_name
from hfquant.recipes.requirements import Requirement
from hfquant.workbench.source_model import SourceModel


def check_gates(source: SourceModel, require: Iterable[str], figures: Iterable[str], subject: str) -> None:
    """Raises for a requirement on a figure that the result cannot have, or that lacks its data.

    `figures` are those that the result can have, apart from its task's metrics and the figures of its parts.
    """
    task, samples, possible = source.task, source.evaluation_samples, list(figures)
    possible += [name for part in task.parts for base in possible if (name := f"{part}_{base}") in PART_FIDELITY]
    possible += [name for metric in task.metrics for name in (metric, f"{metric}_drop")]
    for gate in map(Requirement.parse, require):
        gate.check()
        name, metric = gate.figure, base_name(gate.figure)
        if name not in possible:
            raise InputError(f"{subject} has no figure {name}. {suggest('', possible)}")
        if name in QUALITY and (samples is None or (samples.built_in and metric in METRICS)):
            wanted = f"Give --eval-data {task.labels_needed}." if metric in METRICS else "Give it with --eval-data."
            raise InputError(f"Measuring {name} on this model takes data. {wanted}")
        if samples is not None and metric in METRICS and metric not in task.measurable(samples):
            raise InputError(f"{samples.name} cannot measure {name}. {task.why_unmeasurable(samples)}")
        log.info("Requiring %s", gate)
