"""A GitHub Actions step's outputs, and its part of the job summary."""

import json
import os
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from hfquant.common.text import code, markdown, masked

if TYPE_CHECKING:
    from hfquant.report.results import Report

MAX_MATRIX_JOBS = 256  # GitHub fails a workflow whose matrix has more


def set_outputs(**values: Any) -> None:
    """Writes each value exactly, apart from masking tokens. Mappings, lists and booleans become JSON."""
    for name, value in values.items():
        text = masked(_strict_json(value) if isinstance(value, dict | list | bool) else str(value or ""))
        if "\n" in text or "\r" in text:  # a delimiter that the text cannot know keeps it from defining another output
            delimiter = secrets.token_hex(16)
            _append("GITHUB_OUTPUT", f"{name}<<{delimiter}\n{text}\n{delimiter}\n")
        else:
            _append("GITHUB_OUTPUT", f"{name}={text}\n")


def _strict_json(value: Any) -> str:
    """Returns `value` as JSON, with null for NaN and infinity, which JSON lacks."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None))


def summarize(report: "Report") -> None:
    from hfquant.report import table, variants

    lines = [f"### {markdown(report.name)}, {markdown(report.recipe.get('name'))}", ""]
    if report.variants:
        header, rows = variants.table(report)
        lines += [markdown(variants.verdict(report)), "", _row(header), "|---|" + "--:|" * (len(header) - 1)]
        lines += map(_row, rows)
    else:
        lines += [markdown(table.verdict(report)), "", "| | Source | This model | Change |", "|---|--:|--:|---|"]
        lines += map(_row, table.rows(report))
    lines += ["", *(f"- {'Meets' if check.met else '**Misses**'} {code(check)}" for check in report.checks), ""]
    _append("GITHUB_STEP_SUMMARY", "\n".join(lines) + "\n")


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(markdown, cells))} |"


def summarize_failure(name: str, error: object) -> None:
    _append("GITHUB_STEP_SUMMARY", f"**{markdown(name)} failed.** {markdown(error)}\n\n")


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with open(path, "a", encoding="utf-8", errors="surrogateescape", newline="") as file:  # noqa: PTH123
            file.write(text)
