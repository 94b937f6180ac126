"""Taggers, question answering, translators and classifiers of pairs: their metrics, their gates and their cards."""

import json
import os
import re
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import sacrebleu
import tiny
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

import hfquant
from hfquant.data import Reader, built_in_text
from hfquant.data.samples import Sample
from hfquant.errors import InputError, RequirementError
from hfquant.report.chance import unfit_metrics
from hfquant.report.intervals import paired_metrics
from hfquant.report.results import Report
from hfquant.tasks import task_for
from hfquant.tasks.labelling.answering import CONTEXT

pytestmark = pytest.mark.usefixtures("no_gradients")

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
WORDS = [word for word in sorted(tiny.tokenizer().get_vocab()) if word.isalpha() and len(word) > 3]
PREFIXES = {"summarization": {"prefix": "summarize: "}, "translation_en_to_de": {"prefix": "to German: "}}
NLI = dict(enumerate(["contradiction", "neutral", "entailment"]))
SHARP = {**tiny.TEXT, "initializer_range": 0.2}
MODELS = {
    "tagger": lambda: tf.BertForTokenClassification(tf.BertConfig(**SHARP, id2label=dict(enumerate(TAGS)))),
    "answers": lambda: tf.BertForQuestionAnswering(tf.BertConfig(**SHARP)),
    "inference": lambda: tf.BertForSequenceClassification(tf.BertConfig(**SHARP, id2label=NLI)),
    "reranker": tiny.MODELS["reranker"],
    "t5": tiny.MODELS["t5"],
}


def build(kind):
    torch.manual_seed(0)
    model = MODELS[kind]().eval()
    if kind == "t5":
        model.config.task_specific_params = PREFIXES
        model.lm_head.weight.data[0] = 0  # or it writes nothing but padding
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda kind: tiny.save(build(kind), tmp_path_factory.mktemp(kind)))


