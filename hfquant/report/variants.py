"""A result with a file for each GGUF type, in words: which file to take, and the tables that compare them."""

from itertools import groupby
from typing import NamedTuple

from hfquant.recipes.figures import PARTS
from hfquant.recipes.requirements import Requirement
from hfquant.report.results import Measurements, Report, Variant
from hfquant.report.table import change, fidelity_figure, figure_of, megabytes, rate, times

FAITHFUL = {  # how close to the source a file must be for its size to decide, and that in words
    "kl": (Requirement("kl", "<=", 0.05), "a KL divergence of at most 0.05"),
    "cosine": (Requirement("cosine", ">=", 0.995), "a cosine of at least 0.995"),
}
COLUMNS = {
    "cosine": "Cosine",
    "kl": "KL divergence",
    "agreement": "Same top choice",
    "perplexity_ratio": "Perplexity ratio",
}


class Recommendation(NamedTuple):
    variant: Variant
    reason: str  # the rule that chose it


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]  # after an empty one comes the header of another section

    @property
    def sections(self) -> list["Table"]:
        blocks = (list(rows) for is_filled, rows in groupby([self.header, *self.rows], bool) if is_filled)
        return [Table(header, rows) for header, *rows in blocks]


def by_size(report: Report) -> list[Variant]:
    return sorted(report.variants, key=lambda variant: -variant.bytes)


def main_figure(report: Report) -> str | None:
    """The fidelity figure that ranks the files, if they were measured."""
    return next((name for name in FAITHFUL if all(name in part.figures for part in report.parts)), None)


def recommend(report: Report) -> Recommendation:
    """A file that misses a requirement is passed over, unless they all do."""
    passing = [variant for variant in report.variants if not report.of(variant).misses] or report.variants
    which = "file" if len(passing) == len(report.variants) else "file that meets the requirements"
    if (figure := main_figure(report)) is None:
        largest = max(passing, key=lambda variant: (variant.name != "F16", variant.bytes))
        return Recommendation(largest, f"fidelity was not measured, and it is the largest quantized {which}")
    (bound, words), values = FAITHFUL[figure], {v.name: report.of(v).figures[figure] for v in passing}
    if faithful := [variant for variant in passing if bound.holds(values[variant.name])]:
        return Recommendation(min(faithful, key=lambda v: v.bytes), f"it is the smallest {which} with {words}")
    closest = (min if figure == "kl" else max)(passing, key=lambda variant: values[variant.name])
    return Recommendation(closest, f"no {which} has {words}, and it is the closest to the source")


def verdict(report: Report) -> str:
    """One sentence on the recommended file. Speed is left to the table, which says what it is relative to."""
    variant = recommend(report).variant
    size = f"{megabytes(variant.bytes)}, {times(report.source_bytes / variant.bytes, 'smaller', 'larger')}"
    start = f"{variant.name}{', the recommended file,' if report.variants[1:] else ''} is {size} than its source"
    if (figure := main_figure(report)) is None:
        return f"{start}; its fidelity has not been measured."
    value = fidelity_figure(figure, report.of(variant).figures[figure])
    fidelity = f"a KL divergence of {value} from it" if figure == "kl" else f"a cosine of {value} to its vectors"
    runtime = variant.measurements.runtime if variant.measurements else None
    return f"{start}, with {fidelity}{f' in {runtime}' if runtime else ''}."


def table(report: Report) -> Table:
    """The files, from the largest to the smallest. To keep it narrow, kinds of text and task metrics are sections."""
    files = by_size(report)
    measured = [(variant.file, variant.measurements) for variant in files if variant.measurements]
    kinds = [{"KL divergence on": file} | _kind_cells(found) for file, found in measured if found.parts]
    metrics = [{"File": file} | _metric_cells(found, name) for file, found in measured for name in found.metrics]
    lines: list[list[str]] = []
    for cells in filter(None, (list(map(_cells, files)), kinds, metrics)):
        header = list(dict.fromkeys(title for row in cells for title in row))
        lines += [[], header, *([row.get(title, "") for title in header] for row in cells)]
    return Table(lines[1], lines[2:])


def _kind_cells(measured: Measurements) -> dict[str, str]:
    names = {f"{part}_kl": words.capitalize() for part, words in PARTS.items()}
    return {names.get(name, name): fidelity_figure(name, value) for name, value in measured.parts.items()}


def _metric_cells(measured: Measurements, name: str) -> dict[str, str]:
    figure = figure_of(name)
    before, after = map(figure.form.format, measured.metrics[name])
    return {"Metric": figure.label, "Source": before, "This file": after, "Change": change(measured, name)}


def _cells(variant: Variant) -> dict[str, str]:
    cells = {"File": variant.file, "Size": megabytes(variant.bytes)}
    if variant.layers:
        bits = 8 * sum(layer.bytes for layer in variant.layers) / sum(layer.weights for layer in variant.layers)
        cells["Bits"] = f"{bits:.2f}"
    return cells | (_measured_cells(variant.measurements) if variant.measurements else {})


def _measured_cells(measured: Measurements) -> dict[str, str]:
    cells = {COLUMNS.get(name, name): fidelity_figure(name, value) for name, value in measured.fidelity.items()}
    for timing in (timing for speed in measured.speeds for timing in speed.timings):
        title = "Speed" if timing.workload == "single" else timing.workload.capitalize()
        speed = f"{rate(timing.count / timing.seconds)} ({timing.speedup:.2f}× {timing.baseline})"
        cells[f"{title}, {timing.unit}/s"] = speed
    return cells
