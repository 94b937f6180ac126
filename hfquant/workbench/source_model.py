"""The float model under conversion, with all that several recipes can share: files, data and measurements."""

from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

from hfquant.checkpoint.reader import Stored, open_tensors, read_json
from hfquant.common.arguments import DataLike
from hfquant.common.devices import free_memory, work_device
from hfquant.common.progress import log
from hfquant.common.ranks import Ranks
from hfquant.data import Reader, built_in_text
from hfquant.data.images.pictures import has_images
from hfquant.data.samples import Samples
from hfquant.errors import InputError, some
from hfquant.hub.adapters import is_adapter, merge_adapter
from hfquant.hub.companions import companion_names, module_weights
from hfquant.hub.model_files import ModelFiles, not_fetched
from hfquant.kernels.cpu import backend
from hfquant.loader.architecture import holds_all_of, infer_head_class, language_model_class, saved_with_head
from hfquant.loader.float_weights import FloatWeights
from hfquant.loader.skeleton import build_skeleton, model_class, read_config
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.fingerprint import fingerprint
from hfquant.report.bench import Bench
from hfquant.source.client import Client
from hfquant.source.quantized import METHODS, decoded, published_quantization
from hfquant.tasks import Task, task_of
from hfquant.workbench.sampled_text import Mixture, calibration_mixture, complete_on_a_copy

HELD_OUT = 8  # with no evaluation data, one calibration sample in this many is held out to measure on
HEADROOM = 1.3  # memory needed per byte of tensors, allowing for activations and for copies made while loading


@dataclass(frozen=True)
class DataOptions:
    """The calibration and evaluation data that the user asked for, not yet read, and which columns to use."""

    calibration: DataLike | None = None
    evaluation: DataLike | None = None
    column: str | None = None
    label_column: str | None = None
    encoding: str | None = None


