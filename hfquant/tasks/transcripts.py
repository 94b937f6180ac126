"""The word error rate of a model that transcribes speech, or reads the text in images."""

from collections.abc import Callable

from hfquant.data.samples import Samples
from hfquant.tasks.base import EVALUATED, Batch, Task, is_ready
from hfquant.tasks.inputs.modalities import Audio
from hfquant.tasks.metrics.basic import word_errors
from hfquant.tasks.metrics.scores import Score

MOST_PIECES = 4 * EVALUATED["audio"]  # no further clip is begun after this many pieces of up to 30 seconds


def word_error_rate(task: Task, samples: Samples, transcribe: Callable[[Batch], list[str]]) -> Score:
    """Scores the transcripts of whole clips. A long clip goes in pieces, as words cut off would count as errors."""
    references, transcripts, count = [], [], 0
    for sample in samples.labelled().at_most(EVALUATED["audio"]).items:
        pieces = task.inputs.pieces(sample) if isinstance(task.inputs, Audio) and not is_ready(samples) else [sample]
        batches = task.encode(Samples(samples.name, pieces))
        transcripts.append(" ".join(text for batch in batches for text in transcribe(batch)))
        references.append(sample.label)
        if (count := count + len(pieces)) >= MOST_PIECES:
            break
    return word_errors(references, transcripts)
