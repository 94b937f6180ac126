"""A report in words: the rows and the verdict that the card, the terminal and a job summary share."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from hfquant.data.samples import counted
from hfquant.errors import some
from hfquant.recipes.figures import METRICS, QUALITY, Figure, base_name
from hfquant.report.results import FloatLayer, Measurements, Report, Speed, Timing

FIDELITY_PHRASES = {
    "cosine": "a cosine of {} to its vectors",
    "kl": "a KL divergence of {} from it",
    "correlation": "a correlation of {} with its scores",
}
MOST_PATTERNS = 3  # of the names of one module's float matrices, beyond which the module is listed as a whole


class Row(NamedTuple):
    label: str
    before: str
    after: str
    change: str = ""


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.1f} kB"


def times(ratio: float, gain: str, loss: str) -> str:
    return f"{ratio:.2f}× {gain}" if ratio >= 1 else f"{1 / ratio:.2f}× {loss}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds * 1e3:.0f} ms"


def rate(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 100 else 1}f}"


def rows(report: Report) -> list[Row]:
    found = [_size_row("Weight files", report.source_bytes, report.weight_bytes, report.source.dtype)]
    if measured := report.measurements:
        found += [_size_row("Memory for tensors", *measured.memory, report.source.dtype)] if measured.memory else []
        found += measured_rows(measured)
    return found


def _size_row(label: str, before: int, after: int, dtype: str) -> Row:
    return Row(label, f"{megabytes(before)} ({dtype})", megabytes(after), times(before / after, "smaller", "larger"))


def measured_rows(measured: Measurements) -> list[Row]:
    found = []
    for speed in measured.speeds:
        for timing in speed.timings:
            found += _timing_rows(timing, "" if speed.device == "cpu" else " on the GPU")
    for name, value in (measured.fidelity | measured.parts).items():
        figure = figure_of(name)
        found.append(Row(figure.label, figure.form.format(perfect(name)), fidelity_figure(name, value)))
    for name, (before, after) in measured.metrics.items():
        form = figure_of(name).form
        found.append(Row(figure_of(name).label, form.format(before), form.format(after), change(measured, name)))
    return found


def figure_of(name: str) -> Figure:
    """Returns a figure's label and format, or plain ones for a figure from a later release's report."""
    return QUALITY.get(name) or Figure(name, form="{:.4g}")


def perfect(name: str) -> float:
    """A fidelity figure's value for an exact copy."""
    return 0.0 if base_name(name) == "kl" else 1.0


def change(measured: Measurements, metric: str) -> str:
    """A task metric's change, with its paired confidence interval."""
    (before, after), signed = measured.metrics[metric], figure_of(metric).form.replace(":", ":+")
    if (drops := measured.intervals.get(f"{metric}_drop")) is None or (figure := METRICS.get(metric)) is None:
        return signed.format(after - before)
    per_drop = (before if figure.unit == "number" else figure.scale) * (-1 if figure.higher_is_better else 1)
    low, high = (signed.format(end) for end in sorted(per_drop * end + 0.0 for end in drops))
    return f"{signed.format(after - before)} (95% interval {low} to {high})"


def fidelity_figure(name: str, value: float) -> str:
    """Formats `value`, with more digits if it would otherwise round to the perfect value."""
    form, best = figure_of(name).form, perfect(name)
    if value == best or form.format(value) != form.format(best):
        return form.format(value)
    return f"{value:.1e}" if best == 0 else f"{value:.6f}"


def fidelity_phrase(name: str, value: float) -> str:
    return FIDELITY_PHRASES[name].format(fidelity_figure(name, value))


def coverage_notes(report: Report) -> list[str]:
    """Returns a sentence on the quantized layers that the evaluation never ran, if there are any."""
    if not (missed := report.unreached):
        return []
    reached = f"{len(report.layers) - len(missed):,} of {counted(len(report.layers), 'quantized layer')}"
    return [f"The evaluation reached {reached}. The figures say nothing of the others: {some(missed)}."]


