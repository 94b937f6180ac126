"""Applies a recipe to a model's shapes. That fixes each weight's format and the checkpoint's size in advance."""

from collections.abc import Sized
from dataclasses import dataclass, field
from functools import cached_property
from math import isqrt, prod

from torch import nn

from hfquant.checkpoint.manifest import Activation, Manifest, Provenance
from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.writer import GUARD, file_bytes
from hfquant.errors import InputError, suggest
from hfquant.formats import Slot
from hfquant.layers.find import Weight, find_weights
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.base import Job, bits_per_weight
from hfquant.methods.calibration.effort import Effort
from hfquant.methods.calibration.needs import Work, choose_effort
from hfquant.methods.calibration.stand_in import tolerate_stand_ins
from hfquant.recipes.schema import Recipe, Traits


@dataclass
class Plan:
    """A job for each weight to be quantized, and in `kept_float` the reason why each other matrix is not."""

    float_weights: FloatWeights
    recipe: Recipe
    jobs: list[Job]
    kept_float: dict[str, str]
    activations: list[Activation] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # for the card, where a target departs from the recipe

    @property
    def needs_data(self) -> bool:
        return self.recipe.finetune is not None or any(job.method.observes for job in self.jobs)

    @property
    def samples_text(self) -> bool:
        """Whether a language model adds its own text to the calibration data. Fine-tuning uses only the user's data."""
        return self.recipe.sampled_text and self.recipe.finetune is None

    @cached_property
    def effort(self) -> Effort:
        recipe = self.recipe
        layers = [job for job in self.jobs if job.method.observes == "hessian" and "embedding" not in job.weight.kinds]
        bits = bits_per_weight(layers) if layers and not recipe.finetune else None
        return choose_effort(recipe.effort, [job.weight for job in self.jobs], bits, recipe.calibration_tokens)

    @property
    def calibration_tokens(self) -> int:
        return self.effort.tokens([job.weight for job in self.jobs])

    @property
    def work(self) -> Work | None:
        """What GPTQ has to do, if it rounds any weight."""
        if not (jobs := [job for job in self.jobs if job.method.observes == "hessian"]):
            return None
        weights = [job.weight for job in self.jobs]
        return Work(weights, self.effort, stands_in=tolerate_stand_ins(jobs))

    def manifest(self, provenance: Provenance) -> Manifest:
        weights = {job.weight.name: job.encoding for job in self.jobs}
        return Manifest(
            source=provenance.model_copy(update={"dtype": self.float_weights.dtype}),
            recipe=self.recipe.resolved(),
            weights=weights,
            tensors=list(self.plain_tensors()),
            folded=self.float_weights.folded,
            kept_float=self.kept_float,
            dropped=self.float_weights.dropped,
            activations=self.activations,
        )

    def plain_tensors(self) -> dict[str, Stored]:
        """The tensors that are saved unquantized."""
        quantized = {job.weight.name for job in self.jobs}
        return {name: stored for name, stored in self.float_weights.tensors.items() if name not in quantized}

    def slots(self) -> dict[str, Slot]:
        """The shape and dtype of every tensor in the checkpoint."""
        manifest = self.manifest(Provenance())
        plain = {name: Slot(stored.shape, stored.dtype) for name, stored in self.plain_tensors().items()}
        parts = {name: slot.in_file for name, slot in manifest.slots().items()}
        return parts | plain | dict.fromkeys(manifest.weights, GUARD)

    @property
    def nbytes(self) -> int:
        return file_bytes(self.slots())


