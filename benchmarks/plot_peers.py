"""Draws the README's plot from the table of the fastest peers in docs/benchmarks.md. Run it whenever that changes."""

from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
PAGE, PLOT = DOCS / "benchmarks.md", DOCS / "peers.svg"
HEADER = "| Model | Work | hfquant | Fidelity | Fastest peer | Its speed | Its fidelity | Lead |"
PANELS = {
    "A batch, or prefill": ("batch", "prefill"),
    "One input, or decode": ("single", "decode", "one clip"),
    "Eight sequences": ("eight",),
    "Decode after a long context": ("long decode",),
}
# Mid tones on a transparent ground, so that one file serves light and dark pages.
INK, OURS, THEIRS = "#767e88", "#2f81f7", "#c9690c"
STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "hfquant",  # the same figures give the same file
    **dict.fromkeys(("text.color", "ytick.labelcolor", "axes.edgecolor"), INK),
}


class Row(NamedTuple):
    model: str
    work: str
    speedup: str
    fidelity: str
    peer: str
    peer_speedup: str
    peer_fidelity: str
    lead: str


def read_rows(page: str) -> list[Row]:
    """The rows of the first table under HEADER that some panel shows."""
    if HEADER not in page:
        raise ValueError(f"The page has no table headed {HEADER}")
    lines = page.split(HEADER)[1].split("\n\n")[0].splitlines()[2:]
    rows = [Row(*(cell.strip() for cell in line.split("|")[1:-1])) for line in lines]
    return [row for row in rows if any(row.work in works for works in PANELS.values())]


def draw_panel(axes: Axes, title: str, rows: list[Row], models: list[str]) -> None:
    for row in rows:
        ours = (row.speedup, -0.2, OURS, [row.fidelity])
        theirs = (row.peer_speedup, 0.2, THEIRS, [row.peer, row.peer_fidelity])
        for speedup, offset, color, words in (ours, theirs):
            bar = axes.barh(models.index(row.model) + offset, float(speedup), 0.36, color=color)
            axes.bar_label(bar, [f"{float(speedup):.1f}×  {', '.join(filter(None, words))}"], padding=3, fontsize=8)
    axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(rows: list[Row], path: Path) -> None:
    shown = {title: [row for row in rows if row.work in works] for title, works in PANELS.items()}
    pairs = [list(shown)[:2], list(shown)[2:]]  # the panels in each line of the figure, which share their models
    models = [list(dict.fromkeys(row.model for title in pair for row in shown[title])) for pair in pairs]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9.6, 1.1 + 0.44 * sum(map(len, models))))
        lines = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=list(map(len, models)))
        figure.subplots_adjust(left=0.215, right=1, top=0.91, bottom=0, wspace=0.03, hspace=0.14)
        for panels, pair, names in zip(lines, pairs, models, strict=True):
            for axes, title in zip(panels, pair, strict=True):
                draw_panel(axes, title, shown[title], names)
            panels[0].set_yticks(range(len(names)), [name.replace(", ", "\n") for name in names])
            panels[0].invert_yaxis()
        fastest = max(float(speedup) for row in rows for speedup in (row.speedup, row.peer_speedup))
        lines[0, 0].set_xlim(0, 1.6 * fastest)  # room for the labels
        figure.text(0.005, 0.975, "Speed over float32, and fidelity to it (cosine: 1 is best; KL and WER: 0 is best)")
        keys = [Patch(color=OURS, label="hfquant"), Patch(color=THEIRS, label="the fastest peer")]
        figure.legend(handles=keys, loc="upper right", ncols=2, frameon=False, borderaxespad=0.2)
        figure.savefig(path, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    draw(read_rows(PAGE.read_text()), PLOT)
