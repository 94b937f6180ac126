"""Everything on a model card, as data. It is saved beside the weights, and read back to push or update the card."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from hfquant import __version__
from hfquant.checkpoint.manifest import Provenance
from hfquant.checkpoint.reader import read_json, stays_inside
from hfquant.checkpoint.writer import write_json
from hfquant.common.atomic import replacing
from hfquant.data.samples import counted
from hfquant.errors import CheckpointError, describe_invalid
from hfquant.recipes.figures import QUALITY, SPEEDS, metric_figures
from hfquant.recipes.requirements import Requirement
from hfquant.report.migration import migrated

REPORT_FILE = "hfquant_report.json"
RECOMMENDED = "<the recommended file>"
RECIPE_FILE = "hfquant_recipe.yaml"


class Timing(BaseModel):
    """One workload, timed on the source and on the quantized model."""

    workload: str
    description: str
    count: int
    unit: str
    baseline: str  # the dtype that the source ran in: the faster of float32 and its own
    source_seconds: float
    seconds: float
    speedup: float  # the median, over the rounds, of the source's time over this model's
    lowest: float
    highest: float
    rounds: int


class Speed(BaseModel):
    """The timings on one device."""

    device: str
    hardware: str
    threads: int
    kernel: str
    path: str | None = None  # what `hfquant.explain` said after the timed calls, if hfquant ran them
    timings: list[Timing]


class Precision(BaseModel):
    """What it costs and saves to store output embeddings at one precision, such as int8 or binary."""

    name: str
    bytes_per_vector: int
    neighbours_kept: float
    metrics: dict[str, float] = {}  # of retrieval, with the documents at this precision


class Measurements(BaseModel):
    """What was measured on one quantized model, against its source."""

    versions: dict[str, str]
    data: str | None = None  # what fidelity was measured on
    runtime: str | None = None  # what ran the model for fidelity, if transformers did not
    fidelity: dict[str, float] = {}
    parts: dict[str, float] = {}  # the fidelity on each modality or kind of text, such as `code_kl`
    metrics: dict[str, tuple[float, float]] = {}  # task metrics: the source's, and this model's
    intervals: dict[str, tuple[float, float]] = {}  # the 95% confidence interval of each metric and of its drop
    unreached: list[str] = []  # weights that users will run, but that the evaluation data never ran
    unused: list[str] = []  # weights that the data never ran, and that need not run: a spare head, an idle expert
    idle_experts: dict[str, list[int]] = {}  # in each weight that stacks experts, those that no token chose
    memory: tuple[int, int] | None = None  # bytes of tensors: the source's, and this model's
    speeds: list[Speed] = []
    examples: list[tuple[str, str, str]] = []  # an input, the source's output, and this model's
    precisions: list[Precision] = []
    notes: list[str] = []  # what was not measured, and why
    untrusted: dict[str, str] = {}  # the figures on which no requirement can pass, each with the reason

    def distrust(self, reasons: dict[str, str]) -> None:
        """Fails any requirement on the figures that `reasons` names, and says why on the card."""
        self.untrusted |= reasons
        for reason in dict.fromkeys(reasons.values()):
            names = [name for name in reasons if reasons[name] == reason]
            self.notes.append(f"No requirement on {' or '.join(names)} can pass, because {reason}.")

    def give_no_speed(self, disturbance: str) -> None:
        """Records that the timings stayed disturbed, so that the card says why and a gate on speed fails."""
        self.notes.append(f"Speed was not measured, because {disturbance}.")
        self.untrusted |= dict.fromkeys(SPEEDS, disturbance)

    @property
    def figures(self) -> dict[str, float]:
        figures = ({"memory_megabytes": self.memory[1] / 1e6} if self.memory else {}) | self.fidelity
        figures |= self.parts | metric_figures(self.metrics)
        figures |= {f"{kind.name}_{name}": value for kind in self.precisions for name, value in kind.metrics.items()}
        if timings := self.speeds[0].timings if self.speeds else []:
            figures |= {f"{timing.workload}_speedup": timing.speedup for timing in timings}
            figures["speedup"] = min(timing.speedup for timing in timings)
        return figures


class Layer(BaseModel):
    name: str
    format: str
    weights: int
    bytes: int
    error: float | None = None  # |decoded - source| / |source|, in the Frobenius norm

    @property
    def bits(self) -> float:
        return 8 * self.bytes / self.weights


class FloatLayer(BaseModel):
    name: str
    bytes: int
    reason: str


class Origin(BaseModel):
    """The conversion that made one file, in a result whose files come from several. The fields are `Report`'s."""

    recipe: dict[str, Any] = {}
    command: list[str] = []
    calibration: str | None = None
    caveats: list[str] = []
    unmeasured: str = ""
    require: list[str] = []
    expect: list[str] = []
    inputs: dict[str, str] = {}


