"""Chooses the data on which a graph's int8 products are calibrated."""

from hfquant.data import built_in_text
from hfquant.data.samples import Samples
from hfquant.workbench.sampled_text import Mixture
from hfquant.workbench.source_model import SourceModel

TOKENS = 4096  # unless the recipe has `calibration_tokens`
PARAGRAPH_TOKENS = 2048


def graph_calibration(source: SourceModel, samples: Samples | None, tokens: int | None = None) -> Mixture | None:
    """About `tokens` of the samples, or None if there are none.

    A text encoder also reads hfquant's own paragraphs. Steps that were fixed on a few short or narrow texts alone
    would clip other texts.
    """
    if samples is None:
        return None
    task = source.task
    parts = [(samples, tokens or TOKENS)]
    if task.inputs.reads_text:
        parts.append((built_in_text("calibration"), PARAGRAPH_TOKENS))
    batches = [batch for part, count in parts for batch in task.calibration_batches(part, source.skeleton, count)]
    return Mixture(batches, " and ".join(dict.fromkeys(part.name for part, _ in parts)))
