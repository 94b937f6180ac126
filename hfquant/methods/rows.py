"""Takes a matrix's rows through a GPTQ method: a chunk at a time, an expert at a time, or two-sidedly.

Ranks take equal parts of the rows, or whole experts, and each ends with all the codes.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.base import row_chunks
from hfquant.methods.base import Job
from hfquant.methods.two_sided import round_two_sided

EncodeChunks = Callable[[Iterable[Tensor]], Iterable[Parts]]  # from chunks of rows to the per-row parts of each
# Takes a Hessian and its excess, and factors it once for any number of rows. A rotation mixes a heavy token's few large
# inputs into all columns, so rotated formats have no use for the excess.
EncoderFor = Callable[[Tensor | None, Tensor | None], EncodeChunks]


def encode_rows(job: Job, shared: Parts, hessian: Tensor | None, encoder_for: EncoderFor) -> Parts:
    """Encodes the job's rows, and returns all its parts: the per-row ones together with `shared`."""
    ranks = job.ranks
    if (calibrate := job.calibrate_expert) is not None:
        experts = islice(enumerate(_experts(job)), ranks.index, None, ranks.count)
        calibrated = (calibrate(expert, torch.cat(chunks)) for expert, chunks in experts)
        by_expert = ranks.join_shares([list(encoder_for(own, excess)([rows])) for rows, own, excess in calibrated])
        return job.gather(shared, chain.from_iterable(by_expert))
    encode_chunks, format, layout = encoder_for(hessian, job.excess), job.encoding.format, job.encoding.layout

    def encode_together(rows: Tensor) -> list[Parts]:
        own = rows.tensor_split(ranks.count)[ranks.index]
        return list(chain.from_iterable(ranks.gather(list(encode_chunks(_chunks(own))))))

    if job.output_hessian is None or hessian is None:
        encoded = encode_chunks(job.chunks()) if ranks.count == 1 else encode_together(torch.cat(list(job.chunks())))
        return job.gather(shared, encoded)

    def round_rows(rows: Tensor) -> tuple[Parts, Tensor]:
        pieces = encode_together(rows.cpu())
        own = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        stored = {name: part.to("cpu", layout[name].dtype) for name, part in (shared | own).items()}
        return own, format.decode(format.arrange(stored), rows.shape[1]).to(rows.device)

    # Neither matrix has a name here, so that `round_two_sided` can free it.
    parts = round_two_sided(torch.cat(list(job.chunks())).to(hessian.device), job.output_hessian.load(), round_rows)
    return job.gather(shared, [parts])


def _chunks(rows: Tensor) -> list[Tensor]:
    return [rows[some] for some in row_chunks(*rows.shape)]


def _experts(job: Job) -> Iterator[list[Tensor]]:
    """Yields each expert's rows as a list of chunks. The job's own chunks may straddle experts."""
    geometry, own = job.weight.geometry, list[Tensor]()
    missing = size = geometry.rows // geometry.shape[0]
    for chunk in job.chunks():
        while len(chunk):
            own.append(chunk[:missing])
            chunk, missing = chunk[missing:], missing - len(own[-1])
            if not missing:
                yield own
                own, missing = [], size
