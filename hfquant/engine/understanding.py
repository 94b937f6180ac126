"""Checks that a model computes what its family's ops do. Each check raises UnsupportedError with the reason.

A family is written against transformers' own code for that model. So it is enough to show that this model is what
transformers builds from its config, that no code in it is patched, and that nothing is hooked into it. A small call
through both paths then guards against a release of transformers in which that code has changed.
"""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hfquant.engine.errors import HookedError, UnsupportedError
from hfquant.engine.runner import KV_CACHE_BITS, Runner
from hfquant.engine.snapshot import (
    GLOBAL_HOOKS,
    HOOK_TABLES,
    REGISTRIES,
    SHARED_FUNCTIONS,
    classes_of,
    modeling_namespaces,
    settings_of,
)
from hfquant.engine.weights import require_on_cpu_in_float32
from hfquant.layers.base import QuantizedLayer

# `kernels` is the Hub's package, whose decorators transformers puts on its own modules.
LIBRARIES = ("torch", "transformers", "huggingface_hub", "kernels", "hfquant")
STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
SIMPLE = (bool, int, float, str, tuple, type(None))
# Attributes that follow from the tensors, which are read as they are, or that have no effect in evaluation.
UNCOMPARED = {"training", "p", "gradient_checkpointing", "name_or_path", "padding_idx", "vocab_size", "num_labels"}
UNCOMPARED |= {"num_embeddings", "in_features", "out_features", "max_seq_len_cached"}
SET_BY_CALLS = {"rope_deltas"}  # attributes in which a model keeps something of its latest prompt
REGISTERED = {  # the names of transformers' own entries. Eager attention has none: each model's file defines it
    ("attention", "sdpa"): "sdpa_attention_forward",
    ("attention", "eager"): "",
    ("mask", "sdpa"): "sdpa_mask",
    ("mask", "eager"): "eager_mask",
}
IMPORTED_UNCALLED = {("accelerate.hooks", "add_hook_to_module")}  # by a model's file, and not for its `forward`
OUTPUT_FLAGS = ("output_attentions", "output_router_logits")
PROBES = 4
TOLERANCE = 0.1  # the last bit of a norm can tip a later rounding, so the paths differ by the quantization's own noise
NOISE_MARGIN, MOST_TOLERANCE = 1.5, 0.4  # where that noise is measured to be more. Unrelated outputs differ by 1.4


def require_cpu_float32(modules: dict[str, nn.Module]) -> None:
    """Declines a model that was moved or cast. It comes first, since that also changes what other checks look at."""
    for module in modules.values():
        if "_hf_hook" in vars(module) and getattr(module._hf_hook, "offload", False):
            raise UnsupportedError("accelerate offloads some of its weights. Load it without a device_map")
        for parameter in module.parameters(recurse=False):
            if not (parameter.is_cpu and isinstance(module, QuantizedLayer)):  # a format's parts have their own dtypes
                require_on_cpu_in_float32(parameter)


def require_settings(model: PreTrainedModel, as_loaded: dict[str, Any]) -> None:
    now = settings_of(model.config)
    if changed := sorted(key for key in now.keys() | as_loaded.keys() if now.get(key) != as_loaded.get(key)):
        raise UnsupportedError(f"config.{changed[0]} changed after loading. Set it back, or pass it when loading")
    for flag in OUTPUT_FLAGS:
        if getattr(model.config, flag, False):
            raise UnsupportedError(f"config.{flag} is set. Set it to False")
    if (implementation := model.config._attn_implementation) not in ("sdpa", "eager"):
        raise UnsupportedError(f"the model's attention is {implementation}. Call model.set_attn_implementation('sdpa')")


def require_no_hooks(modules: dict[str, nn.Module], is_own_forward: Callable[[Any], bool]) -> None:
    """Declines hooks, replaced methods and training mode. Hooks on the top module still run, and so are allowed."""
    if any(GLOBAL_HOOKS):
        raise UnsupportedError("a global forward hook is registered. Remove it")
    for name, module in modules.items():
        state = vars(module)
        hooks = [hook for table in HOOK_TABLES for hook in state[table].values()]
        if name and not all(map(_only_records_outputs, hooks)):
            raise HookedError(f"{name} has a hook. Remove it, or put it on the whole model")
        if module.training and (not name or isinstance(module, nn.Dropout | nn.BatchNorm2d) or _has_dropout(module)):
            raise UnsupportedError(f"{name or 'the model'} is in training mode. Call model.eval()")
        if isinstance(module, PreTrainedModel):  # it has many methods that users replace harmlessly, such as `generate`
            methods = [key for key in _called_methods(type(module)) if name or key != "forward"]
        else:
            methods = [key for key in state if _is_method(module, key)]
        for key in methods:
            if key in state and not is_own_forward(state[key]):
                cure = " by accelerate. Load it without a device_map" if "_hf_hook" in state else ""
                raise UnsupportedError(f"{name}.{key} is replaced{cure}".lstrip("."))


