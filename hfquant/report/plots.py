"""The card's plots, as SVG with no background, in colours that read on both light and dark pages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from math import nan
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from hfquant.report.results import Report
from hfquant.report.table import duration, megabytes
from hfquant.report.variants import by_size, main_figure, recommend

INK, SOURCE = "#7d8590", "#8b949e"
COLOURS = ("#2f81f7", "#db6d28", "#2ea043", "#a371f7", "#db61a2", "#1b9aaa", "#bb8009", "#e5534b")
STYLE: Any = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "text.parse_math", "legend.frameon"), False),
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",
    "svg.hashsalt": "hfquant",
}

Panel = tuple[str, list[float], list[str]]  # a title, each bar's length, and each bar's label


@contextmanager
def _figure(path: Path, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, height), layout="constrained")
        yield figure
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def _bar_panels(figure: Figure, names: list[str], panels: list[Panel], **style: Any) -> None:
    """Draws the panels side by side, each with a bar for each of `names`."""
    for i, (title, lengths, labels) in enumerate(panels):
        axes = figure.add_subplot(1, len(panels), i + 1)
        axes.bar_label(axes.barh(range(len(names)), lengths, height=0.7, **style), labels, padding=4)
        axes.set(xlim=(0, (1.3 if len(panels) < 3 else 1.55) * max(lengths) or 1), xticks=[])
        axes.set_yticks(range(len(names)), [name if i == 0 else "" for name in names])
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines["bottom"].set_visible(False)


def plot_before_and_after(report: Report, path: Path) -> None:
    sizes: list[float] = [report.source_bytes, report.weight_bytes]
    panels = [("Weight files", sizes, list(map(megabytes, sizes)))]
    for timing in report.measurements.speeds[0].timings if report.measurements and report.measurements.speeds else ():
        times = [timing.source_seconds, timing.seconds]
        panels.append((f"Time, {timing.workload}", times, list(map(duration, times))))
    with _figure(path, 1.35) as figure:
        _bar_panels(figure, ["Source", "This model"], panels, color=[SOURCE, COLOURS[0]])


def plot_layers(report: Report, path: Path) -> None:
    with _figure(path, 3.1) as figure:
        bits, errors = figure.subplots(2, 1, sharex=True)
        for i, name in enumerate(dict.fromkeys(layer.format for layer in report.layers)):
            places = [n for n, layer in enumerate(report.layers, 1) if layer.format == name]
            layers = [report.layers[n - 1] for n in places]
            style = {"color": COLOURS[i % len(COLOURS)], "linewidth": max(0.4, min(8, 330 / len(report.layers)))}
            bits.vlines(places, 0, [layer.bits for layer in layers], label=name, **style)
            errors.vlines(places, 0, [100 * (layer.error or 0) for layer in layers], **style)
        bits.set(ylabel="Bits a weight", ylim=0)
        errors.set(ylabel="Weight error, %", xlabel="Layer, in the model's order", ylim=0)
        errors.xaxis.get_major_locator().set_params(integer=True)
        figure.legend(loc="outside upper left", ncols=5)


def plot_variants(report: Report, path: Path) -> None:
    """Each file's size beside its distance from the source, as bars, which stay readable where files nearly tie."""
    variants, chosen = by_size(report), recommend(report).variant
    sizes: list[float] = [report.source_bytes, *(variant.bytes for variant in variants)]
    panels = [("File size", sizes, list(map(megabytes, sizes)))]
    if figure_name := main_figure(report):
        values = [report.of(variant).figures[figure_name] for variant in variants]
        title = "KL divergence, lower is better" if figure_name == "kl" else f"1 − {figure_name}, lower is better"
        distances = [0, *(value if figure_name == "kl" else 1 - value for value in values)]
        panels.append((title, distances, [f"{distance:.2g}" for distance in distances]))
    names = [
        f"{variant.name} (recommended)" if variant is chosen and variants[1:] else variant.name for variant in variants
    ]
    colours = [COLOURS[0] if variant is chosen else SOURCE for variant in variants]
    with _figure(path, 0.75 + 0.28 * len(variants)) as figure:
        _bar_panels(figure, ["Source", *names], panels, color=["none", *colours], edgecolor=[SOURCE, *colours])


def plot_comparison(reports: Sequence[Report], figure_name: str, path: Path) -> None:
    """Fidelity and speed against size, a point for each recipe."""
    with _figure(path, 3.4) as figure:
        fidelity, speed = figure.subplots(1, 2)
        for report, colour in zip(reports, cycle(COLOURS)):
            size, figures = report.weight_bytes / 1e6, report.figures
            fidelity.scatter(size, figures.get(figure_name, nan), s=60, color=colour, label=report.recipe.get("name"))
            speed.scatter(size, figures.get("speedup", nan), s=60, color=colour)
        fidelity.set(xlabel="Weight files, MB", ylabel=figure_name, xlim=0)
        speed.set(xlabel="Weight files, MB", ylabel="Lowest speed, times the source's", xlim=0)
        speed.axhline(1, color=SOURCE, linestyle="--", linewidth=1)
        figure.legend(loc="outside upper left", ncols=4)
