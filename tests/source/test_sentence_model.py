"""Every target gives the vectors that sentence-transformers gives, and is measured against them, or is refused."""

import json

import gguf_models
import llama_cpp_tools
import pytest
import tiny
import torch
from gguf import GGUFReader
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

import hfquant
from hfquant.data.samples import Sample, Samples
from hfquant.hub.model_files import locate
from hfquant.report.results import Report
from hfquant.targets.gguf.runtime.server import serving
from hfquant.targets.onnx.plan import exported_part
from hfquant.targets.onnx.processor_files import token_limit, write_tokenizer
from hfquant.tasks import task_for
from hfquant.workbench.source_model import SourceModel

TEXTS = ["the first one", "and a second , which is longer than the first ."]
HEADS = {
    "residual": lambda: [modules.Pooling(64, ("cls", "max")), modules.Dense(128, 32, use_residual=True)],
    "same-width residual": lambda: [modules.Pooling(64), modules.Dropout(), modules.Dense(64, 64, use_residual=True)],
    "convolution": lambda: [modules.CNN(64, 8, [1]), modules.Pooling(8)],
    "on tokens": lambda: [
        modules.Dense(64, 16, activation_function=torch.nn.GELU(), module_input_name="token_embeddings"),
        modules.Normalize(module_input_name="token_embeddings"),
        modules.Pooling(16, "weightedmean"),
        modules.LayerNorm(16),
    ],
}


def save(source, folder, head, **options):
    model = SentenceTransformer(modules=[modules.Transformer(str(source("bert"))), *head], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize("truncate_dim", [None, 8])
@pytest.mark.parametrize("head", HEADS)
@torch.no_grad()
def test_vectors_equal_those_of_sentence_transformers(source, tmp_path, head, truncate_dim):
    folder, model = save(source, tmp_path, HEADS[head](), truncate_dim=truncate_dim), tiny.build("bert")
    found = task_for(model, folder).embed(model, [Sample(text) for text in TEXTS])
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_a_model_loaded_by_its_id_is_pooled_as_its_repo_says(source, tmp_path, hub):
    folder, model = save(source, tmp_path / "repo", HEADS["residual"](), truncate_dim=8), tiny.build("bert")
    files = tiny.contents(folder)
    hub.add("me/embedder", files)
    found = task_for(model, "me/embedder").embed(model, [Sample(text) for text in TEXTS])
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)

    hub.add("me/broken", {name: data for name, data in files.items() if "Pooling" not in name})
    with pytest.raises(hfquant.InputError, match="cannot load this model's modules"):
        task_for(model, "me/broken")


@pytest.mark.parametrize("step", ["Pooling module of my_package", "vector for each token"])
def test_a_step_that_is_not_reproduced_is_named_on_the_card(source, tmp_path, step):
    head = [modules.Pooling(64) if "Pooling" in step else modules.Dense(64, 16, module_input_name="token_embeddings")]
    folder = save(source, tmp_path / "source", head)
    if "my_package" in step:
        listed = json.loads((folder / "modules.json").read_text())
        listed[1]["type"] = "my_package.Pooling"
        (folder / "modules.json").write_text(json.dumps(listed))
    result = hfquant.convert(folder, output=tmp_path / "out")
    card = (result.folder / "README.md").read_text().replace("&#95;", "_")
    assert f"does not reproduce its {step}" in card and result.figures["cosine"] > 0.99
    with pytest.raises(hfquant.InputError, match="no embedding ranges"):
        hfquant.EmbeddingCodec.from_pretrained(result.folder)
    with pytest.raises(hfquant.InputError, match=f"would lack its {step}"):
        hfquant.convert(folder, output=tmp_path / "graph", to="onnx")


