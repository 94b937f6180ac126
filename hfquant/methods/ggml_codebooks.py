"""Rounds to ggml's IQ2 and IQ3 types, in which a group of weights takes its magnitudes from a codebook.

Each block is tried with the 8 scales around its own size. For each, the groups take their best point of the whole
codebook in turn, and GPTQ feeds the errors of each 8 columns on to the next. The least output error wins.
"""

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.ggml import CodebookFormat
from hfquant.kernels.cpu import backend, codebook_search
from hfquant.kernels.cpu.codebook_search import CANDIDATES, SIGN_GROUP
from hfquant.methods.sweeps import SweptGptq

# The RMS of normal values that each codebook suits best, in its levels' units.
SUITED_RMS = {"IQ2_S": 21.0, "IQ3_XXS": 24.5, "IQ3_S": 6.0}
HEADROOM = 1.1  # the factor on a super-block's largest scale, since GPTQ widens the blocks that it reaches late
# A column whose errors cost this many times the median's decides its block's scale, so all scales are tried there.
# No level is zero, and a column that meets a massive activation holds weights that nearly are.
DOMINANT = 32
SMALLEST_HALF, LARGEST_HALF = 2.0**-24, 65504.0


def round_to_codebook(format: CodebookFormat, rows: Tensor, importance: Tensor | None, gptq: SweptGptq | None) -> Parts:
    """Rounds [rows, columns]. Without GPTQ, `importance` of [columns] weights the squared errors."""
    blocks, multiples = rows.unflatten(1, (-1, format.block)), torch.tensor(format.block_scales, dtype=torch.float32)
    in_super_block = format.super_block // format.block
    largest = _suited_scale(format, blocks).unflatten(1, (-1, in_super_block)).amax(2)
    stored = ((HEADROOM if gptq else 1) * largest / multiples[-1] * format.stored_scale).clamp(
        SMALLEST_HALF, LARGEST_HALF
    )
    units = stored.half().to(rows) / format.stored_scale
    codes, block_scales = torch.empty_like(blocks, dtype=torch.uint8), blocks.new_empty(blocks.shape[:2])

    def round_block(number: int, values: Tensor, factor: Tensor | None) -> Tensor:
        values, unit = values.to(blocks), units[:, number // in_super_block, None]
        if factor is not None:
            root = torch.linalg.solve_triangular(factor.to(values), torch.eye(format.block).to(values), upper=True)
        else:
            root = (
                (values.new_ones(format.block) if importance is None else importance.view(-1, format.block)[number])
                .sqrt()
                .diag()
            )
        nearest = ((_suited_scale(format, values)[:, None] / unit - 1) / 2).clamp(0, len(multiples)).round().long()
        if (costs := root.square().sum(1)).max() > DOMINANT * costs.median():
            stride = len(multiples) // CANDIDATES
            nearest = stride * search(format, values, multiples[::stride] * unit, root.to(values))[1][:, None]
        tried = multiples[(nearest - CANDIDATES // 2).clamp(0, len(multiples) - CANDIDATES) + torch.arange(CANDIDATES)]
        codes[:, number], best = search(format, values, tried * unit, root.to(values))
        block_scales[:, number, None] = tried.gather(1, best[:, None])
        return torch.tensor(format.levels).to(values)[codes[:, number].int()] * (block_scales[:, number, None] * unit)

    if gptq:
        gptq.round(rows, round_block, (codes, block_scales))
    else:
        for number in range(blocks.shape[1]):
            round_block(number, blocks[:, number], None)
    return {"codes": codes.flatten(1), "scale": units, "block_scale": block_scales}


def _suited_scale(format: CodebookFormat, blocks: Tensor) -> Tensor:
    """Returns the scale that suits each block's RMS, or a larger one if that would clip its peak by much."""
    by_rms = blocks.square().mean(-1).sqrt() / SUITED_RMS[format.name]
    return torch.maximum(by_rms, 0.9 * blocks.abs().amax(-1) / format.levels[-1])


def search(format: CodebookFormat, values: Tensor, scales: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes of values [rows, width], and each row's best among its `scales` of [rows, 8].

    An error e costs |e @ root|^2, and `root` is upper triangular.
    """
    corners = torch.block_diag(
        *root.view(-1, SIGN_GROUP, len(root) // SIGN_GROUP, SIGN_GROUP).diagonal(0, 0, 2).permute(2, 0, 1)
    )
    feedback = torch.linalg.solve_triangular(corners, root, upper=True, left=False)
    count = len(format.levels) // 2
    magnitudes = torch.tensor(format.levels[count:], dtype=torch.float32)
    if native := backend():
        floats = {
            "values": values,
            "scales": scales,
            "magnitudes": magnitudes,
            "feedback": feedback,
            "corners": corners,
        }
        return codebook_search.search(native, format.points, format.even_signs, floats)

    points, scales = magnitudes[format.points], scales[:, :, None]
    errors, codes, costs = values[:, None].repeat(1, CANDIDATES, 1), [], torch.zeros_like(scales[:, :, 0])
    for first in range(0, len(root), SIGN_GROUP):
        own = slice(first, first + SIGN_GROUP)
        targets, weights = (
            errors[:, :, own] + errors[:, :, :first] @ feedback[:first, own],
            corners[own].square().sum(1),
        )
        is_negative = targets < 0
        if format.even_signs:  # the sign that costs least is turned
            is_odd, cheapest = (
                is_negative.sum(2, keepdim=True) % 2 == 1,
                (weights * targets.abs()).argmin(2, keepdim=True),
            )
            is_negative ^= is_odd & (cheapest == torch.arange(SIGN_GROUP))
        signs = 1 - 2 * is_negative.to(values)
        groups = zip((targets * signs / scales).split(points.shape[1], 2), weights.split(points.shape[1]), strict=True)
        found = torch.cat(
            [format.points[(points.square() @ w - 2 * (x * w) @ points.T).argmin(2)] for x, w in groups], 2
        )
        rounded = magnitudes[found] * signs * scales
        errors[:, :, own] -= rounded
        costs += ((targets - rounded) @ corners[own, own]).square().sum(2)
        codes.append(torch.where(is_negative, count - 1 - found, count + found))
    best = costs.argmin(1)
    return torch.cat(codes, 2)[torch.arange(len(best)), best].to(torch.uint8), best
