"""What a recipe with `to: gguf` may say."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from hfquant.common.resources import built_in_named
from hfquant.errors import suggest
from hfquant.recipes.schema import BaseRecipe, OneOrMany, Recipe
from hfquant.targets.gguf import ABOUT, GGUF_TYPES

CHECKPOINT_KEYS = ("extends", *(key for key in Recipe.model_fields if key not in BaseRecipe.model_fields))


def _known_types(given: list[str]) -> list[str]:
    """Each type once, and in one order, so that the order in which they were given makes no repo stale."""
    names = [name.strip() for item in given for name in item.split(",") if name.strip()]
    for name in names:
        if not ABOUT.type_named(name) and built_in_named(name):
            raise ValueError(
                f"{name} is not a recipe for GGUF. A GGUF file takes one of llama.cpp's types, "
                "such as Q4_K_M or Q8_0: see `hfquant recipes`."
            )
        if not ABOUT.type_named(name):
            raise ValueError(f"{name} is not a GGUF type that hfquant writes. {suggest(name.upper(), GGUF_TYPES)}")
    types = [name for name in GGUF_TYPES if name in map(ABOUT.type_named, names)]
    if not types:
        raise ValueError("name at least one type, such as Q4_K_M.")
    if "auto" in types and types[1:]:
        raise ValueError("auto cannot be listed with other types, since its goal would apply to every file.")
    return types


class GgufRecipe(BaseRecipe):
    """One GGUF file for each of `types`. Each file must meet the requirements."""

    to: Literal["gguf"] = "gguf"
    types: Annotated[list[str], OneOrMany, Field(max_length=100), AfterValidator(_known_types)] = [
        str(ABOUT.default_recipe)
    ]
    gguf_base: str | None = None  # a float GGUF of the same model, which gives the metadata and the layout

    @model_validator(mode="before")
    @classmethod
    def _no_checkpoint_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and (found := [key for key in CHECKPOINT_KEYS if data.get(key) is not None]):
            raise ValueError(f"`{found[0]}:` is for hfquant's own checkpoints. For GGUF, write `types: [Q4_K_M]`.")
        return data

    @model_validator(mode="after")
    def _named(self) -> "GgufRecipe":
        """A recipe with no name takes that of its type, or GGUF if it has several."""
        if "name" not in self.model_fields_set:
            vars(self)["name"] = "GGUF" if self.types[1:] else self.types[0]
        return self

    @property
    def input_files(self) -> dict[str, str]:
        return {"gguf_base": self.gguf_base} if self.gguf_base else {}

    def variant_files(self, model: str) -> dict[str, str]:
        return {name: self.file_name(model, name) for name in self.types}

    def file_name(self, model: str, label: str) -> str:
        """The name of a type's file.

        Only characters that are safe in a URL and in the card's commands, whatever a local folder is called.
        """
        stem = re.sub(r"[^A-Za-z0-9_.]+", "-", model)[:100].strip("-.") or "model"
        return f"{stem}-{label}.gguf"

    @property
    def searches(self) -> bool:
        return self.types == ["auto"]

    def default_expectations(self, type_name: str) -> list[str]:
        """What a file of this type is expected to meet, unless the recipe has an `expect` of its own."""
        return [] if "expect" in self.model_fields_set else list(GGUF_TYPES[type_name].expect)

    def resolved(self) -> dict[str, Any]:
        return {"name": self.name, "to": self.to, "types": self.types, **self._calibration_keys()}


RECIPE = GgufRecipe
