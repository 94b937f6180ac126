"""Collects a GGUF file's metadata, and the ways in which llama.cpp will still differ from the source."""

from gguf import GGUFValue, GGUFWriter

from hfquant.errors import InputError

USE_A_BASE_FILE = (
    "If llama.cpp runs this model, make an F16, BF16 or F32 file of it with llama.cpp's convert_hf_to_gguf.py, and "
    "give that as --gguf-base."
)


class Header(GGUFWriter):
    """The gguf package's writer with no file, for its typed `add_` methods."""

    def __init__(self, architecture: str) -> None:
        super().__init__(None, architecture)
        self.caveats: list[str] = []  # sentences for the card

    @property
    def metadata(self) -> dict[str, GGUFValue]:
        return self.kv_data[0]


class NotInLlamaCppError(InputError):
    """The one wording for a model that llama.cpp would run too differently for a caveat."""

    def __init__(self, cause: str, cure: str = "") -> None:
        super().__init__(f"This model cannot be written as GGUF: {cause}. {cure}".strip())
