"""Tagged words, questions with answers, and sources with targets, in the forms that people keep them in."""

import json

import datasets
import pandas as pd
import pytest

from hfquant.data import Reader
from hfquant.data.answers.parallel import ParallelSchema, Target, pairs_as_targets
from hfquant.data.answers.questions import Answers, QuestionSchema
from hfquant.data.answers.tagged import TagSchema
from hfquant.data.samples import Sample
from hfquant.errors import InputError

MODEL_TAGS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
DATA_TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SENTENCES = [
    (("Ann", "O'Lee", "is", "#", '"', "."), ("B-PER", "I-PER", "O", "O", "O", "O")),
    (("#Köln", "won", "!"), ("B-LOC", "O", "O")),
]
RECORDS = [{"tokens": list(words), "ner_tags": list(tags)} for words, tags in SENTENCES]


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def word_lines(form, between="\n"):
    def lines(number, words, tags):
        pairs = enumerate(zip(words, tags, strict=True), 1)
        return "".join(form.format(word=word, tag=tag, i=i, sentence=number) + "\n" for i, (word, tag) in pairs)

    return between.join(lines(number, *sentence) for number, sentence in enumerate(SENTENCES))


def written(folder, name, content):
    (folder / name).write_text(content, encoding="utf-8")
    return folder / name


def read_tags(data, **options):
    return Reader("text", schema=TagSchema(MODEL_TAGS), **options).read(data)


def tagged(samples):
    return [(sample.label.words, sample.label.tags) for sample in samples.items]


TAGGED_FILES = {
    "two.conll": word_lines("{word} {tag}"),
    "eng.testb": "-DOCSTART- -X- -X- O\n\n" + word_lines("{word} NN I-NP {tag}"),
    "middle.txt": word_lines("{word} {tag} I-NP", "\n\n# a comment\n"),
    "numbered.iob2": "# sent_id = 1\n" + word_lines("{i}\t{word}\t{tag}\t-\t-", "\n# text = Köln won\n"),
    "tag_first.bio": word_lines("{tag}\t{word}"),
    "titled.tsv": "Token\tTag\n" + word_lines("{word}\t{tag}", "\t\n"),
    "ids.tsv": "sentence_id\twords\tlabels\n" + word_lines("{sentence}\t{word}\t{tag}", ""),
    "rows.jsonl": json_lines(RECORDS),
    "spaced.jsonl": json_lines({"text": " ".join(words), "labels": " ".join(tags)} for words, tags in SENTENCES),
    "pandas.csv": pd.DataFrame(RECORDS).to_csv(),
    "numpy.csv": datasets.Dataset.from_list(RECORDS).to_pandas().to_csv(),
}


@pytest.mark.parametrize("name", TAGGED_FILES)
def test_tagged_files_read_alike(tmp_path, name):
    samples = read_tags(written(tmp_path, name, TAGGED_FILES[name]))
    assert tagged(samples) == SENTENCES and samples.items[1].value == "#Köln won !" and not samples.notes


def test_tagged_words_from_a_folder_and_from_python(tmp_path):
    written(tmp_path, "test.txt", TAGGED_FILES["two.conll"])
    for data in (tmp_path, RECORDS, iter(RECORDS), pd.DataFrame(RECORDS), datasets.Dataset.from_list(RECORDS)):
        assert tagged(read_tags(data)) == SENTENCES


def test_numbered_tags_take_the_datasets_names_or_say_what_is_assumed(tmp_path):
    rows = [{"tokens": list(words), "ner_tags": list(map(DATA_TAGS.index, tags))} for words, tags in SENTENCES]
    dataset = datasets.Dataset.from_list(rows)
    dataset = dataset.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=DATA_TAGS)))
    dataset.to_parquet(tmp_path / "named.parquet")
    for samples in (read_tags(dataset), read_tags(tmp_path / "named.parquet")):
        assert tagged(samples) == SENTENCES and not samples.notes
    bare = read_tags(written(tmp_path, "bare.jsonl", json_lines(rows)))
    assert bare.items[0].label.tags[0] == "B-LOC" and "assumed to be in the model's order" in bare.notes[0]


def test_other_text_is_not_taken_for_tagged_words(tmp_path):
    files = {
        "plain.txt": "The ferry leaves.\n\nIt rains O\nSo it goes\n",
        "classes.tsv": "the film was good\t1\nthe film was bad\t0\n",
        "topics.csv": "text,label\nthe film was good,very good\nthe film was bad,very bad\n",
    }
    for name, content in files.items():
        path = written(tmp_path, name, content)
        assert read_tags(path) == Reader("text").read(path)
    assert read_tags([{"tokens": ["Ann", "left"]}]).items == [Sample("Ann left")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "Ann B-PER\nleft\nto O\nYork B-LOC\n", "line 2 has 1 column"),
        ("a.jsonl", json_lines([*RECORDS, {"tokens": ["a", "b"], "ner_tags": ["O"]}]), "row 3 has 2 words and 1 tag"),
    ],
)
def test_a_word_with_no_tag_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_tags(written(tmp_path, name, content))


