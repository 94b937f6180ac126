"""The settings that torch keeps for a thread or a process, such as autocast, which greenlets would otherwise share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import overrides
from torch.backends import cuda
from torch.utils import _device, _python_dispatch

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to write it
AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


@contextmanager
def keeping_torch_state() -> Iterator[None]:
    """Restores torch's settings afterwards, even if the block left a `with` open, or closed one opened earlier."""
    saved = [(setting, setting[0]()) for setting in (*_settings(), *_cuda_settings())]

    def restore() -> None:
        for (read, write), value in saved:
            if read() != value:
                write(value)

    try:
        # Inference mode has no setter, but leaving this guard puts back the mode, and the dispatch keys, that it found.
        with torch.inference_mode(torch.is_inference_mode_enabled()):
            restore()  # entering the guard has changed the grad mode
            yield
    finally:
        restore()


@contextmanager
def without_autocast() -> Iterator[None]:
    """Turns off a model's or a caller's autocast, so that hfquant's own arithmetic stays in full precision."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@cache
def _settings() -> list[Setting]:
    settings: list[Setting] = [
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        (cuda.math_sdp_enabled, cuda.enable_math_sdp),
        (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        (torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
        (torch._C._get_overrideable_sdp_enabled, torch._C._set_sdp_use_overrideable),
        (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
        (torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark),
        (torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
        (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        (torch._C._get_torch_function_state, torch._C._set_torch_function_state),  # type: ignore[attr-defined]
        _mode_stack(overrides._get_current_function_mode_stack, overrides._pop_mode, overrides._push_mode),
        _mode_stack(
            _python_dispatch._get_current_dispatch_mode_stack, _python_dispatch._pop_mode, _python_dispatch._push_mode
        ),
        # The default device is a function mode. It and dispatch modes also keep notes of their own, in Python.
        _attribute(torch._GLOBAL_DEVICE_CONTEXT, "device_context"),
        _attribute(_device, "CURRENT_DEVICE"),
        *(_attribute(_python_dispatch, name) for name in vars(_python_dispatch) if name.startswith("_is_in_")),
    ]
    for device in AUTOCAST_DEVICES:
        settings.append((partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)))
        settings.append((partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)))
    return settings


def _cuda_settings() -> list[Setting]:
    """Returns the setting for CUDA's stream, and so its device, unless reading the stream would start CUDA."""
    return [(torch.cuda.current_stream, torch.cuda.set_stream)] if torch.cuda.is_initialized() else []


def _attribute(owner: object, name: str) -> Setting:
    return partial(getattr, owner, name, None), partial(setattr, owner, name)


def _mode_stack(read: Callable[[], list[Any]], pop: Callable[[], object], push: Callable[[Any], object]) -> Setting:
    def write(modes: list[Any]) -> None:
        for _ in read():
            pop()
        for mode in modes:
            push(mode)

    return read, write
