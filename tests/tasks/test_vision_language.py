import copy
import json
import re

import pytest
import tiny
import torch
import transformers as tf
from PIL import Image

import hfquant
from hfquant.data import Reader
from hfquant.errors import InputError
from hfquant.pipeline.in_memory import calibrator
from hfquant.tasks import task_for
from hfquant.tasks.multimodal.vision_language import ANSWER_TOKENS

pytestmark = pytest.mark.usefixtures("no_gradients")
VISION = {**tiny.SIZES, "image_size": 32, "patch_size": 8}
DECODER = tiny.DECODER | {"vocab_size": tiny.VOCABULARY + 8, "max_position_embeddings": 128}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{{ '<image>' if c.type == 'image' else c.text }} {% endfor %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}? the{% endif %}"
)


def save_model(kind, folder):
    torch.manual_seed(0)
    tokenizer, text = tiny.tokenizer(), tf.LlamaConfig(**DECODER)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    if kind == "llava":
        config = tf.LlavaConfig(
            text_config=text, vision_config=tf.CLIPVisionConfig(**VISION), image_token_id=tiny.VOCABULARY
        )
        model = tf.LlavaForConditionalGeneration(config)
        images = tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
        options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        processor = tf.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **options)
    else:  # SmolVLM's class, which cuts an image into tiles
        config = tf.Idefics3Config(
            text_config=text, vision_config=VISION, image_token_id=tiny.VOCABULARY, pad_token_id=0
        )
        model = tf.Idefics3ForConditionalGeneration(config)
        images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return save_model("llava", tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    return save_model("idefics", tmp_path_factory.mktemp("idefics"))


def load(folder):
    return tf.AutoModelForImageTextToText.from_pretrained(folder)


def with_ruined_tower(model):
    ruined = copy.deepcopy(model)
    for name, weight in ruined.named_parameters():
        if "vision" in name and name.endswith("fc2.weight"):
            weight.normal_()
    return ruined


@pytest.mark.parametrize(("kind", "options"), [("llava", {}), ("idefics", {"do_image_splitting": False})])
def test_image_kl_is_that_of_the_sources_greedy_answer(kind, options, images, request):
    folder = request.getfixturevalue(kind)
    model, path = load(folder), images / "0" / "0.png"
    ruined, processor = with_ruined_tower(model), tf.AutoProcessor.from_pretrained(folder)
    inputs = processor(text="user <image> what is it ? the", images=Image.open(path), return_tensors="pt", **options)
    decoding = {"max_new_tokens": ANSWER_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    was = model.generate(**inputs, **decoding)

    def follow(batch, ids):
        return [int(was.sequences[0, len(ids)])]

    now = ruined.generate(**inputs, **decoding, prefix_allowed_tokens_fn=follow)
    before, after = (torch.cat(result.logits).double().log_softmax(1) for result in (was, now))
    expected = float((before.exp() * (before - after)).sum(1).mean())

    figures = hfquant.benchmark(model, ruined, [(path, "what is it")])
    assert figures["kl"] == figures["image_kl"] == pytest.approx(expected, rel=1e-3)
    assert figures["text_kl"] == 0 < expected


def test_prompts_are_read_from_columns_and_from_conversations(llava, images, tmp_path):
    task, path = task_for(load(llava), llava), str(images / "0" / "0.png")
    llava_style = [{"from": "human", "value": "<image>\nwhat is it"}, {"from": "gpt", "value": "a boat"}]
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what is it"}]}]
    for row in (
        {"image": path, "question": "what is it", "answer": "a boat"},
        {"image": path, "conversations": llava_style},
        {"images": [path], "messages": parts},
    ):
        (tmp_path / "rows.json").write_text(json.dumps([row]))
        assert [sample.prompt for sample in task.read(Reader("text"), tmp_path / "rows.json").items] == ["what is it"]


def test_images_that_share_a_prompt_with_the_calibration_data_are_measured(idefics, images, tmp_path):
    one, other = ([(path, "what is it") for path in sorted((images / name).iterdir())[:3]] for name in "01")
    recipe = {"extends": "int4", "calibration_tokens": 2048}
    result = hfquant.convert(idefics, recipe, tmp_path / "out", calibration=one, eval_data=other, require="kl<=0.01")
    assert min(result.figures["image_kl"], result.figures["text_kl"]) > 0
    assert "3 images from" in (result.folder / "README.md").read_text()


def test_text_alone_gives_the_perplexity_and_synthetic_images_reach_the_tower(idefics):
    model, text = load(idefics), "the water in the morning is cold and the day is long"
    ids = tf.AutoTokenizer.from_pretrained(idefics)(text, add_special_tokens=False, return_tensors="pt").input_ids
    losses = torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:])
    figures = hfquant.benchmark(model, with_ruined_tower(model), [text])
    assert figures["perplexity"] == pytest.approx(float(losses.exp()), rel=1e-4)
    assert figures["kl"] == figures["image_kl"] > figures["text_kl"] == 0


def test_a_processors_batch_is_measured_as_it_is(llava, images):
    model, image = load(llava), Image.open(images / "0" / "0.png")
    batch = tf.AutoProcessor.from_pretrained(llava)(text="<image> the day is long", images=image, return_tensors="pt")
    assert hfquant.benchmark(model, with_ruined_tower(model), batch)["image_kl"] > 0


@pytest.mark.parametrize("kind", ["llava", "idefics"])
def test_with_no_data_the_gate_passes_and_the_snippet_runs(kind, tmp_path, request, monkeypatch, capsys):
    result = hfquant.convert(request.getfixturevalue(kind), output=tmp_path / "out", require="kl<=0.01")
    card = (result.folder / "README.md").read_text()
    assert "8 synthetic images" in card
    assert "A drawing of" in card
    monkeypatch.chdir(result.folder)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], variables := {})
    assert "pixel_values" in variables["inputs"]
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("has_images", [False, True])
def test_calibration_has_untiled_images_and_text(idefics, images, has_images):
    batches = calibrator(load(idefics), images if has_images else None)(2048).batches
    pixels = [batch.arguments["pixel_values"].shape[:2] for batch in batches if "pixel_values" in batch.arguments]
    assert pixels == [(1, 1)] * 2
    assert len(batches) > len(pixels)


def test_auto_meets_its_goal_on_both_modalities(idefics, tmp_path):
    recipe = {"extends": "auto", "calibration_tokens": 1024}
    figures = hfquant.convert(idefics, recipe, tmp_path / "out", require="kl<=0.001", benchmark=False).figures
    assert 0 < max(figures["image_kl"], figures["text_kl"]) <= 0.001


def test_a_model_in_memory_calibrates_on_images(llava, images):
    model = load(llava)
    quantized = hfquant.quantize(load(llava), {"extends": "int4", "calibration_tokens": 2048}, calibration=images)
    assert 0 < hfquant.benchmark(model, quantized, images / "0" / "0.png")["image_kl"] < 0.01


def test_perplexity_is_refused_on_images(llava, images, tmp_path):
    with pytest.raises(InputError, match="For perplexity, give --eval-data text"):
        hfquant.convert(llava, output=tmp_path / "out", eval_data=images, require="perplexity<=20")


def test_other_runtimes_refuse_the_model(llava, tmp_path):
    for target, cause in (("onnx", "generates"), ("gguf", "WordLevel tokenizer")):
        with pytest.raises(InputError, match=cause):
            hfquant.convert(llava, output=tmp_path / target, to=target)
