"""The texts that ship with hfquant, which were written for it. Each is a line of a file, with \\n for a line break."""

from collections import defaultdict
from pathlib import Path

from hfquant.data.samples import Sample, Samples


def built_in_text(name: str) -> Samples:
    """`probe` to measure on, or `calibration` to calibrate on."""
    return Samples(f"hfquant's {name} text", [Sample(_unescaped(line)) for line in _lines(name)], built_in=True)


def built_in_openings() -> dict[str, list[str]]:
    """Beginnings for a language model to continue, by kind: prose, chat, code, maths and languages."""
    found = defaultdict(list, prose=[_unescaped(line)[:120].rpartition(" ")[0] for line in _lines("calibration")])
    for kind, _, text in (line.partition("\t") for line in _lines("openings")):
        found[kind].append(_unescaped(text))
    return found


def _lines(name: str) -> list[str]:
    return list(filter(None, Path(__file__).with_name(f"{name}.txt").read_text(encoding="utf-8").splitlines()))


def _unescaped(line: str) -> str:
    return line.replace("\\n", "\n")
