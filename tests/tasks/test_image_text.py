import copy
import csv
import io
import json
import logging
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image
from scipy.optimize import linear_sum_assignment
from sentence_transformers import SentenceTransformer

import hfquant
from hfquant.data import Reader
from hfquant.data.images.drawings import drawn_images
from hfquant.errors import InputError, RequirementError
from hfquant.hub.model_files import locate
from hfquant.pipeline.convert import Conversion
from hfquant.pipeline.in_memory import calibrator
from hfquant.pipeline.input_digests import InputDigests
from hfquant.targets.recipes import load_recipe
from hfquant.tasks import task_for
from hfquant.tasks.inputs.modalities import Images
from hfquant.workbench.source_model import DataOptions

pytestmark = pytest.mark.usefixtures("no_gradients")
VISION = {**tiny.SIZES, "image_size": 32, "patch_size": 8}
WORDS = sorted(word for word in tiny.tokenizer().get_vocab() if word.isalpha() and len(word) > 3)
COUNT = 30


def save_model(kind, folder):
    torch.manual_seed(0)
    text, tokenizer = tiny.TEXT | {"bos_token_id": 2, "eos_token_id": 3}, tiny.tokenizer()
    if kind == "clip":
        model = tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=32))
        size = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
        processor = tf.CLIPProcessor(tf.CLIPImageProcessorPil(**size), tokenizer)
    else:
        model = tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=VISION))
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
        processor = tf.SiglipProcessor(tf.SiglipImageProcessorPil(size={"height": 32, "width": 32}), tokenizer)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return save_model("clip", tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return save_model("siglip", tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    """A folder whose metadata.csv gives each image two captions, of different lengths."""
    folder = tiny.save_images(tmp_path_factory.mktemp("captioned"), COUNT)
    with (folder / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file_name", "caption"), *rows_of_captions()])
    return folder


def rows_of_captions():
    return [(f"{i % 2}/{i}.png", " ".join(WORDS[3 * i : 3 * i + n])) for i in range(COUNT) for n in (1, 3)]


def read(folder, data, **options):
    task = task_for(tf.AutoModel.from_pretrained(folder), folder)
    return task, task.read(Reader("text", **options), data)


@pytest.mark.parametrize(("kind", "padding"), [("clip", True), ("siglip", "max_length")])
def test_recall_is_that_of_the_models_own_logits(kind, padding, captioned, request):
    folder = request.getfixturevalue(kind)
    model, (names, captions) = tf.AutoModel.from_pretrained(folder), zip(*rows_of_captions(), strict=True)
    images = [Image.open(captioned / name) for name in names[::2]]
    inputs = tf.AutoProcessor.from_pretrained(folder)(
        text=list(captions), images=images, padding=padding, return_tensors="pt"
    )
    result = model(**inputs)
    hits = (result.logits_per_text.topk(10).indices == torch.arange(2 * COUNT)[:, None] // 2).any(1)
    task, samples = read(folder, captioned)
    recall = task.scores(model, samples)["recall"]
    assert 0 < recall.value < 1
    assert recall.rows.tolist() == [[found, 2] for found in hits.view(COUNT, 2).sum(1).tolist()]
    assert torch.allclose(task._text_vectors(model, captions), result.text_embeds, atol=1e-5)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_accuracy_is_that_of_the_zero_shot_pipeline(kind, tmp_path, request):
    folder = request.getfixturevalue(kind)
    tiny.save_images(tmp_path, 16)
    classes = [f"{WORDS[0]} {WORDS[1]}", WORDS[2]]
    for number, name in enumerate(classes):
        (tmp_path / str(number)).rename(tmp_path / name.replace(" ", "_"))
    classify, paths = (
        tf.pipeline("zero-shot-image-classification", str(folder), device="cpu"),
        sorted(tmp_path.glob("*/*")),
    )
    chosen = [classify(str(path), candidate_labels=classes)[0]["label"] for path in paths]
    task, samples = read(folder, tmp_path)
    scores = task.scores(classify.model, samples)
    assert list(scores) == ["accuracy"]
    expected = [name == path.parent.name.replace("_", " ") for name, path in zip(chosen, paths, strict=True)]
    assert scores["accuracy"].rows.flatten().tolist() == expected


def test_a_model_that_gives_all_images_one_vector_recalls_nothing(clip, captioned):
    model, (task, samples) = tf.AutoModel.from_pretrained(clip), read(clip, captioned)
    model.vision_model.embeddings.patch_embedding.weight.zero_()
    assert task.scores(model, samples)["recall"].value == 0


def test_captions_are_read_alike_in_every_form(clip, captioned, tmp_path):
    rows = [(captioned / name, caption) for name, caption in rows_of_captions()]
    grouped = {path: [caption for other, caption in rows if other == path] for path, _ in rows}
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps({"picture": str(path), "captions": own}) for path, own in grouped.items())
    )
    stored = [{"image": {"bytes": path.read_bytes(), "path": None}, "text": caption} for path, caption in rows]
    pq.write_table(pa.Table.from_pylist(stored), tmp_path / "rows.parquet")
    (beside := tmp_path / "beside").mkdir()
    for number, (path, own) in enumerate(grouped.items()):
        (beside / f"{number:02}.png").write_bytes(path.read_bytes())
        (beside / f"{number:02}.txt").write_text("\n".join(own))
    in_python = (
        ((Image.open(path), caption) for path, caption in rows),
        [(str(path), own) for path, own in grouped.items()],
        [{"image": Image.open(io.BytesIO(path.read_bytes())), "caption": caption} for path, caption in rows],
    )
    model = tf.AutoModel.from_pretrained(clip)
    task, first = read(clip, captioned)
    expected = task.scores(model, first)["recall"].rows
    for data in (captioned / "metadata.csv", tmp_path / "rows.jsonl", tmp_path / "rows.parquet", beside, *in_python):
        samples = task.read(Reader("text"), data)
        assert [list(sample.captions) for sample in samples.items] == list(grouped.values())
        assert torch.equal(task.scores(model, samples)["recall"].rows, expected)


def test_a_named_column_of_text_is_read_alone_and_a_named_pair_as_captions(clip, captioned):
    table = captioned / "metadata.csv"
    assert [s.value for s in read(clip, table, column="caption")[1].items] == [row[1] for row in rows_of_captions()]
    assert read(clip, table, column="caption,file_name")[1].items == read(clip, table)[1].items


def test_a_gate_that_the_images_cannot_measure_is_refused(clip, captioned, images, tmp_path):
    few = [(captioned / name, caption) for name, caption in rows_of_captions()[:20]]
    for data, gate, cause in (
        (few, "recall>=50%", "20 or more images with different captions, and there are 10"),
        (images, "accuracy>=50%", "named in words, and not like '0'"),
        (None, "recall_drop<=1%", "images with captions"),
    ):
        with pytest.raises(InputError, match=cause):
            hfquant.convert(clip, output=tmp_path / "out", eval_data=data, require=gate)


def test_a_missing_image_is_named(clip, tmp_path):
    (tmp_path / "rows.csv").write_text("image,caption\ngone.jpg,a boat on the water\n")
    with pytest.raises(InputError, match=r"gone\.jpg"):
        hfquant.convert(clip, output=tmp_path / "out", eval_data=tmp_path / "rows.csv")


@pytest.mark.parametrize("data", ["none", "texts", "images", "batch"])
def test_a_ruined_vision_tower_decides_the_cosine(clip, captioned, data):
    model = tf.AutoModel.from_pretrained(clip)
    ruined = copy.deepcopy(model)
    ruined.vision_model.encoder.layers[0].mlp.fc2.weight.normal_()
    batch = {"input_ids": torch.tensor([[2, 9, 3]]), "pixel_values": torch.randn(2, 3, 32, 32)}
    given = {"none": None, "texts": ["the water is cold", "a long day"], "images": captioned, "batch": batch}[data]
    figures = hfquant.benchmark(model, ruined, given)
    assert figures["text_cosine"] == pytest.approx(1)
    assert figures["cosine"] == figures["image_cosine"] < 0.9


def test_convert_fails_a_recipe_that_ruins_the_vision_tower(clip, tmp_path):
    recipe = {"method": "pq", "options": {"plain": True, "centroids": 2}, "rules": [{"name": "text_*", "skip": True}]}
    with pytest.raises(RequirementError, match=r"misses cosine"):
        hfquant.convert(clip, recipe, tmp_path / "out", require="cosine>=0.99", benchmark=False)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_with_no_data_both_towers_pass_and_the_card_says_how(kind, tmp_path, request, monkeypatch, capsys):
    result = hfquant.convert(request.getfixturevalue(kind), output=tmp_path / "out", require="cosine>=0.99")
    assert result.figures["cosine"] == min(result.figures["text_cosine"], result.figures["image_cosine"]) < 1
    card = (result.folder / "README.md").read_text()
    assert "32 synthetic images" in card
    assert "give --eval-data a folder" in card
    assert "Best of 8 captions" in card
    monkeypatch.chdir(result.folder)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert "'a photo of a cat': 0." in capsys.readouterr().out


def test_without_an_image_processor_the_vision_layers_are_unreached(clip, images, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise ImportError("It requires the PIL library.")

    monkeypatch.setattr(Images, "load", fail)
    with pytest.raises(RequirementError, match="reach"):
        hfquant.convert(clip, output=tmp_path / "out", require="cosine>=0.99")
    assert "not measured on images" in (tmp_path / "out" / "README.md").read_text()
    with pytest.raises(InputError, match=r"cannot read images.*PIL"):
        hfquant.convert(clip, output=tmp_path / "other", eval_data=images)


@pytest.mark.parametrize("data", ["none", "texts", "images"])
def test_calibration_runs_every_linear_layer(siglip, images, data):
    model, called = tf.AutoModel.from_pretrained(siglip), set()
    layers = {layer for name, layer in model.named_modules() if name.endswith(("fc1", "fc2", "q_proj"))}
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, _: called.add(layer))
    calibration = calibrator(model, {"none": None, "texts": ["a long day"], "images": images}[data])(1024)
    for batch in calibration.batches:
        calibration.run(batch)
    assert called == layers


@pytest.mark.parametrize(
    ("recipe", "least"), [("int4", 0.97), ("int8-static", 0.99), ("pq-4bit", 0.97), ("auto", 0.99)]
)
def test_calibrated_recipes_keep_both_towers(clip, captioned, tmp_path, recipe, least):
    chosen, gate = {"extends": recipe, "calibration_tokens": 4096}, f"cosine>={least}"
    result = hfquant.convert(clip, chosen, tmp_path / "out", calibration=captioned, require=gate, benchmark=False)
    assert min(result.figures["text_cosine"], result.figures["image_cosine"]) >= least
    assert "synthetic" not in (result.folder / "README.md").read_text()  # real images were held out


def test_fixed_ranges_take_real_images(clip, images):
    model = tf.AutoModel.from_pretrained(clip)
    for texts in (None, ["a long day"]):
        with pytest.raises(InputError, match="takes real images"):
            hfquant.quantize(model, "int8-static", calibration=texts)
    quantized = hfquant.quantize(copy.deepcopy(model), "int8-static", calibration=images)
    assert 0.99 < hfquant.benchmark(model, quantized, images)["image_cosine"] < 1


def test_unused_classes_are_not_silent(clip, images, caplog):
    model = tf.AutoModel.from_pretrained(clip)
    with caplog.at_level(logging.WARNING, "hfquant"):
        assert "accuracy" not in hfquant.benchmark(model, copy.deepcopy(model), images)
    assert "named in words" in caplog.text


def test_other_runtimes_refuse_two_towers(clip, tmp_path):
    for target, cause in (("onnx", "is neither"), ("gguf", "no GGUF layout for clip")):
        with pytest.raises(InputError, match=cause):
            hfquant.convert(clip, output=tmp_path / target, to=target)


def test_a_sentence_transformers_repo_is_measured_on_both_towers_and_loads(clip, images, tmp_path):
    SentenceTransformer(str(clip), device="cpu").save(str(tmp_path / "repo"))
    result = hfquant.convert(tmp_path / "repo", output=tmp_path / "out", require="image_cosine>=0.99", benchmark=False)
    inputs = [Image.open(images / "0" / "0.png")], ["a long day"]
    was, now = (SentenceTransformer(str(folder), device="cpu") for folder in (tmp_path / "repo", result.folder))
    assert all(0.99 < float(was.similarity(was.encode(some), now.encode(some))) < 1 for some in inputs)


def test_a_compressed_tensors_export_is_measured_on_both_towers(clip, tmp_path):
    recipe = {"extends": "int4-uniform", "calibration_tokens": 1024}
    figures = hfquant.convert(clip, recipe, tmp_path / "out", to="compressed-tensors").figures
    assert all(0.97 < figures[name] < 1 for name in ("image_cosine", "text_cosine"))


def test_sync_notices_a_changed_image_that_a_table_names(clip, captioned, copy_of):
    table = copy_of(captioned) / "metadata.csv"
    conversion = Conversion(load_recipe("int4"), DataOptions(table))
    before = InputDigests().of(conversion, locate(clip))
    assert InputDigests().of(conversion, locate(clip)) == before
    Image.new("RGB", (8, 8)).save(table.parent / "0" / "0.png")
    assert InputDigests().of(conversion, locate(clip)) != before


def test_drawings_are_seeded_and_differ_between_purposes():
    probe, calibration = ([s.digest() for s in drawn_images(name, 10).items] for name in ("probe", "calibration"))
    assert probe[:4] == [sample.digest() for sample in drawn_images("probe", 4).items]
    assert len({*probe, *calibration}) == 20


def test_convert_asks_for_real_images_to_fix_ranges_on(clip, tmp_path):
    with pytest.raises(InputError, match="takes real images"):
        hfquant.convert(clip, "int8-static", tmp_path / "out")


def test_the_codec_gets_ranges_for_both_towers_vectors(clip, captioned, tmp_path):
    with pytest.raises(RequirementError, match="at chance"):  # its captions are any words
        hfquant.convert(clip, output=tmp_path / "guessed", eval_data=captioned, require="recall_drop<=10%")
    images = [Image.open(path).convert("RGB") for path in sorted(captioned.rglob("*.png"))]
    inputs = tf.AutoProcessor.from_pretrained(clip)(text=WORDS, images=images, padding=True, return_tensors="pt")
    ranks = tf.CLIPModel.from_pretrained(clip)(**inputs).logits_per_text.argsort(1, descending=True).argsort(1)
    words = linear_sum_assignment(ranks.T)[1]  # for each image, a word of its own that ranks it highly
    data = [(image, WORDS[word]) for image, word in zip(images, words, strict=True)]
    folder = hfquant.convert(clip, output=tmp_path / "out", eval_data=data, require="recall_drop<=10%").folder
    assert len(hfquant.EmbeddingCodec.from_pretrained(folder).ranges[0]) == 32
