"""Ways of choosing codes, one file each."""

from hfquant.methods.base import Method
from hfquant.methods.int4 import RoundInt4
from hfquant.methods.int8 import RoundInt8
from hfquant.methods.pq import ProductQuantize
from hfquant.methods.rowwise import RoundFp8, RoundRowInt8
from hfquant.methods.static import RoundStatic
from hfquant.methods.uniform_int4 import RoundUniformInt4

METHODS: dict[str, type[Method]] = {
    "int8": RoundInt8,
    "int8-static": RoundStatic,
    "int4": RoundInt4,
    "pq": ProductQuantize,
    "row-int8": RoundRowInt8,
    "fp8": RoundFp8,
    "int4-uniform": RoundUniformInt4,
}
