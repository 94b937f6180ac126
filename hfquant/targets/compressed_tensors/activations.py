"""The inputs of quantized layers: how each scheme rounds them as it runs, and the scale that NVFP4 fixes beforehand."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hfquant.common.progress import track
from hfquant.formats.rowwise import Fp8, RowInt8
from hfquant.formats.tiles import TILE
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.runner import forward_replaced
from hfquant.methods.runtime_grids import LARGEST_E4M3
from hfquant.targets.compressed_tensors.experts import is_stack

LARGEST_E2M1 = 6.0
# Other text may have larger activations, which would be clipped. e4m3 spans 17 octaves, so one is little to give up.
HEADROOM = 2.0
PEAK_BATCHES = 8

OnInput = Callable[[Tensor], Tensor]  # takes a layer's input, and returns what the layer should multiply


def watching_inputs(model: nn.Module, functions: Mapping[str, OnInput]) -> ExitStack:
    """Passes the inputs of these weights through their functions, until the result is closed."""
    hooks = ExitStack()
    for name, function in functions.items():
        layer, _, parameter = name.rpartition(".")
        module = model.get_submodule(layer)
        if not is_stack(model, name):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs, own=function: own(inputs[0])))
        elif parameter == "down_proj":
            forward = partial(_mix_experts, module, functions[f"{layer}.gate_up_proj"], function)
            hooks.enter_context(forward_replaced(module, forward))
    return hooks


def _mix_experts(experts: Any, on_input: OnInput, on_hidden: OnInput, *args: Tensor, **kwargs: Tensor) -> Tensor:
    x, *tables = (*args, *kwargs.values())
    chosen, weights = sorted(tables, key=Tensor.is_floating_point)
    x, y, gate_up, down = on_input(x), torch.zeros_like(x), experts.gate_up_proj.unbind(), experts.down_proj.unbind()
    for expert in chosen.unique().tolist():
        tokens, places = torch.where(chosen == expert)
        hidden = on_hidden(experts._apply_gate(x[tokens] @ gate_up[expert].T))
        y.index_add_(0, tokens, hidden @ down[expert].T * weights[tokens, places, None].to(y))
    return y


@torch.no_grad()
def input_global_scales(calibration: Calibration, names: Iterable[str]) -> dict[str, float]:
    """Returns NVFP4's scale for the inputs of each of these weights. A stack's experts share one."""
    peaks = dict.fromkeys(names, 0.0)

    def note(name: str, x: Tensor) -> Tensor:
        peaks[name] = max(peaks[name], float(x.abs().max()) if x.numel() else 0.0)
        return x

    with watching_inputs(calibration.model, {name: partial(note, name) for name in peaks}):
        for batch in track(calibration.thinned(PEAK_BATCHES).batches, "Finding the largest activations"):
            calibration.run(batch)
    return {name: LARGEST_E4M3 * LARGEST_E2M1 / (HEADROOM * peak) if peak else 1.0 for name, peak in peaks.items()}


def round_inputs(rounding: dict[str, Any], global_scale: float, x: Tensor) -> Tensor:
    """Returns float32 inputs as they are after the rounding that a scheme's `input_activations` describes."""
    if rounding["num_bits"] == 8:
        format = RowInt8() if rounding["type"] == "int" else Fp8()
        return format.round_inputs(x.unflatten(-1, (-1, TILE)) if "group_size" in rounding else x, {}).view_as(x)
    groups = x.unflatten(-1, (-1, rounding["group_size"]))
    peaks = groups.abs().amax(-1, keepdim=True)
    if rounding["strategy"] == "tensor_group":
        stored = (peaks / LARGEST_E2M1 * global_scale).clamp(max=LARGEST_E4M3).to(torch.float8_e4m3fn)
        scale = (stored.float() / global_scale).clamp(min=1e-30)
    else:  # the power of two that puts the peak between 3.5 and 7
        scale = (peaks.clamp(min=1e-30) / 3.5).log2().floor().exp2()
    values = (groups / scale).clamp(-LARGEST_E2M1, LARGEST_E2M1)
    step = (values.abs().clamp(min=1).log2().floor() - 1).exp2()
    return ((values / step).round() * step * scale).view_as(x)
