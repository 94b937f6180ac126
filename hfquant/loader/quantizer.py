"""The HfQuantizer through which transformers loads and saves an hfquant checkpoint."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer

from hfquant.checkpoint import rebuild
from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import open_tensors
from hfquant.checkpoint.verify import check_headers
from hfquant.engine.attach import detach_engine
from hfquant.errors import CheckpointError
from hfquant.layers.folding import restore_folded_norms
from hfquant.layers.swap import dequantize, install
from hfquant.loader import internals
from hfquant.loader.config import HfquantConfig
from hfquant.loader.naming import Renamer

INDEX_LEAVES_FOLDER = "The checkpoint's index names a file outside its folder."


class CheckpointQuantizer(HfQuantizer):
    """The plug-in that transformers calls to load and save an hfquant checkpoint.

    Before the tensors load, it checks the files against the manifest, and swaps empty quantized layers into the model
    to receive them.
    """

    is_trainable = True  # float parameters, such as a new head or adapters, can be trained
    is_compileable = True
    transforms: list[internals.Transform]
    on_gpu = False

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        internals.require_quantizer_hooks()

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def update_device_map(self, device_map: dict[str, Any] | str | None) -> dict[str, Any] | str | None:
        devices = device_map.values() if isinstance(device_map, dict) else [device_map]
        asks_for_gpu = any(str(device) not in ("None", "cpu", "disk") for device in devices)
        self.on_gpu = asks_for_gpu and torch.cuda.is_available()
        return device_map

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Sets what `dtype="auto"` means: float32 on a CPU, and the source's dtype on a GPU.

        This has nothing to do with attention. It is the only hook that sees the config before the dtype is read.
        """
        source = self.quantization_config.manifest.source
        config.dtype = getattr(torch, source.dtype) if self.on_gpu else torch.float32
        return config

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        manifest: Manifest = self.quantization_config.manifest
        internals.require_declared_ties(model)
        renamer = self._choose_renamer(model, manifest)

        def rename(key: str) -> str:
            return renamer(key)[0]

        if checkpoint_files:
            tensors = open_tensors(_own_files(checkpoint_files, model.config.name_or_path))
            check_headers(manifest, tensors)
            rebuild.check_plain_tensors(model, manifest, tensors, rename)
        self.folded = rebuild.fold(model, manifest, rename)
        for names, stored in rebuild.match_weights(model, manifest, rename):
            install(model, names, manifest.weights[stored])

        internals.ignore_unexpected(model, {*manifest.weights, *map(rename, manifest.weights)})  # the guards

    def _choose_renamer(self, model: PreTrainedModel, manifest: Manifest) -> Renamer:
        """Decides whether transformers' renaming rules apply to this checkpoint.

        A checkpoint uses the model's own names, which rules meant for older files could mangle. So the rules are used
        only if they match more tensors, as when transformers has renamed modules since the conversion.
        """
        plain = Renamer(model, [])
        renamed = Renamer(model, Renamer(model, internals.default_transforms(model)).renamings)
        keys = [*manifest.weights, *manifest.tensors]
        chosen = max(plain, renamed, key=lambda renamer: sum(renamer(key)[0] in plain.targets for key in keys))
        self.transforms = chosen.renamings
        return chosen

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        return self.transforms

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        rebuild.finish_loading(model)
        config = self.quantization_config  # under another head class, the folded modules have other names
        config.manifest = config.manifest.model_copy(update={"folded": self.folded})
        internals.save_under_model_names(model)
        return model

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel, *args: Any, **kwargs: Any
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        config = model.config.quantization_config = self.quantization_config
        state, config.manifest = rebuild.state_to_save(model, config.manifest)
        return state, {}

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """Makes the model a float one, in place, in `dtype` or else in the dtype that it computes in."""
        detach_engine(model)
        dequantize(model)
        restore_folded_norms(model, self.quantization_config.manifest.folded)
        self.remove_quantization_config(model)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)
        if dtype is not None:
            for parameter in model.parameters():  # as in loading, buffers such as rotary frequencies stay precise
                parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
            for module in model.modules():
                if hasattr(module, "running_var"):
                    module.to(dtype)
        model.config.dtype = model.dtype
        return model


def mark_quantized(model: PreTrainedModel, manifest: Manifest) -> None:
    """Leaves a model as loading a checkpoint would, so that `save_pretrained` writes one."""
    model.config.quantization_config = config = HfquantConfig.from_dict(manifest.dump())
    model.hf_quantizer = CheckpointQuantizer(config)
    model.is_quantized, model.quantization_method = True, config.quant_method
    internals.save_under_model_names(model)


def _own_files(checkpoint_files: list[str], name_or_path: str) -> list[Path]:
    """Returns the shards' paths, which must be in the model's folder. The Hub cache's symlinks are not resolved."""
    files = [Path(os.path.abspath(file)) for file in checkpoint_files]  # noqa: PTH100
    folder = Path(os.path.abspath(name_or_path))  # noqa: PTH100
    if len({file.parent for file in files}) > 1 or (folder.is_dir() and not files[0].is_relative_to(folder)):
        raise CheckpointError(INDEX_LEAVES_FOLDER)
    return files
