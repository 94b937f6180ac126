"""The one wording for a model that llama.cpp would run differently from transformers."""

from hfquant.errors import InputError


class NotInLlamaCppError(InputError):
    def __init__(self, cause: str, cure: str = "") -> None:
        super().__init__(f"This model cannot be written as GGUF: {cause}. {cure}".strip())