class Variant(BaseModel):
    """One of a result's files that each hold the whole model, as GGUF files do."""

    name: str  # as the recipe has it, such as Q4_K_M or auto
    label: str  # the type in the file's name, by which the Hub and Ollama find it
    file: str
    other_files: list[str] = []  # that it needs too: its later shards, and a vision tower that all variants share
    bytes: int  # of all its files
    layers: list[Layer] = []
    measurements: Measurements | None = None
    expect: list[str] = []  # the default requirements of its type
    origin: Origin | None = None  # None if one conversion made all the result's files

    @property
    def files(self) -> list[str]:
        return [self.file, *self.other_files]


def files_of(variants: Iterable[Variant]) -> list[str]:
    return list(dict.fromkeys(name for variant in variants for name in variant.files))


class Check(BaseModel):
    """The verdict on one requirement."""

    requirement: str
    value: float | None
    met: bool
    explicit: bool  # from `require`, and not one of a recipe's defaults under `expect`
    variant: str | None = None  # the name of the variant that was checked, if the result has several
    interval: tuple[float, float] | None = None  # the value's 95% interval, if the bound lies inside it
    unreached: int = 0  # how many quantized layers the data never ran; any at all fails the check
    untrusted: str = ""  # why the check fails whatever the value is

    @property
    def advice(self) -> str:
        """What to do about a miss."""
        if self.untrusted and Requirement.parse(self.requirement).figure in SPEEDS:
            return "Time it on a quiet machine, with `hfquant benchmark --update-card`."
        if self.untrusted:
            return "Give --eval-data on which the source does well, with its labels as the model's names."
        if self.unreached:
            return "Give --eval-data that reaches those layers, or skip them in the recipe."
        return "Try another recipe."

    def __str__(self) -> str:
        gate = Requirement.parse(self.requirement)
        outcome = "not measured" if self.value is None else f"measured {gate.told_from_bound(self.value)}"
        outcome += f" for {self.variant}" if self.variant else ""
        if self.untrusted:
            outcome += f", {'because' if self.value is None else 'but'} {self.untrusted}"
        if self.unreached:
            outcome += f", but the data did not reach {counted(self.unreached, 'quantized layer')}"
        if self.interval:
            low, high = (gate.with_unit(end, 3) for end in self.interval)
            outcome += f", but the data is too small to decide: the 95% interval is {low} to {high}"
        return f"{self.requirement} ({outcome})"


class Packaging(BaseModel):
    """What a target tells the card and the Hub about its files, where they differ from a transformers repo's."""

    summary: str = ""  # the card's sentence on what the files are, in plain text with `code spans`
    commands: str = ""  # the runtime's own shell commands for the card, which name the model as "."
    library: str | None = None  # the Hub's `library_name`, if transformers cannot load the files
    tags: list[str] = []
    dropped_tags: list[str] = []  # the source's tags for which the Hub would offer snippets that do not work
    weight_files: list[str] = []  # the files that hold weights, besides safetensors and variants
    copies: list[str] = []  # weight files repeated under a second name, which do not count towards the size
    pointers: dict[str, str] = {}  # small files by name, each with its text, in which RECOMMENDED stands for that file


class Needs(BaseModel):
    """A dry run's estimates of what converting takes on this machine, apart from measuring the result."""

    download_bytes: int
    result_bytes: int
    progress_bytes: int = 0
    effort: str | None = None
    tokens: int = 0
    seconds: int = 0
    memory_bytes: int = 0
    gpu_bytes: int = 0


