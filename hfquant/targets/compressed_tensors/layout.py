"""The compressed-tensors layout, which vLLM and stock transformers read."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored
from hfquant.errors import InputError, some
from hfquant.formats.int8 import Int8
from hfquant.formats.rowwise import Fp8, RowInt8
from hfquant.formats.static import StaticInt8
from hfquant.formats.uniform_int4 import UniformInt4
from hfquant.layers.find import tied_groups
from hfquant.layers.geometry import Encoding, part_name
from hfquant.methods.rowwise import RoundRowInt8
from hfquant.report.results import FloatLayer, Report
from hfquant.targets.compressed_tensors import vllm_rules
from hfquant.targets.decoded.file_names import published, renamings
from hfquant.targets.decoded.target import Tensors
from hfquant.tasks import Task
from hfquant.tasks.retrieval.embedding import Embedding
from hfquant.tasks.retrieval.reranking import Reranking

BY_ROW = {"num_bits": 8, "symmetric": True, "strategy": "channel", "dynamic": False}
PER_TOKEN = {"num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}


class Scheme(NamedTuple):
    """One entry of compressed-tensors' `config_groups`, without its targets."""

    format: str
    weights: dict[str, Any]
    input_activations: dict[str, Any] | None = None


WEIGHT_ONLY_INT8 = Scheme("pack-quantized", BY_ROW | {"type": "int"})
FP8 = Scheme("float-quantized", BY_ROW | {"type": "float"}, PER_TOKEN | {"type": "float"})

# A group that matches no layer. transformers decompresses each tensor that it stacks or splits on loading, even an
# ignored one, by the group whose pattern mentions experts. Only under fp8 does it let float tensors through.
FLOAT_EXPERTS = FP8._asdict() | {"targets": ["re:^experts_stay_float$"]}


def scheme_for(encoding: Encoding) -> Scheme | str:
    """The scheme that expresses a weight's format, or the reason why none does."""
    format = encoding.format
    if isinstance(format, Fp8) and format.kind == "e4m3":
        return FP8
    if isinstance(format, RowInt8) and not format.weight_only:
        return Scheme("int-quantized", BY_ROW | {"type": "int"}, PER_TOKEN | {"type": "int"})
    if isinstance(format, RowInt8 | Int8 | StaticInt8):  # float activations come nearest to the CPU formats' fidelity
        return WEIGHT_ONLY_INT8
    if isinstance(format, UniformInt4) and encoding.columns % format.group == 0:
        return Scheme(
            "pack-quantized", BY_ROW | {"type": "int", "num_bits": 4, "strategy": "group", "group_size": format.group}
        )
    return (
        "its width is no whole number of groups"
        if isinstance(format, UniformInt4)
        else f"the layout has no {format.label}"
    )


def has_own_codes(encoding: Encoding, scheme: Scheme) -> bool:
    """Whether the codes can be copied as they are. If not, the weight is decoded and rounded again, to int8.

    Rotated and smoothed weights never can, since compressed-tensors cannot express either.
    """
    if isinstance(encoding.format, RowInt8):
        return not encoding.format.smoothed
    return isinstance(encoding.format, UniformInt4 | Fp8) and scheme == scheme_for(encoding)


