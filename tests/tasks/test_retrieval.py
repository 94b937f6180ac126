"""Embedders' and rerankers' ranking metrics, against trec_eval and sentence-transformers."""

import json
import random
import re

import pytest
import pytrec_eval
import tiny
import torch
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

import hfquant
from hfquant.codec import PRECISIONS, fit_ranges
from hfquant.data import Reader, built_in_text
from hfquant.data.retrieval.relevance import Collection
from hfquant.data.samples import Sample, Samples
from hfquant.tasks import task_for
from hfquant.tasks.metrics import ranking
from hfquant.tasks.retrieval import candidates

GENERATOR = random.Random(0)
WORDS = sorted(word for word in tiny.tokenizer().get_vocab() if word.isalpha())
CORPUS = {f"d{i}": " ".join(GENERATOR.sample(WORDS, GENERATOR.randint(5, 12))) for i in range(60)}
QUERIES = {f"q{i}": " ".join(CORPUS[f"d{i}"].split()[:3]) for i in range(12)}
QRELS = {
    f"q{i}": {f"d{j}": GENERATOR.randint(0, 3) for j in GENERATOR.sample(range(60), 14)} | {f"d{i}": 2}
    for i in range(12)
}
ROWS = [{"query": QUERIES[q], "passage": CORPUS[d], "score": grade} for q in QRELS for d, grade in QRELS[q].items()]
PROMPTS = {"query": "the first one , ", "document": "and then ", "other": "water "}


@pytest.fixture(scope="module")
def beir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beir")
    for name, texts in (("corpus", CORPUS), ("queries", QUERIES)):
        lines = (json.dumps({"_id": key, "text": text}) for key, text in texts.items())
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    (folder / "qrels").mkdir()
    lines = (f"{query}\t{document}\t{grade}\n" for query in QRELS for document, grade in QRELS[query].items())
    (folder / "qrels" / "test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    return folder


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def trec_eval(run):
    """Its reciprocal rank has no cut-off, so one past rank 10 counts as 0."""
    rows = pytrec_eval.RelevanceEvaluator(QRELS, {"ndcg_cut.10", "recip_rank", "recall.10"}).evaluate(run).values()
    rows = [(row["ndcg_cut_10"], row["recip_rank"] * (row["recip_rank"] > 0.095), row["recall_10"]) for row in rows]
    return dict(zip(ranking.METRICS, torch.tensor(rows, dtype=torch.float64).mean(0).tolist(), strict=True))


def run_of(similarities):
    rows = zip(QUERIES, similarities.tolist(), strict=True)
    return {query: dict(zip(CORPUS, row, strict=True)) for query, row in rows}


def values(scores):
    return {name: score.value for name, score in scores.items()}


def opened(kind, folder, data):
    model = tiny.build(kind)
    task = task_for(model, folder)
    return model, task, task.read(Reader("text"), data, ("test",))


def sentence_repo(source, folder, pooling="mean", include_prompt=True, **options):
    steps = [modules.Transformer(str(source("bert"))), modules.Pooling(64, pooling, include_prompt=include_prompt)]
    SentenceTransformer(modules=steps, device="cpu", **options).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def printed_by_snippet(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    capsys.readouterr()
    exec(re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], {})
    return capsys.readouterr().out


@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_graded_and_tied_rankings_score_as_in_trec_eval(source, beir, levels):
    collection = Collection.of(opened("bert", source("bert"), beir)[2])
    table = torch.randint(levels, (12, 60), generator=torch.Generator().manual_seed(0)).double()
    columns = [list(CORPUS.values()).index(text) for text in collection.documents]
    rows = [table[list(QUERIES.values()).index(query.text), columns] for query in collection.queries]
    scores = ranking.scores(collection, rows)
    assert values(scores) == pytest.approx(trec_eval(run_of(table))) and scores["ndcg"].rows.shape == (12, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"prompts": PROMPTS},
        {"prompts": PROMPTS, "include_prompt": False, "similarity_fn_name": "dot"},
        {"prompts": PROMPTS, "include_prompt": False, "pooling": "cls", "similarity_fn_name": "manhattan"},
        {"prompts": {"passage": "and then ", "other": "water "}, "default_prompt_name": "other"},
        {"similarity_fn_name": "euclidean"},
    ],
)
def test_an_embedder_ranks_as_sentence_transformers_does(source, beir, tmp_path, options):
    reference = sentence_repo(source, tmp_path, **options)
    model, task, samples = opened("bert", tmp_path, beir)
    queries = reference.encode_query(list(QUERIES.values()), convert_to_tensor=True)
    documents = reference.encode_document(list(CORPUS.values()), convert_to_tensor=True)
    torch.testing.assert_close(task.embed(model, list(map(task.search.query, QUERIES.values()))), queries)
    torch.testing.assert_close(task.embed(model, list(map(task.search.document, CORPUS.values()))), documents)
    [batch] = task.encode(Samples("one", [Sample(CORPUS["d0"])]))
    torch.testing.assert_close(task.outputs(model, batch).vectors, torch.tensor(reference.encode([CORPUS["d0"]])))

    found = values(task.scores(model, samples))
    assert found == pytest.approx(trec_eval(run_of(reference.similarity(queries, documents))))
    relevant = {query: {name for name, grade in grades.items() if grade} for query, grades in QRELS.items()}
    evaluated = InformationRetrievalEvaluator(QUERIES, CORPUS, relevant, write_csv=False)(reference)
    for name in ("mrr", "recall"):  # its nDCG knows no grades
        assert found[name] == pytest.approx(evaluated[f"{reference.similarity_fn_name}_{name}@10"])


