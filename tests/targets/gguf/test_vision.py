"""A vision-language model's two files compute in llama.cpp what the model does in transformers."""

import base64
import io
import json
from copy import deepcopy

import gguf_models
import llama_cpp_tools
import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image

import hfquant
from hfquant.report.results import Report
from hfquant.targets.gguf.runtime.server import serving

pytestmark = pytest.mark.usefixtures("no_gradients")

SIDE, PATCH, MEAN, STD = 32, 4, [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]  # so 16 tokens, of 2 x 2 patches each
IMAGE = "<image>"
AROUND_IMAGES = ["<start_of_image>", "<end_of_image>", "<|vision_start|>", "<|vision_end|>", "[IMG_BREAK]", "[IMG_END]"]
AROUND_IMAGES += ["<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<|image>", "<image|>", IMAGE]
SQUARE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE |= {"image_size": SIDE, "patch_size": PATCH}
QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": PATCH}
QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 64}
GEMMA4_TOWER = SQUARE | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
GEMMA4_TOWER |= {"position_embedding_size": 8, "use_clipped_linears": True, "standardize": True}
THREE_AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [6, 5, 5]}}
BETWEEN_QWEN_S = f"<|vision_start|>{16 * IMAGE}<|vision_end|>"
MODELS = {  # the language model and its changes, the tower, the whole's options, and the text that stands for an image
    "gemma3": ("gemma3", {}, SQUARE, {"mm_tokens_per_image": 16}, f"<start_of_image>{16 * IMAGE}<end_of_image>"),
    "gemma4": (
        "gemma4_moe",
        {"pad_token_id": 0, "top_k_experts": 4, "sliding_window": 64, "use_bidirectional_attention": "vision"},
        GEMMA4_TOWER,
        {},
        f"<|image>{16 * IMAGE}<image|>",
    ),
    "qwen3_5": ("qwen3_5", {}, QWEN, {}, BETWEEN_QWEN_S),
    "qwen3_vl": ("qwen3", THREE_AXES, QWEN | {"deepstack_visual_indexes": [0]}, {}, BETWEEN_QWEN_S),
    "qwen3_vl_moe": (
        "qwen3_moe",
        THREE_AXES | gguf_models.EVERY_EXPERT,
        QWEN | {"deepstack_visual_indexes": [0]},
        {},
        BETWEEN_QWEN_S,
    ),
    "mistral3": (
        "ministral3",
        {"model_type": "ministral3"},
        SQUARE | {"model_type": "pixtral", "head_dim": 16, "hidden_act": "silu"},
        {},
        "[IMG_BREAK]".join(4 * [4 * IMAGE]) + "[IMG_END]",
    ),
    "idefics3": (
        "llama",
        {},
        SQUARE,
        {"scale_factor": 2},
        f"<fake_token_around_image><row_1_col_1>{16 * IMAGE}\n\n<fake_token_around_image><global-img>{16 * IMAGE}"
        "<fake_token_around_image>",
    ),
}


def save(folder, kind):
    family, changes, tower, options, _ = deepcopy(MODELS[kind])
    words = deepcopy(gguf_models.tokenizer(gguf_models.ALL_FAMILIES[family][1]))
    words.add_special_tokens({"extra_special_tokens": AROUND_IMAGES})
    window = {"sliding_window": 64 if family == "gemma3" else None}
    text = gguf_models.settings_of(family) | window | changes | {"vocab_size": len(words)}
    image = {"image_token_index" if kind in ("gemma3", "mistral3") else "image_token_id": words.vocab[IMAGE]}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **image, **options)
    model = gguf_models.randomized(transformers.AutoModelForImageTextToText.from_config(config))
    for name, buffer in model.named_buffers():
        if name.endswith(("std_bias", "std_scale", "down_proj.input_max")):
            buffer.copy_(0.5 + torch.rand(buffer.shape))
    if kind == "gemma4":
        # Build 9222 normalizes after this projection, and not before. The two agree where it keeps every vector's RMS.
        model.model.embed_vision.embedding_projection.weight.data = torch.eye(32)[torch.randperm(64) % 32]
        for attention in (module for module in model.modules() if hasattr(module, "q_norm")):
            attention.q_norm.weight.data /= 4  # Gemma 4 leaves the scores' scale to training
    model.save_pretrained(folder), words.save_pretrained(folder)
    settings = {"image_processor_type": "Idefics3ImageProcessor", "image_mean": MEAN, "image_std": STD}
    settings |= {"size": {"longest_edge": SIDE}, "max_image_size": {"longest_edge": SIDE}}
    settings["do_normalize"] = kind != "gemma4"
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return model, words


