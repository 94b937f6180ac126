"""Detects whether any code, setting or tensor that decides a model's output has been replaced.

The check runs at every call of the model, so each of its comparisons is a loop in C.
"""

import sys
from collections.abc import Sequence
from copy import deepcopy
from inspect import unwrap
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig, masking_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hfquant.engine.watch import AddressWatch, DictWatch
from hfquant.layers.base import QuantizedLayer

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
REGISTRIES = {"attention": ALL_ATTENTION_FUNCTIONS, "mask": masking_utils.ALL_MASK_ATTENTION_FUNCTIONS}

# What the models call in namespaces that are too large to compare whole at every call.
_SHARED: dict[Any, str] = {
    torch: "addmm cat embedding layer_norm matmul pow rsqrt softmax tanh",
    nn.functional: "adaptive_avg_pool2d batch_norm conv1d conv2d dropout embedding gelu layer_norm linear max_pool2d "
    "relu scaled_dot_product_attention silu softmax",
    **dict.fromkeys((DynamicCache, DynamicLayer, DynamicSlidingWindowLayer), "update"),
    LinearAttentionLayer: "update_conv_state update_recurrent_state",
}
SHARED_FUNCTIONS = [(owner, name) for owner, names in _SHARED.items() for name in names.split()]
_OWNERS, _NAMES = zip(*SHARED_FUNCTIONS, strict=True)
_code_of = attrgetter("__code__")

# Config keys that no op depends on, or that a runner reads afresh at each call. Ordinary use changes them.
FREE_SETTINGS = {
    *("use_cache", "return_dict", "output_attentions", "_output_attentions", "output_hidden_states"),
    "output_router_logits",
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "vocab_size", "tie_word_embeddings"),
    *("id2label", "label2id", "problem_type", "task_specific_params", "forced_decoder_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "_attn_implementation_internal"),
    *("_name_or_path", "architectures", "dtype", "transformers_version", "quantization_config", "_is_quantized"),
}
READ_AT_EACH_CALL = dict.fromkeys(("use_cache", "return_dict"))


def settings_of(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns a copy of the settings that ops may depend on. Those of a config inside belong to the model inside."""
    own = {key: value for key, value in vars(config).items() if not isinstance(value, PreTrainedConfig)}
    return deepcopy({key: value for key, value in own.items() if key not in FREE_SETTINGS})


def watched_modules(model: nn.Module, delegated: Sequence[nn.Module]) -> dict[str, nn.Module]:
    skipped = {inner for module in delegated for inner in module.modules()}
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if module not in skipped}


def classes_of(modules: Sequence[nn.Module]) -> list[type]:
    return list(dict.fromkeys(base for cls in dict.fromkeys(map(type, modules)) for base in cls.__mro__[:-1]))


def modeling_namespaces(classes: Sequence[type]) -> list[dict[str, Any]]:
    """Returns the globals of the files that define the model, where users patch `apply_rotary_pos_emb` and such."""
    names = dict.fromkeys(cls.__module__ for cls in classes if cls.__module__.startswith("transformers.models."))
    return [*(vars(sys.modules[name]) for name in names), vars(masking_utils), vars(sdpa_attention)]


class Snapshot:
    """A record of a model's code, settings and tensors. `holds` says whether the model still matches it."""

    def __init__(
        self, model: nn.Module, delegated: Sequence[nn.Module] = (), attributes: set[str] | None = None
    ) -> None:
        """`attributes` names the attributes that transformers gives the modules. If it is None, all are watched."""
        self.attributes = attributes
        self.modules = list(watched_modules(model, delegated).values())
        self.types = list(map(type, self.modules))
        classes = classes_of(self.modules)
        configs = (vars(module).get("config") for module in self.modules)
        self.configs = list({id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values())

        tables: list[Any] = [*map(vars, classes), *modeling_namespaces(classes), *GLOBAL_HOOKS]
        for registry in REGISTRIES.values():
            tables += [registry._global_mapping, registry._local_mapping]
        for module in self.modules:
            state = vars(module)
            tables += [state, state["_modules"], state["_parameters"], state["_buffers"]]
            tables += [state[name] for name in HOOK_TABLES if module is not model]
        self.tables = DictWatch(tables)
        # A config is compared by value, since it holds lists and dicts, and since ordinary use sets equal values anew.
        self.settings = [vars(config) | settings_of(config) | READ_AT_EACH_CALL for config in self.configs]
        self.shared = list(map(getattr, _OWNERS, _NAMES))
        # Reloaders, such as IPython's, give a function new code and leave the object.
        forwards = (unwrap(vars(cls).get("forward", len)) for cls in classes)
        self.forwards = [function for function in forwards if isinstance(function, FunctionType)]
        self.codes = list(map(_code_of, self.forwards))

        held = (x for module in self.modules for x in (*module._parameters.values(), *module._buffers.values()))
        self.tensors: list[Any] = [
            x for x in held if x is not None and type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        ]
        self.addresses = AddressWatch(self.tensors)
        # A slice or a transpose can keep the address. Comparing layouts is slower, so a format's parts are left out.
        parts = {id(x) for m in self.modules if isinstance(m, QuantizedLayer) for x in m.parameters(recurse=False)}
        parts -= {id(module._parameters.get("bias")) for module in self.modules}
        self.weights = [x for x in self.tensors if id(x) not in parts and x.is_cpu]
        self.layouts = [x.detach() for x in self.weights]

    def holds(self) -> bool:
        try:
            return (
                (self.tables.holds() or self._only_user_attributes_changed())
                and [vars(config) | READ_AT_EACH_CALL for config in self.configs] == self.settings
                and list(map(type, self.modules)) == self.types
                and self.addresses.holds()
                and all(map(Tensor.is_set_to, self.weights, self.layouts))
                and list(map(getattr, _OWNERS, _NAMES)) == self.shared
                and list(map(_code_of, self.forwards)) == self.codes
            )
        except (RuntimeError, ValueError):  # a config holds a new tensor or array, whose == gives no single bool
            return False

    def _only_user_attributes_changed(self) -> bool:
        """Whether only attributes that no op reads have changed. If so, the snapshot takes their new values.

        Users keep their own state on a model, such as a counter or a fresh `generation_config` for each request. That
        must not cost a new examination at every call.
        """
        owners = {id(vars(module)): module for module in self.modules}
        for table, key in self.tables.changes():
            owner = owners.get(id(table))
            if self.attributes is None or owner is None or isinstance(owner, QuantizedLayer):
                return False
            if key != "generation_config" and (key in self.attributes or hasattr(type(owner), key)):
                return False
        self.tables = DictWatch(self.tables.dicts)
        return True
