"""A language model keeps its head, its stop tokens, its template and its way of sampling, also through an adapter."""

import json
import re
import warnings
from copy import deepcopy

import gguf_models
import llama_cpp_tools
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers as tf
from gguf import GGUFReader
from huggingface_hub import ModelCard
from sentence_transformers import SentenceTransformer

import hfquant
from hfquant.report.results import Report

TEMPLATE = "{% for m in messages %}### {{ m.role }}: {{ m.content }}<done>{% endfor %}"


def convert(source, to=None, **options):
    recipe, output = "F16" if to == "gguf" else None, source.parent / f"{source.name}-{to}"
    return hfquant.convert(source, recipe, output, to=to, benchmark=False, **options).folder


def gguf_file(source, **options):
    return next(convert(source, "gguf", **options).glob("*.gguf"))


def keys(path):
    return {name: field.contents() for name, field in GGUFReader(path).fields.items()}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"do_sample": True, "temperature": 0.25, "top_k": 17}, {"temp": 0.25, "top_k": 17, "top_p": 1, "min_p": 0}),
        ({"do_sample": True, "top_p": 0.5, "repetition_penalty": 1.25}, {"temp": 1, "repeat_penalty": 1.25}),
        ({"do_sample": False, "temperature": 0.5}, {"temp": 0}),
        ({}, {"temp": 0.8, "top_k": 40}),  # llama.cpp's own
    ],
)
def test_llama_cpp_samples_as_the_source_does(tmp_path, settings, expected):
    gguf_models.save(source := tmp_path / "source", "llama")
    tiny.edit_json(source / "generation_config.json", lambda config: config.update(settings))
    options = ("-p", "a", "-n", 1, "-t", 1, "-no-cnv", "--no-warmup", "--fit", "off")
    for _ in range(5):  # the program can exit before its log is all written
        log = llama_cpp_tools.run("llama-completion", "-m", gguf_file(source, overwrite=True), *options).stderr.decode()
        if "sampler chain" in log:
            break
    assert {name: float(re.search(rf"\b{name} = ([\d.]+)", log)[1]) for name in expected} == expected
    chain = re.search("sampler chain.*", log)[0]
    assert (chain.index("temp") < chain.index("top-p")) == bool(settings.get("do_sample"))


def test_a_setting_that_no_file_holds_is_on_the_card(tmp_path):
    gguf_models.save(source := tmp_path / "source", "llama")
    (source / "generation_config.json").unlink()  # older repos keep these in config.json
    tiny.edit_json(source / "config.json", lambda config: config.update(num_beams=4, do_sample=True, top_k=7))
    path = gguf_file(source)
    assert keys(path)["general.sampling.top_k"] == 7
    assert "generates with num_beams set" in (path.parent / "README.md").read_text()


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])  # the last two tie their heads
@torch.no_grad()
def test_a_language_model_that_is_named_as_its_trunk_still_generates(tmp_path, family):
    model = gguf_models.save(source := tmp_path / "source", family)
    tiny.edit_json(source / "config.json", lambda c: c.update(architectures=[type(model.base_model).__name__]))
    ids, logits = llama_cpp_tools.last_logits(gguf_file(source), "hello there")
    expected = model(torch.tensor([ids])).logits[0, -1]
    assert tiny.error(logits, expected) < 0.01
    assert type(hfquant.from_pretrained(convert(source))).__name__ == type(model).__name__


def test_a_trunk_that_was_saved_alone_stays_an_embedder(tmp_path):
    gguf_models.save(source := tmp_path / "source", "qwen2", kind="Qwen2Model")
    assert "qwen2.pooling_type" in keys(gguf_file(source))


def test_an_embedder_needs_no_head_whatever_its_config_names(tmp_path):
    gguf_models.save(source := tmp_path / "source", "qwen3", kind="Qwen3Model", pooling="lasttoken")
    tiny.edit_json(source / "config.json", lambda config: config.update(architectures=["Qwen3ForCausalLM"]))
    expected = SentenceTransformer(str(source), device="cpu").encode("hello there", convert_to_tensor=True)
    assert tiny.error(llama_cpp_tools.embedding(gguf_file(source), "hello there")[1], expected) < 0.01
    folder = convert(source)
    found = SentenceTransformer(str(folder), device="cpu").encode("hello there", convert_to_tensor=True)
    assert tiny.error(found, expected) < 0.1 and not Report.read(folder).caveats


def test_a_head_that_the_source_lacks_is_on_the_card(tmp_path):
    gguf_models.save(source := tmp_path / "source", "bert")
    tiny.edit_json(source / "config.json", lambda c: c.update(architectures=["BertForSequenceClassification"]))
    assert "classifier.bias, which starts at random" in (convert(source) / "README.md").read_text()