def compressed_layout(
    report: Report, manifest: Manifest, stored: Tensors, floats: Tensors, skeleton: PreTrainedModel, task: Task
) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the `quantization_config` of a checkpoint's export. The report's layers become the export's.

    `floats` are the checkpoint's tensors, decoded. The export's keep the model's names.
    """
    tensors, renamed = dict(floats), renamings(skeleton, floats)
    choices = _choose_schemes(manifest, skeleton, renamed)
    chosen = {name: scheme for name, scheme in choices.items() if isinstance(scheme, Scheme)}
    must_decode = _must_decode_on_load(skeleton, task, chosen)
    if must_decode and len(set(map(json.dumps, chosen.values()))) > 1:
        chosen = dict.fromkeys(chosen, WEIGHT_ONLY_INT8)
        report.caveats.append(
            "Every quantized layer is weight-only int8, whatever the recipe chose, since transformers runs this kind "
            "of model only if they share one format."
        )
    if not chosen:
        raise InputError(
            f"compressed-tensors can express no layer of this checkpoint: {some(dict.fromkeys(choices.values()))}. "
            "It holds nn.Linear layers that are quantized by a cuda- recipe or int4-uniform."
        )
    report.layers = [layer for layer in report.layers if layer.name in chosen]
    report.float_layers += [
        FloatLayer(name=name, bytes=floats[name].nbytes, reason=why)
        for name, why in choices.items()
        if isinstance(why, str)
    ]
    sizes = {}
    for name, scheme in chosen.items():
        own = _tensors(name, manifest.weights[name], scheme, stored, floats)
        del tensors[name]
        tensors |= {name.removesuffix("weight") + key: tensor for key, tensor in own.items()}
        sizes[name] = sum(tensor.nbytes for key, tensor in own.items() if key != "weight_shape")
    for layer in report.layers:
        layer.format = "{type}{num_bits}".format(**chosen[layer.name].weights)
        layer.bytes, layer.error = sizes[layer.name], None

    schemes = {name.removesuffix(".weight"): scheme for name, scheme in chosen.items()}
    config = _config(schemes, skeleton, floats, renamed)
    rounds_activations = any(scheme.input_activations for scheme in schemes.values())
    # With one weight-only scheme, decoding on load changes no result, and lets any client run the model.
    is_harmless = not rounds_activations and len(config["config_groups"]) == 1 and not skeleton.can_generate()
    if must_decode or is_harmless:
        config["dequantize"] = True
    if must_decode and rounds_activations:
        report.caveats.append(
            "transformers decodes the weights as it loads, and leaves the activations in float, so the figures here "
            "are for the weights alone. vLLM also rounds the activations, which adds to the error."
        )
    if count := sum(not has_own_codes(manifest.weights[name], scheme) for name, scheme in chosen.items()):
        report.caveats.append(f"{count} layers were rounded a second time, to plain int8 with a scale per row.")
    return tensors, config


def sharing_a_scheme(skeleton: PreTrainedModel, task: Task, names: list[str]) -> list[list[str]]:
    """The sets of these weights that need one scheme if they are packed: those that vLLM fuses, or else all."""
    if _must_decode_on_load(skeleton, task, dict.fromkeys(names, WEIGHT_ONLY_INT8)):
        return [names]
    return [[f"{layer}.weight" for layer in group] for group in vllm_rules.fused_groups(skeleton)]


def _must_decode_on_load(skeleton: PreTrainedModel, task: Task, schemes: dict[str, Scheme]) -> bool:
    """Whether the model's usual client needs the config's `dequantize`, under which transformers knows only one scheme.

    Without it, the weights are decoded by a hook on the first `model(...)`. An encoder-decoder's `generate`,
    sentence-transformers and methods such as `get_text_features` all reach the layers before that hook.
    """
    is_sentence_model = (isinstance(task, Embedding) and task.has_modules) or (
        isinstance(task, Reranking) and task.reads_pairs
    )
    if skeleton.config.is_encoder_decoder or is_sentence_model or hasattr(skeleton, "get_text_features"):
        return True
    packed = [name.removesuffix(".weight") for name, scheme in schemes.items() if scheme.format == "pack-quantized"]
    return not _loads_packed(skeleton, packed)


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


def _choose_schemes(manifest: Manifest, skeleton: PreTrainedModel, renamed: dict[str, str]) -> dict[str, Scheme | str]:
    """Each quantized weight's scheme in the export, or the reason why it goes back to float."""
    ties = tied_groups(skeleton)
    reasons = vllm_rules.float_reasons(skeleton, (name.removesuffix(".weight") for name in manifest.weights))
    choices: dict[str, Scheme | str] = {}
    for name, encoding in manifest.weights.items():
        layer = name.removesuffix(".weight")
        if layer == name or type(skeleton.get_submodule(layer)) is not nn.Linear or len(ties[name]) > 1:
            choices[name] = "the layout holds only untied nn.Linear layers"
        elif not renamed.get(name, "").endswith(".weight"):
            choices[name] = "this architecture's files hold it fused, split or permuted"
        else:
            choices[name] = reasons.get(layer) or scheme_for(encoding)

    for group in vllm_rules.fused_groups(skeleton):
        names = [f"{layer}.weight" for layer in group]
        schemes = {name: scheme for name in names if isinstance(scheme := choices.get(name), Scheme)}
        if len(schemes) < len(names):
            choices |= dict.fromkeys(schemes, "vLLM fuses it with a layer that is float")
        elif any(scheme != schemes[names[0]] for scheme in schemes.values()):
            choices |= dict.fromkeys(schemes, WEIGHT_ONLY_INT8)  # the scheme that adds the least error to any other
    return choices


