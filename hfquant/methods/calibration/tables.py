"""GPTQ for an embedding table that is only looked up, and so has no inputs to make a Hessian from.

A looked-up row is the layer's output. An error e in it therefore costs about e G e^T, where G is the output Hessian of
[columns, columns]. That has the form of GPTQ's own cost, so G takes the Hessian's place, and each row's error moves to
directions that the model reads least.
"""

from dataclasses import replace

from torch import nn

from hfquant.common.devices import work_device
from hfquant.formats import Parts
from hfquant.layers.find import Weight
from hfquant.methods.base import Job
from hfquant.methods.calibration.torch_state import without_autocast


def is_plain_lookup(embedding: nn.Module) -> bool:
    """Whether an embedding takes ids and returns their rows, at most scaled. OPT's positions take a mask instead."""
    return type(embedding).forward is nn.Embedding.forward or hasattr(embedding, "embed_scale")


def is_only_looked_up(weight: Weight) -> bool:
    """Whether the weight is a plain embedding table that no linear layer, such as a tied head, also uses."""
    use = weight.uses[0]
    return weight.kinds == {"embedding"} and use.parameter == "weight" and is_plain_lookup(use.module)


@without_autocast()
def encode_table(job: Job) -> Parts:
    assert job.output_hessian is not None
    return job.method.encode(replace(job, output_hessian=None), job.output_hessian().matrix.to(work_device()))
