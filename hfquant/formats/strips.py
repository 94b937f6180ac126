"""Codes whose rows are interleaved, four bytes at a time, so that one vector load reaches a word of each row.

The tensor stays uint8 [rows, row bytes]. Each strip of rows keeps its own bytes, ordered as [word, row, 4]. The last
strip may have fewer rows than the others.
"""

import torch
from torch import Tensor

WORD = 4


def interleave(codes: Tensor, strip: int) -> Tensor:
    """Reorders plain rows of codes into interleaved strips of `strip` rows."""
    return _transposed(codes, strip, rows_first=True)


def separate(codes: Tensor, strip: int) -> Tensor:
    """Undoes `interleave`."""
    return _transposed(codes, strip, rows_first=False)


def take_rows(codes: Tensor, strip: int, rows: slice | Tensor) -> Tensor:
    """Returns some rows of interleaved codes, also interleaved: a view for whole strips, and otherwise a copy."""
    count, words = len(codes), codes.shape[1] // WORD
    if isinstance(rows, slice):
        start, stop, step = rows.indices(count)
        if step == 1 and start % strip == 0 and (stop % strip == 0 or stop == count):
            return codes[rows]
    chosen = torch.arange(count, device=codes.device)[rows][:, None]
    first = chosen - chosen % strip
    places = (
        first * words + torch.arange(words, device=codes.device) * (count - first).clamp(max=strip) + chosen % strip
    )
    return interleave(codes.reshape(-1, WORD)[places].flatten(1), strip)


def _transposed(codes: Tensor, strip: int, rows_first: bool) -> Tensor:
    words, (whole, rest) = codes.shape[1] // WORD, divmod(len(codes), strip)
    pieces = []
    for piece, strips, rows in zip(codes.split([whole * strip, rest]), (whole, 1), (strip, rest), strict=True):
        axes = (rows, words) if rows_first else (words, rows)
        pieces.append(piece.reshape(strips, *axes, WORD).transpose(1, 2).reshape(piece.shape))
    return torch.cat(pieces)
