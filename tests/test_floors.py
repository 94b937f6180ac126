"""The oldest versions that pyproject.toml allows are those that CI installs."""

import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from hfquant.loader.internals import TESTED_VERSION

ROOT = Path(__file__).parents[1]


def test_each_pinned_version_is_the_declared_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values()))
    floors = {each.name: Version(s.version) for each in declared for s in each.specifier if s.operator == ">="}
    lines = (ROOT / ".ci" / "floors.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert {name: Version(pin) for name, pin in pins.items()} == {name: floors[name] for name in pins}
    assert pins["transformers"] == TESTED_VERSION