class Report(BaseModel):
    """One result: what it was made from and how, what its files are, and what was measured."""

    hfquant_version: str = __version__  # the release that made the result
    oldest_loader: str = __version__  # the first release that loads the checkpoint; read from its manifest
    name: str
    source: Provenance
    source_digest: str = ""  # identifies the float model, also a folder or an adapter's base; empty if unknown
    recipe: dict[str, Any]
    asked: dict[str, Any] = {}  # the user's recipe, if it was `auto` and `recipe` is what the search chose
    exported: str | None = None  # the target's name; None for hfquant's own checkpoint
    packaging: Packaging = Packaging()
    caveats: list[str] = []
    command: list[str] = []
    calibration: str | None = None
    only_ranges: bool = False  # the calibration data set only the output embeddings' ranges, not the weights
    metadata: dict[str, str | list[str]] = {}  # inherited from the source's card
    usage: str = ""
    javascript: str = ""  # a second snippet, for a repo that JavaScript can load
    install: str | None = None

    source_bytes: int
    weight_bytes: int
    is_estimate: bool = False  # whether a dry run could only estimate `weight_bytes`
    needs: Needs | None = Field(default=None, exclude=True)  # of a dry run
    layers: list[Layer] = []
    float_layers: list[FloatLayer] = []
    dropped: list[str] = []
    measurements: Measurements | None = None
    variants: list[Variant] = []  # if there are any, `weight_bytes` and `measurements` are the recommended one's
    unmeasured: str = ""  # why `measurements` is None
    require: list[str] = []
    expect: list[str] = []
    inputs: dict[str, str] = {}  # digests of the data, and the settings, by which `sync` tells that a repo is current
    files: dict[str, str] = {}  # the SHA-256 of each file that hfquant wrote, except this report
    added: list[str] = []  # weight files in `files` that were measured, but that a person put there

    @classmethod
    def unnamed(cls, **known: Any) -> "Report":
        """Returns a report with only the `known` fields, and placeholders in the other required ones."""
        return cls.model_validate(
            {"name": "unnamed", "source": {}, "recipe": {}, "source_bytes": 0, "weight_bytes": 0} | known
        )

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, data: Any) -> Any:
        return migrated(data)

    @field_validator("packaging")
    @classmethod
    def _pointers_are_inside(cls, packaging: Packaging) -> Packaging:
        cls._inside_the_folder(packaging.pointers)
        return packaging

    @field_validator("files")
    @classmethod
    def _inside_the_folder(cls, files: dict[str, str]) -> dict[str, str]:
        if outside := [name for name in files if not stays_inside(name)]:
            raise ValueError(f"{outside[0]!r} is not a file of this folder")
        return files

    @model_validator(mode="after")
    def _variants_are_recorded(self) -> "Report":
        if self.files and (unknown := [name for name in files_of(self.variants) if name not in self.files]):
            raise ValueError(f"{unknown[0]!r} is not among its files")
        return self

    def of(self, variant: Variant) -> "Report":
        """The report of a result that holds only this variant."""
        own = {"weight_bytes": variant.bytes, "layers": variant.layers, "measurements": variant.measurements}
        made = self.model_copy(update=dict(variant.origin or {}))
        named = {"recipe": made.recipe | {"name": variant.name}, "expect": [*made.expect, *variant.expect]}
        return made.model_copy(update=own | named | {"variants": []})

    @property
    def parts(self) -> list["Report"]:
        """A report for each model in the result: its variants, or else itself."""
        return list(map(self.of, self.variants)) or [self]

    def is_weights(self, name: str) -> bool:
        if name in (*self.packaging.weight_files, *self.packaging.copies):
            return True
        return name in files_of(self.variants) or name.endswith(".safetensors")

    def count_weight_bytes(self, folder: Path) -> None:
        """Sets `weight_bytes` to the size of the folder's weight files. Variants each have a size of their own."""
        if not self.variants:
            names = (n for n in visible_names(folder) if self.is_weights(n) and n not in self.packaging.copies)
            self.weight_bytes = sum((folder / name).stat().st_size for name in names)

    @property
    def figures(self) -> dict[str, float]:
        sizes = {"megabytes": self.weight_bytes / 1e6, "compression": self.source_bytes / self.weight_bytes}
        return sizes | (self.measurements.figures if self.measurements else {})

    @property
    def checks(self) -> list[Check]:
        """Each requirement, with whether it is met.

        A recipe's default is skipped if the user has a requirement on the same figure, or if nothing tried to measure
        that figure. Every variant is held to every requirement.
        """
        if self.variants:
            return [
                check.model_copy(update={"variant": variant.name if self.variants[1:] else None})
                for variant in self.variants
                for check in self.of(variant).checks
            ]
        figures, own = self.figures, [Requirement.parse(text) for text in self.require]
        applicable = (figures.keys() | self._untrusted.keys()) - {requirement.figure for requirement in own}
        defaults = [found for found in map(Requirement.parse, self.expect) if found.figure in applicable]
        return [self._check(requirement, requirement in own) for requirement in (*own, *defaults)]

    @property
    def _untrusted(self) -> dict[str, str]:
        return self.measurements.untrusted if self.measurements else {}

    def _check(self, requirement: Requirement, explicit: bool) -> Check:
        value, untrusted = self.figures.get(requirement.figure), self._untrusted.get(requirement.figure, "")
        if value is None or untrusted:
            return Check(requirement=str(requirement), value=value, met=False, explicit=explicit, untrusted=untrusted)
        unreached = len(self.unreached) if requirement.figure in QUALITY else 0
        ends = self.measurements.intervals.get(requirement.figure) if self.measurements else None
        return Check(
            requirement=str(requirement),
            value=value,
            met=requirement.holds(value) and not unreached,
            explicit=explicit,
            interval=ends if ends and requirement.holds(ends[0]) != requirement.holds(ends[1]) else None,
            unreached=unreached,
        )

    def quantized(self, names: Iterable[str]) -> list[str]:
        """Returns those of the weights `names` that are quantized."""
        wanted = set(names)
        return [layer.name for layer in self.layers if layer.name in wanted]

    @property
    def unreached(self) -> list[str]:
        """The quantized layers that users will run, but that the evaluation data never ran."""
        return self.quantized(self.measurements.unreached) if self.measurements else []

    @property
    def misses(self) -> list[Check]:
        return [check for check in self.checks if not check.met]

    @property
    def is_measured(self) -> bool:
        return bool(self.measurements and self.measurements.fidelity)

    @classmethod
    def read(cls, folder: Path) -> "Report | None":
        if not (folder / REPORT_FILE).is_file():
            return None
        try:
            return cls.model_validate(read_json(folder / REPORT_FILE))
        except ValidationError as error:
            raise CheckpointError(f"{REPORT_FILE} is damaged: {describe_invalid(error)}") from None

    def write(self, folder: Path) -> None:
        with replacing(folder / REPORT_FILE, follow_link=False) as partial:
            write_json(partial, self.model_dump(mode="json"))

    def changed(self, folder: Path, names: Iterable[str]) -> list[str]:
        """Returns those of the files `names` that are present, but no longer have their recorded hash."""
        now = digests(folder, (name for name in names if (folder / name).is_file()))
        return [name for name, digest in now.items() if digest != self.files[name]]

    def changed_weights(self, folder: Path) -> list[str]:
        """Returns the weight files that were changed, added or removed since this report was written."""
        now = digests(folder, filter(self.is_weights, visible_names(folder)))
        then = {name: digest for name, digest in self.files.items() if self.is_weights(name)}
        return sorted({name for name, _ in now.items() ^ then.items()})


def visible_names(folder: Path) -> list[str]:
    """A folder's files, without hidden ones and the litter of file managers and Python."""
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    litter = (".", "__pycache__", "Thumbs.db", "desktop.ini")
    return [name.as_posix() for name in names if not any(part.startswith(litter) for part in name.parts)]


def digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Returns the SHA-256 of each of these files of the folder, by name."""
    found = {}
    for name in names:
        with (folder / name).open("rb") as file:
            found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found
