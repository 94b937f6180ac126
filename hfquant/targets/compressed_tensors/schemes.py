"""The schemes of compressed-tensors that vLLM serves: each one's entry in the config, and the GPUs that run it."""

from typing import Any, NamedTuple

from hfquant.formats import Format
from hfquant.formats.blocks import BlockFormat
from hfquant.formats.rowwise import Fp8, RowInt8
from hfquant.formats.tiles import TILE, TiledFp8
from hfquant.formats.uniform_int4 import UniformInt4

GENERATIONS = {7.5: "Turing", 8.0: "Ampere", 8.9: "Ada", 10.0: "Blackwell"}  # by compute capability


class Scheme(NamedTuple):
    name: str
    format: str
    weights: dict[str, Any]
    input_activations: dict[str, Any] | None = None
    capability: float = 7.5  # from which NVIDIA's GPUs run it as it is specified
    weight_only_from: float | None = None  # from which older ones run it with float activations

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        rounding = {"weights": self.weights, "input_activations": self.input_activations}
        return {"format": self.format, **rounding, "targets": targets}

    @property
    def gpus(self) -> str:
        """The card's sentence on the hardware."""
        needs = f"{self.name} needs an NVIDIA GPU of compute capability {_with_generation(self.capability)} or later"
        if self.weight_only_from is None:
            return f"{needs}."
        return f"{needs}. From {_with_generation(self.weight_only_from)} it runs with float activations."


def _with_generation(capability: float) -> str:
    return f"{capability} ({GENERATIONS[capability]})"


def _rounding(type: str, bits: int, strategy: str, dynamic: bool | str = False, **more: Any) -> dict[str, Any]:
    return {"num_bits": bits, "type": type, "symmetric": True, "strategy": strategy, "dynamic": dynamic, **more}


_NVFP4 = _rounding("float", 4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn")
_MXFP4 = _rounding("float", 4, "group", group_size=32, scale_dtype="torch.uint8")

W8A16_BY_ROW = Scheme("W8A16", "pack-quantized", _rounding("int", 8, "channel"))
W8A8 = Scheme("W8A8", "int-quantized", _rounding("int", 8, "channel"), _rounding("int", 8, "token", True))
FP8 = Scheme("FP8", "float-quantized", _rounding("float", 8, "channel"), _rounding("float", 8, "token", True), 8.9, 7.5)
FP8_BLOCK = FP8._replace(
    name="FP8_BLOCK",
    weights=_rounding("float", 8, "block", block_structure=[TILE, TILE]),
    input_activations=_rounding("float", 8, "group", True, group_size=TILE),
)
NVFP4A16 = Scheme("NVFP4A16", "nvfp4-pack-quantized", _NVFP4)
NVFP4 = Scheme("NVFP4", "nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}, 10.0, 7.5)
MXFP4 = Scheme("MXFP4", "mxfp4-pack-quantized", _MXFP4, _MXFP4 | {"dynamic": True}, 10.0, 8.0)


def integer_groups(bits: int, group: int) -> Scheme:
    return Scheme(f"W{bits}A16", "pack-quantized", _rounding("int", bits, "group", group_size=group))


def scheme_of(format: Format) -> Scheme | None:
    """Returns the scheme that holds this format's codes as they are, if there is one."""
    match format:
        case RowInt8(smoothed=False):
            return W8A16_BY_ROW if format.weight_only else W8A8
        case Fp8(kind="e4m3"):
            return FP8
        case TiledFp8():
            return FP8_BLOCK
        case UniformInt4():
            return integer_groups(4, format.group)
        case BlockFormat(name="W8A16"):
            return integer_groups(8, format.block)
        case BlockFormat():
            return next((scheme for scheme in (NVFP4, NVFP4A16, MXFP4) if scheme.name == format.name), None)
    return None
