"""A result with a file for each GGUF type, in words: which file to take, and the tables that compare them."""

import json
import shlex
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

from hfquant.common.atomic import replacing
from hfquant.recipes.figures import PARTS
from hfquant.recipes.requirements import Requirement
from hfquant.report.results import RECIPE_FILE, RECOMMENDED, Measurements, Report, Variant
from hfquant.report.table import change, fidelity_figure, fidelity_phrase, figure_of, megabytes, rate, times

FAITHFUL = {  # how close to the source a file must be for its size to decide, and that in words
    "kl": (Requirement("kl", "<=", 0.05), "a KL divergence of at most 0.05"),
    "cosine": (Requirement("cosine", ">=", 0.995), "a cosine of at least 0.995"),
    "correlation": (Requirement("correlation", ">=", 0.999), "a correlation of at least 0.999"),
}
COLUMNS = {
    "cosine": "Cosine",
    "correlation": "Correlation",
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


def conversions(report: Report) -> list[Report]:
    """A report for each conversion that made some of the result's files, with that conversion's settings and files."""
    found: list[Report] = []
    for variant in report.variants:
        own = [other for other in report.variants if other.origin == variant.origin]
        if variant is own[0]:
            settings = dict(variant.origin or {}) | {"variants": own, "measurements": variant.measurements}
            found.append(report.model_copy(update=settings))
    return found


def command(conversion: Report) -> str:
    """Returns the shell lines that repeat one conversion.

    In a result of several conversions, the saved recipe file lists all their types, so these lines write their own.
    """
    lines = [shlex.join(conversion.command)]
    if conversion.variants[0].origin and RECIPE_FILE in conversion.command:
        lines.insert(0, f"echo {shlex.quote(json.dumps(conversion.recipe))} > {RECIPE_FILE}")
    return "\n".join(lines)


def main_figure(report: Report) -> str | None:
    """The fidelity figure that ranks the files, if all were measured, and in the same way."""
    if len(_methods(report.variants)) > 1:
        return None
    return next((name for name in FAITHFUL if all(name in part.figures for part in report.parts)), None)


def _methods(variants: list[Variant]) -> set[tuple[str | None, str | None]]:
    """The data and the runtimes that these files' fidelity was measured with."""
    return {(found.data, found.runtime) for variant in variants if (found := variant.measurements)}


def recommend(report: Report) -> Recommendation:
    """Chooses the smallest file that is `FAITHFUL`, or else the closest to the source.

    A file that misses a requirement, or that was not measured, is passed over unless all are like that.
    """
    passing = [variant for variant in report.variants if not report.of(variant).misses] or report.variants
    which = "file" if len(passing) == len(report.variants) else "file that meets the requirements"
    figures = {variant.name: report.of(variant).figures for variant in passing}
    if (figure := next((name for name in FAITHFUL for found in figures.values() if name in found), None)) is None:
        return Recommendation(_largest(passing), f"fidelity was not measured, and it is the largest quantized {which}")
    (bound, words), values = FAITHFUL[figure], {name: own[figure] for name, own in figures.items() if figure in own}
    measured = [variant for variant in passing if variant.name in values]
    which = which if len(measured) == len(passing) else f"measured {which}"
    if faithful := [variant for variant in measured if bound.holds(values[variant.name])]:
        return Recommendation(min(faithful, key=lambda v: v.bytes), f"it is the smallest {which} with {words}")
    if len(_methods(measured)) > 1:
        return Recommendation(_largest(measured), f"no {which} has {words}, and it is the largest quantized one")
    closest = (min if figure == "kl" else max)(measured, key=lambda variant: values[variant.name])
    return Recommendation(closest, f"no {which} has {words}, and it is the closest to the source")


def _largest(variants: list[Variant]) -> Variant:
    return max(variants, key=lambda variant: (variant.name != "F16", variant.bytes))


def caveats(report: Report) -> list[str]:
    """Returns sentences on how the files behave unlike their source. One that is not true of all names its files."""
    own = {variant.name: report.of(variant).caveats for variant in report.variants}
    others = [caveat for caveat in report.caveats if not any(caveat in found for found in own.values())]
    return [*_attributed(own), *others]


def notes(report: Report) -> list[str]:
    """What a reader of the table must know: what was not measured, and which figures cannot be compared."""
    own = {
        variant.name: variant.measurements.notes
        if variant.measurements
        else [f"Speed and fidelity were not measured, because {report.of(variant).unmeasured}."]
        for variant in report.variants
    }
    found = _attributed(own)
    if len(_methods(report.variants)) > 1:
        found.append(
            "The files were not all measured on the same data in the same runtime. "
            "Compare the fidelity only of those that were."
        )
    speeds = [speed for variant in report.variants if variant.measurements for speed in variant.measurements.speeds]
    if len({(speed.hardware, speed.threads, speed.kernel) for speed in speeds}) > 1:
        found.append("The files were not all timed on the same machine. Compare the speeds only of those that were.")
    return found


def _attributed(sentences: dict[str, list[str]]) -> list[str]:
    """Merges the files' sentences. One that only some files have starts with those files' names."""
    found = []
    for sentence in dict.fromkeys(chain.from_iterable(sentences.values())):
        names = [name for name, own in sentences.items() if sentence in own]
        found.append(sentence if len(names) == len(sentences) else f"{', '.join(names)}: {sentence}")
    return found


def verdict(report: Report) -> str:
    """One sentence on the recommended file. Speed is left to the table, which says what it is relative to."""
    variant = recommend(report).variant
    size = f"{megabytes(variant.bytes)}, {times(report.source_bytes / variant.bytes, 'smaller', 'larger')}"
    start = f"{variant.name}{', the recommended file,' if report.variants[1:] else ''} is {size} than its source"
    if (figure := main_figure(report.of(variant))) is None:
        return f"{start}; its fidelity has not been measured."
    fidelity = fidelity_phrase(figure, report.of(variant).figures[figure])
    runtime = variant.measurements.runtime if variant.measurements else None
    return f"{start}, with {fidelity}{f' in {runtime}' if runtime else ''}."


def write_pointers(report: Report, folder: Path) -> list[str]:
    """Writes the files that name the recommended variant, such as Ollama's Modelfile, and returns their names."""
    for name, text in report.packaging.pointers.items():
        with replacing(folder / name, follow_link=False) as partial:
            partial.write_bytes(text.replace(RECOMMENDED, recommend(report).variant.file, 1).encode())
    return list(report.packaging.pointers)


def table(report: Report) -> Table:
    """The files, from the largest to the smallest. To keep it narrow, kinds of text and task metrics are sections."""
    files = by_size(report)
    measured = [(variant.file, variant.measurements) for variant in files if variant.measurements]
    kinds = [_kind_cells(file, found) for file, found in measured if found.parts]
    metrics = [{"File": file} | _metric_cells(found, name) for file, found in measured for name in found.metrics]
    lines: list[list[str]] = []
    for cells in filter(None, (list(map(_cells, files)), kinds, metrics)):
        header = list(dict.fromkeys(title for row in cells for title in row))
        lines += [[], header, *([row.get(title, "") for title in header] for row in cells)]
    return Table(lines[1], lines[2:])


def _kind_cells(file: str, measured: Measurements) -> dict[str, str]:
    figure = "kl" if any(name.endswith("_kl") for name in measured.parts) else "cosine"
    names = {f"{part}_{figure}": words.capitalize() for part, words in PARTS.items()}
    cells = {names.get(name, name): fidelity_figure(name, value) for name, value in measured.parts.items()}
    return {f"{COLUMNS[figure]} on": file} | cells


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
