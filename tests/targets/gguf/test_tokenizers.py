"""llama.cpp makes the tokenizer's own tokens from the file, or the tokenizer is refused."""

import json
import re
from dataclasses import replace

import gguf_models
import llama_cpp_tools
import pytest
import sentencepiece
from gguf import GGUFValue, GGUFValueType
from gguf_models import CODE, PROSE, SCRIPTS, TOKENIZERS, UNSEEN
from transformers import AutoTokenizer

from hfquant.errors import InputError
from hfquant.source.client import Client
from hfquant.targets.gguf.file.describe import describe
from hfquant.targets.gguf.file.pre_tokenizers import PRE_TOKENIZERS

PLAIN = "\n".join([PROSE, CODE, SCRIPTS, UNSEEN])
CHAT = "<|im_start|>user\nhello there<|im_end|>\n<|im_start|> assistant\n<think>\n\nhello<|im_end|><|endoftext|> so"
MARKED = {"wordpiece": "hello [SEP] there[MASK] so", "unigram": "hello</s></s>there <s> so", "metaspace": ""}


def save(folder, style):
    gguf_models.save(folder, {"wordpiece": "bert", "unigram": "xlm-roberta"}.get(style, "llama"), style)
    return folder


def layout_of(folder, name="tiny"):
    return describe(gguf_models.float_weights(folder), Client(folder), name)


