"""The search for each row's fp8 scale."""

import pytest
import torch
from matrices import normal

from hfquant.methods.rowwise import FP8_CANDIDATES, RoundFp8, RoundRowwise


@pytest.mark.parametrize("kind", ["e4m3", "e5m2"])
def test_the_searched_scale_is_about_the_best_by_real_casts_and_clips_nothing(kind):
    method, rows = RoundFp8(kind=kind), normal(64, 512) * torch.logspace(-6, 3, 64)[:, None]

    def errors(scale):
        return ((rows / scale[:, None]).to(method.format().dtype).float() * scale[:, None] - rows).norm(dim=1)

    least, found = RoundRowwise.scales(method, rows), method.round(rows)["scale"]
    others = [(least * 2 ** (step / FP8_CANDIDATES)).bfloat16().float() for step in range(FP8_CANDIDATES)]
    assert (found >= least).all() and (errors(found) <= 1.001 * torch.stack(list(map(errors, others))).amin(0)).all()
    assert (errors(found) / errors(least)).square().mean() < 1 - 2 / 512**0.5