class ByToken(torch.nn.Module):
    """Gives each token the logits of its id's row, so that the right output is known."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, input_ids, **others):
        assert input_ids.shape[1] <= 64
        logits = self.table[input_ids]
        return SimpleNamespace(logits=logits, start_logits=logits[..., 0], end_logits=logits[..., 1])


def snippet_output(result, monkeypatch, capsys):
    monkeypatch.chdir(result.folder)
    capsys.readouterr()
    code = re.search("```python\n(.*?)```", (result.folder / "README.md").read_text(), re.DOTALL)[1]
    exec(code, {})
    return code, capsys.readouterr().out.strip()


def test_words_take_their_first_subword_with_its_space_however_long_the_sentence(tmp_path):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    texts = [sample.value for sample in built_in_text("calibration").items]
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=300, special_tokens=["<pad>", "<s>", "</s>"]))
    core.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", model_max_length=64).save_pretrained(tmp_path)
    task, model = task_for(build("tagger"), tmp_path), ByToken(torch.randn(300, len(TAGS)))
    sentences = [WORDS[:length] for length in (1, *range(14, 60, 3), len(WORDS))]
    firsts = {word: core.encode(f" {word}").ids[1] for word in WORDS}
    expected = [[TAGS[model.table[firsts[word]].argmax()] for word in words] for words in sentences]
    assert task.tag_words(model, sentences) == expected


def test_tags_numbered_in_another_order_give_no_figure(folder):
    task, model = task_for(build("tagger"), folder("tagger")), ByToken(torch.randn(300, len(TAGS)))
    [tags] = task.tag_words(model, [WORDS])

    def f1(order, tagger=model):
        samples = task.read(Reader("text"), [{"tokens": WORDS, "ner_tags": list(map(order.index, tags))}])
        scores = task.scores(tagger, samples)
        return paired_metrics(scores, scores).get("f1"), unfit_metrics(scores, task.config).get("f1_drop", "")

    assert f1(TAGS) == ((1, 1), "")
    figures, reason = f1(TAGS, ByToken(torch.eye(5)[[1] * 300]))
    assert figures[0] < 0.5 and "at chance" in reason
    figures, reason = f1(["O", "B-LOC", "I-LOC", "B-PER", "I-PER"])
    assert figures is None and "another order" in reason


def test_parts_of_speech_are_measured_word_by_word(folder):
    model = build("tagger")
    model.config.id2label = dict(enumerate(["NOUN", "VERB", "ADJ", "ADV", "X"]))
    task = task_for(model, folder("tagger"))
    samples = task.read(Reader("text"), [{"tokens": WORDS[:4], "upos": ["NOUN", "VERB", "NOUN", "NOUN"]}])
    assert task.scores(ByToken(torch.eye(5)[[0] * 300]), samples)["accuracy"].value == 0.75


def test_an_answer_is_found_anywhere_in_a_long_context_and_never_in_the_question(folder):
    task, ids = task_for(build("answers"), folder("answers")), tiny.tokenizer().get_vocab()
    start, end, decoy, filler = WORDS[:4]
    model = ByToken(torch.zeros(300, 2))
    model.table[[ids[start], ids[end], ids[decoy], ids["[CLS]"]]] = torch.tensor([[2.0, 0], [0, 2], [9, 9], [1.5, 1.5]])
    answer = f"{start.title()} {filler}  {end}"
    asked = [Sample(f"{decoy} " * 90, f"{filler} " * i + answer + f" {filler}" * (150 - i)) for i in range(151)]
    assert task.answer(model, asked) == task.answer(model, asked, may_abstain=True) == [answer] * len(asked)
    hopeless = [Sample(decoy, f"{filler} " * 100)]
    assert task.answer(model, hopeless) == [filler] and task.answer(model, hopeless, may_abstain=True) == [""]


def own_labels(kind, location):
    """Data that the float model gets wholly right, in words that no built-in example has."""
    task, model, texts = task_for(build(kind), location), build(kind), [WORDS[i : i + 12] for i in range(0, 96, 4)]
    if kind == "tagger":
        return [{"tokens": w, "ner_tags": t} for w, t in zip(texts, task.tag_words(model, texts), strict=True)]
    asked = [Sample(words[0], " ".join(words[1:])) for words in texts]
    pairs = zip(asked, task.answer(model, asked), strict=True)
    return [{"question": sample.value, "context": sample.second, "answer": text} for sample, text in pairs]


@pytest.mark.parametrize("to", [None, "onnx"])
@pytest.mark.parametrize("kind", ["tagger", "answers"])
def test_f1_is_measured_and_the_card_shows_real_use(folder, kind, to, tmp_path, monkeypatch, capsys):
    rows = own_labels(kind, folder(kind))
    options = {"calibration": rows[:4], "eval_data": rows[4:], "to": to}
    result = hfquant.convert(folder(kind), "int8-static", tmp_path / "out", **options)
    assert result.figures["float_f1"] == 1 and result.figures["f1"] > 0.6
    examples, (_, printed) = (
        Report.read(result.folder).measurements.examples,
        snippet_output(result, monkeypatch, capsys),
    )
    if kind == "tagger":
        assert re.search("PER|LOC", printed) and re.search(r"\w \((PER|LOC)\)", examples[0][1])
    else:
        assert printed and printed in CONTEXT and all(was in given.split(" / ")[1] for given, was, _ in examples)
    assert " ".join(WORDS[20:23]) not in (result.folder / "README.md").read_text()


def test_a_gate_fails_on_tags_numbered_in_another_order(folder, tmp_path):
    order, rows = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"], own_labels("tagger", folder("tagger"))
    rows = [{**row, "ner_tags": list(map(order.index, row["ner_tags"]))} for row in rows]
    with pytest.raises(RequirementError, match=r"f1_drop.*another order"):
        hfquant.convert(folder("tagger"), output=tmp_path / "out", eval_data=rows, require=["f1_drop<=1%"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "printed"),
    [("tagger", "entity_group"), ("answers", "answer:"), ("reranker", "Bread"), ("inference", "|".join(NLI.values()))],
)
def test_the_javascript_shows_real_use(folder, kind, printed, tmp_path):
    modules = Path(os.environ.get("HFQUANT_TEST_CLIENTS", tmp_path)).resolve() / "js" / "node_modules"
    if not modules.exists():
        pytest.skip("test_onnx_clients.py has not installed transformers.js under HFQUANT_TEST_CLIENTS")
    repo = hfquant.convert(folder(kind), output=tmp_path / "out", to="onnx", benchmark=False).folder
    (repo / "node_modules").symlink_to(modules)
    (repo / "card.mjs").write_text(re.search("```js\n(.*?)```", (repo / "README.md").read_text(), re.DOTALL)[1])
    done = subprocess.run(["node", "card.mjs"], cwd=repo, capture_output=True, text=True)
    assert re.search(printed, done.stdout), done.stderr


def test_question_answering_is_measured_on_questions_by_default(converted):
    assert (
        Report.read(converted("answers", benchmark=True)).measurements.data == "36 texts from hfquant's probe questions"
    )


@pytest.mark.parametrize("to", [None, "onnx"])
def test_an_inference_model_is_shown_pairs(folder, to, tmp_path, monkeypatch, capsys):
    result = hfquant.convert(folder("inference"), "int8-dynamic", tmp_path / "out", to=to)
    code, printed = snippet_output(result, monkeypatch, capsys)
    assert "A boat sails" in code and re.search("|".join(NLI.values()), printed)
    assert all(" / " in given for given, _, _ in Report.read(result.folder).measurements.examples)


def test_an_onnx_reranker_ranks_passages(folder, tmp_path, monkeypatch, capsys):
    result = hfquant.convert(folder("reranker"), output=tmp_path / "out", benchmark=False, to="onnx")
    scores = [float(line.split()[0]) for line in snippet_output(result, monkeypatch, capsys)[1].splitlines()]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    ("kind", "rows", "gate", "message"),
    [
        ("tagger", [{"tokens": ["Ann"], "ner_tags": ["B-PERSON"]}], "f1_drop<=1%", "'B-PERSON' is none of"),
        ("tagger", [{"tokens": ["Ann"], "ner_tags": ["O"]}], "f1>=80%", "no entity"),
        ("answers", [{"question": "Who?", "context": "Ann"}], "exact_match>=80%", "SQuAD"),
        ("t5", ["It rains."], "chrf>=40%", "sources with their targets"),
        ("t5", [("It rains.", "Es regnet.")], "wer<=5%", "no figure wer"),
    ],
)
def test_a_gate_that_the_data_cannot_decide_is_refused(folder, tmp_path, kind, rows, gate, message):
    with pytest.raises(InputError, match=message):
        hfquant.convert(folder(kind), "int8-dynamic", tmp_path / "out", eval_data=rows, require=[gate])


def test_chrf_is_of_prefixed_sources_and_whole_targets(folder, tmp_path, monkeypatch, capsys):
    model, tokenizer, source, target = build("t5"), tiny.tokenizer(), " ".join(WORDS[:6]), " ".join(WORDS[:100])
    inputs = tokenizer(f"to German: {source}", return_tensors="pt", return_token_type_ids=False)
    output = tokenizer.decode(model.generate(**inputs, max_new_tokens=2 * 102 + 16)[0], skip_special_tokens=True)
    assert len(output.split()) > 100
    rows = [{"translation": {"de": target, "en": source}}]
    result = hfquant.convert(folder("t5"), "int8-dynamic", tmp_path / "out", eval_data=rows)
    assert 0 < 100 * result.figures["float_chrf"] == pytest.approx(sacrebleu.corpus_chrf([output], [[target]]).score)
    assert "prefix 'to German: '" in " ".join(Report.read(result.folder).measurements.notes)
    code, printed = snippet_output(result, monkeypatch, capsys)
    assert '"to German: The ferry' in code and printed


@pytest.mark.parametrize(
    ("row", "fed", "note"),
    [
        ({"text": "It rains.", "summary": "Rain"}, "summarize: It rains.", "is given"),
        ({"text": "summarize: It rains.", "summary": "Rain"}, "summarize: It rains.", None),
        ({"source": "fix grammar: It rain.", "target": "It rains."}, "fix grammar: It rain.", None),
        ({"source": "It rains.", "target": "Es regnet."}, "It rains.", "no task prefix"),
    ],
)
def test_a_prefix_is_added_once_and_only_for_a_known_task(folder, row, fed, note):
    samples = task_for(build("t5"), folder("t5")).read(Reader("text"), [row])
    assert samples.items[0].value == fed and (note in samples.notes[0] if note else not samples.notes)


def test_a_multilingual_translator_is_told_both_languages(tmp_path, monkeypatch, capsys):
    letters = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = tf.NllbTokenizer(vocab={token: i for i, token in enumerate(letters)}, merges=[], model_max_length=64)
    sides = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 64))
    }
    model = tf.M2M100ForConditionalGeneration(tf.M2M100Config(vocab_size=len(tokenizer), d_model=64, **sides)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "source")
    task, rows = task_for(model, tmp_path / "source"), [{"fr": "il pleut", "de": "es regnet"}]
    unnamed = task.read(Reader("text"), [("il pleut", "es regnet")])
    assert not task.measurable(unnamed) and "many languages" in task.why_unmeasurable(unnamed)

    [batch] = task.batches(task.read(Reader("text", "fr"), rows), model)
    first = [batch.arguments["input_ids"][0, 0], batch.arguments["decoder_input_ids"][0, 1]]
    assert tokenizer.convert_ids_to_tokens(first) == ["fra_Latn", "deu_Latn"]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    options = {"eval_data": tmp_path / "rows.json", "column": "fr"}
    result = hfquant.convert(tmp_path / "source", "int8-dynamic", tmp_path / "out", **options)
    code, _ = snippet_output(result, monkeypatch, capsys)
    assert "chrf" in result.figures and all(part in code for part in ('src_lang="fra_Latn"', "deu_Latn", "Le ferry"))
