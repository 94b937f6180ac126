"""What transformers sees of hfquant: a quantization config, a quantizer, and `from_pretrained`."""

from os import PathLike
from typing import Any

import transformers
from transformers.utils.quantization_config import QuantizationConfigMixin

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.quantizer import CheckpointQuantizer
from hfquant.checkpoint.skeleton import model_class
from hfquant.errors import CheckpointError

HUB_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


class HfquantConfig(QuantizationConfigMixin):
    """Pass as `quantization_config=` to quantize a float model as it loads. The arguments are `quantize`'s."""

    quant_method = "hfquant"

    def __init__(self, recipe: str | PathLike[str] | dict[str, Any] = "int8-dynamic", calibration: Any = None) -> None:
        self.recipe, self.calibration = recipe, calibration
        self._manifest: Manifest | None = None
        self._dump: dict[str, Any] = {"quant_method": self.quant_method}

    @property
    def manifest(self) -> Manifest | None:
        """What was done, once it has been."""
        return self._manifest

    @manifest.setter
    def manifest(self, manifest: Manifest) -> None:
        self._manifest, self._dump = manifest, manifest.dump()  # now, since some models ask for it at every call

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        manifest = Manifest.parse(config_dict)
        config = cls(manifest.recipe)
        config.manifest = manifest
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return dict(self._dump)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HfquantConfig":
        """Models copy their config as they run. A manifest is replaced and never changed, so it can be shared."""
        twin = HfquantConfig(self.recipe, self.calibration)
        twin._manifest, twin._dump = self._manifest, self._dump
        return twin

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HfquantConfig) and (self.recipe, self.manifest) == (other.recipe, other.manifest)


class HfquantQuantizer(CheckpointQuantizer):
    """Loads a checkpoint, or lets a float model load and then quantizes it."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            from hfquant.recipe import load_recipe

            load_recipe(self.quantization_config.recipe)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:  # type: ignore[override]
        if self.pre_quantized:
            super()._process_model_before_weight_loading(model, **kwargs)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.pre_quantized:
            return super()._process_model_after_weight_loading(model, **kwargs)
        from hfquant.in_memory import quantize

        self.remove_quantization_config(model)
        return quantize(model, self.quantization_config.recipe, calibration=self.quantization_config.calibration)


def mark_quantized(model: Any, manifest: Manifest) -> None:
    """Leaves a model as loading a checkpoint would, so that `save_pretrained` writes one."""
    model.config.quantization_config = config = HfquantConfig.from_dict(manifest.dump())
    model.hf_quantizer = HfquantQuantizer(config)
    model.is_quantized, model.quantization_method, model._weight_conversions = True, config.quant_method, []


def from_pretrained(pretrained_model_name_or_path: str | PathLike[str], **kwargs: Any) -> Any:
    """Loads a checkpoint as its source's own class. Takes the arguments of transformers' `from_pretrained`."""
    location = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
    config = transformers.AutoConfig.from_pretrained(pretrained_model_name_or_path, **location)
    manifest = getattr(config, "quantization_config", None)
    if kwargs.get("quantization_config") is None and dict(manifest or {}).get("quant_method") != "hfquant":
        raise CheckpointError(
            f"{pretrained_model_name_or_path} is not an hfquant checkpoint. Make one with `hfquant convert`, "
            "or pass quantization_config=hfquant.HfquantConfig() to quantize it as it loads."
        )
    return model_class(config).from_pretrained(pretrained_model_name_or_path, **kwargs)
