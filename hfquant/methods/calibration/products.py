"""Sums over tokens of x^T x and of y^T x, which are most of calibration's arithmetic.

In float32 they go straight to torch. In int8, tokens are gathered and transposed, so that channels are rows and the sum
runs along columns. The kernel then takes x's channels as its weights. Its Hadamard rotation mixes 64 tokens, which
changes no sum. The two sides are rounded independently, so each entry is unbiased, with a noise of about
0.02 / sqrt(tokens) times the sizes of its two channels: a fiftieth of what sampling the tokens leaves.
"""

from torch import Tensor

from hfquant import kernels
from hfquant.kernels.cpu import backend, stand_in
from hfquant.methods.calibration.stand_in import has_integer_kernels, rows_in_int8

BAND = 256  # rows of the upper triangle that one matrix product fills
GATHERED_TOKENS = 2048  # they share each channel's scale
INTEGERS_PAY_FROM = 512  # columns. With fewer, transposing and rounding cost more than the products


class Products:
    """`square` is the sum of x^T x, and `cross` that of y^T x. Both are None until there is something to sum."""

    def __init__(self, may_round: bool = False) -> None:
        self.may_round = may_round
        self.square: Tensor | None = None  # only its upper triangle is filled, until `finish`
        self.cross: Tensor | None = None
        self.gathered: dict[str, Tensor] = {}  # x and y, as [channels, GATHERED_TOKENS]
        self.count = 0  # of the gathered tokens

    def add(self, x: Tensor, y: Tensor | None, gains: Tensor) -> None:
        """Adds float32 rows of [tokens, channels], each times its gain of [tokens, 1]."""
        if self.square is None:
            self.square = x.new_zeros(x.shape[1], x.shape[1])
        if y is not None and self.cross is None:
            self.cross = x.new_zeros(y.shape[1], x.shape[1])
        if self.may_round and x.shape[1] >= INTEGERS_PAY_FROM and has_integer_kernels(x.device):
            return self._gather({"x": x} if y is None else {"x": x, "y": y}, gains.expand(len(x), 1)[:, 0])
        x = x * gains
        for start in range(0, x.shape[1], BAND):
            self.square[start : start + BAND, start:].addmm_(x[:, start : start + BAND].T, x[:, start:])
        if y is not None and self.cross is not None:
            self.cross.addmm_((y * gains).T, x)

    def finish(self) -> None:
        self._multiply_gathered()
        self.gathered = {}
        for start in range(0, 0 if self.square is None else len(self.square), BAND):
            assert self.square is not None
            end, corner = start + BAND, self.square[start : start + BAND, start : start + BAND]
            corner.copy_(corner.triu() + corner.triu(1).T)
            self.square[end:, start:end] = self.square[start:end, end:].T

    def _gather(self, given: dict[str, Tensor], gains: Tensor) -> None:
        native, taken = backend(), 0
        assert native is not None
        for name, rows in given.items():
            if name not in self.gathered:
                self.gathered[name] = rows.new_zeros(rows.shape[1], GATHERED_TOKENS)
        while taken < len(gains):
            some = slice(taken, taken + (count := min(len(gains) - taken, GATHERED_TOKENS - self.count)))
            for name, columns in self.gathered.items():
                place = columns[:, self.count : self.count + count]
                stand_in.transpose(native, given[name][some], gains[some], place) if name in given else place.zero_()
            taken, self.count = taken + count, self.count + count
            if self.count == GATHERED_TOKENS:
                self._multiply_gathered()

    def _multiply_gathered(self) -> None:
        if not self.count or self.square is None:
            return
        x, y = (None if name not in self.gathered else self.gathered[name][:, : self.count] for name in "xy")
        assert x is not None
        matrix, self.count = rows_in_int8(x), 0
        for start in range(0, len(x), BAND):
            kernel = kernels.bind(matrix.take(slice(start, len(x))))
            self.square[start : start + BAND, start:] += kernel.linear(x[start : start + BAND])
        if y is not None and self.cross is not None:
            kernel = kernels.bind(matrix)
            for total, rows in zip(self.cross.split(BAND), y.split(BAND), strict=True):
                total += kernel.linear(rows)


def square_of(x: Tensor, may_round: bool, gains: Tensor | None = None) -> Tensor:
    """Returns x^T x for float32 rows that are all at hand."""
    products = Products(may_round)
    products.add(x, None, x.new_ones(1, 1) if gains is None else gains)
    products.finish()
    assert products.square is not None
    return products.square
