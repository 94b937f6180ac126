"""Takes a matrix's rows through a GPTQ method: a chunk at a time, an expert at a time, or two-sidedly."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.methods.base import Job
from hfquant.methods.two_sided import round_two_sided

EncodeChunks = Callable[[Iterable[Tensor]], Iterable[Parts]]  # from chunks of rows to the per-row parts of each
EncoderFor = Callable[[Tensor | None], EncodeChunks]  # factors a Hessian, once for any number of rows


def encode_rows(job: Job, shared: Parts, hessian: Tensor | None, encoder_for: EncoderFor) -> Parts:
    """Encodes the job's rows, and returns all its parts: the per-row ones together with `shared`."""
    if (hessian_of := job.expert_hessian) is not None:
        experts = enumerate(_experts(job))
        return job.gather(shared, (own for i, rows in experts for own in encoder_for(hessian_of(i))(rows)))
    encode_chunks, format, layout = encoder_for(hessian), job.encoding.format, job.encoding.layout
    if job.output_hessian is None or hessian is None:
        return job.gather(shared, encode_chunks(job.chunks()))

    def round_rows(rows: Tensor) -> tuple[Parts, Tensor]:
        (own,) = encode_chunks([rows])
        stored = {name: part.to("cpu", layout[name].dtype) for name, part in (shared | own).items()}
        return own, format.decode(format.arrange(stored), rows.shape[1])

    return job.gather(shared, [round_two_sided(torch.cat(list(job.chunks())), job.output_hessian.load(), round_rows)])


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