def make_plan(float_weights: FloatWeights, recipe: Recipe, has_data: bool = False) -> Plan:
    """Gives each weight its method, or a reason to stay float.

    `has_data` says that the user gave calibration data, which turns on SmoothQuant where it is optional.
    """
    weights, kept_float = find_weights(float_weights.model, float_weights.groups)
    known = {names[0] for names in float_weights.groups}
    for name, tensor in float_weights.tensors.items():
        if name not in known and len(tensor.shape) > 1:
            kept_float[name] = "unknown to the model's class; carried over"
    model_size = sum(prod(weight.geometry.shape) for weight in weights)
    traits = [_traits(float_weights.model, weight, model_size) for weight in weights]
    _check_rules(recipe, traits)

    jobs = []
    for weight, trait in zip(weights, traits, strict=True):
        stored, method = float_weights.tensors[weight.name], recipe.method_for(trait)
        if not stored.dtype.is_floating_point or stored.dtype.itemsize == 1:
            raise InputError(
                f"{weight.name} is {stored.dtype}: this model is already quantized. Start from its float source."
            )
        if method is None:
            kept_float[weight.name] = "skipped by the recipe"
            continue
        method = method.for_weight(weight)
        job = Job(weight, method.with_data(weight) if has_data else method, stored)
        if job.encoding.nbytes >= stored.nbytes:
            kept_float[weight.name] = "too small to gain"
        elif _is_short_filter(weight):
            kept_float[weight.name] = "a short filter for each channel, which is faster in float"
        elif _is_router(float_weights.model, weight):
            kept_float[weight.name] = "a router, whose errors would send tokens to other experts"
        elif recipe.finetune and not recipe.finetune.covers(weight):
            kept_float[weight.name] = "in none of the recipe's stages"
        else:
            jobs.append(job)
    if recipe.finetune:
        recipe.finetune.divide(jobs)  # raises for a stage that matches nothing
    if not jobs:
        raise InputError(
            f"Recipe {recipe.name} would quantize nothing: every layer is skipped, too small or of no known kind."
        )
    return Plan(float_weights, recipe, jobs, kept_float)


def _traits(model: nn.Module, weight: Weight, model_size: int) -> Traits:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    kinds: set[str] = {*weight.kinds, *("head" for use in weight.uses if use.module is head)}
    if _embeds_patches(weight):
        kinds.add("patches")
    names = [use.name for use in weight.uses]
    return Traits(names, kinds, prod(weight.geometry.shape), model_size, vars(weight.uses[0].module))


def _is_router(model: nn.Module, weight: Weight) -> bool:
    """Whether a linear layer gives a score for each of the experts that are beside it, or beside its parent."""
    path = weight.layer.split(".")
    if weight.kinds != {"linear"} or not {"router", "gate"} & set(path[-2:]):
        return False
    parents = (model.get_submodule(".".join(path[:-up])) for up in (1, 2) if up <= len(path))
    beside = (experts for parent in parents if (experts := getattr(parent, "experts", None)) is not None)
    return any(
        weight.geometry.rows == (len(x) if isinstance(x, Sized) else getattr(x, "num_experts", 0)) for x in beside
    )


def _is_short_filter(weight: Weight) -> bool:
    """Whether the layer is the causal depthwise convolution of a recurrent block, as in Mamba, Qwen 3.5 and LFM2."""
    module = weight.uses[0].module
    if not isinstance(module, nn.Conv1d):
        return False
    return module.groups == module.in_channels > 1 and module.padding == (module.kernel_size[0] - 1,)


def _embeds_patches(weight: Weight) -> bool:
    """Whether the layer turns patches of raw pixels into tokens, as the first layer of a vision transformer does.

    Most are convolutions over an image's few channels, with a long stride. Where the image processor cuts the patches,
    it is a linear layer that is named for them, and reads a square of RGB pixels from one frame or from two.
    """
    module, columns = weight.uses[0].module, weight.geometry.columns
    if isinstance(module, nn.Conv2d):
        return module.in_channels <= 4 and min(module.stride) >= 4
    is_named = any("patch" in part for part in weight.layer.split(".")[-2:])
    return is_named and weight.kinds == {"linear"} and any(n * isqrt(columns // n) ** 2 == columns for n in (3, 6))


def _check_rules(recipe: Recipe, traits: list[Traits]) -> None:
    """Refuses a rule, or any one of its names, that matches no weight, since that is usually a typo."""
    for number, rule in enumerate(recipe.rules, 1):
        for one in [rule.model_copy(update={"name": [name]}) for name in rule.name] or [rule]:
            if not rule.optional and not any(one.matches(trait) for trait in traits):
                layers = [name.removesuffix(".weight") for trait in traits for name in trait.names]
                pieces = dict.fromkeys([*layers, *(name.rpartition(".")[2] for name in layers)])
                advice = suggest(one.name[0], pieces) if one.name else "Remove it, or give it optional: true."
                wanted = ", ".join([*one.name, *one.kind, *one.where]) or f"smaller than {one.smaller_than}"
                raise InputError(f"Rule {number} of recipe {recipe.name} ({wanted}) matches no layer. {advice}")