def test_each_precision_is_scored_from_one_embedding_of_each_text(source):
    model, task, samples = opened("bert", source("bert"), ROWS)
    queries, documents = (task.embed(model, list(map(Sample, texts.values()))) for texts in (QUERIES, CORPUS))
    codec, embedded = hfquant.EmbeddingCodec(fit_ranges(documents, 100)), []
    found = values(task.scores_of(lambda some: embedded.extend(some) or task.embed(model, some), samples, codec))
    assert len(embedded) == len({text for row in ROWS for text in (row["query"], row["passage"])})
    firsts, seconds = (task.embed(model, [Sample(row[side]) for row in ROWS]) for side in ("query", "passage"))
    expected = spearmanr(torch.cosine_similarity(firsts, seconds), [row["score"] for row in ROWS]).statistic
    assert found["spearman"] == pytest.approx(100 * expected, abs=0.01)
    judged = {name for grades in QRELS.values() for name in grades}
    for precision in PRECISIONS:
        stored = codec.decode(codec.encode(documents, precision), precision)
        run = run_of(queries @ torch.nn.functional.normalize(stored).T)
        expected = trec_eval({query: {name: row[name] for name in judged} for query, row in run.items()})
        assert {name: found[f"{precision}_{name}"] for name in expected} == pytest.approx(expected)
    assert found["binary_ndcg"] != found["ndcg"]


def test_a_query_does_not_find_its_own_copy_in_the_corpus():
    corpus = {"1": "Title the query", "2": "the answer", "3": "another"}
    collection = Collection.of(Samples("", [Sample("the query", "the answer", 1, ids=("1", "2"))], corpus=corpus))
    assert ranking.scores(collection, [torch.tensor([0.0, 1, 2])])["mrr"].value == 1


@pytest.mark.parametrize("form", ["rows", "folder"])
def test_a_reranker_ranks_as_a_cross_encoder_does(source, beir, form):
    model, task, samples = opened("reranker", source("reranker"), ROWS if form == "rows" else beir)
    collection, _ = candidates.with_candidates(samples)
    ids, reference = {text: name for name, text in (CORPUS | QUERIES).items()}, CrossEncoder(str(source("reranker")))
    run = {}
    for query in collection.queries:
        texts = [collection.documents[i] for i in query.candidates]
        scores = reference.predict([(query.text, text) for text in texts], activation_fn=torch.nn.Identity())
        run[ids[query.text]] = dict(zip(map(ids.get, texts), scores.tolist(), strict=True))
    for query, grades in QRELS.items():
        sharing = {name for name, text in CORPUS.items() if set(text.split()) & set(QUERIES[query].split())}
        assert run[query].keys() == grades.keys() if form == "rows" else run[query].keys() >= grades.keys() | sharing
    found = values(task.scores(model, samples))
    assert tuple(found) == task.measurable(samples) == ("spearman",) * (form == "rows") + ranking.METRICS
    assert {name: found[name] for name in ranking.METRICS} == pytest.approx(trec_eval(run))


