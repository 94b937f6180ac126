"""Says what a conversion will be before it starts, so that it can be compared with an earlier result."""

import hashlib
import json

from hfquant.hub.adapters import base_of, is_adapter
from hfquant.hub.companions import companion_names, module_weights
from hfquant.hub.model_files import ADAPTER_WEIGHTS, ModelFiles
from hfquant.recipes.schema import BaseRecipe
from hfquant.report.results import Report, Variant, digests


def planned_report(files: ModelFiles, recipe: BaseRecipe, inputs: dict[str, str]) -> Report:
    """The report's source, recipe and variants, with no sizes or figures. Nothing is downloaded but configs."""
    types = recipe.variant_files(files.name).items()
    models = with_base(files)
    closed = {name: any(getattr(model.provenance, name) for model in models) for name in ("private", "gated")}
    return Report(
        name=files.name,
        source=files.provenance.model_copy(update=closed),
        source_digest=source_digest(models),
        recipe=recipe.resolved(),
        asked=recipe.resolved() | {"require": recipe.require} if recipe.searches else {},
        exported=recipe.to,
        source_bytes=0,
        weight_bytes=0,
        variants=[Variant(name=name, label=name, file=file, bytes=0) for name, file in types],
        require=recipe.require,
        inputs=inputs,
    )


def with_base(files: ModelFiles) -> list[ModelFiles]:
    """Returns the source in a list, after its base model if it is an adapter."""
    return [base_of(files), files] if is_adapter(files) else [files]


def source_digest(models: list[ModelFiles]) -> str:
    """Identifies the float model: by its commit on the Hub, and in a folder by the bytes of its files."""
    versions = [model.provenance.commit or _contents(model) for model in models]
    return hashlib.sha256(json.dumps(versions, sort_keys=True).encode()).hexdigest()


def _contents(files: ModelFiles) -> dict[str, str]:
    """The SHA-256 of each file that decides what a local model computes. A card or a trainer's log does not."""
    names = {"config.json", "adapter_config.json", *ADAPTER_WEIGHTS, *files.weight_names()}
    names |= {*companion_names(files, False), *(name for own in module_weights(files).values() for name in own)}
    return digests(files.folder, (name for name in names if (files.folder / name).is_file()))
