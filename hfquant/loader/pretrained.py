"""Implements `hfquant.from_pretrained`, which picks the model's class and leaves the loading to transformers."""

from os import PathLike
from typing import Any

import transformers

from hfquant.errors import CheckpointError
from hfquant.loader.quantizer import INDEX_LEAVES_FOLDER
from hfquant.loader.skeleton import model_class

HUB_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def from_pretrained(pretrained_model_name_or_path: str | PathLike[str], **kwargs: Any) -> transformers.PreTrainedModel:
    """Loads an hfquant checkpoint as the class of its source model, without building float weights.

    Args:
        pretrained_model_name_or_path: The checkpoint's folder or Hub id.
        **kwargs: Passed to transformers' `from_pretrained`: `revision`, `dtype`, `device_map` and so on. With
            `quantization_config=HfquantConfig(...)`, a float model is accepted, and is quantized as it loads.

    Returns:
        The quantized model, in evaluation mode.

    Raises:
        CheckpointError: This is not an hfquant checkpoint, or it is damaged or too new for this version.
    """
    location = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
    config = transformers.AutoConfig.from_pretrained(pretrained_model_name_or_path, **location)
    manifest = getattr(config, "quantization_config", None)
    if kwargs.get("quantization_config") is None and dict(manifest or {}).get("quant_method") != "hfquant":
        raise CheckpointError(
            f"{pretrained_model_name_or_path} is not an hfquant checkpoint. Make one with `hfquant convert`, "
            "or pass quantization_config=hfquant.HfquantConfig() to quantize it as it loads."
        )
    try:
        return model_class(config).from_pretrained(pretrained_model_name_or_path, **kwargs)
    except ValueError as error:
        # transformers refuses such an index with a plain ValueError, before the quantizer can check it.
        if "points outside the model directory" in str(error):
            raise CheckpointError(INDEX_LEAVES_FOLDER) from error
        raise
