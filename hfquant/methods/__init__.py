"""Methods choose the codes that a format stores. `METHODS` maps a recipe's `method` to its class.

int8, static, int4, uniform_int4, pq, trellis, rowwise, ggml and runtime_grids each hold the methods of one family of
formats. They share gptq, blocks, smoothing (SmoothQuant), clipping, basis and kmeans. `calibration/` runs the model on
data to collect what they need, and `training/` fine-tunes around them. docs/methods.md lists the options and papers.
"""

from hfquant.methods.base import Method
from hfquant.methods.int4 import RoundInt4
from hfquant.methods.int8 import RoundInt8
from hfquant.methods.pq import ProductQuantize
from hfquant.methods.rowwise import RoundFp8, RoundRowInt8
from hfquant.methods.runtime_grids import RoundAffine, RoundMxfp4, RoundNvfp4, RoundTiledFp8, RoundUniformInt8
from hfquant.methods.static import RoundStatic
from hfquant.methods.trellis import RoundTrellis
from hfquant.methods.uniform_int4 import RoundUniformInt4

METHODS: dict[str, type[Method]] = {
    "int8": RoundInt8,
    "int8-static": RoundStatic,
    "int4": RoundInt4,
    "pq": ProductQuantize,
    "trellis": RoundTrellis,
    "row-int8": RoundRowInt8,
    "fp8": RoundFp8,
    "int4-uniform": RoundUniformInt4,
    "int8-uniform": RoundUniformInt8,
    "fp8-block": RoundTiledFp8,
    "nvfp4": RoundNvfp4,
    "mxfp4": RoundMxfp4,
    "affine": RoundAffine,
}
