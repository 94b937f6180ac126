"""The probe that a language model's fidelity on each kind of text is measured on, in that model's tokens."""

from hfquant.data.built_in import built_in_passages
from hfquant.data.samples import Samples
from hfquant.tasks.inputs.modalities import Text

TOKENS_PER_KIND = 1500


def probe_tokens(inputs: Text) -> dict[str, list[list[int]]]:
    """Returns the token ids of the probe's passages, without BOS, by kind of text. It is empty with no tokenizer.

    A passage is cut to an equal share of its kind's tokens. Otherwise a tokenizer that spells Hindi in bytes would make
    the probe several times as long, and would let that one language outweigh the others.
    """
    if not inputs.reads_text:
        return {}
    found, start = {}, inputs.start_ids
    for kind, passages in built_in_passages().items():
        texts = [inputs.chat_text(passage) or f"{passage.value}\n\n" for passage in passages]
        rows = inputs.processor(texts, add_special_tokens=False, verbose=False).input_ids
        rows = [row[len(start) :] if row[: len(start)] == start else row for row in rows]  # a template may write BOS
        if rows := [row[: TOKENS_PER_KIND // len(passages)] for row in rows if len(row) > 1]:
            found[kind] = rows
    return found


def probe_note(samples: Samples) -> str:
    """Returns the card's note on which figures are on the probe, and which on the user's `samples`."""
    return f"The KL on each kind of text is on hfquant's probe text. The other figures are on {samples.name}."
