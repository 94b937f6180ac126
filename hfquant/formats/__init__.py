"""Formats: how one weight matrix is stored as plain tensors, and how to decode them. docs/format.md specifies each.

A format neither chooses its codes, which methods do, nor multiplies quickly, which kernels do. Its `decode` is the
reference for both.
"""

import json
from dataclasses import asdict
from functools import cache
from typing import Annotated

from pydantic import Field, TypeAdapter

from hfquant.formats.base import Format, Matrix, Parts, Slot
from hfquant.formats.int4 import Int4
from hfquant.formats.int8 import Int8
from hfquant.formats.pq import AdditivePq, PlainPq, Pq
from hfquant.formats.rowwise import Fp8, RowInt8
from hfquant.formats.static import StaticInt8
from hfquant.formats.trellis import Trellis
from hfquant.formats.uniform_int4 import UniformInt4

AnyFormat = Annotated[
    Int8 | StaticInt8 | Int4 | Pq | AdditivePq | PlainPq | Trellis | RowInt8 | Fp8 | UniformInt4,
    Field(discriminator="name"),
]

__all__ = ["AnyFormat", "Format", "Matrix", "Parts", "Slot", "dump_format", "parse_format"]


@cache
def dump_format(format: Format) -> str:
    """The format as JSON, which can be an argument of a torch custom op. `parse_format` reads it back."""
    return json.dumps(asdict(format))


@cache
def parse_format(text: str) -> Format:
    return TypeAdapter(AnyFormat).validate_json(text)
