"""HPVM's calibration table, which its NVDLA back end reads.

Each line is `name:<TAB>scale`, for the input and then for each layer's output. A scale is the largest magnitude seen,
over 127. HPVM counts a bias as an `add` layer of its own, with its convolution's or gemm's scale.
"""

from collections import Counter

from hfquant.checkpoint.manifest import Activation
from hfquant.errors import InputError

NAMES = {
    "Conv2d": "conv",
    "Linear": "gemm",
    "ReLU": "relu",
    "Softmax": "softmax",
    **dict.fromkeys(("MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d", "AdaptiveMaxPool2d"), "pool"),
}


def hpvm_table(activations: list[Activation]) -> str:
    if not activations:
        raise InputError("HPVM's table is for a convolutional network that was converted with int8-static.")
    lines, counts = [], Counter[str]()
    for activation in activations:
        if activation.kind == "input":
            lines.append(f"input:\t{activation.peak / 127:.9g}\n")
            continue
        if (name := NAMES.get(activation.kind)) is None:
            raise InputError(f"HPVM's table cannot express {activation.layer}, a {activation.kind}.")
        for kind in (name, "add") if name in ("conv", "gemm") else (name,):
            counts[kind] += 1
            lines.append(f"{kind}{counts[kind]}:\t{activation.peak / 127:.9g}\n")
    return "".join(lines)