def inline_template(folder):
    """As transformers saved a template before 4.52."""
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    tiny.edit_json(folder / "tokenizer_config.json", lambda config: config.update(chat_template=template))


def adapt(base, folder, **settings):
    settings = {"target_modules": ["o_proj", "embed_tokens"], "init_lora_weights": False} | settings
    model = tf.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).save_pretrained(folder)
    return folder


@pytest.fixture
def fine_tune(tmp_path):
    """A base with the files that older repos have, and an adapter with its own template and EOS."""
    gguf_models.save(base := tmp_path / "base", "qwen2")
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (base / "LICENSE").write_text("The base's terms.")
    words = deepcopy(gguf_models.tokenizer("qwen2"))
    words.add_special_tokens({"eos_token": "<done>"})
    words.chat_template = TEMPLATE
    words.save_pretrained(adapter := adapt(base, tmp_path / "adapter"))
    (adapter / "LICENSE").write_text("The adapter's terms.")
    return base, adapter, words


@pytest.mark.parametrize("inline", [0, 1])
@pytest.mark.parametrize("to", [None, "gguf", "compressed-tensors"])
def test_an_adapter_keeps_its_own_template_and_eos(fine_tune, to, inline):
    _, adapter, words = fine_tune
    inline_template(fine_tune[inline])
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        folder = convert(adapter, to)
    assert not [warning for warning in raised if "peft" in warning.filename]
    assert {(folder / name).read_text()[:8] for name in ("LICENSE", "BASE_LICENSE")} == {"The base", "The adap"}
    if to == "gguf":
        found = keys(next(folder.glob("*.gguf")))
        assert (found["tokenizer.chat_template"], found["tokenizer.ggml.eos_token_id"]) == (
            TEMPLATE,
            words.eos_token_id,
        )
        return
    saved = tf.AutoTokenizer.from_pretrained(folder)
    assert (saved.chat_template, saved.eos_token) == (TEMPLATE, "<done>")
    stops = np.ravel(tf.GenerationConfig.from_pretrained(folder).eos_token_id).tolist()
    assert stops == words.convert_tokens_to_ids(["<done>", "<|im_end|>"])


def test_an_adapter_with_a_tokenizer_and_no_template_takes_its_base_s(fine_tune):
    base, adapter, _ = fine_tune
    inline_template(base)
    (adapter / "chat_template.jinja").unlink()
    assert tf.AutoTokenizer.from_pretrained(convert(adapter)).chat_template == gguf_models.CHAT_TEMPLATE


def test_a_processor_s_template_stays_unless_the_adapter_has_one(fine_tune):
    base, adapter, _ = fine_tune
    (base / "chat_template.json").write_text('{"chat_template": "the base"}')
    assert not (convert(adapter, "compressed-tensors") / "chat_template.json").exists()
    (adapter / "chat_template.jinja").unlink()
    assert (convert(adapter) / "chat_template.json").exists()


def test_a_base_file_takes_the_source_s_settings_and_must_have_its_tokens(fine_tune, tmp_path):
    base, _, words = fine_tune
    stale = gguf_models.float_gguf(base).rename(tmp_path / "stale.gguf")
    (base / "chat_template.jinja").write_text("{{ messages[0].content }}")
    tiny.edit_json(base / "generation_config.json", lambda config: config.update(do_sample=True, top_k=3))
    found = keys(gguf_file(base, gguf_base=stale))
    assert (found["tokenizer.chat_template"], found["general.sampling.top_k"]) == ("{{ messages[0].content }}", 3)
    words.save_pretrained(base)
    with pytest.raises(hfquant.InputError, match="'<done>' in this model"):
        gguf_file(base, gguf_base=stale, overwrite=True)


def test_a_local_adapter_s_card_names_its_base(hub, tmp_path):
    gguf_models.save(base := tmp_path / "base", "llama")
    hub.add("them/base", base)
    adapter = adapt(base, tmp_path / "adapter")
    assert str(tmp_path) not in (convert(adapter, "gguf") / "README.md").read_text()
    tiny.edit_json(adapter / "adapter_config.json", lambda config: config.update(base_model_name_or_path="them/base"))
    card = ModelCard.load(convert(adapter) / "README.md")
    assert card.data.base_model == "them/base" and "merged into them/base" in card.text


def test_a_folder_with_both_a_model_and_an_adapter_is_refused(tmp_path):
    gguf_models.save(source := tmp_path / "source", "llama")
    with pytest.raises(hfquant.InputError, match="both a model and an adapter"):
        convert(adapt(source, source))
