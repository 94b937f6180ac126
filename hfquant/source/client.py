"""What a model's users load beside its weights: the tokenizer, the generation settings, and sentence-transformers."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file, is_protobuf_available

from hfquant.checkpoint.reader import read_json, sentence_modules
from hfquant.errors import InputError
from hfquant.loader.skeleton import read_config
from hfquant.source.texts import UNSET_LENGTH

if TYPE_CHECKING:
    from hfquant.source.sentence_model import SentenceModel


class Client:
    """One reading of a source, through the libraries that its users call. Each part is loaded on first use.

    Targets are written from these objects and never from the repo's files, since the libraries override one file with
    another, and fill in defaults. `location` is a folder or a Hub id, and `hub_arguments` go to every load.
    """

    def __init__(
        self, location: str | Path, trust_remote_code: bool = False, hub_arguments: Mapping[str, Any] | None = None
    ) -> None:
        self.location, self.trust_remote_code = str(location), trust_remote_code
        self.hub_arguments = dict(hub_arguments or {})
        self.load_options = self.hub_arguments | {"trust_remote_code": trust_remote_code}  # for a `from_pretrained`

    @cached_property
    def config(self) -> PreTrainedConfig:
        return read_config(Path(self.location), self.trust_remote_code, self.config_changes)

    @property
    def config_changes(self) -> dict[str, Any]:
        return self.sentence.config_changes if self.sentence else {}

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Raises an `InputError` whose message says why, if there is none."""
        if self.sentence and self.sentence.tokenizer is not None:
            tokenizer = self.sentence.tokenizer
        else:
            tokenizer = self._auto_tokenizer()
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # with no files, transformers builds an empty one
            raise InputError("it has no tokenizer.json, nor any other vocabulary")
        return tokenizer

    def _auto_tokenizer(self) -> PreTrainedTokenizerBase:
        try:
            return AutoTokenizer.from_pretrained(self.location, **self.load_options)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            if any(Path(self.location).glob("*.model")) and not is_protobuf_available():  # the error blames tiktoken
                raise InputError("a SentencePiece model is read with the protobuf package. Install it") from None
            raise InputError(self.first_line(error)) from None

    @cached_property
    def chat_template(self) -> str | dict[str, str] | None:
        """The template, or several by name. A model that takes images has its processor's, if that has one."""
        if getattr(self.config, "vision_config", None) is not None:
            with suppress(OSError):  # it has no processor's files
                if template := transformers.ProcessorMixin.get_processor_dict(self.location, **self.hub_arguments)[
                    0
                ].get("chat_template"):
                    return template
        return self.tokenizer.chat_template

    @cached_property
    def image_processor(self) -> Any:
        """Raises an `InputError` whose message says why, if there is none."""
        try:
            return transformers.AutoImageProcessor.from_pretrained(self.location, **self.load_options)
        except (ImportError, OSError, ValueError) as error:
            raise InputError(self.first_line(error)) from None

    @property
    def max_length(self) -> int | None:
        """The tokens that the client keeps of a long text, or None if it states no limit."""
        if self.sentence:
            return self.sentence.max_length
        return self.tokenizer.model_max_length if self.tokenizer.model_max_length < UNSET_LENGTH else None

    @cached_property
    def generation(self) -> GenerationConfig:
        """The settings that `generate` starts from. Those that the author did not set are None."""
        own = self._file("generation_config.json")
        settings = own.name if own else "config.json"  # older repos keep them there
        try:
            return GenerationConfig.from_pretrained(self.location, settings, _from_model_config=not own)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"transformers cannot read its {settings}: {self.first_line(error)}") from None

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: the tokenizer's EOS, which a template ends a turn with, then `generate`'s."""
        listed = self.generation.eos_token_id
        listed = getattr(self.config.get_text_config(), "eos_token_id", None) if listed is None else listed
        stops = [self.tokenizer.eos_token_id, *([listed] if isinstance(listed, int) else listed or [])]
        return list(dict.fromkeys(index for index in stops if index is not None))

    @cached_property
    def modules_folder(self) -> Path | None:
        """The folder that holds sentence-transformers' modules.json, if the repo has one."""
        return listing.parent if (listing := self._file("modules.json")) else None

    @cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The kind and the subfolder of each sentence-transformers module. Any other repo has none."""
        return sentence_modules(self.modules_folder) if self.modules_folder else []

    @property
    def sentence(self) -> "SentenceModel | None":
        """The repo as sentence-transformers loads it. None for any other repo, and for one with an `unread_step`."""
        return None if isinstance(self._sentence, str) else self._sentence

    @property
    def unread_step(self) -> str | None:
        """The part of a sentence-transformers repo that hfquant cannot run, such as a module of another package."""
        return self._sentence if isinstance(self._sentence, str) else None

    @cached_property
    def _sentence(self) -> "SentenceModel | str | None":
        if self.modules_folder is None or not (modules := self.modules):
            return None
        from hfquant.source.sentence_model import CLIENTS, SentenceModel  # the library takes seconds to import

        for (kind, _), module in zip(modules, read_json(self.modules_folder / "modules.json", list), strict=True):
            if (package := str(module.get("type")).partition(".")[0]) != "sentence_transformers":
                return f"{kind} module of {package}"
        if modules[0] != ("Transformer", ""):
            return f"{modules[0][0]} module"
        settings = self._file("config_sentence_transformers.json")
        kind = str((read_json(settings) if settings else {}).get("model_type", "SentenceTransformer"))
        if kind not in CLIENTS:
            return f"{kind} modules"
        try:
            return SentenceModel(kind, **self._sentence_arguments())
        except ImportError as error:
            return f"processor ({self.first_line(error)})"
        except Exception as error:  # each module validates its settings in its own way
            raise InputError(
                f"sentence-transformers cannot load this model's modules: {self.first_line(error)}. Mend their files, "
                "or remove modules.json to take the transformer alone."
            ) from None

    def _sentence_arguments(self) -> dict[str, Any]:
        """For a folder the library is kept offline, since it would look the folder's path up on the Hub."""
        if Path(self.location).is_dir():
            where = {"location": str(self.modules_folder), "local_files_only": True}
        else:
            names = {"cache_dir": "cache_folder"} | {key: key for key in ("token", "revision", "local_files_only")}
            where = {names[key]: value for key, value in self.hub_arguments.items() if key in names}
        return {"location": self.location, "trust_remote_code": self.trust_remote_code} | where

    def _file(self, name: str) -> Path | None:
        try:
            found = cached_file(self.location, name, **self.hub_arguments)
        except (OSError, ValueError):  # no such file, or `location` is neither a folder nor an id
            return None
        return Path(found) if found else None

    def first_line(self, error: Exception) -> str:
        """Returns an error's first line without the source's path, since the words may reach a card."""
        return str(error).strip().partition("\n")[0].replace(self.location, "the source")[:200].rstrip(".")
