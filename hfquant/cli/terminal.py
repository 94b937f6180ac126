"""What the command line prints. Results go to stdout; progress and errors go to stderr."""

import json
import logging
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from hfquant.common.text import printable

if TYPE_CHECKING:
    from hfquant.hub.publish import Pushed
    from hfquant.report.results import Layer, Needs, Report


SECONDS_OF_SILENCE = 50  # where stderr is no terminal, and so has no bars, a line follows after this long


class _Progress(logging.Handler):
    """Prints log records to stderr without breaking a progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self.printed_at, self.ended = time.monotonic(), threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(printable(prefix + record.getMessage()), file=sys.stderr)
        self.printed_at = time.monotonic()

    def break_silences(self, log: logging.Logger) -> None:
        """Runs on a thread of its own, since one step, such as a large layer, can take many minutes."""
        from hfquant.common.progress import status

        while not self.ended.wait(self.printed_at + SECONDS_OF_SILENCE - time.monotonic()):
            if time.monotonic() >= self.printed_at + SECONDS_OF_SILENCE:
                self.printed_at = time.monotonic()
                log.info("%s", status())


def show_progress(quiet: bool = False) -> None:
    end_progress()
    log, handler = logging.getLogger("hfquant"), _Progress()
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.ERROR if quiet else logging.INFO)
    if not sys.stderr.isatty():
        threading.Thread(target=handler.break_silences, args=(log,), daemon=True).start()


def end_progress() -> None:
    for handler in logging.getLogger("hfquant").handlers:
        if isinstance(handler, _Progress):
            handler.ended.set()


def say(text: object) -> None:
    print(printable(text))


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(title), overflow="fold") for title in header), box=SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(" ".join(printable(cell).split())) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def print_report(report: "Report") -> None:
    from hfquant.report import table, variants

    if report.variants:
        print_table(*variants.table(report))
        for line in (f"{report.name}: {variants.verdict(report)}", *variants.notes(report)):
            say(line)
        return
    print_table(("", "Source", str(report.recipe.get("name", "")), "Change"), table.rows(report))
    say(f"{report.name}: {table.verdict(report)}")
    if measured := report.measurements:
        paths = [line for speed in measured.speeds if speed.path for line in speed.path.splitlines()]
        for line in (*paths, *table.coverage_notes(report), *measured.notes):
            say(line)


def print_layers(report: "Report") -> None:
    """Prints what was quantized and what was not. Layers whose names differ only in an index share a row."""
    from hfquant.report.table import float_rows, megabytes, name_pattern

    for variant in report.variants:
        say(variant.file)
        print_layers(report.of(variant))
    layers, dropped = report.layers, report.dropped
    groups: dict[tuple[str, str], list[Layer]] = defaultdict(list)
    for layer in layers:
        groups[name_pattern(layer.name), layer.format].append(layer)
    rows = []
    for (pattern, format), members in groups.items():
        size = sum(layer.bytes for layer in members)
        errors = [layer.error for layer in members if layer.error is not None]
        bits = 8 * size / sum(layer.weights for layer in members)
        name = pattern if members[1:] else members[0].name
        worst = f"{max(errors):.1%}" if errors else ""
        rows.append((name, len(members), format, megabytes(size), f"{bits:.2f}", worst))
    if rows:
        print_table(("Quantized", "Count", "Format", "Size", "Bits", "Largest error"), rows)
    if floats := [(name, count, megabytes(size), reason) for name, count, size, reason in float_rows(report)]:
        print_table(("Left in float", "Count", "Size", "Reason"), floats)
    if dropped:
        say(f"Dropped as obsolete: {', '.join(dropped)}")


def print_preview(report: "Report", as_json: bool) -> None:
    from hfquant.report.table import megabytes

    is_estimate = report.is_estimate
    if as_json:
        found = report_json(report, layers=True) | ({"estimate": True} if is_estimate else {})
        return print_json(found | ({"needs": report.needs.model_dump()} if report.needs else {}))
    print_layers(report)
    sizes = ", ".join(f"{megabytes(variant.bytes)} as {variant.name}" for variant in report.variants)
    sizes = sizes or ("an estimated " if is_estimate else "") + megabytes(report.weight_bytes)
    say(f"The weights would go from {megabytes(report.source_bytes)} to {sizes}.")
    if report.needs:
        print_needs(report.needs)


def print_needs(needs: "Needs") -> None:
    from hfquant.common.progress import duration
    from hfquant.report.table import megabytes

    work = f"Calibrating on up to {needs.tokens:,} tokens at --effort {needs.effort}" if needs.effort else "Rounding"
    memory = f"{needs.memory_bytes / 1e9:.1f} GB of memory"
    memory += f", and {needs.gpu_bytes / 1e9:.1f} GB on the GPU" if needs.gpu_bytes else ""
    say(f"{work} would take about {duration(needs.seconds)} and {memory}. Measuring the result comes after that.")
    disk = {
        "the download": needs.download_bytes,
        "the result": needs.result_bytes,
        "saved progress": needs.progress_bytes,
    }
    say(f"It needs disk space for {', '.join(f'{use} ({megabytes(size)})' for use, size in disk.items() if size)}.")


def print_pushed(pushed: "Pushed") -> None:
    from huggingface_hub import constants

    where = pushed.pull_request or f"{constants.ENDPOINT}/{pushed.repo}"
    say(f"{'Pushed to' if pushed.changed else 'Nothing changed at'} {where} (commit {pushed.commit[:8]})")


def print_comparison(reports: "list[Report]") -> None:
    from hfquant.recipes.figures import FIGURES, PART_FIDELITY

    left_out = ("memory_megabytes", "speedup", *PART_FIDELITY)
    names = [name for name in reports[0].figures if name in FIGURES and name not in left_out]
    perfect = {"megabytes": reports[0].source_bytes / 1e6}
    perfect |= {name: 0 for name in names if name.endswith(("kl", "_drop"))}
    rows = [("source", *(reports[0].figures.get(f"float_{name}", perfect.get(name, 1)) for name in names))]
    rows += [(report.recipe["name"], *(report.figures.get(name, float("nan")) for name in names)) for report in reports]
    print_table(("recipe", *names), ((label, *(f"{value:.4g}" for value in values)) for label, *values in rows))


def report_json(report: "Report", layers: bool = False) -> dict[str, Any]:
    details = {"layers", "float_layers", "dropped", "measurements"} if layers else set()
    found = report.model_dump(mode="json", include={"source", "recipe", *details})
    checks = [check.model_dump(exclude_defaults=True) for check in report.checks]
    found |= {"figures": report.figures, "requirements": checks}
    if report.variants:
        from hfquant.report.variants import recommend

        found["recommended"] = recommend(report).variant.file
        found["variants"] = [
            variant.model_dump(mode="json", include={"name", "label", "file", "bytes", *details})
            | {"figures": report.of(variant).figures}
            for variant in report.variants
        ]
    return found
