"""Follows a page of docs/guides as a reader would: its fenced blocks from top to bottom, in one folder.

    a first line of `# PATH.EXT`   is saved as that file
    sh                             runs, a command to a line; one that should fail ends in `# exits with N`
    python                         runs, and its names stay for the next
    diff                           edits a copy of the checkout, which later commands then run
    text                           is what the block before it printed; record_guides.py writes it

Any other kind of block is an error, so a guide cannot show something that was never run.
"""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))


@dataclass
class Step:
    language: str
    code: str
    output_lines: slice | None = None  # of the page: the inside of the `text` block that follows
    printed: str = ""

    @property
    def file(self):
        named = re.match(r"# (\S+\.\w+)\n", self.code)
        return named and named[1]


def read_steps(page):
    steps = []
    for block in MarkdownIt().parse(page.read_text()):
        if block.type == "fence" and block.info == "text":
            steps[-1].output_lines = slice(block.map[0] + 1, block.map[1] - 1)
        elif block.type == "fence":
            steps.append(Step(block.info, block.content))
    return steps


class Reader:
    """Works in the current folder. `in_process(*arguments, code=)` may stand in for the hfquant command."""

    def __init__(self, in_process=None, environment=None):
        self.in_process, self.environment = in_process, environment or {}
        self.names = {"__name__": "__main__"}

    def follow(self, page):
        steps = read_steps(page)
        for step in steps:
            lines = textwrap.dedent(self.take(step)).splitlines()
            step.printed = "\n".join(line.rstrip() for line in lines).strip("\n")
        return steps

    def take(self, step):
        if step.file:
            path = self.editable(step.file)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(step.code)
            return ""
        return {"sh": self.shell, "python": self.python, "diff": self.patch}[step.language](step.code)

    def shell(self, code):
        return "".join(map(self.command, code.replace("\\\n", " ").splitlines()))

    def command(self, line):
        stated = re.search(r"# exits with (\d+)$", line)
        status, words = int(stated[1]) if stated else 0, shlex.split(line, comments=True)
        if words[:1] == ["hfquant"] and self.in_process:
            done = self.in_process(*words[1:], code=status)
            out, err = done.out, done.err
        else:  # with -m, a copy of the package in this folder comes before the installed one
            python = shlex.quote(sys.executable)
            script = f'python() {{ command {python} "$@"; }}\nhfquant() {{ python -m hfquant "$@"; }}\n{line}'
            environment = os.environ | self.environment
            done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
            assert done.returncode == status, f"{line}\n{done.stderr}"
            out, err = done.stdout, done.stderr
        return out + (err[err.index("Error: ") :] if status else "")

    def python(self, code):
        with redirect_stdout(io.StringIO()) as printed:
            exec(code, self.names)
        return printed.getvalue()

    def patch(self, diff):
        """Each hunk starts with `@@ PATH`, and is placed by its context alone."""
        for name, hunk in re.findall(r"^@@ (\S+)\n((?:[ +-].*\n)+)", diff, re.MULTILINE):
            lines, path = hunk.splitlines(keepends=True), self.editable(name)
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            assert path.read_text().count(old) == 1, f"The guide's diff no longer fits {name}:\n{old}"
            path.write_text(path.read_text().replace(old, new))
        return ""

    def editable(self, name):
        if name.startswith("hfquant/") and not Path("hfquant").exists():
            for folder in ("hfquant", "recipes", "model_cards", "tests/helpers"):
                shutil.copytree(ROOT / folder, folder)
            self.in_process = None
        return Path(name)