CHAT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
CHAT["message"] = CHAT["text"] | {"format": "flat"}
SETTINGS = {  # of sentence_bert_config.json, and what other runtimes are refused for
    "appended EOS": ({"tokenizer_args": {"add_eos_token": True}}, None),
    "lower case": ({"do_lower_case": True}, "Lowercase"),
    "short": ({"max_seq_length": 16}, None),
    "short by its call": ({"processing_kwargs": {"text": {"max_length": 16}}}, None),
    "never cut": ({"processing_kwargs": {"text": {"truncation": False}}}, "processing_kwargs"),
    "chat": ({"modality_config": CHAT, "module_output_name": "token_embeddings"}, "chat template"),
    "other activation": ({"config_args": {"hidden_act": "gelu"}}, "hidden_act"),
    "ignored option": ({"config_args": {"is_causal": False}}, None),
}


def decoder_repo(folder, settings):
    model = gguf_models.save(folder, "qwen3", kind="Qwen3Model", pooling="mean")
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    return model


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "never cut"])
@torch.no_grad()
def test_the_reference_is_the_client_s_own_vector(tmp_path, name):
    decoder_repo(tmp_path, SETTINGS[name][0])
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "Find: "}}))
    source, client = SourceModel(locate(tmp_path)), SentenceTransformer(str(tmp_path), device="cpu")
    task, model, texts = source.task, source.load(tmp_path), [gguf_models.PROSE, "Hello There"]
    found = task.embed(model, [*map(task.search.query, texts), *map(task.search.document, texts)])
    expected = torch.cat(
        [client.encode_query(texts, convert_to_tensor=True), client.encode(texts, convert_to_tensor=True)]
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    [long] = task.probe_batches(Samples("any", []))
    assert len(client.tokenizer(long.samples[0].value).input_ids) > long.arguments["input_ids"].shape[1]
    expected = client.encode([long.samples[0].value], convert_to_tensor=True)
    torch.testing.assert_close(task.outputs(model, long).vectors, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_gguf_file_gives_the_client_s_vector_or_is_refused(tmp_path, name):
    settings, cause = SETTINGS[name]
    decoder_repo(tmp_path / "source", settings)
    if cause:
        with pytest.raises(hfquant.InputError, match=cause):
            hfquant.convert(tmp_path / "source", "F16", tmp_path / "out", to="gguf")
        return
    result = hfquant.convert(
        tmp_path / "source", "F16", tmp_path / "out", to="gguf", benchmark=False, require="cosine>=0.9999"
    )
    path, client = next(result.folder.glob("*.gguf")), SentenceTransformer(str(tmp_path / "source"), device="cpu")
    with serving(path, ["--embeddings"]) as server:
        [vector] = server.embeddings(["Hello there"])
    assert tiny.error(vector, client.encode("Hello there", convert_to_tensor=True, normalize_embeddings=True)) < 0.01
    limit = client.preprocess([gguf_models.PROSE * 40])["input_ids"].shape[1]
    assert (
        GGUFReader(path).fields["qwen3.context_length"].contents() == limit and result.figures["long_cosine"] > 0.9999
    )
    assert f"It reads up to {limit} tokens" in (result.folder / "README.md").read_text()


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("from_base", [False, True])
def test_a_position_table_is_cut_to_the_source_s_limit(tmp_path, family, from_base):
    gguf_models.save(source := tmp_path / "source", family)
    base = gguf_models.float_gguf(source).rename(tmp_path / "base.gguf")  # it pools by the mean, and reads 512 tokens
    gguf_models.add_sentence_modules(source, {"Pooling": {"pooling_mode": "cls"}})
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 24}')
    (source / "config_sentence_transformers.json").write_text('{"prompts": {"query": "Find: "}}')
    options = {"to": "gguf", "benchmark": False, "require": "cosine>=0.9999", "gguf_base": base if from_base else None}
    result = hfquant.convert(source, "F16", tmp_path / "out", **options)
    assert result.figures["long_cosine"] > 0.9999
    assert 'Put "Find: " before' in " ".join(Report.read(result.folder).caveats)
    _, vector = llama_cpp_tools.embedding(next(result.folder.glob("*.gguf")), "hello there")
    assert tiny.error(vector, SentenceTransformer(str(source)).encode("hello there", convert_to_tensor=True)) < 0.01


@pytest.mark.parametrize("name", SETTINGS)
def test_an_onnx_repo_s_tokenizer_gives_the_client_s_tokens_or_is_refused(tmp_path, name):
    decoder_repo(folder := tmp_path / "source", SETTINGS[name][0])
    tiny.edit_json(folder / "tokenizer_config.json", lambda c: c.update(tokenizer_class="Qwen2Tokenizer", max_length=8))
    source = SourceModel(locate(folder))
    if name in ("never cut", "chat"):
        with pytest.raises(hfquant.InputError, match=SETTINGS[name][1]):
            exported_part(source)
        return
    (out := tmp_path / "out").mkdir()
    write_tokenizer(out, source.task.inputs, token_limit(source.skeleton, source.task.inputs))
    client, saved = SentenceTransformer(str(folder), device="cpu"), AutoTokenizer.from_pretrained(out)
    for text in ("Hello There", gguf_models.PROSE * 40):
        assert saved(text, truncation=True).input_ids == client.preprocess([text])["input_ids"][0].tolist()
    assert "max_length" not in json.loads((out / "tokenizer_config.json").read_text())  # fastembed would cut there


@pytest.mark.parametrize("to", ["gguf", "onnx"])
@pytest.mark.parametrize("cause", ["default_prompt_name", "include_prompt"])
def test_a_prompt_that_another_runtime_would_mishandle_is_refused(tmp_path, to, cause):
    gguf_models.save(source := tmp_path / "source", "bert")
    gguf_models.add_sentence_modules(source, {"Pooling": {"include_prompt": cause != "include_prompt"}})
    settings = {"prompts": {"query": "Find: "}, cause: "query"}
    (source / "config_sentence_transformers.json").write_text(json.dumps(settings))
    with pytest.raises(hfquant.InputError, match=cause):
        hfquant.convert(source, output=tmp_path / "out", to=to)


@pytest.mark.parametrize("kind", ["pooled", "yes or no"])
@torch.no_grad()
def test_a_cross_encoder_is_measured_on_its_own_scores(tmp_path, kind):
    gguf_models.save(base := tmp_path / "base", "bert" if kind == "pooled" else "qwen3")
    if kind == "pooled":
        score = modules.Dense(64, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
        steps = [modules.Transformer(str(base)), modules.Pooling(64, "cls"), score]
    else:
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        (base / "chat_template.jinja").write_text(template)
        tiny.edit_json(base / "tokenizer_config.json", lambda config: config.update(pad_token="<|endoftext|>"))
        steps = [modules.Transformer(str(base), transformer_task="text-generation"), LogitScore(10, 11)]
    CrossEncoder(modules=steps, device="cpu").save(str(folder := tmp_path / "source"), create_model_card=False)
    source, pairs = SourceModel(locate(folder)), [("hello", text) for text in TEXTS]
    found = source.task.outputs(source.load(folder), source.task.batch([Sample(*pair) for pair in pairs])).scores
    expected = CrossEncoder(str(folder), device="cpu").predict(pairs, activation_fn=torch.nn.Identity())
    torch.testing.assert_close(found, torch.tensor(expected), atol=1e-4, rtol=1e-4)

    # A random model's scores hardly vary, so the recipe's default bound, which is for trained ones, does not apply.
    result = hfquant.convert(folder, output=tmp_path / "out", require="correlation>0.95")
    assert result.figures["correlation"] > 0.95 and "CrossEncoder(model_id" in Report.read(result.folder).usage
    for to in ("gguf", "onnx") if kind == "pooled" else ("onnx",):  # test_rerankers.py has the other kind in GGUF
        with pytest.raises(hfquant.InputError, match=r"reranker|modules after the transformer"):
            hfquant.convert(folder, output=tmp_path / to, to=to)
