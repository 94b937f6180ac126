"""Tells which function of PEFT is using a quantized layer, for the few places where the layer must act as a float one.

PEFT has code of its own for each quantization library that it knows, and no hook for any other. Patching it would
change every model in the process, so a layer looks at its caller instead. tests/layers/test_peft.py holds each of these
names to the installed PEFT, by comparing the result with a float model's.
"""

import sys
from types import FrameType

import torch

# These find ties, the word embeddings and `target_parameters` by the names and shapes in `named_parameters`.
READS_STRUCTURE = (
    "_get_module_names_tied_with_embedding",
    "_resolve_string_target_modules",
    "_convert_peft_config_moe",
    "BaseTuner._inject_parameters",
    "PeftModel._setup_prompt_encoder",
    "PeftModel.get_nb_trainable_parameters",
)
# These deep-copy a module, such as a classifier's head, and train the copy's parameters in full.
TRAINS_A_COPY = ("ModulesToSaveWrapper.update", "LNTuningLayer.update_layer", "ShadowModel")
# This registers a parametrization, which torch allows only on a real parameter.
PARAMETRIZES = ("ParamWrapper.get_param",)
# This compares two weights' addresses, to learn whether they are still tied, and reads neither.
COMPARES_ADDRESSES = ("BaseTuner._unload_and_optionally_merge",)
# This saves the base's embeddings in the adapter if they might have changed. A weight that is quantized has not.
SAVES_AN_ADAPTER = ("get_peft_model_state_dict",)
# Every function of PEFT. It reads a layer's weight only to adapt that layer.
ADAPTS = ("",)

_PASSED_THROUGH = ("hfquant", "torch", "copy")


def called_by(functions: tuple[str, ...]) -> bool:
    """Whether the nearest caller outside hfquant, torch and `copy` is one of these functions or classes of PEFT."""
    if torch.compiler.is_compiling() or "peft" not in sys.modules:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _PASSED_THROUGH:
            return package == "peft" and frame.f_code.co_qualname.startswith(functions)
        frame = frame.f_back
    return False
