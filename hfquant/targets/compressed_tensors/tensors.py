"""One quantized layer's tensors in compressed-tensors, by the ending of their names: packing them, and decoding them.

weight               int8 or e4m3 codes, in the schemes that round activations to 8 bits
weight_packed        int32 words of code + 2^(bits - 1), or bytes of two E2M1 codes. The low bits come first
weight_shape         [rows, columns], beside int32 words
weight_scale         one for each row, group or tile. NVFP4's are e4m3, and MXFP4's are exponents plus 127
weight_global_scale  what NVFP4's scales are divided by
input_global_scale   the same for the scales that NVFP4 gives the activations as it runs
"""

import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.formats import Matrix
from hfquant.formats.blocks import E2M1_LEVELS, BlockFormat
from hfquant.formats.tiles import TILE
from hfquant.source.quantized import E2M1
from hfquant.targets.compressed_tensors.schemes import FP8_BLOCK, MXFP4, NVFP4, scheme_of

ENDINGS = ("weight", "weight_packed", "weight_shape", "weight_scale", "weight_global_scale", "input_global_scale")


def pack(matrix: Matrix, dtype: torch.dtype, input_global_scale: float) -> dict[str, Tensor]:
    """`dtype` is the model's."""
    format, codes, scale = matrix.format, matrix.parts["codes"], matrix.parts["scale"].view(matrix.rows, -1)
    scheme = scheme_of(format)
    assert scheme is not None
    if scheme.format == "pack-quantized":
        unsigned = codes.view(torch.uint8) ^ 128 if codes.dtype == torch.int8 else codes  # the others are already
        words = torch.nn.functional.pad(unsigned, (0, -unsigned.shape[1] % 4)).contiguous().view(torch.int32)
        shape = torch.tensor([matrix.rows, matrix.columns])
        return {"weight_packed": words, "weight_scale": scale.to(dtype), "weight_shape": shape}
    if not isinstance(format, BlockFormat):
        kind = torch.int8 if scheme.format == "int-quantized" else torch.float8_e4m3fn
        return {"weight": codes.view(kind), "weight_scale": (scale[::TILE] if scheme == FP8_BLOCK else scale).to(dtype)}

    # The levels are in halves, so the file's scales are twice the format's.
    nibbles = torch.tensor([E2M1.index(level / 2) for level in E2M1_LEVELS]).to(codes)[codes.int()]
    tensors = {"weight_packed": nibbles[:, ::2] | nibbles[:, 1::2] << 4}
    if scheme == MXFP4:
        return tensors | {"weight_scale": (scale.log2().round() + 128).to(torch.uint8)}
    tensors["weight_scale"] = (scale / format.scale_unit).to(torch.float8_e4m3fn)
    tensors["weight_global_scale"] = torch.tensor([0.5 / format.scale_unit], dtype=torch.float32)
    return tensors | ({"input_global_scale": torch.tensor([input_global_scale]).float()} if scheme == NVFP4 else {})


def decoded(tensors: dict[str, Stored]) -> Stored:
    """Returns the float32 matrix that a layer's tensors hold. Their types and shapes tell the scheme."""
    codes, scales = tensors.get("weight_packed") or tensors["weight"], tensors["weight_scale"]
    rows, columns = codes.shape[0], codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)
    if "weight_shape" in tensors:
        columns = int(tensors["weight_shape"].load()[1])

    def read(some: slice) -> Tensor:
        values = codes.read(some)
        if values.dtype == torch.uint8:
            values = torch.tensor(E2M1, dtype=torch.float32)[_nibbles(values).int()]
        elif values.dtype == torch.int32 and 4 * values.shape[1] < columns:
            values = _nibbles(values.view(torch.uint8))[:, :columns].float() - 8
        elif values.dtype == torch.int32:
            values = values.view(torch.uint8)[:, :columns].float() - 128
        scale = scales.load().float()
        scale = (scale if len(scale) == rows else scale.repeat_interleave(TILE, 0))[some]
        if scales.dtype == torch.uint8:
            scale = (scale - 127).exp2()
        if "weight_global_scale" in tensors:
            scale = scale / tensors["weight_global_scale"].load()
        return (values.float().unflatten(1, (scale.shape[1], -1)) * scale[:, :, None]).flatten(1)

    return Stored((rows, columns), torch.float32, read)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)
