"""Takes a matrix's rows through a GPTQ method: a chunk at a time, an expert at a time, or two-sidedly.

Ranks take equal parts of the rows, or whole experts, and each ends with all the codes.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.base import row_chunks
from hfquant.methods.base import CalibratedExpert, Job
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
        by_expert = ranks.join_shares([_encode_expert(job, shared, expert, encoder_for) for expert in calibrated])
        return job.gather(shared, chain.from_iterable(by_expert))
    encode_own = encoder_for(hessian, job.excess)

    def encode_together(chunks: Iterable[Tensor]) -> Iterable[Parts]:
        own = torch.cat(list(chunks)).tensor_split(ranks.count)[ranks.index]
        return chain.from_iterable(ranks.gather(list(encode_own(_chunks(own)))))

    encode_chunks = encode_own if ranks.count == 1 else encode_together
    if job.output_hessian is None or hessian is None:
        return job.gather(shared, encode_chunks(job.chunks()))
    round_rows = partial(_round_rows, job, shared, encode_chunks)
    # Neither matrix has a name here, so that `round_two_sided` can free it.
    parts = round_two_sided(job.rows().to(hessian.device), job.output_hessian(), round_rows, job.refines)
    return job.gather(shared, [parts])


def _encode_expert(job: Job, shared: Parts, expert: CalibratedExpert, encoder_for: EncoderFor) -> list[Parts]:
    encode_chunks = encoder_for(expert.hessian, expert.excess)
    if expert.output_hessian is None:
        return list(encode_chunks([expert.rows]))
    rows = expert.rows.to(expert.output_hessian.matrix.device)
    round_rows = partial(_round_rows, job, shared, encode_chunks)
    return [round_two_sided(rows, expert.output_hessian, round_rows, job.refines)]


def _round_rows(job: Job, shared: Parts, encode_chunks: EncodeChunks, rows: Tensor) -> tuple[Parts, Tensor]:
    """Returns the per-row parts of some of the job's rows, and the values that they decode to."""
    pieces, format, layout = list(encode_chunks(_chunks(rows.cpu()))), job.encoding.format, job.encoding.layout
    own = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
    stored = {name: part.to("cpu", layout[name].dtype) for name, part in (shared | own).items()}
    return own, format.decode(format.arrange(stored), rows.shape[1]).to(rows.device)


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
