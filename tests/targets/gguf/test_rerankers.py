"""A reranker's file gives CrossEncoder's scores through llama-server's /v1/rerank, started as the card says."""

import re
import shlex

import gguf_models
import llama_cpp_tools
import pytest
import torch
from gguf_models import CODE, PROSE
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

import hfquant
from hfquant.targets.gguf.runtime.server import serving

pytestmark = pytest.mark.usefixtures("no_gradients")

QUERIES = ("hello", PROSE)
DOCUMENTS = ["the ferry", "a", PROSE, CODE, "hello there user", PROSE[::-1]]
JUDGE = (
    "<|im_start|>user\nQuery: {{ messages[0].content }}\nDocument: {{ messages[1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n"
)


def as_the_card_says(result):
    llama_cpp_tools.program("llama-server")
    usage = (result.folder / "README.md").read_text()
    name, *options = shlex.split(re.search(r"(?m)^llama-server -m (.*)", usage)[1], comments=True)
    return serving(result.folder / name, options)


def converted(folder, **options):
    return hfquant.convert(folder, "F16", folder.with_name("out"), to="gguf", benchmark=False, **options)


def assert_same_scores(source, result, activation):
    client = CrossEncoder(str(source), device="cpu", activation_fn=activation)
    with as_the_card_says(result) as server:
        found = torch.cat([server.scores(query, DOCUMENTS) for query in QUERIES])
    expected = client.predict([(query, document) for query in QUERIES for document in DOCUMENTS], batch_size=1)
    # F16's rounding gives 0.003 of a state's size, and the head reads a state of size 1 with weights of norm 1.
    assert torch.tensor(expected).std() > 0.02 and found.tolist() == pytest.approx(expected.tolist(), abs=0.01)


def test_bert_keeps_its_pooler_and_its_token_types(tmp_path):
    """The file gives up the three directions in which the embeddings vary least. Here they do not vary in three."""
    model = gguf_models.save(source := tmp_path / "source", "bert", kind="BertForSequenceClassification", num_labels=1)
    spare = torch.linalg.qr(torch.cat([torch.ones(64, 1), torch.randn(64, 3)], 1)).Q[:, 1:]
    for table in (module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)):
        table -= table @ spare @ spare.T
    model.save_pretrained(source)
    words = gguf_models.tokenizer("wordpiece")
    type(words).from_pretrained(
        source, model_input_names=["input_ids", "token_type_ids", "attention_mask"]
    ).save_pretrained(source)
    result = converted(source, require="correlation>=0.999")
    assert_same_scores(source, result, torch.nn.Identity())
    assert "one more block" in (result.folder / "README.md").read_text() and not (result.folder / "Modelfile").exists()
    assert "with a correlation of" in (result.folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("xlm-roberta", "XLMRobertaForSequenceClassification", {}),
        ("modernbert", "ModernBertForSequenceClassification", {"classifier_pooling": "mean", "style": "wordpiece"}),
    ],
)
def test_an_encoder_keeps_its_head(family, kind, options, tmp_path):
    gguf_models.save(source := tmp_path / "source", family, kind=kind, num_labels=1, **options)
    assert_same_scores(source, converted(source), torch.nn.Identity())


@pytest.mark.parametrize("kind", ["Qwen3ForCausalLM", "Qwen3ForSequenceClassification"])
def test_a_language_model_gives_the_probability_of_yes(kind, tmp_path):
    words = gguf_models.tokenizer("qwen2")
    gguf_models.save(plain := tmp_path / "plain", "qwen3", kind=kind, num_labels=1, pad_token_id=words.eos_token_id)
    type(words).from_pretrained(plain, pad_token=words.eos_token, chat_template=JUDGE).save_pretrained(plain)
    task = "text-generation" if "Causal" in kind else "sequence-classification"
    modules = [Transformer(str(plain), transformer_task=task), *([LogitScore(7, 9)] if "Causal" in kind else [])]
    CrossEncoder(modules=modules, device="cpu").save(str(source := tmp_path / "source"))
    assert_same_scores(source, converted(source, require="correlation>=0.999"), torch.nn.Sigmoid())


def test_a_model_that_scores_one_text_is_refused(tmp_path):
    options = {"num_labels": 1, "problem_type": "regression"}
    gguf_models.save(source := tmp_path / "source", "bert", kind="BertForSequenceClassification", **options)
    with pytest.raises(hfquant.InputError, match="scoring one text"):
        converted(source)


@pytest.mark.parametrize(("family", "kind", "pooling"), [("bert", None, "mean"), ("qwen3", "Qwen3Model", "lasttoken")])
def test_an_embedder_s_command_takes_a_text_as_long_as_the_model_does(family, kind, pooling, tmp_path):
    gguf_models.save(source := tmp_path / "source", family, kind=kind, pooling=pooling, max_position_embeddings=768)
    client = SentenceTransformer(str(source), device="cpu")
    [ids] = client.preprocess([text := PROSE * 60])["input_ids"].tolist()
    with as_the_card_says(converted(source)) as server:
        [vector] = server.embeddings([ids])
    assert len(ids) == 768 and torch.cosine_similarity(vector, client.encode(text, convert_to_tensor=True), 0) > 0.9999
