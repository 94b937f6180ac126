"""A model's tensors and `quantization_config` in the compressed-tensors layout, and the way back from them."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfquant.checkpoint.reader import ALL, Stored
from hfquant.formats import Matrix
from hfquant.layers.geometry import Encoding
from hfquant.loader.naming import under_model_names
from hfquant.targets.compressed_tensors import tensors as layer_tensors
from hfquant.targets.compressed_tensors import vllm_rules
from hfquant.targets.compressed_tensors.choice import decodes_on_load, scheme_for
from hfquant.targets.compressed_tensors.experts import expert_layers, is_stack, published_layers
from hfquant.targets.compressed_tensors.schemes import FP8, Scheme
from hfquant.targets.decoded.file_names import published, renamings, under_file_names
from hfquant.targets.repacked import Repacking
from hfquant.tasks import Task

Tensors = dict[str, Stored]

# A group that matches no layer. transformers decompresses each tensor that it stacks or splits on loading, even an
# ignored one, by the group whose pattern mentions experts. Only under fp8 does it let float tensors through.
FLOAT_EXPERTS = FP8.config_group(["re:^experts_stay_float$"])


def compressed_layout(
    config: dict[str, Any],
    floats: Tensors,
    encodings: dict[str, Encoding],
    skeleton: PreTrainedModel,
    task: Task,
    input_scales: Mapping[str, float],
) -> Repacking:
    """`config` is the float model's, and `floats` are all its tensors. `input_scales` are NVFP4's, by weight."""
    caveats, dtype = list[str](), getattr(torch, config["dtype"])
    dense = {name: tensor for name, tensor in floats.items() if name not in encodings or not is_stack(skeleton, name)}
    in_file = under_file_names(skeleton, dense, caveats)
    keys = {id(tensor): key for key, tensor in in_file.items()}
    layers = {
        name: [keys[id(dense[name])].removesuffix(".weight")] if name in dense else expert_layers(skeleton, name)
        for name in encodings
    }
    for own in layers.values():
        in_file.pop(f"{own[0]}.weight", None)

    def pack(name: str, matrix: Matrix) -> dict[str, Tensor]:
        size, packed = matrix.rows // len(layers[name]), dict[str, Tensor]()
        for number, layer in enumerate(layers[name]):
            rows = matrix.take(slice(number * size, (number + 1) * size))
            if not (packed and rows.parts["codes"].is_meta):  # a stack has thousands of pieces, all of one shape
                own = layer_tensors.pack(rows, dtype, input_scales.get(name, 1.0))
            packed |= {f"{layer}.{ending}": tensor for ending, tensor in own.items()}
        return packed

    schemes = {name: scheme_for(encoding) for name, encoding in encodings.items()}
    settings = _config(schemes, layers, skeleton, floats)
    settings |= {"dequantize": True} if decodes_on_load(skeleton, task, encodings) else {}
    config = config | {"quantization_config": settings}
    return Repacking(config, in_file, encodings, pack, lambda encoding: scheme_for(encoding).name, caveats=caveats)


def loads_in_transformers(skeleton: PreTrainedModel, encodings: dict[str, Encoding]) -> bool:
    """transformers decodes experts only as it stacks a published layout, all by one scheme, and knows few schemes."""
    stacks = [name for name, _ in skeleton.named_parameters() if is_stack(skeleton, name)]
    if not (schemes := [scheme_for(encodings[name]) for name in stacks if name in encodings]):
        return True
    is_known = schemes[0] == FP8 or schemes[0].format == "pack-quantized"
    return is_known and schemes == schemes[:1] * len(stacks) and bool(published_layers(skeleton, stacks[0]))


def _config(
    schemes: dict[str, Scheme], layers: dict[str, list[str]], skeleton: PreTrainedModel, floats: Tensors
) -> dict[str, Any]:
    """The `quantization_config` that gives each weight in `schemes` its scheme, and leaves every other in float.

    The commonest scheme targets the class `Linear`, which holds however a runtime names its modules. So every float
    matrix is listed in `ignore`: a router or a Conv1D is no nn.Linear in transformers, but is a linear layer in vLLM.
    """
    renamed = renamings(skeleton, floats)
    in_file = {
        layer: renamed.get(f"{layer}.weight", layer).removesuffix(".weight")
        for layer, module in skeleton.named_modules()
        if getattr(getattr(module, "weight", None), "ndim", 0) >= 2 and not isinstance(module, nn.Embedding)
    }
    names = {f"{layer}.weight": own for layer, own in vllm_rules.lookup_names(skeleton, in_file).items()}
    ignore = [entry for name, own in names.items() if name not in schemes for entry in own]
    converted = {name: tensor.on_meta() for name, tensor in floats.items() if name not in renamed | schemes}
    file_only = [key.removesuffix(".weight") for key in published(skeleton, converted) if key.endswith(".weight")]
    is_expert = re.compile(vllm_rules.EXPERTS).match
    float_stacks = [name for name, x in floats.items() if is_expert(name) and len(x.shape) == 3 and name not in schemes]
    ignore += [layer for layer in file_only if not is_expert(layer)]
    if any(map(is_expert, floats)) and not any(map(is_expert, schemes)):
        ignore = [*(entry for entry in ignore if not is_expert(entry)), f"re:{vllm_rules.EXPERTS}.*"]
    else:
        ignore += map(vllm_rules.experts_pattern, float_stacks)
    names |= {name: [vllm_rules.experts_pattern(name)] for name in schemes if name not in names}
    ignore += vllm_rules.tower_patterns(
        skeleton, [entry for name in schemes for entry in (*names[name], *layers[name])]
    )

    by_scheme: dict[str, list[str]] = defaultdict(list)
    for name, scheme in schemes.items():
        by_scheme[json.dumps(scheme)].append(name)
    # The commonest goes last, since some readers take the first group that matches.
    *rarer, commonest = sorted(by_scheme.values(), key=len)
    groups = [
        schemes[own[0]].config_group(list(dict.fromkeys(entry for name in own for entry in names[name])))
        for own in rarer
    ]
    # The head is no `Linear` to vLLM. transformers takes the first group that mentions experts for theirs.
    named = [name for name in commonest if name == f"{vllm_rules.output_head(skeleton)}.weight"]
    named += [name for name in commonest if rarer and is_stack(skeleton, name)]
    targets = ["Linear", *dict.fromkeys(entry for name in named for entry in names[name])]
    groups.append(schemes[commonest[0]].config_group(targets))
    if file_only:
        groups.append(FLOAT_EXPERTS)
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len({group["format"] for group in groups}) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(ignore)),
    }


def read_layout(files: Tensors, skeleton: PreTrainedModel) -> tuple[Tensors, dict[str, Tensors]]:
    """Returns the model's tensors, decoded as they are read, and what the files hold for each quantized weight.

    For a stack, that is what they hold for its first layer.
    """
    floats, packed = dict(files), dict[int, Tensors]()
    for layer in [key.removesuffix(".weight_scale") for key in files if key.endswith(".weight_scale")]:
        own = {ending: floats.pop(key) for ending in layer_tensors.ENDINGS if (key := f"{layer}.{ending}") in floats}
        floats[f"{layer}.weight"] = matrix = layer_tensors.decoded(own)
        packed[id(matrix)] = own
    stacks = {}
    for name, parameter in skeleton.named_parameters():
        keys = [f"{layer}.weight" for layer in expert_layers(skeleton, name)] if is_stack(skeleton, name) else []
        if keys and id(floats.get(keys[0])) in packed:
            pieces, shape = [floats.pop(key) for key in keys], tuple(parameter.shape)
            stacks[name] = Stored(shape, torch.float32, partial(_read_experts, pieces, shape))
            packed[id(stacks[name])] = packed[id(pieces[0])]
    named = under_model_names(skeleton, floats) | stacks
    return named, {name: packed[id(tensor)] for name, tensor in named.items() if id(tensor) in packed}


def _read_experts(pieces: list[Stored], shape: tuple[int, ...], wanted: slice = ALL) -> Tensor:
    each, experts = len(pieces) // shape[0], range(shape[0])[wanted]
    return torch.cat([piece.load() for piece in pieces[experts.start * each : experts.stop * each]]).view(
        -1, *shape[1:]
    )
