"""A report in words: the rows and the verdict that the card, the terminal and a job summary share."""

from typing import NamedTuple

from hfquant.report.results import Measurements, Report, Speed, Timing

FIDELITY = {  # each figure's label, its value for an exact copy, and its number format
    "cosine": ("Cosine to the source's vectors", 1.0, "{:.4f}"),
    "kl": ("KL divergence from the source", 0.0, "{:.4f}"),
    "agreement": ("Same top choice as the source", 1.0, "{:.1%}"),
    "correlation": ("Correlation with the source's scores", 1.0, "{:.4f}"),
    "perplexity_ratio": ("Perplexity over the source's", 1.0, "{:.3f}"),
}
METRICS = {
    "accuracy": ("Accuracy", "{:.2%}"),
    "spearman": ("Spearman × 100", "{:.2f}"),
    "perplexity": ("Perplexity", "{:.2f}"),
    "wer": ("Word error rate", "{:.2%}"),
}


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
    for name, value in measured.fidelity.items():
        label, perfect, form = FIDELITY.get(name, (name, 1.0, "{:.4g}"))
        found.append(Row(label, form.format(perfect), fidelity_figure(name, value)))
    for name, (before, after) in measured.metrics.items():
        label, form = METRICS.get(name, (name, "{:.4g}"))
        change = form.replace(":", ":+").format(after - before)
        found.append(Row(label, form.format(before), form.format(after), change))
    return found


def fidelity_figure(name: str, value: float) -> str:
    """Formats `value`, with more digits if it would otherwise round to the perfect value."""
    _, perfect, form = FIDELITY.get(name, (name, 1.0, "{:.4g}"))
    if value == perfect or form.format(value) != form.format(perfect):
        return form.format(value)
    return f"{value:.1e}" if perfect == 0 else f"{value:.6f}"


def _timing_rows(timing: Timing, where: str) -> list[Row]:
    change = f"{times(timing.speedup, 'faster', 'slower')} (speed {timing.lowest:.2f}–{timing.highest:.2f}×)"
    latency = f"{duration(timing.source_seconds)} ({timing.baseline})", duration(timing.seconds)
    both = (timing.source_seconds, timing.seconds)
    throughput = (f"{rate(timing.count / seconds)} {timing.unit}/s" for seconds in both)
    found = [Row(f"Latency{where}, {timing.description}", *latency, change)]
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
    """One sentence, which states a loss as plainly as a gain."""
    size = f"{times(report.source_bytes / report.weight_bytes, 'smaller', 'larger')} than its source"
    measured = report.measurements
    if measured is None:
        return f"{size}; its speed and fidelity have not been measured."
    speeds = list(map(_speed_range, measured.speeds))
    words = {
        "cosine": "a cosine of {} to its vectors",
        "kl": "a KL divergence of {} from it",
        "correlation": "a correlation of {} with its scores",
    }
    main = next((name for name in words if name in measured.fidelity), None)
    fidelity = f", with {words[main].format(fidelity_figure(main, measured.fidelity[main]))}" if main else ""
    absent = [name for name, found in (("speed", speeds), ("fidelity", main)) if not found]
    rest = f"; its {' and '.join(absent)} {'have' if absent[1:] else 'has'} not been measured" if absent else ""
    return f"{' and '.join([size, *speeds])}{fidelity}{rest}."
