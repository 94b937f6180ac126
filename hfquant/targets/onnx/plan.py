"""Which model is exported, and what becomes of each of its weights in the graph."""

from dataclasses import dataclass, field
from math import prod

from hfquant.checkpoint.reader import sentence_modules
from hfquant.errors import InputError, some
from hfquant.layers.find import Weight
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.base import Job
from hfquant.methods.calibration.effort import Effort
from hfquant.methods.int8 import RoundInt8
from hfquant.methods.rowwise import RoundRowInt8
from hfquant.methods.uniform_int4 import RoundUniformInt4
from hfquant.recipes.plan import make_plan
from hfquant.recipes.schema import Recipe, Rule, build_method
from hfquant.targets.onnx.graph.trace import require_exportable
from hfquant.tasks import Task
from hfquant.tasks.language.masked import MaskedLanguage
from hfquant.tasks.retrieval.embedding import Embedding
from hfquant.workbench.source_model import SourceModel

METHODS = ("int8", "int8-static", "int4-uniform")
ADVICE = "Use int8-dynamic, int8-static or int4-uniform."
FLOAT_CONVOLUTION = "only a convolutional network's convolutions are quantized in ONNX"


def exported_part(source: SourceModel) -> SourceModel:
    """The source, or a masked language model's encoder. Raises if it cannot be exported."""
    if isinstance(source.task, MaskedLanguage) and (modules := sentence_modules(source.files.folder)[1:]):
        raise InputError(f"{source.files.name} ends in a {modules[0][0]} module, which hfquant cannot write to ONNX.")
    if (name := type(source.skeleton).__name__).endswith("ObjectDetection"):
        raise InputError(f"{name} predicts boxes as well as logits, and hfquant's ONNX graphs have no output for them.")
    if name.endswith("ForMaskedLM"):
        source = source.without_head()
    require_exportable(source.skeleton, source.task)
    return source


def head_caveats(source: SourceModel) -> list[str]:
    if isinstance(source.task, MaskedLanguage):
        return ["It is the source's encoder alone, without the head that fills masks, and is compared with that part."]
    return []


def is_unused(name: str, task: Task) -> bool:
    """No output of a text encoder's graph comes from its pooler."""
    return isinstance(task, Embedding) and task.inputs.modality == "text" and "pooler" in name.split(".")


def source_bytes(source: SourceModel, weights: FloatWeights) -> int:
    """Of the exported part alone, so that a head which is left out does not count as a saving."""
    return sum(weights.tensors[names[0]].nbytes for names in weights.groups) + source.module_bytes


def is_convolutional(weights: list[Weight]) -> bool:
    sizes = [(prod(weight.geometry.shape), "conv" in weight.kinds) for weight in weights]
    return 2 * sum(size for size, is_convolution in sizes if is_convolution) > sum(size for size, _ in sizes)


@dataclass
class GraphPlan:
    """The jobs of a recipe's plan, by the form that each takes in the graph."""

    kept_float: dict[str, str]
    calibration_tokens: int
    effort: Effort
    dynamic: list[Job] = field(default_factory=list)  # int8
    static: list[Job] = field(default_factory=list)  # int8, with fixed ranges
    int4: list[Job] = field(default_factory=list)

    @property
    def calibrates_products(self) -> bool:
        """Whether data improves its int8 products. A convolutional network's data goes to its convolutions alone."""
        return not self.static and any(job.weight.kinds == {"linear"} for job in self.dynamic)

    @property
    def needs_data(self) -> bool:
        return bool(self.static) or any(job.method.observes for job in self.int4)


def plan_graph(weights: FloatWeights, task: Task, recipe: Recipe) -> GraphPlan:
    methods = _methods_of(recipe)
    plan = make_plan(weights, recipe)
    own = {names[0] for names in weights.groups if not is_unused(names[0], task)}
    jobs = [job for job in plan.jobs if job.weight.name in own]
    convolutional = is_convolutional([job.weight for job in jobs])
    if convolutional and "int8-static" not in methods:
        raise InputError(
            f"This is a convolutional network, and in ONNX recipe {recipe.name} would leave its convolutions in float. "
            "Use --recipe int8-static, and give --calibration a folder of 100 or so images."
        )
    kept_float = {name: why for name, why in plan.kept_float.items() if name in own}
    found = GraphPlan(kept_float, plan.calibration_tokens, plan.effort)
    for job in jobs:
        # A plan gives int8 to the grouped convolutions of int8-static, which ONNX Runtime does run with fixed ranges.
        is_grouped = getattr(job.weight.uses[0].module, "groups", 1) > 1 and isinstance(job.method, RoundInt8)
        if isinstance(job.method, RoundRowInt8):
            kept_float[job.weight.name] = "a patch embedding is multiplied in float"
        elif "conv" not in job.weight.kinds:
            if isinstance(job.method, RoundUniformInt4) and job.weight.kinds == {"linear"}:
                found.int4.append(job)
            else:
                found.dynamic.append(job)
        elif not convolutional:
            kept_float[job.weight.name] = FLOAT_CONVOLUTION
        elif job.method.observes == "ranges" or is_grouped:
            found.static.append(job)
        else:
            kept_float[job.weight.name] = "in ONNX, only int8-static quantizes a convolution"
    if not (found.dynamic or found.static or found.int4):
        raise InputError(f"Recipe {recipe.name} would quantize nothing that this model's ONNX graph uses.")
    return found


def _methods_of(recipe: Recipe) -> set[str]:
    """Raises for what a graph cannot follow, so that no setting is ignored."""
    if recipe.finetune:
        raise InputError(
            f"Recipe {recipe.name} fine-tunes, which --to onnx does not. Convert without --to, then run "
            "`hfquant export DIR --to onnx`."
        )
    steps = [(recipe.method, recipe.options)]
    rules = [rule for rule in recipe.rules if not (rule.skip or _keeps_pixels_float(rule))]
    steps += [(rule.method or recipe.method, rule.options) for rule in rules]
    for name, options in steps:
        if name not in METHODS:
            raise InputError(f"Recipe {recipe.name} uses the method {name}, which has no form in ONNX. {ADVICE}")
        given, default = (build_method(name, settings).model_dump() for settings in (options, {}))
        if name == "int8-static" and (changed := [key for key in given if given[key] != default[key]]):
            raise InputError(f"With --to onnx, int8-static takes no options. Remove {some(changed)} from the recipe.")
    return {name for name, _ in steps}


def _keeps_pixels_float(rule: Rule) -> bool:
    """Whether it is the built-in recipes' rule for patch embeddings, which a graph follows by leaving them float."""
    return (rule.kind, rule.method, rule.options) == (["patches"], "row-int8", {"weight_only": True})
