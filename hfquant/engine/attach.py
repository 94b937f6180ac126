"""Attaches the engine to a model, and detaches it.

The model's class stays as it is. The instance gets attributes that stand in for a few methods, as with accelerate's
hooks.
"""

import os
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from hfquant.engine.families import runner_class_for
from hfquant.engine.forward import EngineForward, StandIn
from hfquant.engine.generate import EngineGenerate
from hfquant.engine.kv_store import NUMBER_TYPES
from hfquant.engine.runner import KV_CACHE_BITS
from hfquant.engine.snapshot import settings_of
from hfquant.engine.suppression import EngineProcessors
from hfquant.errors import InputError


def attach_engine(model: nn.Module) -> None:
    """Attaches the engine to each supported transformers model inside `model`, unless HFQUANT_FUSE is 0."""
    if os.environ.get("HFQUANT_FUSE") == "0":
        return
    if any(parameter.is_cuda for parameter in model.parameters()):
        return  # a stand-in refers back to its model, so `del model` would not free the GPU's memory at once
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and "forward" not in vars(module) and runner_class_for(module):
            vars(module)["forward"] = EngineForward(module, settings_of(module.config))
            if isinstance(module, GenerationMixin):
                stand_in = EngineProcessors if module.config.is_encoder_decoder else EngineGenerate
                vars(module).setdefault(stand_in.method, stand_in(module))
            vars(module).update({stand_in.method: stand_in(module) for stand_in in (Replicate, Reduce)})


def set_kv_cache_bits(model: nn.Module, bits: int) -> None:
    """Sets the precision in which the engine keeps a model's keys and values. A cache in use is converted.

    Args:
        model: A quantized model, or a module that holds one.
        bits: 16, which is the default, 8 for half the memory, or 32 for floats.
    """
    if type(bits) is not int or bits not in NUMBER_TYPES:
        raise InputError(f"The KV cache can have 8, 16 or 32 bits, and not {bits!r}.")
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            setattr(module, KV_CACHE_BITS, bits)


def detach_engine(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), EngineForward):
            _drop_engine(module)


class Replicate(StandIn):
    """Keeps the stand-ins off DataParallel's replicas, where they would still call the original model."""

    method = "_replicate_for_data_parallel"

    def __call__(self) -> nn.Module:
        replica = self.__wrapped__()
        _drop_engine(replica)
        return replica


class Reduce(StandIn):
    """Gives a copied or unpickled model stand-ins of its own, since each stand-in is bound to one model."""

    method = "__reduce_ex__"

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        state = self.model.__getstate__()
        stand_ins = {name: value for name, value in state.items() if isinstance(value, StandIn)}
        makers = {name: (type(stand_in), stand_in.arguments) for name, stand_in in stand_ins.items()}
        return _blank_model, (type(self.model), makers), {name: state[name] for name in state if name not in stand_ins}


def _blank_model(cls: type[PreTrainedModel], makers: dict[str, tuple[type[StandIn], tuple[Any, ...]]]) -> nn.Module:
    model = object.__new__(cls)
    vars(model).update({name: stand_in(model, *arguments) for name, (stand_in, arguments) in makers.items()})
    return model


def _drop_engine(module: nn.Module) -> None:
    for name in [name for name, value in vars(module).items() if isinstance(value, StandIn)]:
        del vars(module)[name]
