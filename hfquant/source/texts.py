"""Texts that show how a client tokenizes and truncates."""

from transformers import PreTrainedTokenizerBase

from hfquant.data import built_in_text

UNSET_LENGTH = 10**9  # transformers gives a tokenizer with no limit a far larger number


def overlong_text(tokenizer: PreTrainedTokenizerBase, limit: int) -> str:
    """English prose of about twice `limit` tokens. It is ASCII, on which other runtimes' tokenizers agree."""
    prose = " ".join(sample.value for sample in built_in_text("probe").items if sample.value.isascii())
    characters_per_token = len(prose) / len(tokenizer(prose, verbose=False).input_ids)
    length = round(2 * limit * characters_per_token)
    return " ".join([prose] * (1 + length // len(prose)))[:length].strip()
