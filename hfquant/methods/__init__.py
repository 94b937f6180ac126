"""Ways of choosing codes, one file each."""

from hfquant.methods.base import Method
from hfquant.methods.int4 import RoundInt4
from hfquant.methods.int8 import RoundInt8
from hfquant.methods.pq import ProductQuantize
from hfquant.methods.static import RoundStatic

METHODS: dict[str, type[Method]] = {
    "int8": RoundInt8,
    "int8-static": RoundStatic,
    "int4": RoundInt4,
    "pq": ProductQuantize,
}
