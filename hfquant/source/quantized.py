"""Decodes a source that is published only quantized: in block FP8, or with its experts in MXFP4.

The decoded tensors are bfloat16, as transformers makes them, and are produced only when they are read.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.errors import InputError

METHODS = {"fp8": "FP8", "mxfp4": "MXFP4"}  # by `quant_method`
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by code
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Mxfp4Experts(Stored):
    """A stack of [experts, inputs, outputs], with the codes that it is decoded from."""

    blocks: Stored  # [experts, outputs, inputs / 32, 16]: two codes a byte, the earlier in the low nibble
    scales: Stored  # [experts, outputs, inputs / 32]: each block's power of two, plus 127


def published_quantization(config: dict[str, Any], name: str) -> dict[str, Any] | None:
    """Returns the `quantization_config` of a source that can be decoded. Raises for any other quantized one."""
    for settings in (config, config.get("text_config")):
        if isinstance(settings, dict) and (
            found := settings.get("quantization_config") or settings.get("quantization")
        ):
            if not (isinstance(found, dict) and found.get("quant_method") in METHODS):
                raise InputError(f"{name} is already quantized. Start from its float source.")
            return found
    return None


def decoded(tensors: dict[str, Stored], quantization: dict[str, Any] | None) -> dict[str, Stored]:
    """Returns the tensors that the float model would have stored."""
    if quantization is None:
        return tensors
    result = {name: x for name, x in tensors.items() if not name.endswith(("activation_scale", ".input_scale"))}
    for name, codes in tensors.items():
        if name.endswith("_blocks") and codes.dtype == torch.uint8:
            stem, scales = name.removesuffix("_blocks"), _take(result, name.replace("_blocks", "_scales"), name)
            if len(codes.shape) != 4 or codes.shape != (*scales.shape, 16):
                raise InputError(
                    f"{name} is {list(codes.shape)}, which does not fit its scales of {list(scales.shape)}."
                )
            shape = (codes.shape[0], 32 * codes.shape[2], codes.shape[1])
            result[stem] = Mxfp4Experts(
                shape, torch.bfloat16, partial(_read_mxfp4, codes, scales), result.pop(name), scales
            )
        elif codes.dtype in FP8_TYPES:
            scales = _take(result, f"{name}_scale_inv", name)
            block = _block_shape(name, codes.shape, scales.shape, quantization.get("weight_block_size"))
            result[name] = Stored(codes.shape, torch.bfloat16, partial(_read_fp8, codes, scales, block))
    return result


def _take(tensors: dict[str, Stored], name: str, owner: str) -> Stored:
    if name not in tensors:
        raise InputError(f"The weights lack {name}, without which {owner} cannot be decoded.")
    return tensors.pop(name)


def _block_shape(name: str, shape: tuple[int, ...], scales: tuple[int, ...], stated: Any) -> tuple[int, int]:
    """Returns the rows and columns that share a scale. One scale may also serve a whole matrix."""
    if set(scales[len(shape) - 2 :]) <= {1}:
        return shape[-2], shape[-1]
    rows, columns = stated or (0, 0)
    if not (rows and columns) or scales != (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns)):
        raise InputError(f"{name} is {list(shape)}, and its scales of {list(scales)} do not fit blocks of {stated}.")
    return rows, columns


def _read_fp8(codes: Stored, scales: Stored, block: tuple[int, int], wanted: slice) -> Tensor:
    rows, columns = (torch.arange(size) // side for size, side in zip(codes.shape[-2:], block, strict=True))
    own = scales.load().float().reshape(*codes.shape[:-2], int(rows[-1]) + 1, int(columns[-1]) + 1)
    by_row = own[rows[wanted]] if own.ndim == 2 else own[wanted][..., rows, :]
    return (codes.read(wanted).float() * by_row[..., columns]).bfloat16()


def _read_mxfp4(blocks: Stored, scales: Stored, wanted: slice) -> Tensor:
    packed, exponents = blocks.read(wanted), scales.read(wanted)
    levels = torch.tensor(E2M1, dtype=torch.bfloat16)
    pairs = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1)  # the two values of each byte
    values = torch.empty(*packed.shape[:2], 32 * packed.shape[2], dtype=torch.bfloat16)
    for own, codes, exponent in zip(values, packed, exponents, strict=True):
        own.copy_(
            (pairs[codes.int()].flatten(-2) * torch.exp2(exponent[..., None].float() - 127).bfloat16()).flatten(1)
        )
    return values.mT.contiguous()