def _called_methods(cls: type) -> dict[str, Any]:
    """Returns `forward` and every method that it names, directly or not. nn.Module's, such as `to`, are left out."""
    methods: dict[str, Any] = {}
    names = ["forward"]
    for name in names:
        if name not in methods and callable(method := getattr(cls, name, None)):
            methods[name] = method
            if code := getattr(list(_wrapper_chain(method))[-1], "__code__", None):
                names += [name for name in code.co_names if not hasattr(nn.Module, name)]
    return methods


def _is_method(module: nn.Module, name: str) -> bool:
    return isinstance(getattr(type(module), name, None), FunctionType)


def _has_dropout(module: nn.Module) -> bool:
    """Whether the module has a nonzero dropout rate as a plain attribute, and not as an nn.Dropout."""
    return any("drop" in key and isinstance(value, float) and value for key, value in vars(module).items())


def _only_records_outputs(hook: Any) -> bool:
    """Whether a hook is the idle one that transformers leaves in place after a call with `output_hidden_states`."""
    return getattr(hook, "__name__", "") == "output_capturing_hook" and is_library_code(hook)


def require_stock_modules(model: PreTrainedModel) -> set[str]:
    """Compares the model with a fresh one without weights: each module's class, and its plain attributes.

    Returns the names of all the attributes that those modules have.
    """
    if not type(model).__module__.startswith("transformers.models."):
        raise UnsupportedError("its class is not transformers' own, as with remote code or a subclass")
    for name, module in model.named_modules():  # such as an adapter, which is cheaper to see here
        if (package := type(module).__module__.partition(".")[0]) == "peft":
            raise UnsupportedError(f"{name} has an adapter. Merge it with merge_and_unload()")
        if package not in LIBRARIES:
            raise UnsupportedError(f"{name} is not the module that transformers builds there")
    with torch.device("meta"):
        stock = dict(type(model)(deepcopy(model.config)).named_modules(remove_duplicate=False))
    own = dict(model.named_modules(remove_duplicate=False))
    for name in [*own, *stock]:
        module, expected = own.get(name), stock.get(name)
        if module is None and "pooler" in name.split("."):  # a model with a head is built without it
            continue
        if isinstance(expected, nn.BatchNorm2d) and type(module) is nn.Identity:  # folded into its convolution
            continue
        if getattr(type(module), "float_class", type(module)) is not type(expected):
            raise UnsupportedError(f"{name} is not the module that transformers builds there")
        for key, value in vars(expected).items():
            if not (
                key in UNCOMPARED
                or key in SET_BY_CALLS
                or key.startswith("_")
                or _is_alike(getattr(module, key, None), value)
            ):
                raise UnsupportedError(f"{name}.{key} has changed".lstrip("."))
        if vars(expected).get("config") is stock[""].config and not _has_settings(module, model.config):
            raise UnsupportedError(f"{name} has a config of its own")
    return {KV_CACHE_BITS, *(key for module in stock.values() for key in vars(module))} - SET_BY_CALLS


def _is_alike(found: Any, stock: Any) -> bool:
    """Whether an attribute equals a fresh model's. Tensors and configs always pass, since runners read those."""
    if isinstance(stock, SIMPLE):
        return isinstance(found, SIMPLE) and found == stock
    if isinstance(stock, partial):
        return isinstance(found, partial) and (found.func, found.keywords) == (stock.func, stock.keywords)
    if isinstance(stock, FunctionType):  # one that the constructor defines is new each time
        return getattr(found, "__code__", None) is stock.__code__
    return found is stock if isinstance(stock, BuiltinFunctionType) else True


def _has_settings(module: Any, config: PreTrainedConfig) -> bool:
    own = module.config
    return own is config or (
        own._attn_implementation == config._attn_implementation and settings_of(own) == settings_of(config)
    )


def require_stock_code(modules: dict[str, nn.Module]) -> None:
    classes = classes_of(list(modules.values()))
    for cls in classes:
        is_model_code = cls.__module__.startswith(("transformers.models.", "transformers.activations"))
        for name, member in vars(cls).items():
            is_helper = is_model_code and isinstance(member, FunctionType) and name != "__init__"
            if name in ("forward", "__call__", "_call_impl") or is_helper:
                borrowed = name == "forward" and cls is not nn.Module and not _is_defined_in(cls, member)
                if borrowed or not is_library_code(member):
                    raise UnsupportedError(f"{cls.__name__}.{name} is patched")
    for cls in dict.fromkeys(map(type, modules.values())):
        for name, method in _called_methods(cls).items():
            if not is_library_code(method):
                raise UnsupportedError(f"{cls.__name__}.{name} is patched")
    _require_stock_functions(classes)


