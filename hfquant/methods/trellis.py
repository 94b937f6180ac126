"""trellis: finds each row's codes by Viterbi's algorithm, inside GPTQ, a block of one stream at a time."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.base import ceil_div, split_columns
from hfquant.formats.rotated import GROUP, LEVEL_LIMIT
from hfquant.formats.trellis import Trellis, both_parities
from hfquant.kernels.cpu.trellis_search import require_search, search
from hfquant.layers.find import Weight
from hfquant.methods.base import Job, Method
from hfquant.methods.basis import GROUP_REACH, Basis, row_scales
from hfquant.methods.gptq import Gptq, GptqMethod
from hfquant.methods.rows import EncodeChunks, encode_rows

# A path is settled at the end of each block, which costs about a tenth of a decibel at this width. The search's time
# for each weight grows with the width.
WIDEST_BLOCK = 144
# The positive half of the best alphabet for N(0, 1), by Lloyd's algorithm with this search as its assignment step.
# At 4 bits it is then stretched by 8%, since GPTQ's feedback pushes values outwards and clipping costs most there.
ALPHABETS = {
    2: (0.192, 0.588, 1.075, 1.877),
    3: (0.104, 0.284, 0.509, 0.715, 0.986, 1.309, 1.767, 2.47),
    4: (0.05, 0.15, 0.26, 0.36, 0.47, 0.57, 0.7, 0.81, 0.95, 1.09, 1.26, 1.46, 1.72, 2.05, 2.48, 3.14),
    # The format's integers are about as coarse as this alphabet, so it is given in them. Near zero, some serve twice.
    5: tuple((n + 0.5) / 13 for n in (0, 1, 1, 2, 3, 4, 4, 5, 6, 7, *range(7, 20), 21, 22, 24, 26, 28, 30, 33, 37, 44)),
}


class RoundTrellis(GptqMethod):
    bits: Literal[2, 3, 4, 5] = 3

    @property
    def rounds_two_sided(self) -> bool:
        return self.feedback

    def format(self) -> Trellis:
        return Trellis(bits=self.bits)

    def for_weight(self, weight: Weight) -> Method:
        require_search()  # now, and not after calibration
        return super().for_weight(weight)

    def encode(self, job: Job, observed: Tensor | None) -> Parts:
        basis = Basis.fit(job.sample(), observed, job.chunks())
        levels, deviation = gaussian_levels(self.bits)
        streams = self.format().streams(job.weight.geometry.columns)

        def encoder_for(hessian: Tensor | None, _: Tensor | None) -> EncodeChunks:
            stream_search, gptq = StreamSearch(streams, levels), None
            if hessian is not None:
                ordered = stream_search.in_order(basis.hessian(hessian))  # the rotated copy is freed before factoring
                gptq = Gptq.prepare(ordered, stream_search.width, self.damping, act_order=None)
            return partial(encode_chunks, stream_search, gptq)

        def encode_chunks(stream_search: StreamSearch, gptq: Gptq | None, chunks: Iterable[Tensor]) -> Iterator[Parts]:
            for rows in map(basis.weights, chunks):
                scale = row_scales(rows, deviation, GROUP, GROUP_REACH * deviation)
                yield {"codes": self.format().pack(stream_search.codes(rows / scale[:, None], gptq)), "scale": scale}

        return encode_rows(job, {**basis.parts, "levels": levels}, observed, encoder_for)


class StreamSearch:
    """Rounds rows along their streams, one after another. That fixes the order of columns, so there is no act-order."""

    def __init__(self, streams: Tensor, levels: Tensor) -> None:
        self.levels, self.order, self.steps = levels, streams.flatten(), streams.shape[1]
        self.width = ceil_div(self.steps, ceil_div(self.steps, WIDEST_BLOCK))

    def in_order(self, hessian: Tensor) -> Tensor:
        """Returns the Hessian with its columns as the streams take them, and padded to whole blocks."""
        size, places = ceil_div(len(self.order), self.width) * self.width, self.order.argsort()[: len(hessian)]
        return hessian.new_zeros(size, size).index_put_((places[:, None], places), hessian)

    def codes(self, rows: Tensor, gptq: Gptq | None = None) -> Tensor:
        """Rounds [rows, columns], in the levels' units, to uint8 codes of [rows, groups * 64]."""
        blocks = split_columns(split_columns(rows, GROUP).flatten(1)[:, self.order], self.width)
        choices, states = torch.empty(blocks.shape, dtype=torch.uint8), torch.zeros(len(rows), dtype=torch.uint8)

        def round_block(number: int, values: Tensor, factor: Tensor) -> Tensor:
            restarts = (number * self.width + torch.arange(self.width)) % self.steps == 0
            choices[:, number], states[:] = search(values, factor, restarts, self.levels, states)
            return both_parities(self.levels)[choices[:, number].int()].to(values)

        if gptq is None:
            for number, block in enumerate(blocks.unbind(1)):
                round_block(number, block, torch.eye(self.width))
        else:
            gptq.round(blocks.flatten(1), round_block)
        return choices.flatten(1)[:, self.order.argsort()] % len(self.levels)


def gaussian_levels(bits: int) -> tuple[Tensor, float]:
    """Returns the format's integer levels, and the standard deviation of the Gaussian that they suit."""
    positive = torch.tensor(ALPHABETS[bits])
    gain = (LEVEL_LIMIT - 0.5) / float(positive[-1])
    alphabet = (torch.cat([-positive.flip(0), positive]) * gain - 0.5).round()
    # Ungerboeck's four subsets take every fourth value. Two are the halves of the levels, and two their mirror images.
    return torch.cat([alphabet[0::4], alphabet[2::4]]), gain
