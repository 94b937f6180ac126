"""Fits the two small codebooks of `pq-additive`, by k-means whose centroids are held to that format's structure."""

import torch
from torch import Tensor

from hfquant.formats.pq import AdditivePq
from hfquant.formats.rotated import LEVEL_LIMIT
from hfquant.methods.kmeans import nearest

POINTS = 1 << 16
SUM_LIMIT = LEVEL_LIMIT - 1.5  # rounding moves a sum by up to 1, and its mirror image is about -1/2
TRIED_GAINS = 6  # integers are coarse beside the centroids' spacing, and some gains round better than others
# Codebooks of [block, 2, 16] for a normal distribution, in hundredths of its deviation: the best of many annealed fits.
# From a random start, Lloyd's algorithm stops at several percent more error.
STARTS = {
    2: (
        (34, 35, 80, 130, 161, 204, 245, 309, 12, 107, 11, 54, 80, 57, 166, 248),
        (0, 0, 0, 0, -23, -10, 61, 29, 1, -103, 70, -39, -23, -148, 28, -39),
        (39, 14, 15, 16, 15, 15, 23, 39, 193, 84, 136, 152, 46, 82, 168, 69),
        (0, 0, 0, 0, -4, 85, -11, 131, 54, 19, -42, 80, 41, 93, 118, 146),
    ),
    4: (
        (64, 82, 79, 107, 88, 166, 93, 147, 56, 121, 85, 119, 131, 236, 157, 231),
        (0, 0, 0, 0, -88, -11, -65, -96, -9, 77, -76, -103, -38, -52, -75, -56),
        (-107, -32, 46, 207, -201, -69, -13, 109, -78, -5, 90, 132, -154, -56, 40, 58),
        (0, 0, 0, 0, -5, -14, -55, 58, -4, 30, -48, -41, 4, 1, -55, -7),
        (28, 88, 23, 60, 7, 1, -19, -9, 90, 201, 85, 160, 116, 98, 78, 126),
        (0, 0, 0, 0, -29, 47, 48, 6, 15, 37, 20, 72, 38, 49, -111, 21),
        (-101, -103, -92, -103, -180, -176, -167, -167, -216, -156, -212, -98, -106, -87, -124, -33),
        (0, 0, 0, 0, 56, 140, 90, 69, 112, 228, 246, 87, 221, 247, 363, 204),
    ),
}


def additive_codebook(blocks: Tensor, iterations: int, seed: int) -> tuple[Tensor, float]:
    """Returns an integer codebook for blocks of [count, 2 or 4], and the gain from their units to its integers."""
    blocks = blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(seed))[:POINTS]]
    format = AdditivePq(block=2 if blocks.shape[1] == 2 else 4)
    # Centroids are linear in the codebook: [256, block] = design [256, block, 32] times each weight's 32 entries.
    units = torch.eye(32).view(32, 1, 2, 16).expand(-1, format.block, -1, -1).double()
    design = torch.stack([format.all_centroids(unit) - format.all_centroids(0 * unit) for unit in units], 2)
    deviation = blocks.square().mean().sqrt().clamp(min=0.1)
    entries = torch.tensor(STARTS[format.block]).double().view(-1, 32) * deviation / 100
    for _ in range(iterations):
        centroids = (design * entries).sum(2)
        assigned = nearest(blocks, centroids.float())
        counts = assigned.bincount(minlength=256).double()
        sums = torch.stack([assigned.bincount(column, minlength=256) for column in blocks.double().T], 1)
        # Least squares for the step. The ridge holds still the entries that serve no block.
        gram = torch.einsum("c,cbi,cbj->bij", counts, design, design) + torch.eye(32)
        entries += torch.linalg.solve(gram, torch.einsum("cbi,cb->bi", design, sums - counts[:, None] * centroids))
    largest_gain = SUM_LIMIT / float((design * entries).sum(2).abs().max().clamp(min=1))

    def rounded(gain: float) -> Tensor:
        return round_sums(entries.view(-1, 2, 16).float() * gain - 0.25)  # sums of 1/2 less, which is the mirror's axis

    def error(gain: float) -> float:
        centroids = format.all_centroids(rounded(gain)) / gain
        return float((blocks - centroids[nearest(blocks, centroids)]).square().sum())

    gain = min((largest_gain * (1 - step / 100) for step in range(TRIED_GAINS)), key=error)
    return rounded(gain), gain


def round_sums(codebook: Tensor) -> Tensor:
    """Rounds a codebook of [block, 2, 16] to integers, which moves no sum by more than 1.

    Adding a number to a patch's entries in one table, and taking it from those in the other, changes no sum. So each
    patch takes the shift with which its sums round best.
    """
    first, second = codebook[:, 0].unflatten(1, (4, 4)), codebook[:, 1].unflatten(1, (4, 4)).mT  # [block, patch, 4]
    shifts = torch.arange(16, device=codebook.device).view(-1, 1, 1, 1) / 16 - second[:, :, :1].round()
    firsts, seconds = (first - shifts).round(), (second + shifts).round()
    errors = ((firsts - first)[..., None] + (seconds - second)[..., None, :]).square().sum((3, 4))
    best = errors.argmin(0)[None, :, :, None]
    return torch.stack([firsts.take_along_dim(best, 0)[0], seconds.take_along_dim(best, 0)[0].mT], 1).flatten(2)
