"""Tiny vision-language models of each family, and prompts with one image each."""

import copy

import torch
import transformers
from engine_checks import lively, with_engine
from tiny_decoders import FAMILIES, SIZES, TOKENS, VOCABULARY, ids

IMAGE, IMAGE_TOKENS = 1, 4  # the id that stands for a part of an image, and how many an image takes
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
SQUARE = {**TOWER, "image_size": 8, "patch_size": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 2}
QWEN3_TOWER = {**QWEN_TOWER, "out_hidden_size": 72, "num_position_embeddings": 16}
MULTIMODAL_ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 3, 2]}, "head_dim": 18}
GEMMA4_TOWER = {**TOWER, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
# By model type: the family of the language model, what is changed in it, and the options of the tower and of the whole.
VISION_LANGUAGE = {
    "idefics3": ("llama", {}, SQUARE, {}),
    "smolvlm": ("llama", {}, SQUARE, {}),
    "llava": ("qwen2", {}, {**SQUARE, "patch_size": 4, "model_type": "clip_vision_model"}, {}),
    "mistral3": ("ministral3", {}, {**SQUARE, "head_dim": 8, "model_type": "pixtral"}, {}),
    "gemma3": ("gemma3_text", {}, SQUARE, {"mm_tokens_per_image": IMAGE_TOKENS}),
    "gemma4": ("gemma4_text", {}, {**GEMMA4_TOWER, "position_embedding_size": 8}, {}),
    "lfm2_vl": ("lfm2", {}, {**TOWER, "patch_size": 2, "num_patches": 16}, {"projector_hidden_size": 24}),
    "qwen2_vl": ("llama", MULTIMODAL_ROPE, {**QWEN_TOWER, "embed_dim": 16, "hidden_size": 72}, {}),
    "qwen2_5_vl": ("qwen2", MULTIMODAL_ROPE, {**QWEN_TOWER, "out_hidden_size": 72}, {}),
    "qwen3_vl": ("qwen3", MULTIMODAL_ROPE, {**QWEN3_TOWER, "deepstack_visual_indexes": [0]}, {}),
    "qwen3_vl_moe": ("qwen3_moe", MULTIMODAL_ROPE, {**QWEN3_TOWER, "deepstack_visual_indexes": [0]}, {}),
    "qwen3_5": ("qwen3_5_text", {}, QWEN3_TOWER, {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, QWEN3_TOWER, {}),
}


def vision_language(family, attention="sdpa", **text_settings):
    text_family, changes, tower, options = copy.deepcopy(VISION_LANGUAGE[family])
    model_type = f"{family}_text" if family.startswith("qwen") else text_family
    text = copy.deepcopy(TOKENS | SIZES | FAMILIES[text_family]) | changes | text_settings | {"model_type": model_type}
    tower |= {"out_hidden_size": text["hidden_size"]} if "out_hidden_size" in tower else {}
    image = {"image_token_index" if family in ("llava", "mistral3", "gemma3") else "image_token_id": IMAGE}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower, **image, **options)
    return lively(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention))


def vision_pair(family, recipe=None, **settings):
    return [model.requires_grad_(False) for model in with_engine(vision_language(family, **settings), recipe)]


def prompts(family, batch=2, length=13):
    """The arguments that the family's processor gives. The last text has left padding."""
    input_ids, mask = ids(batch, length).clamp(max=VOCABULARY - 2), torch.ones(batch, length, dtype=torch.int64)
    input_ids[:, 4 : 4 + IMAGE_TOKENS], mask[-1, : 2 * (batch > 1)] = IMAGE, 0
    is_image, pixels = (input_ids == IMAGE).long(), torch.randn(batch, 3, 8, 8)
    if family.startswith("qwen"):
        grids = torch.tensor([[1, 4, 4]] * batch)
        image = {"pixel_values": torch.randn(batch * 16, 24), "image_grid_thw": grids, "mm_token_type_ids": is_image}
    elif family == "gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(batch, 1, 1)
        image = {"pixel_values": torch.rand(batch, 16, 12), "image_position_ids": places, "mm_token_type_ids": is_image}
    elif family == "lfm2_vl":
        image = {"pixel_values": torch.randn(batch, 16, 12), "spatial_shapes": torch.full((batch, 2), 4)}
        image |= {"pixel_attention_mask": torch.ones(batch, 16, dtype=torch.int64)}
    else:
        image = {"pixel_values": pixels[:, None] if family in ("idefics3", "smolvlm") else pixels}
        image |= {"token_type_ids": is_image} if family == "gemma3" else {}
        image |= {"image_sizes": torch.tensor([[8, 8]] * batch)} if family == "mistral3" else {}
    return {"input_ids": input_ids, "attention_mask": mask, **image}
