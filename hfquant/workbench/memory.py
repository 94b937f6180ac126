"""Whether a model that is to be measured fits in this machine's memory."""

from math import prod

from hfquant.loader.float_weights import FloatWeights
from hfquant.report.bench import free_memory
from hfquant.workbench.source_model import HEADROOM


def fits_in_memory(float_weights: FloatWeights, bytes_per_weight: int) -> bool:
    count = sum(prod(tensor.shape) for tensor in float_weights.tensors.values())
    return HEADROOM * count * bytes_per_weight < free_memory()
