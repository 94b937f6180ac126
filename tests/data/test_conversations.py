"""Conversations and token ids reach the model as its own tokenizer would write them."""

import json

import numpy as np
import pytest
import tiny
import torch
from torch.utils.data import DataLoader, TensorDataset

import hfquant
from hfquant.data import Reader
from hfquant.data.samples import Turn
from hfquant.tasks import task_for

TALKS = [("the town was old", "a river ran"), ("it was late", "we went home"), ("what is it", "the sea")]
TEMPLATE = "{% for m in messages %}{{ '[CLS]' if m.role == 'user' else '[MASK]' }} {{ m.content }} [SEP] {% endfor %}"


def messages(ask, answer):
    return [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]


RECORDS = {
    "alpaca": lambda ask, answer: {"instruction": ask, "input": "", "output": answer},
    "dolly": lambda ask, answer: {"instruction": ask, "context": "", "response": answer, "category": "open_qa"},
    "completion": lambda ask, answer: {"prompt": ask, "completion": answer},
    "answer": lambda ask, answer: {"Question": ask, "Answer": answer},
    "chat": lambda ask, answer: {"prompt": ask, "messages": messages(ask, answer)},
    "split chat": lambda ask, answer: dict(
        zip(("prompt", "completion"), ([m] for m in messages(ask, answer)), strict=True)
    ),
    "preference": lambda ask, answer: {"prompt": ask, "chosen": messages(ask, answer), "rejected": messages(ask, "no")},
    "sharegpt": lambda ask, answer: {
        "conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": answer}]
    },
}


@pytest.fixture(scope="module")
def task_of(source):
    return lambda kind: task_for(tiny.build(kind), source(kind))


@pytest.mark.parametrize("layout", RECORDS)
def test_every_layout_is_a_whole_conversation(tmp_path, layout):
    import pandas

    records = [RECORDS[layout](*talk) for talk in TALKS]
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "one.jsonl").write_text(json.dumps(records[0]))
    frame = pandas.DataFrame(records)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    expected = [messages(*talk) for talk in TALKS]
    files = [tmp_path / name for name in ("a.json", "a.csv", "a.parquet", "one.jsonl")]
    for data in (records, expected, pandas.read_parquet(files[2]), *files):
        found = [
            [{"role": t.role, "content": t.content} for t in sample.turns] for sample in Reader("text").read(data).items
        ]
        assert found == (expected[:1] if data is files[-1] else expected)


def test_an_instruction_takes_its_input_and_system_prompt():
    records = [{"system": "Be brief.", "instruction": "Add.", "input": text, "output": 4} for text in ("", "2, 2")]
    assert [sample.turns for sample in Reader("text").read(records).items] == [
        (Turn("system", "Be brief."), Turn("user", ask), Turn("assistant", "4")) for ask in ("Add.", "Add.\n\n2, 2")
    ]


def test_a_mostly_empty_column_does_not_win_by_its_name():
    records = [{"body": f"The ferry number {i} is late", "input": "" if i else "a remark"} for i in range(5)]
    assert len(Reader("text").read(records)) == 5


@pytest.mark.parametrize("kind", ["llama", "classifier"])
def test_conversations_go_through_the_chat_template(task_of, kind):
    task, samples = task_of(kind), Reader("text").read([RECORDS["alpaca"](*TALKS[0])])
    tokenizer = task.inputs.processor

    def ids():
        return task.calibration_batches(samples, None, 64)[0].arguments["input_ids"][0].tolist()

    assert ids() == tokenizer(" ".join(TALKS[0]), add_special_tokens=kind == "classifier").input_ids
    tokenizer.chat_template = TEMPLATE
    assert ids() == tokenizer.apply_chat_template(messages(*TALKS[0]), return_dict=True)["input_ids"]


def test_a_template_without_a_system_role_gets_it_in_the_first_turn(task_of):
    inputs = task_of("llama").inputs
    inputs.processor.chat_template = "{{ raise_exception('no') if messages[0].role == 'system' else '' }}" + TEMPLATE
    (sample,) = Reader("text").read([{"system": "be brief", "prompt": "why", "response": "so"}]).items
    assert inputs.chat_text(sample) == "[CLS] be brief\n\nwhy [SEP] [MASK] so [SEP] "