CONTEXT = "It's at noon, in 1987."
ASKED = [Sample("When?", CONTEXT, Answers(("noon", "at noon"))), Sample("Who?", CONTEXT, Answers(()))]
QAS = [
    {"question": "When?", "answers": [{"text": "noon", "answer_start": 8}, {"text": "at noon", "answer_start": 5}]},
    {"question": "Who?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "It"}]},
]
HUB_ROWS = [
    {"question": s.value, "context": CONTEXT, "answers": {"text": [*s.label.texts], "answer_start": [1] * i}}
    for s, i in zip(ASKED, (2, 0), strict=True)
]
QUESTION_FILES = {
    "squad.json": json.dumps({"version": "v2.0", "data": [{"paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}),
    "mrqa.jsonl": json_lines([{"header": {"split": "dev"}}, {"context": CONTEXT, "qas": QAS}]),
    "hub.jsonl": json_lines(HUB_ROWS),
    "objects.jsonl": json_lines({"context": CONTEXT, **each} for each in QAS),
    "lists.jsonl": json_lines({**row, "answers": row["answers"]["text"]} for row in HUB_ROWS),
    "numpy.csv": datasets.Dataset.from_list(HUB_ROWS).to_pandas().to_csv(),
}


def read_questions(data, **options):
    return list(Reader("text", schema=QuestionSchema(), **options).read(data).items)


@pytest.mark.parametrize("name", QUESTION_FILES)
def test_question_files_read_alike(tmp_path, name):
    assert read_questions(written(tmp_path, name, QUESTION_FILES[name])) == ASKED


def test_plain_answers_named_columns_and_a_lone_record(tmp_path):
    path = written(tmp_path, "own.csv", "gold,ask,body\n1987,Which year?,In 1987.\n,Why?,In 1987.\n")
    expected = [Sample("Which year?", "In 1987.", Answers(("1987",))), Sample("Why?", "In 1987.")]
    assert read_questions(path, column="ask,body", label_column="gold") == expected
    assert read_questions(written(tmp_path, "one.json", json.dumps({"context": CONTEXT, **QAS[0]}))) == ASKED[:1]
    assert read_questions(datasets.Dataset.from_list(HUB_ROWS)) == ASKED
    with pytest.raises(InputError, match="'qas' must be a list of objects"):
        read_questions([{"context": CONTEXT, "qas": "When?"}])


PAIRS = [("The ferry leaves at noon.", "Die Fähre legt mittags ab."), ("It rains.", "Es regnet.")]
TRANSLATIONS = [{"translation": {"de": target, "en": source}} for source, target in PAIRS]


def read_pairs(data, directions=(), **options):
    return pairs_as_targets(Reader("text", schema=ParallelSchema(directions), **options).read(data))


def paired(samples):
    return [(sample.value, *sample.label.texts) for sample in samples.items]


@pytest.mark.parametrize(
    "header", ["", "source\ttarget", "src\ttgt", "article\thighlights", "text\tsummary", "input\toutput", "en\tde"]
)
def test_sources_and_targets_by_their_usual_names(tmp_path, header):
    path = written(tmp_path, "pairs.tsv", "\n".join([header, *map("\t".join, PAIRS)]))
    samples = read_pairs(path, [("en", "de")])
    assert paired(samples) == PAIRS
    assert samples.items[0].label.is_summary == header.endswith(("highlights", "summary"))


def test_the_direction_is_the_users_or_the_models_and_never_the_order_of_keys():
    assert read_pairs(TRANSLATIONS, [("en", "de")]).items[1] == Sample(
        "It rains.", label=Target(("Es regnet.",), ("en", "de"))
    )
    for options in ({"column": "en"}, {"label_column": "de"}, {"column": "en,de"}):
        assert paired(read_pairs(TRANSLATIONS, [("de", "en")], **options)) == PAIRS
    with pytest.raises(InputError, match=r"languages de, en, .* --column"):
        read_pairs(TRANSLATIONS)


def test_tuples_are_targets_and_classes_are_not(tmp_path):
    assert paired(read_pairs(PAIRS)) == PAIRS
    for labels in ("0101", ["good", "bad"] * 2):
        rows = "".join(f"this is review number {i}\t{label}\n" for i, label in enumerate(labels))
        for header in ("", "text\ttarget\n"):
            path = written(tmp_path, "classes.tsv", header + rows)
            assert read_pairs(path) == Reader("text").read(path)


@pytest.mark.parametrize(
    ("form", "numbers"), [("{word} {tag}", ""), ("{word} NN I-NP {tag}", "23"), ("{word}\t_\tNN\t{tag}", "3")]
)
def test_unused_conll_columns_are_named(tmp_path, form, numbers):
    samples = read_tags(written(tmp_path, "a.conll", word_lines(form)))
    assert tagged(samples) == SENTENCES and samples.unused == tuple(f"the column '{n}'" for n in numbers)


def test_what_lies_beside_nested_records_is_named():
    rows = [record | {"origin": "news", "note": ""} for record in TRANSLATIONS]
    samples = read_pairs(rows, [("en", "de")])
    assert paired(samples) == PAIRS and samples.unused == ("the column 'origin'",)
    articles = [{"title": "Ferries", "paragraphs": [{"context": CONTEXT, "page": 3, "qas": QAS[:1]}]}]
    samples = Reader("text", schema=QuestionSchema()).read(articles)
    assert samples.items == ASKED[:1] and samples.unused == ("the field 'title'", "the field 'page'")