class SourceModel:
    """The float model that is being converted: its files, config, task, data and baseline measurements.

    Creating one downloads no weights. Each costly part is computed on first use and cached, so that several recipes can
    share it.
    """

    def __init__(self, files: ModelFiles, trust_remote_code: bool = False) -> None:
        files.require_model()
        self.files, self.trust_remote_code = files, trust_remote_code
        self.raw_config: dict[str, Any] = read_json(files.fetch(["config.json"])[0])
        self.quantization = published_quantization(self.raw_config, files.name)
        files.fetch(companion_names(files, trust_remote_code))
        files.fetch(name for names in module_weights(files).values() for name in names)
        self.client = Client(files.folder, trust_remote_code)
        self.config = self.client.config
        self.raw_config |= self.client.config_changes
        for settings in (self.raw_config, vars(self.config)) if self.quantization else ():
            text = settings.get("text_config") or {}
            for level in (settings, text if isinstance(text, dict) else vars(text)):
                level.pop("quantization_config", None)
        self.skeleton = build_skeleton(self.config, trust_remote_code)
        if (name := self._saved_class()) is not None:
            log.info("The weights are those of %s, which config.json does not say", name)
            self.config.architectures = self.raw_config["architectures"] = [name]
            self.skeleton = build_skeleton(self.config, trust_remote_code)
        self.lacks_head = False  # whether the files hold a head that `without_head` left out
        self.data = DataOptions()
        self.calibration_samples: Samples | None = None
        self.evaluation_samples: Samples | None = None
        self.calibrated_on: str | None = None  # what the latest calibration read, for the card
        self.ranks = Ranks()  # that calibrate it together
        self.progress: Path | None = None  # where calibration saves its progress
        self._mixtures: dict[tuple[int, bool], Mixture] = {}

    def _saved_class(self) -> str | None:
        """The class that the weights fit, where config.json names another one or none.

        transformers' Auto classes never read `architectures`, so a wrong one goes unnoticed by a model's users.
        """
        skeleton, listing, trunk = self.skeleton, self.files.listing, self.skeleton.base_model
        if not type(self.config).__module__.startswith("transformers."):
            return None
        if trunk is not skeleton:  # sentence-transformers saves an embedder without the head that it came with
            embeds = self.client.sentence is not None and self.client.sentence.runs_trunk
            is_headless = embeds and not holds_all_of(type(skeleton), self.config, self._stored())
            return type(trunk).__name__ if is_headless else None
        generates = "generation_config.json" in listing or getattr(self.config, "is_encoder_decoder", False)
        if type(skeleton).__name__ not in (self.config.architectures or ()):
            return infer_head_class(trunk, self._stored(), generates and "modules.json" not in listing)
        head = None if "modules.json" in listing else language_model_class(trunk)
        return head.__name__ if head and saved_with_head(trunk, head, self._stored(), generates) else None

    def _stored(self) -> dict[str, Stored]:
        names = self.files.weight_names()
        headers = None if self.files.has_fetched(names) else self.files.headers()
        return headers or open_tensors(self.files.fetch(names))

    def caveats(self) -> list[str]:
        """What a downloader should know of the source itself, for the card of any target."""
        missing = self.float_weights.missing
        method = METHODS[self.quantization["quant_method"]] if self.quantization else None
        published = f"The source is itself in {method}. Fidelity is to its weights decoded, with float activations."
        lacking = f"The source's weights lack {some(missing)}, which starts at random when loaded, here as there."
        return [*self.files.caveats, *([published] if method else []), *([lacking] if missing else [])]

    def without_head(self) -> "SourceModel":
        """The base model alone, with the same files and data."""
        bare, names = copy(self), [type(self.skeleton.base_model).__name__]
        for cached in ("task", "float_weights", "bench"):
            vars(bare).pop(cached, None)
        bare.config, bare.raw_config = deepcopy(self.config), self.raw_config | {"architectures": names}
        bare.config.architectures, bare._mixtures, bare.lacks_head = names, {}, True
        bare.skeleton = build_skeleton(bare.config, self.trust_remote_code)
        return bare

    @cached_property
    def task(self) -> Task:
        return task_of(self.skeleton, self.client)

    @cached_property
    def module_bytes(self) -> int:
        """The size of a sentence-transformers repo's extra modules, such as Dense, whose weights stay float."""
        return sum(
            path.stat().st_size for names in module_weights(self.files).values() for path in self.files.fetch(names)
        )

    def read_data(self, data: DataOptions) -> None:
        """Reads the calibration and evaluation samples, and makes sure that no sample is in both."""
        inputs = self.task.inputs
        reader = Reader(inputs.modality, data.column, data.label_column, data.encoding)
        calibration = None if data.calibration is None else self.task.read(reader, data.calibration)
        evaluation = (
            None if data.evaluation is None else self.task.read(reader, data.evaluation, ("validation", "test"))
        )
        for samples in filter(None, (calibration, evaluation)):
            next(self.task.encode(samples.at_most(1)))  # so that data of the wrong kind is refused now
            inputs.report_unused(samples)
        if calibration and evaluation:
            evaluation, given = evaluation.without(calibration), len(evaluation)
            if not evaluation:
                raise InputError("Every evaluation sample is also a calibration sample. Give --eval-data other ones.")
            if shared := given - len(evaluation):
                log.warning("%d evaluation samples are also calibration samples, and are left out.", shared)
        # Built-in text can stand in for the user's, but a few real images say more than any synthetic ones.
        can_spare = calibration and len(calibration) >= HELD_OUT and (not inputs.reads_text or has_images(calibration))
        if calibration and can_spare and not evaluation:
            calibration, evaluation = calibration.split(HELD_OUT)
            evaluation = evaluation.without(calibration) or None
            log.info("With no --eval-data, one calibration sample in %d is held out to measure on", HELD_OUT)
        if inputs.reads_text:
            calibration = calibration or self.task.built_in_calibration()
            evaluation = evaluation or built_in_text("probe")
        self.data, self.calibration_samples, self.evaluation_samples = data, calibration, evaluation

    def outline(self) -> FloatWeights:
        """The weights' shapes and dtypes, for planning before the download.

        They come from the safetensors headers. Pickled weights have no header, so theirs are inferred from the config.
        """
        if self.files.has_fetched(self.files.weight_names()):
            return self.float_weights
        if (headers := self.files.headers()) is None:
            named = self.raw_config.get("dtype") or self.raw_config.get("torch_dtype")
            dtype = getattr(torch, named) if named in ("float16", "bfloat16") else torch.float32
            state = self.skeleton.state_dict().items()
            headers = {
                name: Stored(tuple(t.shape), dtype if t.is_floating_point() else t.dtype, not_fetched)
                for name, t in state
            }
        return FloatWeights.on_disk(self.skeleton, decoded(headers, self.quantization), compare=False)

    @cached_property
    def float_weights(self) -> FloatWeights:
        stored = open_tensors(self.files.fetch(self.files.weight_names()))
        return FloatWeights.on_disk(self.skeleton, decoded(stored, self.quantization))

    @property
    def nbytes(self) -> int:
        """The size of the weights as they are published."""
        own = sum(tensor.nbytes for tensor in self._stored().values()) if self.quantization else self.outline().nbytes
        return own + self.module_bytes

    def memory_needed(self, bytes_per_weight: int) -> float:
        return HEADROOM * bytes_per_weight * sum(prod(tensor.shape) for tensor in self.outline().tensors.values())

    def fits_in_memory(self, bytes_per_weight: int) -> bool:
        return self.memory_needed(bytes_per_weight) < free_memory()

    def runnable(self, device: torch.device, weights: FloatWeights | None = None) -> PreTrainedModel:
        """A float model that leaves its matrices on disk, and reads each one when an operation needs it."""
        model = build_skeleton(self.config, self.trust_remote_code)
        if model.can_generate():
            model.generation_config = deepcopy(self.client.generation)
        (weights or self.float_weights).fill(model, device)
        return model

    def with_decoded(self, tensors: dict[str, Stored]) -> PreTrainedModel:
        """The model with a result's tensors. If they do not fit in memory, each is decoded at every use."""
        if self.fits_in_memory(8):  # in float32, and the source beside it
            tensors = {name: Stored.of(tensor.load()) for name, tensor in tensors.items()}
        weights = self.float_weights
        return self.runnable(torch.device("cpu"), replace(weights, tensors=weights.tensors | tensors))

    def require_calibration(self, recipe: str) -> Samples:
        if self.calibration_samples is None:
            inputs = self.task.inputs
            if inputs.processor is None:
                raise InputError(f"Recipe {recipe} needs data, which this model cannot read: {inputs.missing}.")
            raise InputError(f"Recipe {recipe} needs data. Give --calibration a folder of 100 or so {inputs.unit}.")
        return self.calibration_samples

    def calibration(self, tokens: int, sampled: bool = False, weights: FloatWeights | None = None) -> Calibration:
        """The float model, or one with other `weights`, and calibration batches that hold about this many tokens.

        With `sampled`, a language model also calibrates on text that it writes itself.
        """
        model = self.runnable(work_device(), weights)
        if (tokens, sampled) not in self._mixtures:
            assert self.calibration_samples is not None
            complete = partial(complete_on_a_copy, self.float_weights, self.runnable, self.ranks) if sampled else None
            mixture = calibration_mixture(self.task, self.calibration_samples, model, tokens, complete)
            self._mixtures[tokens, sampled] = mixture
        batches, self.calibrated_on = self._mixtures[tokens, sampled]
        plain = Calibration(model, self.task, batches)
        return Calibration(model, self.task, batches, self.ranks, cache(partial(self._saved_in, plain, weights)))

    def _saved_in(self, calibration: Calibration, weights: FloatWeights | None) -> Path | None:
        """The threads and the kernel are in the key, since they can change a product's last bits, and so the codes."""
        machine = torch.get_num_threads(), (native := backend()) and native.instruction_set
        if not (self.progress and (key := fingerprint(weights or self.float_weights, calibration, machine))):
            return None
        try:
            (folder := self.progress / key[:32]).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            log.warning("Calibration cannot save its progress, so it would start again if interrupted: %s", error)
            return None
        return folder

    def load(self, folder: Path, dtype: str = "float32") -> PreTrainedModel:
        """Loads the source or a checkpoint of it. The seed is fixed, so that missing weights start alike in both."""
        options = {"dtype": getattr(torch, dtype), "trust_remote_code": self.trust_remote_code}
        if changes := self.client.config_changes:
            options["config"] = read_config(folder, self.trust_remote_code, changes)
        location: Path | None = folder
        if self.quantization and folder == self.files.folder:
            state = {name: stored.load() for name, stored in self.float_weights.tensors.items()}
            location, options = None, options | {"config": deepcopy(self.config), "state_dict": state}
        verbosity = logging.get_verbosity()
        try:
            if self.lacks_head:  # transformers would list the head's tensors as unexpected
                logging.set_verbosity_error()
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                return model_class(self.config).from_pretrained(location, **options)
        finally:
            logging.set_verbosity(verbosity)

    @cached_property
    def bench(self) -> Bench:
        dtype = self.float_weights.dtype
        # Bytes per weight: the float32 reference, the quantized model, and a half-precision baseline if one is timed.
        needed = self.memory_needed(4 + 1 + (0 if dtype == "float32" else 2))
        if needed < free_memory():
            return Bench(self.task, self.evaluation_samples, lambda name: self.load(self.files.folder, name), dtype)
        bench = Bench(self.task, self.evaluation_samples, lambda name: self.runnable(torch.device("cpu")), dtype)
        bench.no_speed = f"the float model does not fit in this machine's memory (it takes {needed / 1e9:.1f} GB)"
        return bench


def open_source(files: ModelFiles, scratch: Path, data: DataOptions, trust_remote_code: bool) -> SourceModel:
    """Opens the model and reads its data. An adapter is first merged into its base model, in `scratch`."""
    log.info("Reading %s", files.provenance.id or files.name)
    if is_adapter(files):
        files = merge_adapter(files, scratch, trust_remote_code)
    source = SourceModel(files, trust_remote_code)
    source.read_data(data)
    return source