def idle_layers(report: Report) -> list[tuple[str, str]]:
    """Each quantized layer that the evaluation did not run, or ran only in part, and what that means."""
    if not (measured := report.measurements):
        return []
    found = [(name, "not reached") for name in report.unreached]
    for name in report.quantized(measured.unused):
        found.append((name, "no token chose this expert" if "experts" in name.split(".") else "the repo never runs it"))
    for name in report.quantized(measured.idle_experts):
        found.append((name, f"no token chose its experts {some(measured.idle_experts[name], 16)}"))
    return found


def _timing_rows(timing: Timing, where: str) -> list[Row]:
    gain = f"{times(timing.speedup, 'faster', 'slower')} (speed {timing.lowest:.2f}–{timing.highest:.2f}×)"
    latency = f"{duration(timing.source_seconds)} ({timing.baseline})", duration(timing.seconds)
    both = (timing.source_seconds, timing.seconds)
    throughput = (f"{rate(timing.count / seconds)} {timing.unit}/s" for seconds in both)
    found = [Row(f"Latency{where}, {timing.description}", *latency, gain)]
    return found + ([Row(f"Throughput{where}, {timing.workload}", *throughput)] if timing.count > 1 else [])


def _speed_range(speed: Speed) -> str:
    """The range of the speedups, in words. If all are slowdowns, it starts with the mildest."""
    ratios = sorted(timing.speedup for timing in speed.timings)
    ends = (ratios[-1], ratios[0]) if ratios[-1] < 1 else (ratios[0], ratios[-1])
    first, last = (times(ratio, "faster", "slower") for ratio in ends)
    shared_word = last.partition("×")[2]
    words = last if first == last else f"{first.removesuffix(shared_word)} to {last}"
    return f"{words} on a {'GPU' if speed.device == 'cuda' else speed.device.upper()}"


def verdict(report: Report) -> str:
    """Returns the card's opening sentence on size, speed and fidelity. It states a loss as plainly as a gain."""
    size = f"{times(report.source_bytes / report.weight_bytes, 'smaller', 'larger')} than its source"
    measured = report.measurements
    if measured is None:
        return f"{size}; its speed and fidelity have not been measured."
    speeds = list(map(_speed_range, measured.speeds))
    main = next((name for name in FIDELITY_PHRASES if name in measured.fidelity), None)
    fidelity = f", with {fidelity_phrase(main, measured.fidelity[main])}" if main else ""
    absent = [name for name, found in (("speed", speeds), ("fidelity", main)) if not found]
    rest = f"; its {' and '.join(absent)} {'have' if absent[1:] else 'has'} not been measured" if absent else ""
    return f"{' and '.join([size, *speeds])}{fidelity}{rest}."


def name_pattern(name: str) -> str:
    """Returns a weight's name with a * for each number of a block or an expert."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def float_rows(report: Report) -> list[tuple[str, int, int, str]]:
    """Groups the matrices that are left in float. Each row has a pattern of names, a count, a size and the reason.

    Those of one reason and one pattern share a row. So do all those of one module, such as a tower, if it has many.
    """
    by_pattern = defaultdict(list)
    for layer in report.float_layers:
        by_pattern[name_pattern(layer.name), layer.reason].append(layer)
    modules = {key: (".".join(key[0].split(".")[:2]), key[1]) for key in by_pattern}
    patterns_in, groups = Counter(modules.values()), defaultdict[tuple[str, str], list[FloatLayer]](list)
    for key, layers in by_pattern.items():
        module, reason = modules[key]
        is_crowded = patterns_in[module, reason] > MOST_PATTERNS
        groups[f"{module}.*" if is_crowded else key[0] if layers[1:] else layers[0].name, reason] += layers
    return [(name, len(own), sum(layer.bytes for layer in own), reason) for (name, reason), own in groups.items()]
