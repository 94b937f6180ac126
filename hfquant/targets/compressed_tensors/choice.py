"""Decides which of a recipe's formats a compressed-tensors file can keep, and what becomes of the others."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedModel

from hfquant.checkpoint.reader import Stored
from hfquant.errors import InputError, some
from hfquant.formats.int8 import Int8
from hfquant.formats.rowwise import Fp8, RowInt8
from hfquant.formats.static import StaticInt8
from hfquant.formats.tiles import TILE, TiledFp8
from hfquant.layers.find import tied_groups
from hfquant.layers.geometry import Encoding
from hfquant.targets.compressed_tensors import vllm_rules
from hfquant.targets.compressed_tensors.experts import expert_layers, is_stack
from hfquant.targets.compressed_tensors.schemes import Scheme, scheme_of
from hfquant.targets.decoded.file_names import renamings
from hfquant.tasks import Task
from hfquant.tasks.retrieval.embedding import Embedding
from hfquant.tasks.retrieval.reranking import Reranking

WEIGHT_ONLY_INT8 = RowInt8(weight_only=True)  # of all formats, it adds the least error in place of another
FUSED_WITH_FLOAT = "vLLM fuses it with a layer that is float"


@dataclass(frozen=True)
class Choice:
    encodings: dict[str, Encoding]  # each has a scheme. One that is not as it was asked for is row-int8 or fp8
    kept_float: dict[str, str]  # with the reasons
    caveats: list[str]


def choose(asked: dict[str, Encoding], tensors: dict[str, Stored], skeleton: PreTrainedModel, task: Task) -> Choice:
    """`tensors` are all the model's, in float."""
    ties, renamed = tied_groups(skeleton), renamings(skeleton, tensors)
    reasons = vllm_rules.float_reasons(skeleton, (name.rpartition(".")[0] for name in asked))
    choices: dict[str, Encoding | str] = {}
    for name, encoding in asked.items():
        layer, _, parameter = name.rpartition(".")
        if is_stack(skeleton, name) and (count := len(expert_layers(skeleton, name))):
            choices[name] = reasons.get(layer) or _nearest_held(encoding, encoding.rows // count)
        elif len(encoding.shape) == 3 and encoding.axes != "conv":
            choices[name] = "vLLM has no known layout for this architecture's experts in these schemes"
        elif parameter != "weight" or type(skeleton.get_submodule(layer)) is not nn.Linear or len(ties[name]) > 1:
            choices[name] = "the layout holds only untied nn.Linear layers and experts"
        elif not renamed.get(name, "").endswith(".weight"):
            choices[name] = "this architecture's files hold it fused, split or permuted"
        else:
            choices[name] = reasons.get(layer) or _nearest_held(encoding, encoding.rows)

    for names in vllm_rules.fused_weights(skeleton):
        own = {name: choice for name in names if isinstance(choice := choices.get(name), Encoding)}
        choices |= _in_one_scheme(own) if len(own) == len(names) else dict.fromkeys(own, FUSED_WITH_FLOAT)
    held, caveats = {name: choice for name, choice in choices.items() if isinstance(choice, Encoding)}, []
    if not held:
        raise InputError(
            f"compressed-tensors can express no layer of this checkpoint: {some(dict.fromkeys(choices.values()))}. "
            "Convert with a recipe such as W4A16 or FP8: see `hfquant recipes`."
        )
    if (uniform := _in_one_scheme(held)) != held and must_decode_on_load(skeleton, task, _packed(held)):
        held = uniform
        caveats.append(
            f"Every quantized layer is {scheme_for(next(iter(held.values()))).name}, whatever the recipe chose, since "
            "transformers runs this kind of model only if they share one format."
        )
    return Choice(held, {name: why for name, why in choices.items() if isinstance(why, str)}, caveats)


def scheme_for(encoding: Encoding) -> Scheme:
    """Returns the scheme of an encoding that `choose` has kept."""
    scheme = scheme_of(encoding.format)
    assert scheme is not None
    return scheme


def _nearest_held(encoding: Encoding, layer_rows: int) -> Encoding | str:
    """Returns the encoding itself if a scheme holds it, or else the nearest that one does, or why there is none."""
    match format := encoding.format:
        case RowInt8():
            return replace(encoding, format=replace(format, smoothed=False))
        case Int8() | StaticInt8():  # float activations come nearest to the CPU formats' fidelity
            return replace(encoding, format=WEIGHT_ONLY_INT8)
        case TiledFp8() if layer_rows % TILE or encoding.columns % TILE:
            return replace(encoding, format=Fp8())
    if (scheme := scheme_of(format)) is None:
        return f"the layout has no {format.label}"
    return (
        "its width is no whole number of groups" if encoding.columns % scheme.weights.get("group_size", 1) else encoding
    )


def _in_one_scheme(encodings: dict[str, Encoding]) -> dict[str, Encoding]:
    schemes = list(map(scheme_for, encodings.values()))
    if len(set(map(json.dumps, schemes))) <= 1:
        return encodings
    are_fp8 = all(scheme.format == "float-quantized" for scheme in schemes)
    return {name: replace(own, format=Fp8() if are_fp8 else WEIGHT_ONLY_INT8) for name, own in encodings.items()}


def _packed(encodings: dict[str, Encoding]) -> list[str]:
    return [name for name, encoding in encodings.items() if "pack" in scheme_for(encoding).format]


def decodes_on_load(skeleton: PreTrainedModel, task: Task, encodings: dict[str, Encoding]) -> bool:
    """Whether the config sets `dequantize`.

    Where no client needs it, one weight-only scheme still gets it, as it changes no result and lets any client run.
    """
    schemes = list(map(scheme_for, encodings.values()))
    is_harmless = all(scheme == schemes[0] and not scheme.input_activations for scheme in schemes)
    return (is_harmless and not skeleton.can_generate()) or must_decode_on_load(skeleton, task, _packed(encodings))


def must_decode_on_load(skeleton: PreTrainedModel, task: Task, packed: list[str]) -> bool:
    """Whether the model's usual client needs the config's `dequantize`, under which transformers knows only one scheme.

    Without it, the weights are decoded by a hook on the first `model(...)`. An encoder-decoder's `generate`,
    sentence-transformers and methods such as `get_text_features` all reach the layers before that hook.
    """
    is_sentence_model = (isinstance(task, Embedding) and task.has_modules) or (
        isinstance(task, Reranking) and task.reads_pairs
    )
    if skeleton.config.is_encoder_decoder or is_sentence_model or hasattr(skeleton, "get_text_features"):
        return True
    return not _loads_packed(skeleton, [name.removesuffix(".weight") for name in packed if name.endswith(".weight")])


def _loads_packed(skeleton: PreTrainedModel, packed: list[str]) -> bool:
    """Whether transformers can load the model while these layers have no `weight`.

    It runs the model's initializers after loading, and some, such as T5's and ModernBERT's, reach for that attribute.
    """
    probe = deepcopy(skeleton).to("meta")
    for layer in packed:
        del probe.get_submodule(layer).weight
    for module in probe.modules():
        vars(module).pop("_is_hf_initialized", None)
    try:
        probe.initialize_weights()
    except AttributeError:
        return False
    return True