def test_a_reranker_gets_negatives_for_positives_within_its_budget(source, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_PAIRS", 100)
    rows = [{"query": text[:20], "passage": text} for text in CORPUS.values()]
    model, task, samples = opened("reranker", source("reranker"), rows)
    assert "BM25" in samples.notes[0] and "100 pairs, which is 5 of the queries" in samples.notes[1]
    score = task.scores(model, samples)["ndcg"]
    assert len(score.rows) == 5 and score.value < 1


@pytest.mark.parametrize(
    ("labels", "names", "reason"),
    [
        ([1, 0, 0], ("spearman", "ndcg", "mrr"), "more than 10 passages"),
        ([3, 2, 1], ("spearman", "ndcg"), "irrelevant passages too"),
        ([0.9, 0.2, 0], ("spearman", "ndcg"), "whole grades"),
        ([1, 1, 1], (), "equally relevant"),
        ([0, 0, 0], (), "No query has a relevant"),
        ([1, 0, "perhaps"], (), "'perhaps' is not a number"),
    ],
)
def test_a_metric_that_every_ranking_would_pass_is_not_given(source, labels, names, reason):
    rows = [row | {"score": label} for row, label in zip(ROWS, labels, strict=False)]
    _, task, samples = opened("reranker", source("reranker"), rows)
    assert task.measurable(samples) == names and reason in task.why_unmeasurable(samples)


def test_a_gate_on_ndcg_and_the_snippet_of_an_embedder_with_prompts(
    source, beir, copy_of, tmp_path, monkeypatch, capsys
):
    sentence_repo(source, tmp_path / "source", prompts=PROMPTS)
    model, own = SentenceTransformer(str(tmp_path / "source"), device="cpu"), copy_of(beir)
    found = model.similarity(model.encode_query([*QUERIES.values()]), model.encode_document([*CORPUS.values()]))
    # The source's first three results are relevant, and so is its last, which keeps its nDCG below 0.84.
    judged = found.argsort(1, descending=True)[:, [0, 1, 2, -1]].tolist()
    lines = (f"q{query}\td{document}\t1\n" for query, documents in enumerate(judged) for document in documents)
    (own / "qrels" / "test.tsv").write_text("".join(lines))
    options = {"calibration": own, "eval_data": own}
    result = hfquant.convert(tmp_path / "source", output=tmp_path / "out", require="ndcg_drop<=5%", **options)
    assert result.figures["ndcg_drop"] == pytest.approx(result.figures["float_ndcg"] - result.figures["ndcg"])
    card = (result.folder / "README.md").read_text()
    assert "encode_query" in card and "encode_document" in card and not any(text in card for text in CORPUS.values())
    assert printed_by_snippet(result.folder, monkeypatch, capsys).startswith("tensor([[")
    with pytest.raises(hfquant.RequirementError, match="ndcg"):
        hfquant.convert(tmp_path / "source", output=tmp_path / "missed", require="ndcg>=95%", **options)


@pytest.mark.parametrize("pad_token_id", [0, None])
def test_a_rerankers_card_shows_queries_and_passages(tmp_path, monkeypatch, capsys, pad_token_id):
    model = tiny.build("reranker")
    model.config.pad_token_id = pad_token_id
    folder = hfquant.convert(tiny.save(model, tmp_path / "source"), output=tmp_path / "out").folder
    card = (folder / "README.md").read_text()
    assert "96 pairs" in card and "When does the last ferry leave? / Bicycles" in card
    scores = [float(line.split()[0]) for line in printed_by_snippet(folder, monkeypatch, capsys).splitlines()]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True)


def test_a_regression_model_is_still_given_single_texts(source):
    model = tiny.build("reranker")
    model.config.problem_type = "regression"
    task = task_for(model, source("reranker"))
    assert not any(s.second for batch in task.batches(built_in_text("probe"), model) for s in batch.samples)
    assert "query" not in "".join(task.usage()[1])
    samples = task.read(Reader("text"), [{"text": text, "score": len(text)} for text in CORPUS.values()], ("test",))
    assert tuple(task.scores(model, samples)) == task.measurable(samples) == ("spearman",)