def _config(
    schemes: dict[str, Scheme], skeleton: PreTrainedModel, floats: Tensors, renamed: dict[str, str]
) -> dict[str, Any]:
    """The `quantization_config` that gives each layer in `schemes` its scheme, and leaves every other in float.

    The commonest scheme targets the class `Linear`, which holds however a runtime names its modules. So every float
    matrix is listed in `ignore`: a router or a Conv1D is no nn.Linear in transformers, but is a linear layer in vLLM.
    """
    in_file = {
        layer: renamed.get(f"{layer}.weight", layer).removesuffix(".weight")
        for layer, module in skeleton.named_modules()
        if getattr(getattr(module, "weight", None), "ndim", 0) >= 2 and not isinstance(module, nn.Embedding)
    }
    names = vllm_rules.lookup_names(skeleton, in_file)
    ignore = [name for layer in in_file if layer not in schemes for name in names[layer]]
    converted = published(skeleton, {name: tensor.on_meta() for name, tensor in floats.items() if name not in renamed})
    file_only = [key.removesuffix(".weight") for key in converted if key.endswith(".weight")]
    ignore += file_only
    is_expert = re.compile(vllm_rules.EXPERTS).match
    if any(map(is_expert, floats)) and not any(map(is_expert, schemes)):
        ignore = [*(name for name in ignore if not is_expert(name)), f"re:{vllm_rules.EXPERTS}.*"]
    ignore += vllm_rules.tower_patterns(skeleton, [name for layer in schemes for name in names[layer]])

    by_scheme: dict[str, list[str]] = defaultdict(list)
    for layer, scheme in schemes.items():
        by_scheme[json.dumps(scheme)].append(layer)
    # The commonest goes last, since some readers take the first group that matches.
    *rarer, commonest = sorted(by_scheme.values(), key=len)
    groups = [
        schemes[layers[0]]._asdict() | {"targets": [name for layer in layers for name in names[layer]]}
        for layers in rarer
    ]
    head = vllm_rules.output_head(skeleton)  # which is no `Linear` to vLLM
    groups.append(
        schemes[commonest[0]]._asdict() | {"targets": ["Linear", *(names[head] if head in commonest else ())]}
    )
    if file_only:
        groups.append(FLOAT_EXPERTS)
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len({group["format"] for group in groups}) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(ignore)),
    }


def _tensors(name: str, encoding: Encoding, scheme: Scheme, stored: Tensors, floats: Tensors) -> Tensors:
    rows, columns, bits, dtype = encoding.rows, encoding.columns, scheme.weights["num_bits"], floats[name].dtype

    def part(which: str, row_slice: slice) -> Tensor:
        if has_own_codes(encoding, scheme):
            return stored[part_name(name, which)].read(row_slice)
        return RoundRowInt8().round(floats[name].read(row_slice).float())[which]

    groups = columns // scheme.weights.get("group_size", columns)
    scale = Stored((rows, groups), dtype, lambda row_slice: part("scale", row_slice).view(-1, groups).to(dtype))
    tensors = {"weight_scale": scale}
    if scheme.format != "pack-quantized":
        kind = torch.int8 if scheme.format == "int-quantized" else torch.float8_e4m3fn
        return tensors | {
            "weight": Stored((rows, columns), kind, lambda row_slice: part("codes", row_slice).view(kind))
        }
    packed = Stored((rows, -(-columns * bits // 32)), torch.int32, partial(_words, partial(part, "codes")))
    return tensors | {"weight_packed": packed, "weight_shape": Stored.of(torch.tensor([rows, columns]))}


def _words(read: Callable[[slice], Tensor], row_slice: slice) -> Tensor:
    """Packs rows of codes into int32 words as `pack-quantized` wants: code + 2^(bits - 1), low bits first.

    For int8, flipping the sign bit adds that offset. Uniform int4 is already stored in this form.
    """
    codes = read(row_slice)
    unsigned = codes.view(torch.uint8) ^ 128 if codes.dtype == torch.int8 else codes
    return torch.nn.functional.pad(unsigned, (0, -unsigned.shape[1] % 4)).contiguous().view(torch.int32)
