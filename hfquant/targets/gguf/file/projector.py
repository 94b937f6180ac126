"""The mmproj file, which holds a vision tower and the projector from it to the language model's embeddings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gguf
import torch

from hfquant.architectures import language_model_of, vision_towers
from hfquant.architectures.base import GELU, SILU, VisionTower
from hfquant.errors import InputError, some
from hfquant.loader.float_weights import FloatWeights
from hfquant.source.client import Client
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError
from hfquant.targets.gguf.file.mixes import needs_float32
from hfquant.targets.gguf.file.tensor_names import Weights, interleaved_halves, left_out

# By projector: options of the tower's config that llama.cpp has no key for, with the values that it assumes.
FIXED_OPTIONS: dict[str, dict[str, float]] = {
    "pixtral": {"rope_theta": 10000.0},
    "gemma4v": {"rope_theta": 100.0},
    "qwen3vl_merger": {"spatial_merge_size": 2, "temporal_patch_size": 2},
}
CLAMPS = ("input_min", "input_max", "output_min", "output_max")  # around each of Gemma 4's linear layers
DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}  # Qwen 3's mergers of inner blocks


def with_projector(layout: Contents, float_weights: FloatWeights, client: Client, name: str) -> Contents:
    """Adds the mmproj file of a model that has a tower, or says on the card that the tower is left to another file."""
    model: Any = float_weights.model
    trunk = language_model_of(model)
    if trunk is model.base_model:
        return layout
    tower = vision_towers().get(model.config.model_type) if getattr(model.config, "vision_config", None) else None
    own = {path.partition(".")[0] for path in (tower.outer.values() if tower else ())}
    children = {name: child for name, child in model.base_model.named_children() if child is not trunk}
    if others := [
        name for name, child in children.items() if name not in own and any(True for _ in child.parameters())
    ]:
        caveat = (
            f"These files read only text{' and images' if tower else ''}, since hfquant does not write the source's "
            f"{some(others)}. An mmproj file from llama.cpp's `convert_hf_to_gguf.py --mmproj` fits any of them."
        )
        layout = replace(layout, caveats=[*layout.caveats, caveat])
    if tower is None:
        return layout
    if tower.projector == "gemma4v":
        caveat = "llama.cpp's build 9222 gives Gemma 4's image tokens the wrong scale. Use a later one for images."
        layout = replace(layout, caveats=[*layout.caveats, caveat])
    header = Header("clip")
    header.add_type(gguf.GGUFType.MMPROJ)
    header.add_name(name)
    tensors = [replace(t, float32=needs_float32(t.name, t.shape)) for t in _tensors(float_weights, client, tower)]
    if lost := [
        key for key in left_out(float_weights, tensors, map(children.__getitem__, own)) if ".head." not in key
    ]:  # SigLIP's, unused
        raise NotInLlamaCppError(f"hfquant knows no place in an mmproj file for {some(lost)}")
    _add_tower(header, model.config, tower, {tensor.name: tensor.shape for tensor in tensors})
    _add_preprocessing(header, client, tower)
    return replace(layout, projector=Contents("clip", header.metadata, tensors))


def _tensors(float_weights: FloatWeights, client: Client, tower: VisionTower) -> Iterator[FileTensor]:
    weights, base = Weights(float_weights), float_weights.model.base_model
    config: Any = client.config.vision_config
    for name, path in tower.outer.items():
        path = weights.under(base, path)  # type: ignore[arg-type]
        for tensor in (*weights.tensor(name, path), *weights.layer(name, path)):
            if len(tensor.shape) == 5:
                yield from _by_frame(tensor)
            elif name == "v.patch_embd" and len(tensor.shape) == 2:
                yield _as_kernel(tensor, config.patch_size)
            else:
                yield replace(tensor, offset=1.0) if name == "mm.soft_emb_norm" else tensor
    for index, block in enumerate(base.get_submodule(tower.blocks)):  # type: ignore[union-attr, arg-type]
        for stem, path in tower.block.items():
            name, path = f"v.blk.{index}.{stem}", weights.under(block, path)
            for clamp in CLAMPS:
                yield from map(_finite, weights.tensor(f"{name}.{clamp}", f"{path}.{clamp}"))
            for tensor in (*weights.layer(name, path), *weights.layer(name, f"{path}.linear")):
                is_rotated = tower.projector == "pixtral" and stem in ("attn_q", "attn_k")
                yield (
                    replace(tensor, rows=interleaved_halves(tensor.shape[0], config.head_dim)) if is_rotated else tensor
                )
    for number, index in enumerate(getattr(config, "deepstack_visual_indexes", ())):
        for stem, path in DEEPSTACK.items():
            path = weights.under(base, f"visual.deepstack_merger_list.{number}.{path}")  # type: ignore[arg-type]
            yield from weights.layer(f"v.deepstack.{index}.{stem}", path)
    if tower.projector == "pixtral":  # llama.cpp ends each row of patches with this token's embedding itself
        key = weights.keys[weights.under(language_model_of(float_weights.model).get_input_embeddings(), "weight")]
        row = client.tokenizer.convert_tokens_to_ids("[IMG_BREAK]")
        shape = float_weights.tensors[key].shape[1:]
        yield FileTensor("v.token_embd.img_break", shape, compute=lambda stored: stored[key].read(slice(row, row + 1)))


def _finite(bound: FileTensor) -> FileTensor:
    """An unused bound is infinite, and becomes the largest float."""
    return replace(bound, compute=lambda stored: bound.read(stored).nan_to_num(torch.nan))


def _by_frame(kernel: FileTensor) -> Iterator[FileTensor]:
    """Cuts a kernel of [outputs, channels, 2 frames, height, width] in two. llama.cpp gives both frames the image."""
    outputs, channels, frames, height, width = kernel.shape
    rows = torch.arange(outputs * channels * frames * height).view(-1, frames, height)
    for frame, suffix in enumerate(("", ".1")):
        shape = (outputs, channels, height, width)
        yield replace(kernel, name=kernel.name + suffix, shape=shape, rows=rows[:, frame].flatten())


def _as_kernel(matrix: FileTensor, side: int) -> FileTensor:
    """Turns a matrix on patches of [height, width, channels] into a kernel of [outputs, channels, height, width]."""
    columns = torch.arange(matrix.shape[1]).view(side * side, -1).T
    return replace(matrix, shape=(matrix.shape[0], len(columns), side, side), columns=columns.flatten())


def _add_tower(header: Header, whole: Any, tower: VisionTower, shapes: dict[str, tuple[int, ...]]) -> None:
    config, kind = whole.vision_config, tower.projector
    for option, fixed in FIXED_OPTIONS.get(kind, {}).items():
        if (value := (vars(config) | getattr(config, "rope_parameters", {}))[option]) != fixed:
            raise NotInLlamaCppError(f"its tower's {option} is {value!r}, and llama.cpp runs as if it were {fixed!r}")
    if (activation := getattr(config, "hidden_act", None) or config.hidden_activation) not in (*GELU, *SILU):
        raise NotInLlamaCppError(f"its tower's activation is {activation!r}, and hfquant writes GELU or SiLU")
    (header.add_vision_use_gelu if activation in GELU else header.add_vision_use_silu)(True)
    heads = getattr(config, "num_heads", None) or config.num_attention_heads
    if getattr(config, "num_key_value_heads", heads) != heads:
        raise NotInLlamaCppError("its tower's heads share keys, which hfquant cannot write")
    # A tower that takes any size has none of its own, and the key is then only needed to be there.
    patches = round(getattr(config, "num_position_embeddings", 14 * 14) ** 0.5)
    side = getattr(config, "image_size", None) or patches * config.patch_size
    blocks = sum(name.endswith(".ln1.weight") for name in shapes)
    header.add_clip_has_vision_encoder(True)
    header.add_clip_projector_type(kind)
    header.add_vision_projection_dim(whole.text_config.hidden_size)
    header.add_vision_image_size(side)
    header.add_vision_patch_size(config.patch_size)
    header.add_vision_embedding_length(config.hidden_size)
    header.add_vision_feed_forward_length(config.intermediate_size)
    header.add_vision_block_count(blocks)
    header.add_vision_head_count(heads)
    in_its_code = 1e-5 if kind == "pixtral" else 1e-6
    epsilon = getattr(config, "layer_norm_eps", None) or getattr(config, "rms_norm_eps", in_its_code)
    header.add_vision_attention_layernorm_eps(epsilon)
    if kind == "idefics3":
        header.add_vision_projector_scale_factor(whole.scale_factor)
    elif kind == "gemma3":
        header.add_vision_projector_scale_factor(side // config.patch_size // round(whole.mm_tokens_per_image**0.5))
    elif kind == "gemma4v":
        header.add_vision_projector_scale_factor(config.pooling_kernel_size)
    elif kind == "pixtral":
        header.add_vision_spatial_merge_size(whole.spatial_merge_size)
    else:
        header.add_vision_spatial_merge_size(config.spatial_merge_size)
        header.add_vision_is_deepstack_layers([f"v.deepstack.{index}.norm.weight" in shapes for index in range(blocks)])


def _add_preprocessing(header: Header, client: Client, tower: VisionTower) -> None:
    try:
        processor = client.image_processor
    except InputError as error:
        raise InputError(
            f"An mmproj file says how images are scaled, and this model's processor cannot be loaded: {error}."
        ) from None
    header.add_vision_image_mean(list(map(float, processor.image_mean if processor.do_normalize else [0, 0, 0])))
    header.add_vision_image_std(list(map(float, processor.image_std if processor.do_normalize else [1, 1, 1])))
    if tower.projector == "idefics3":  # an image is scaled to this size, and then cut into tiles
        header.add_vision_preproc_image_size(processor.size["longest_edge"])