def image_arguments(kind, pixels, is_image):
    """What the family's processor makes of pixels of [3, SIDE, SIDE]."""
    if kind.startswith("qwen"):  # patches go in blocks of 2 x 2, each with its channels and two equal frames
        patches = pixels.view(3, 1, 4, 2, PATCH, 4, 2, PATCH).expand(3, 2, *6 * [-1]).permute(2, 5, 3, 6, 0, 1, 4, 7)
        grid = torch.tensor([[1, 8, 8]])
        return {"pixel_values": patches.reshape(64, -1), "image_grid_thw": grid, "mm_token_type_ids": is_image}
    if kind == "gemma4":  # it takes pixels from 0 to 1, a patch at a time, with each patch's column and row
        pixels = pixels.permute(1, 2, 0) * torch.tensor(STD) + torch.tensor(MEAN)
        patches = pixels.view(8, PATCH, 8, PATCH, 3).transpose(1, 2).reshape(1, 64, -1)
        places = torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1)[None]
        return {"pixel_values": patches, "image_position_ids": places, "mm_token_type_ids": is_image}
    return {
        "gemma3": {"pixel_values": pixels[None], "token_type_ids": is_image},
        "mistral3": {"pixel_values": pixels[None], "image_sizes": torch.tensor([[SIDE, SIDE]])},
        "idefics3": {"pixel_values": pixels.expand(1, 2, -1, -1, -1)},
    }[kind]


@pytest.mark.parametrize("kind", MODELS)
def test_an_image_gives_the_source_s_predictions(kind, tmp_path):
    llama_cpp_tools.program("llama-server")
    model, words = save(tmp_path / "source", kind)
    folder = hfquant.convert(tmp_path / "source", "F16", tmp_path / "out", to="gguf", benchmark=False).folder
    assert ("needs Ollama 0.30" in (folder / "README.md").read_text()) == kind.startswith(("gemma4", "qwen"))
    picture = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8)
    Image.fromarray(picture).save(png := io.BytesIO(), "png")
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "--image-min-tokens", 16)
    with serving(folder / "source-F16.gguf", ["--mmproj", folder / "mmproj-source-F16.gguf", *exact]) as server:
        marker = json.loads(server.request("GET", "/props")[1])["media_marker"]
        prompt = {
            "prompt_string": f"hello{marker}there",
            "multimodal_data": [base64.b64encode(png.getvalue()).decode()],
        }
        reply = server.post(
            "/completion", {"prompt": prompt, "n_predict": 1, "n_probs": len(words), "grammar": 'root ::= "a"'}
        )
    found = {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}

    def predicted(image):
        ids = words(f"hello{MODELS[kind][4]}there", return_tensors="pt").input_ids
        pixels = (
            ((torch.from_numpy(image) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1).contiguous()
        )
        logits = model(ids, **image_arguments(kind, pixels, (ids == words.vocab[IMAGE]).long())).logits[0, -1]
        assert reply["tokens_evaluated"] == ids.shape[1]
        return logits - logits.mean()

    found = torch.tensor([found[index] for index in range(len(words))])
    # As for text alone, with two more layers, and a convolution that llama.cpp does in F16.
    tolerance = (8 * 9) ** 0.5 * 2**-11
    assert (
        tiny.error(found - found.mean(), predicted(picture))
        < tolerance
        < tiny.error(predicted(picture[::-1].copy()), predicted(picture)) / 3
    )


def test_the_card_measures_images_and_types_share_one_mmproj_file(tmp_path):
    _, words = save(source := tmp_path / "source", "idefics3")
    template = gguf_models.CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}"
    )
    images = transformers.AutoImageProcessor.from_pretrained(source)
    transformers.Idefics3Processor(images, words, image_seq_len=16, chat_template=template).save_pretrained(source)
    recipe = {"to": "gguf", "calibration_tokens": 512, "sampled_text": False}
    figures = {
        type: hfquant.convert(
            source, recipe | {"types": [type]}, tmp_path / "out", benchmark=False, require="kl<9"
        ).figures
        for type in ("F16", "Q4_0")
    }
    report = Report.read(tmp_path / "out")
    exact, rounded = (variant.measurements.parts["image_kl"] for variant in report.variants)
    assert 0 <= exact < rounded / 100 and "image_kl" in figures["Q4_0"]
    assert "synthetic drawings" in report.of(report.variants[1]).calibration
    for variant in report.variants:
        assert variant.files == [f"source-{variant.name}.gguf", "mmproj-source-F16.gguf"]
        assert variant.bytes == sum((tmp_path / "out" / name).stat().st_size for name in variant.files)
    assert "FROM ./mmproj-source-F16.gguf" in (tmp_path / "out" / "Modelfile").read_text()


def test_a_base_file_may_leave_the_tower_to_another_file(tmp_path):
    save(source := tmp_path / "source", "qwen3_5")
    base, options = gguf_models.float_gguf(source), {"to": "gguf", "benchmark": False}
    own = hfquant.convert(source, "F16", tmp_path / "own", **options).folder
    based = hfquant.convert(source, "F16", tmp_path / "based", gguf_base=base, **options).folder
    assert (own / "mmproj-source-F16.gguf").read_bytes() == (based / "mmproj-source-F16.gguf").read_bytes()
    with pytest.raises(hfquant.InputError, match="is an mmproj file"):
        hfquant.convert(source, "F16", tmp_path / "wrong", gguf_base=own / "mmproj-source-F16.gguf", **options)