def _require_stock_functions(classes: list[type]) -> None:
    for namespace in modeling_namespaces(classes):
        for name, member in namespace.items():
            home = str(getattr(member, "__module__", ""))  # a model's file copies what it needs of another model's
            is_borrowed = (
                ".models." in home and ".modeling_" in home and ".auto." not in home and home != namespace["__name__"]
            )
            if (home, name) in IMPORTED_UNCALLED:
                continue
            if callable(member) and (is_borrowed or not _is_original(member, name)):
                raise UnsupportedError(f"the function {name} is patched")
    for owner, name in SHARED_FUNCTIONS:
        if not _is_original(getattr(owner, name), name):
            raise UnsupportedError(f"{owner.__name__}.{name} is patched")
    for (kind, implementation), name in REGISTERED.items():
        function = REGISTRIES[kind].get(implementation)
        if function is not None and not _is_original(function, name):
            raise UnsupportedError(f"the {implementation} {kind} is patched")


def _is_original(member: Any, name: str) -> bool:
    """Whether `member` is the libraries' own function `name`: not user code, another function or a partial."""
    is_renamed = isinstance(member, FunctionType | BuiltinFunctionType) and member.__name__ != name
    return is_library_code(member) and not (is_renamed or isinstance(member, partial))


def _wrapper_chain(function: Any) -> Iterator[Any]:
    """Yields a function, and then each function that it wraps."""
    while function is not None:
        yield function
        function = vars(function).get("__wrapped__") if hasattr(function, "__dict__") else None


def _is_defined_in(cls: type, function: Any) -> bool:
    return getattr(list(_wrapper_chain(function))[-1], "__qualname__", "") == f"{cls.__qualname__}.forward"


@cache
def _library_folders() -> tuple[str, ...]:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in LIBRARIES)
    return tuple(f"{Path(file).parent}{os.sep}" for file in files if file)


def is_library_code(function: Any) -> bool:
    """Whether a function is from LIBRARIES or Python itself, judged by file since `functools.wraps` copies names."""
    for layer in _wrapper_chain(function):
        if isinstance(layer, FunctionType):
            file = layer.__code__.co_filename
            is_standard = file.startswith(STANDARD_LIBRARY) and "-packages" not in file
            if not (is_standard or file.startswith(_library_folders())):
                return False
        else:
            package = str(getattr(layer, "__module__", None) or "torch").partition(".")[0]
            is_standard = package in sys.stdlib_module_names and package != "unittest"
            if not (is_standard or package in LIBRARIES):
                return False
            if hasattr(layer, "func") and not is_library_code(layer.func):  # a functools.partial
                return False
    return True


def require_agreement(runner: Runner, plain_forward: Callable[..., Any]) -> None:
    """Declines a runner whose outputs differ from the plain layers' on each of several small inputs.

    Wrong ops disagree on every input. A model that only amplifies one flipped rounding disagrees on few. In a
    deep one, flips beget flips until the difference is that of any two runs whose last bits differ. The runner's
    `twin` measures that.
    """
    for attempt in range(PROBES):
        arguments = runner.probe()
        if attempt and (ids := arguments.get("input_ids")) is not None:
            inner = ids[:, 1:-1]  # the first and the last may be special tokens
            inner.copy_((inner + 101 * attempt) % (runner.config.vocab_size - 5) + 5)
        found, expected = runner(**arguments), plain_forward(**arguments, return_dict=True)
        if type(found) is not type(expected) or found.keys() != expected.keys():
            raise UnsupportedError(
                f"its outputs are not those of transformers {transformers.__version__}. Upgrade hfquant"
            )
        differing = [
            name for name, x in expected.items() if isinstance(x, Tensor) and not _is_near(found[name], x, TOLERANCE)
        ]
        if differing and (twin := runner.twin()):
            other = twin(**arguments)
            noise = {name: float((other[name] - found[name]).norm() / found[name].norm()) for name in differing}
            bounds = {name: min(NOISE_MARGIN * noise[name], MOST_TOLERANCE) for name in differing}
            differing = [name for name in differing if not _is_near(found[name], expected[name], bounds[name])]
        if not differing:
            return
    raise UnsupportedError(f"its {differing[0]} disagreed with the plain layers on a test input")


def _is_near(x: Tensor, reference: Tensor, tolerance: float) -> bool:
    return x.shape == reference.shape and bool((x - reference).norm() <= tolerance * reference.norm())