def edit(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("style", TOKENIZERS)
def test_tokens_in_llama_cpp(style, tmp_path):
    path, text = gguf_models.float_gguf(save(tmp_path, style)), PLAIN + MARKED.get(style, CHAT)
    assert llama_cpp_tools.tokens(path, text) == AutoTokenizer.from_pretrained(tmp_path)(text).input_ids


@pytest.mark.parametrize("name", [known.name for known in PRE_TOKENIZERS])
def test_pre_tokenizers_are_named_from_their_structure(name, tmp_path):
    assert layout_of(save(tmp_path, name)).metadata["tokenizer.ggml.pre"].value == name


@pytest.mark.parametrize(("style", "wrong"), [("gpt-2", "smollm"), ("qwen2", "dbrx"), ("gpt-4o", "dbrx")])
def test_the_text_tells_similar_pre_tokenizers_apart(style, wrong, tmp_path):
    layout = layout_of(save(tmp_path, style))
    layout = replace(layout, metadata=layout.metadata | {"tokenizer.ggml.pre": GGUFValue(wrong, GGUFValueType.STRING)})
    path = gguf_models.write_float(tmp_path / "wrong.gguf", layout, gguf_models.float_weights(tmp_path))
    assert llama_cpp_tools.tokens(path, PLAIN) != gguf_models.tokenizer(style)(PLAIN).input_ids


def test_a_tokenizer_model_alone_gives_sentencepiece_s_tokens(tmp_path):
    as_llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    proto = gguf_models.sentencepiece_model(model_type="bpe", vocab_size=500, **as_llama)
    gguf_models.build("llama", "llama2", vocab_size=500).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(proto)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    expected = sentencepiece.SentencePieceProcessor(model_proto=proto).encode(PLAIN, add_bos=True)
    assert llama_cpp_tools.tokens(gguf_models.float_gguf(tmp_path), PLAIN) == expected


def test_gemma_s_added_spaces_are_printed_as_spaces(tmp_path):
    printed = llama_cpp_tools.pieces(gguf_models.float_gguf(save(tmp_path, "gemma")), "\t  \t")
    assert f"{gguf_models.tokenizer('gemma').convert_tokens_to_ids('▁▁')} -> '  '" in printed


@pytest.mark.parametrize("style", ["llama-bpe", "llama2"])
def test_phi3_in_the_name_does_not_change_another_tokenizer(style, tmp_path):
    path = gguf_models.float_gguf(save(tmp_path, style), name="Distilled-from-Phi-3")
    assert llama_cpp_tools.tokens(path, CHAT) == gguf_models.tokenizer(style)(CHAT).input_ids


@pytest.mark.parametrize(
    ("style", "words"), [("metaspace", "after each special token"), ("wordpiece", "Korean"), ("qwen2", "NFC")]
)
def test_differences_that_no_file_can_avoid_are_reported(style, words, tmp_path):
    assert words in " ".join(layout_of(save(tmp_path, style)).caveats)


def test_generation_stops_at_every_eos(tmp_path):
    stops = gguf_models.tokenizer("qwen2").convert_tokens_to_ids(
        ["<|im_end|>", "<|endoftext|>", "<|begin|>", "<think>"]
    )
    edit(save(tmp_path, "qwen2") / "generation_config.json", lambda config: config.update(eos_token_id=stops))
    log = llama_cpp_tools.loading_log(gguf_models.float_gguf(tmp_path))
    assert set(map(int, re.findall(r"EOG token\s*= (\d+)", log))) == set(stops)

    edit(tmp_path / "generation_config.json", lambda config: config.update(eos_token_id=[*stops, 7]))
    with pytest.raises(InputError, match="eos_token_id"):
        layout_of(tmp_path)


def test_every_chat_template_is_kept(tmp_path):
    (save(tmp_path, "qwen2") / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    metadata = layout_of(tmp_path).metadata
    assert metadata["tokenizer.chat_template"].value == gguf_models.CHAT_TEMPLATE
    assert metadata["tokenizer.chat_template.tool_use"].value == "{{ tools }}"


def test_an_added_token_with_no_row_is_left_out(tmp_path):
    rows = len(gguf_models.tokenizer("gemma")) - 1
    gguf_models.save(tmp_path, "gemma3", vocab_size=rows)
    texts = layout_of(tmp_path).metadata["tokenizer.ggml.tokens"].value
    assert texts == gguf_models.tokenizer("gemma").convert_ids_to_tokens(list(range(rows)))


def step(definition, index):
    return definition["pre_tokenizer"]["pretokenizers"][index]


def unreachable_token(definition):
    definition["model"].update(ignore_merges=True)
    definition["model"]["merges"].pop()


@pytest.mark.parametrize(
    ("style", "change", "cause"),
    [
        ("qwen2", lambda d: step(d, 0).update(pattern={"Regex": r"\w+|\W"}), "splits by.*--gguf-base"),
        ("qwen2", lambda d: step(d, 0).update(behavior="MergedWithNext"), "MergedWithNext"),
        ("qwen2", lambda d: step(d, 1).update(use_regex=True), "splits by"),
        ("qwen2", lambda d: d.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        ("qwen2", unreachable_token, "ignore_merges"),
        ("smollm", lambda d: step(d, 0).update(individual_digits=False), "Digits"),
        ("gpt-2", lambda d: step(d, 0).update(add_prefix_space=True), "add_prefix_space"),
        ("llama2", lambda d: d["model"].update(byte_fallback=False), "byte_fallback"),
        ("llama2", lambda d: d["normalizer"]["normalizers"].append({"type": "NFKC"}), "NFKC"),
        ("llama2", lambda d: d["post_processor"]["single"].insert(0, d["post_processor"]["single"][0]), "2 tokens"),
        ("metaspace", lambda d: d["pre_tokenizer"].update(split=True), "splits at spaces"),
        ("wordpiece", lambda d: d["normalizer"].update(handle_chinese_chars=False), "handle_chinese_chars"),
        ("unigram", lambda d: d.update(normalizer={"type": "NFKC"}), "NFKC"),
    ],
)
def test_tokenizers_that_llama_cpp_lacks_are_refused(style, change, cause, tmp_path):
    edit(save(tmp_path, style) / "tokenizer.json", change)
    with pytest.raises(InputError, match=cause):
        layout_of(tmp_path)


@pytest.mark.parametrize(("change", "lowercase"), [({"lowercase": False}, False), ({"strip_accents": False}, True)])
def test_cased_wordpiece_is_written_for_the_builds_that_read_it(change, lowercase, tmp_path):
    edit(save(tmp_path, "wordpiece") / "tokenizer.json", lambda definition: definition["normalizer"].update(change))
    layout = layout_of(tmp_path)
    found = [layout.metadata[f"tokenizer.ggml.normalizer.{key}"].value for key in ("lowercase", "strip_accents")]
    assert found == [lowercase, False] and "Build 9222 and Ollama 0.24 do not" in " ".join(layout.caveats)


def test_ignore_merges_may_differ_where_it_changes_nothing(tmp_path):
    edit(save(tmp_path, "qwen2") / "tokenizer.json", lambda d: d["model"].update(ignore_merges=True))
    expected = AutoTokenizer.from_pretrained(tmp_path)(PLAIN).input_ids
    assert llama_cpp_tools.tokens(gguf_models.float_gguf(tmp_path), PLAIN) == expected


def test_a_model_with_no_tokenizer_is_refused(tmp_path):
    gguf_models.build("llama").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="holds its tokenizer"):
        layout_of(tmp_path)


@pytest.mark.parametrize("text", ["the Quayside boat", "a QUAYSIDE, so", "the tide-table", "hello ferry.", "Größe"])
def test_words_added_to_a_wordpiece_vocabulary(text, tmp_path):
    words = AutoTokenizer.from_pretrained(save(tmp_path, "wordpiece"))
    words.add_tokens(["Quayside", "tide-table", "ferry", "hello", "Größe"])  # some are in the vocabulary already
    words.save_pretrained(tmp_path)
    assert llama_cpp_tools.tokens(gguf_models.float_gguf(tmp_path), text) == words(text).input_ids
    assert "Quayside" in " ".join(layout_of(tmp_path).caveats)


def test_the_tokenizer_s_class_overrules_its_file(tmp_path):
    """transformers builds a family's tokenizer from tokenizer_config.json, and takes only the tokens from the file."""
    edit(save(tmp_path, "smollm") / "tokenizer_config.json", lambda c: c.update(tokenizer_class="GPT2Tokenizer"))
    expected = AutoTokenizer.from_pretrained(tmp_path)(PLAIN).input_ids
    assert llama_cpp_tools.tokens(gguf_models.float_gguf(tmp_path), PLAIN) == expected
