"""The `quantization_config` that transformers sees: a recipe before quantizing, and a manifest after."""

from collections.abc import Iterator
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from hfquant.checkpoint.manifest import Manifest
from hfquant.common.arguments import DataLike, RecipeLike


class HfquantConfig(QuantizationConfigMixin):
    """Pass as `quantization_config=` to transformers' `from_pretrained`, to quantize a float model as it loads.

    The whole float model is loaded first, and then goes through `hfquant.quantize`. On a quantized model,
    `model.config.quantization_config` is an instance of this class that holds the manifest.

    Args:
        recipe: A built-in recipe's name, the path of a YAML file, or the dict that such a file would hold.
        calibration: Data for recipes that calibrate, in any form that `hfquant.quantize` takes.
    """

    quant_method = "hfquant"

    def __init__(self, recipe: RecipeLike = "int8-dynamic", calibration: DataLike | None = None) -> None:
        self.recipe, self.calibration = recipe, calibration
        self._manifest: Manifest | None = None
        self._dump: dict[str, Any] = {"quant_method": self.quant_method}

    @property
    def manifest(self) -> Manifest | None:
        """The record of what was done to each weight, or None until the model has been quantized."""
        return self._manifest

    @manifest.setter
    def manifest(self, manifest: Manifest) -> None:
        self._manifest, self._dump = manifest, manifest.dump()  # cached: some models call to_dict every forward

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        manifest = Manifest.parse(config_dict)
        config = cls(manifest.recipe)
        config.manifest = manifest
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return dict(self._dump)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HfquantConfig":
        """Copies the config but shares its manifest, which never changes in place. Models copy configs as they run."""
        twin = HfquantConfig(self.recipe, self.calibration)
        twin._manifest, twin._dump = self._manifest, self._dump
        return twin

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HfquantConfig) and (self.recipe, self.manifest) == (other.recipe, other.manifest)