TEXTS = ["the town was old", "it was late , and we went home", "the sea"]
SHAPES = {
    "lists": lambda t: t(TEXTS),
    "padded lists": lambda t: t(TEXTS, padding=True),
    "tensors": lambda t: t(TEXTS, padding=True, return_tensors="pt", return_offsets_mapping=True, return_length=True),
    "arrays": lambda t: t(TEXTS, padding=True, return_tensors="np", return_token_type_ids=True),
    "ragged arrays": lambda t: t(TEXTS, return_tensors="np"),
    "lists per text": lambda t: (t(text, return_special_tokens_mask=True) for text in TEXTS),
    "2-D per text": lambda t: [t(text, return_tensors="pt") for text in TEXTS],
    "1-D per text": lambda t: [{k: torch.tensor(v) for k, v in t(text).items()} for text in TEXTS],
    "bare lists": lambda t: t(TEXTS).input_ids,
    "bare tensors": lambda t: [torch.tensor(ids, dtype=torch.int32) for ids in t(TEXTS).input_ids],
    "bare arrays": lambda t: [np.array(ids, dtype=np.uint16) for ids in t(TEXTS).input_ids],
    "encodings": lambda t: t(TEXTS).encodings,
    "with labels": lambda t: [(ids, 1) for ids in t(TEXTS).input_ids],
    "with names": lambda t: [{**t(text), "source": "web"} for text in TEXTS],
    "loader": lambda t: DataLoader([t(text) for text in TEXTS], 2, collate_fn=lambda b: t.pad(b, return_tensors="pt")),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_token_ids_in_every_shape(task_of, shape):
    task, model, found = task_of("llama"), tiny.build("llama"), []
    for batch in task.batches(Reader("text").read(SHAPES[shape](tiny.tokenizer())), model):
        assert set(batch.arguments) <= task.accepts and task.outputs(model, batch).logits.isfinite().all()
        ids = batch.arguments["input_ids"]
        masks = batch.masks[0] if batch.masks else torch.ones_like(ids).bool()
        found += [row[mask].tolist() for row, mask in zip(ids, masks, strict=True)]
    assert found == tiny.tokenizer()(TEXTS).input_ids


def test_one_sequence_and_a_tensor_dataset(task_of):
    task, ids = task_of("llama"), [5, 6, 7]
    for data in (ids, torch.tensor(ids), np.array(ids), {"input_ids": ids}, TensorDataset(torch.tensor([ids]))):
        assert [b.arguments["input_ids"].tolist() for b in task.batches(Reader("text").read(data), None)] == [[ids]]


def test_a_tokenized_corpus_is_cut_into_windows_and_foreign_ids_are_refused(task_of):
    task = task_of("llama")
    batches = task.batches(Reader("text").read(torch.arange(200)[None]), None)
    assert torch.cat([batch.arguments["input_ids"][0] for batch in batches]).tolist() == list(range(200))
    assert max(batch.arguments["input_ids"].shape[1] for batch in batches) == 64
    with pytest.raises(hfquant.InputError, match="own tokenizer"):
        task.batches(Reader("text").read([[5, tiny.VOCABULARY]]), None)


def test_a_tokenizer_is_loaded_with_the_hub_arguments(source):
    folder = source("llama")
    assert task_for(tiny.build("llama"), folder.parent, hub_arguments={"subfolder": folder.name}).inputs.reads_text


def test_a_question_about_a_context_is_a_pair_and_keeps_its_answer(task_of):
    samples = Reader("text").read([{"question": "what is it", "context": "it was late", "answer": "the sea"}])
    assert (samples.items[0].value, samples.items[0].second) == ("what is it", "it was late")
    ids = task_of("llama").batches(samples, None)[0].arguments["input_ids"][0]
    assert tiny.tokenizer().decode(ids) == tiny.tokenizer().decode(
        tiny.tokenizer()("what is it it was late the sea", add_special_tokens=False).input_ids
    )
