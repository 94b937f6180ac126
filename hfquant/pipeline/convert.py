"""`hfquant convert`: find the source, check the request, build the folder, enforce its requirements, and push it."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from hfquant.common.arguments import DataLike, RecipeLike
from hfquant.common.atomic import require_space
from hfquant.common.devices import working_on
from hfquant.common.launch import launched_rank
from hfquant.common.progress import log
from hfquant.common.ranks import Ranks
from hfquant.errors import InputError
from hfquant.hub.adapters import base_of, has_quantized_base, is_adapter
from hfquant.hub.licences import cards_of
from hfquant.hub.model_files import ModelFiles, locate
from hfquant.hub.publish import Destination, Pushed
from hfquant.methods.calibration.journal import progress_folder, removed_on_success
from hfquant.pipeline.build import Build
from hfquant.pipeline.enforce import enforce_requirements
from hfquant.pipeline.identity import planned_report, with_base
from hfquant.pipeline.output_folder import result_folder
from hfquant.recipes.schema import BaseRecipe, Recipe
from hfquant.report.inherit import UNREAD, install_line, source_metadata
from hfquant.report.results import Report
from hfquant.targets.recipes import load_for_target
from hfquant.workbench.resources import require_disk
from hfquant.workbench.source_model import DataOptions, SourceModel, open_source

FILES_BESIDE_WEIGHTS = 30_000_000  # bytes of disk to allow for the tokenizer, the card and the plots
UNDIGESTED = "given"  # stands for the digest of data or of a file, which only `sync` computes


@dataclass(frozen=True)
class Result:
    """What `convert` returns.

    Attributes:
        folder: The absolute path of the checkpoint.
        figures: The sizes and measurements, under the names that requirements use, such as `megabytes`, `cosine` and
            `speedup`. Of several GGUF files, they are the recommended one's, among those that this call made.
            Empty on a process that only helped to fine-tune (a rank other than 0).
        repo: The Hub repo that was pushed to, if any.
        commit: The commit in `repo` that holds the checkpoint, if it was pushed.
    """

    folder: Path
    figures: dict[str, float]
    repo: str | None = None
    commit: str | None = None


def convert(
    source: str | PathLike[str] | None = None,
    recipe: RecipeLike | None = None,
    output: str | PathLike[str] | None = None,
    *,
    revision: str | None = None,
    push: str | None = None,
    private: bool | None = None,
    calibration: DataLike | None = None,
    eval_data: DataLike | None = None,
    column: str | None = None,
    label_column: str | None = None,
    require: str | Iterable[str] = (),
    max_size: str | int | None = None,
    benchmark: bool = True,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    encoding: str | None = None,
    to: str | None = None,
    gguf_base: str | PathLike[str] | None = None,
    sampled_text: bool = True,
    effort: str | None = None,
    overwrite_repo: bool = False,
    device: str | None = None,
) -> Result:
    """Quantizes a model from the Hub or a folder, measures it, writes its card, and pushes it if asked.

    This is `hfquant convert`. The weights are read a tensor at a time, so the float model need not fit in memory.

    Args:
        source: A Hub id or a folder. By default, the recipe's `source:`.
        recipe: A built-in recipe's name, the path of a YAML file, or the dict that such a file would hold. For
            GGUF, also a llama.cpp type, or several with commas. By default, `int8-dynamic`, or the target's own.
        output: The folder to write. By default, `./MODEL-RECIPE`, with the target's name at its end.
        revision: The source's branch, tag or commit on the Hub.
        push: The Hub repo to push the result to. By default, the recipe's `destination:`, if it has one.
        private: Whether a new repo is private. By default it is if the source is private or gated. Pushing such a
            source's result to a public repo takes `False`.
        calibration: Data for recipes that calibrate: a file, a folder, an https URL, a Hub dataset's id, or an iterable
            of texts, images or batches. Text models fall back on built-in text.
        eval_data: Data to measure fidelity on, in the same forms. Labels add the task's own metric.
        column: The data's input column, or two names with a comma for pairs of texts. By default it is guessed.
        label_column: The data's label column. By default it is guessed.
        require: One or more conditions on the measured figures, such as `"cosine>=0.99"`.
        max_size: A limit on the weight files, in bytes or as text such as `"90MB"`. The `auto` recipe aims for it.
        benchmark: Whether to measure fidelity and speed. If not, only what a requirement names is measured.
        overwrite: Whether to replace an earlier hfquant result in `output`. Other files are never replaced. GGUF
            files of other types from the same source stay, with or without it.
        trust_remote_code: Whether to run the Python code in the source's repo.
        encoding: The text encoding of the data files, such as cp1251, for files that are not Unicode.
        to: The runtime to write for: `"gguf"`, `"onnx"`, `"compressed-tensors"` or `"mlx"`. By default, the recipe's
            `to:`, or else hfquant's own checkpoint.
        gguf_base: A float GGUF file of the same model, to take the metadata and layout from, for an architecture that
            hfquant does not describe itself.
        sampled_text: Whether a language model may also calibrate on text that it writes itself. `False` overrules
            the recipe.
        effort: How much work calibration does: `"low"`, `"medium"` or `"high"`. By default, the recipe's `effort:`, or
            else what suits the model and the machine.
        overwrite_repo: Whether the push may replace the weights of another model, commit, target or recipe, and files
            that hfquant did not make.
        device: Where to calibrate and train: `"cpu"`, `"cuda"`, or one such as `"cuda:1"`. By default, a GPU if there
            is one.

    Returns:
        The folder, the measured figures, and the repo and commit if the result was pushed.

    Raises:
        InputError: An argument, the source or the data is wrong or missing, or the push would lose weights or the
            source's licence.
        RequirementError: The model misses `require` or `max_size`, or may be ruined: it misses one of the recipe's
            default requirements. The folder is kept, and nothing is pushed.
        HfquantError: The work could not be finished.
    """
    chosen = load_for_target(recipe, to, gguf_base=gguf_base).sampling_text(sampled_text).with_effort(effort)
    chosen = chosen.requiring([require] if isinstance(require, str) else require, max_size)
    data = DataOptions(calibration, eval_data, column, label_column, encoding)
    conversion = Conversion(chosen, data, benchmark, overwrite, trust_remote_code, device=device)
    files, repo = conversion.locate(source, revision), push or chosen.destination
    destination = Destination(repo, private, overwrite_repo=overwrite_repo) if repo else None
    converted = conversion.run(files, output, destination)
    if converted is None:
        return Result(conversion.output_folder(files, output), {})
    pushed = converted.gate_and_push()
    return Result(converted.folder, converted.report.figures, repo, pushed.commit if pushed else None)


@dataclass(frozen=True)
class Converted:
    """A finished folder, whose requirements have not yet been enforced."""

    folder: Path
    report: Report  # of this conversion. The folder's own report also lists the earlier variants that it kept
    destination: Destination | None

    def gate_and_push(self) -> Pushed | None:
        """Raises if a requirement is missed, unless the push is forced. Then pushes, if there is a destination."""
        if not (self.destination and self.destination.force):
            enforce_requirements(self.report, self.folder)
        return self.destination.publish(self.folder) if self.destination else None


@dataclass(frozen=True)
class Conversion:
    """A recipe with its settings. The command line, `hfquant.convert` and `sync` all go through `run`."""

    recipe: BaseRecipe
    data: DataOptions = DataOptions()
    benchmark: bool = True
    overwrite: bool = False
    trust_remote_code: bool = False
    install: str | None = None
    inputs: dict[str, str] = field(default_factory=dict)  # for the report, in place of `settings`
    device: str | None = None
    resumes_as: str | None = None  # names its saved progress, if its output folder differs from run to run
    joins_launch: bool = False  # whether all ranks of a launch are known to run this same conversion

    def locate(self, source: str | PathLike[str] | None, revision: str | None) -> ModelFiles:
        """Finds the source's files. The recipe's `revision:` applies only to the recipe's own `source:`."""
        if not (source or self.recipe.source):
            raise InputError("Name the model to convert, on the command line or as `source:` in the recipe.")
        is_own_source = not source or str(source) == self.recipe.source
        return locate(source or str(self.recipe.source), revision or (self.recipe.revision if is_own_source else None))

    def settings(self, files: ModelFiles) -> dict[str, str]:
        """What the result depends on besides its source and recipe, by the keys of a fleet file."""
        data = self.data
        given = {"calibration": data.calibration, "eval_data": data.evaluation, **self.recipe.input_files}
        settings = {
            "base_model": base_of(files).provenance.commit if is_adapter(files) else None,
            "column": data.column,
            "label_column": data.label_column,
            "encoding": data.encoding,
            "trust_remote_code": "true" if self.trust_remote_code else None,
            "install_line": install_line(self.install) if self.install else None,
            **{key: UNDIGESTED for key, value in given.items() if value is not None},
        }
        return {key: value for key, value in settings.items() if value}

    def output_folder(self, files: ModelFiles, output: str | PathLike[str] | None) -> Path:
        name, to = self.recipe.name, self.recipe.to
        ending = f"-{to}" if to and not name.lower().endswith(to) else ""
        return Path(output or f"{files.name}-{name}{ending}").expanduser().resolve()

    def run(
        self, files: ModelFiles, output: str | PathLike[str] | None, destination: Destination | None = None
    ) -> Converted | None:
        """Builds the folder, after checking that it can be pushed. None on a process that only helps the first rank."""
        with working_on(self.device):
            return self._run(files, self.output_folder(files, output), destination)

    def _run(self, files: ModelFiles, place: Path, destination: Destination | None) -> Converted | None:
        ranks, progress = Ranks.join() if self.shares_work else Ranks(), progress_folder(self.resumes_as or place)
        if self.only_helps:
            self._help(files, ranks, progress)
            return None
        inputs = self.inputs or self.settings(files) | {
            "made_by": "convert"
        }  # no inputs at all would mean unknown ones
        planned = planned_report(files, self.recipe, inputs)
        if destination:
            destination.check(planned.source).check_weights(planned)
            destination.check_metadata(source_metadata(*(card for own in with_base(files) for card in cards_of(own))))
        with removed_on_success(progress), result_folder(place, self.overwrite, files.folder, planned) as folder:
            source = open_source(files, folder.parent, self.data, self.trust_remote_code)
            source.ranks, source.progress = ranks, progress
            build = Build(source, self.recipe, self.benchmark, self.install, inputs)
            size = build.check()
            require_space(folder, size + FILES_BESIDE_WEIGHTS, "the result")
            if build.work:
                require_disk(build.work, size, folder, progress)
            report = build.run(folder)
            report.source_digest = planned.source_digest
            report.write(folder)
        if report.metadata.get("license") == UNREAD:
            log.warning("The source's licence is unreadable. The folder cannot be pushed until its card names it.")
        return Converted(place, report, destination)

    @property
    def trains(self) -> bool:
        return isinstance(self.recipe, Recipe) and self.recipe.finetune is not None

    @property
    def shares_work(self) -> bool:
        """A search is left to the first rank, since what it does next depends on what it has measured."""
        return self.trains or (self.joins_launch and not self.recipe.searches)

    @property
    def only_helps(self) -> bool:
        """Whether a launcher started this process as a rank other than the first, which alone writes the result."""
        return (self.trains or self.joins_launch) and launched_rank() not in (None, 0)

    def _help(self, files: ModelFiles, ranks: Ranks, progress: Path) -> None:
        if not self.shares_work:
            return
        with tempfile.TemporaryDirectory() as scratch:
            source = open_source(files, Path(scratch), self.data, self.trust_remote_code)
            source.ranks, source.progress = ranks, progress
            (target := Build(source, self.recipe).target).check()
            if target.uses_calibration:
                target.help(Path(scratch))

    def preview(self, files: ModelFiles) -> Report:
        """The dry run: what `run` would write, worked out without the weights. An adapter gets its base's plan."""
        if self.recipe.searches:
            raise InputError(f"Recipe {self.recipe.name} makes its plan from the weights, so it has no dry run.")
        if is_adapter(files) and has_quantized_base(files):
            raise InputError(f"{files.name} adapts a quantized model, which must be decoded, so it has no dry run.")
        source = SourceModel(base_of(files) if is_adapter(files) else files, self.trust_remote_code)
        source.data = self.data
        with working_on(self.device):
            return Build(source, self.recipe).preview()
