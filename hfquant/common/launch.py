"""Tells whether a launcher started this process as one rank of a group, or it only inherited the variables.

Schedulers and containers set RANK or WORLD_SIZE for their own ends, and accelerate acts on any one of them.
"""

import os

import torch

# In accelerate's order of preference: torchrun, then Intel MPI, Open MPI and MVAPICH.
RANKS = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")
SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def launched_rank() -> int | None:
    """Returns this process's rank, or None unless the environment has all that accelerate needs to form a group."""
    rank, size = _number(RANKS), _number(SIZES)
    if rank is None or size is None or size < 2 or rank >= size or not torch.distributed.is_available():
        return None
    can_meet = torch.distributed.is_initialized() or bool(os.environ.get("MASTER_ADDR"))
    if torch.cuda.is_available():
        is_group = can_meet and _number(("LOCAL_RANK",)) is not None
    else:
        is_group = can_meet or (torch.distributed.is_mpi_available() and _number(SIZES[1:]) is not None)
    return rank if is_group else None


def _number(names: tuple[str, ...]) -> int | None:
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), None)
