"""The activations that the engine computes, and the modules that stand for them."""

from torch import nn

from hfquant.engine.errors import UnsupportedError

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")  # numbered as in ops.h

BY_CLASS = {
    **dict.fromkeys(("Identity", "LinearActivation")),
    "ReLU": "relu",
    "GELUActivation": "gelu",
    **dict.fromkeys(("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "GELUTanh"), "gelu_tanh"),
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    "Tanh": "tanh",
}


def activation_of(module: object) -> str | None:
    """Returns the engine's name for an activation module, or None for the identity."""
    if type(module) is nn.GELU:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    if (name := type(module).__name__) not in BY_CLASS:
        raise UnsupportedError(f"the engine has no op for the activation {name}")
    return BY_CLASS[name]
