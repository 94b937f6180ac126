"""A chat's tools, calls, results and reasoning reach the model as its template writes them, or the log says not."""

import json
import logging

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hfquant.data import Reader
from hfquant.tasks import task_for
from hfquant.tasks.inputs.chat_template import ChatTemplate

TEMPLATE = (
    "{{ '<plain>' if enable_thinking is false }}{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<{{ m.role }}>"
    "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}{% endfor %}"
)
FUNCTIONS = [
    {"name": name, "description": about, "parameters": {"type": "object", "properties": {key: {"type": kind}}}}
    for name, about, key, kind in (("ferry", "The timetable", "pier", "string"), ("tide", "Water", "day", "integer"))
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [{"name": "ferry", "arguments": {"pier": "nörth"}}, {"name": "tide", "arguments": {"day": 3}}]
SYSTEM, ASK, THOUGHT, ANSWER, RESULTS = "Be brief.", "When?", "Look it up.", "  Soon.\n", ["At nine", '{"high": true}']
PARTS = [SYSTEM, ASK, "Soon.", "nörth", "timetable", *RESULTS]
CHAT = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": ASK},
    {"role": "assistant", "thinking": THOUGHT, "tool_calls": [{"type": "function", "function": c} for c in CALLS]},
    *({"role": "tool", "content": result} for result in RESULTS),
    {"role": "assistant", "content": ANSWER},
]
API_CALLS = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in CALLS]
API_CHAT = [
    {"role": "developer", "content": [{"type": "text", "text": SYSTEM}]},
    {"role": "user", "content": [{"type": "text", "text": ASK}]},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": THOUGHT,
        "tool_calls": [{"id": f"call_{i}", "type": "function", "function": c} for i, c in enumerate(API_CALLS)],
    },
    *(
        {"role": "tool", "tool_call_id": f"call_{i}", "content": [{"type": "text", "text": r}]}
        for i, r in enumerate(RESULTS)
    ),
    {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
]
SHAREGPT = [
    {"from": "human", "value": ASK},
    {"from": "function_call", "value": f"<think>{THOUGHT}</think>{json.dumps(CALLS)}"},
    *({"from": "observation", "value": result} for result in RESULTS),
    {"from": "gpt", "value": ANSWER},
]


def typed(role, *parts):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts]}


RECORDS = {
    "trl": {"messages": CHAT, "tools": TOOLS},
    "trl completion": {"prompt": CHAT[:2], "completion": CHAT[2:], "tools": json.dumps(TOOLS)},
    "trl preference": {"prompt": CHAT[:2], "chosen": CHAT[2:], "rejected": CHAT[-1:], "tools": TOOLS},
    "trl implicit prompt": {"rejected": CHAT[:2], "chosen": CHAT, "tools": TOOLS},
    "openai": {"messages": API_CHAT, "tools": TOOLS},
    "openai batch": {"custom_id": "a", "body": {"messages": API_CHAT, "tools": TOOLS}},
    "openai preference": {"input": {"messages": API_CHAT[:-1], "tools": TOOLS}, "preferred_output": CHAT[-1:]},
    "openai functions": {
        "messages": [
            *CHAT[:2],
            {"role": "assistant", "content": None, "reasoning": THOUGHT, "function_call": API_CALLS[0]},
            {"role": "function_call", "content": json.dumps(CALLS[1])},
            *({"role": "function", "name": "ferry", "content": result} for result in RESULTS),
            CHAT[-1],
        ],
        "functions": FUNCTIONS,
    },
    "openai responses": {
        "instructions": SYSTEM,
        "input": [
            CHAT[1],
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
            *({"type": "function_call", "call_id": f"c{i}", **call} for i, call in enumerate(API_CALLS)),
            *({"type": "function_call_output", "call_id": f"c{i}", "output": r} for i, r in enumerate(RESULTS)),
            CHAT[-1],
        ],
        "tools": [{"type": "function", **function} for function in FUNCTIONS],
    },
    "sharegpt": {"conversations": SHAREGPT, "system": SYSTEM, "tools": json.dumps(FUNCTIONS)},
    "sharegpt preference": {
        "conversations": SHAREGPT[:-1],
        "chosen": SHAREGPT[-1],
        "system": SYSTEM,
        "tools": json.dumps(FUNCTIONS),
    },
    "llamafactory parts": {
        "messages": [
            typed("system", ("text", SYSTEM)),
            typed("user", ("text", ASK)),
            typed("assistant", ("reasoning", THOUGHT), *(("tool_call", json.dumps(call)) for call in CALLS)),
            *(typed("tool", ("text", result)) for result in RESULTS),
            typed("assistant", ("text", ANSWER)),
        ],
        "tools": json.dumps(TOOLS),
    },
}


@pytest.fixture
def task(source):
    task = task_for(tiny.build("llama"), source("llama"))
    task.inputs.processor.chat_template = TEMPLATE
    return task


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hfquant"), "propagate", True)
    caplog.set_level(logging.INFO, "hfquant")
    return caplog


def written(task, data, **options):
    samples = Reader("text", **options).read(data)
    task.inputs.report_unused(samples)
    return task.inputs.chat_text(samples.items[0])


@pytest.mark.parametrize("layout", RECORDS)
def test_every_layout_in_every_container_is_what_the_template_writes(task, tmp_path, layout):
    import pandas

    records = [RECORDS[layout]] * 2
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "one.json").write_text(json.dumps(records[0]))
    pandas.DataFrame(records).to_csv(tmp_path / "a.csv", index=False)
    sources = [records, iter(records), *sorted(tmp_path.glob("*.*"))]
    if "openai" not in layout or layout in ("openai functions", "openai responses"):  # Arrow needs one type of content
        pandas.DataFrame(records).to_parquet(tmp_path / "a.parquet")
        sources += [tmp_path / "a.parquet", pandas.read_parquet(tmp_path / "a.parquet", dtype_backend="pyarrow")]
    expected = task.inputs.processor.apply_chat_template(CHAT, TOOLS, tokenize=False)
    assert [written(task, data) for data in sources] == [expected] * len(sources)


@pytest.mark.parametrize("with_json_type", [False, True])
def test_a_dataset_gives_the_same_from_memory_from_parquet_and_from_the_hub(
    task, tmp_path, monkeypatch, with_json_type
):
    import datasets

    options = {"on_mixed_types": "use_json"} if with_json_type else {}
    dataset = datasets.Dataset.from_list([RECORDS["openai" if with_json_type else "trl"]] * 2, **options)
    dataset.to_parquet(tmp_path / "train.parquet")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, **options: load(str(tmp_path), **options))
    expected = task.inputs.processor.apply_chat_template(CHAT, TOOLS, tokenize=False)
    assert [written(task, data) for data in (dataset, tmp_path / "train.parquet", "them/chats")] == [expected] * 3


def test_a_null_argument_of_the_datas_own_stays(task):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": {"day": None, "n": 1}}}]}
    assert '{"day": null, "n": 1}' in written(task, [[CHAT[1], call]] * 2)


def test_a_named_column_keeps_its_tools_and_options_and_data_cannot_replace_the_template(task, logged):
    options = {"enable_thinking": False, "chat_template": "{{ 'replaced' }}"}
    record = {"talk": CHAT, "other": CHAT[:2], "tools": TOOLS, "chat_template_kwargs": options}
    expected = task.inputs.processor.apply_chat_template(CHAT, TOOLS, tokenize=False, enable_thinking=False)
    assert written(task, [record], column="talk") == expected
    assert "the column 'other'" in logged.text and "does not use 'chat_template' in 1 conversation" in logged.text


EACH = "{% for m in messages %}BODY{% endfor %}"
CALLED = "{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function.name }}ARGUMENTS{% endfor %}"
NARROW = {  # a template's body for one message, and what shows that it wrote the calls in its own way
    "no tools": ("{{ m.role }}: {{ m.content }}", ""),
    "two roles": ("{{ m.content if m.role in ['user', 'assistant'] }}", ""),
    "alternating": ("{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}{{ m.content }}", ""),
    "parts only": ("{% for part in m.content %}{{ part.text }}{% endfor %}", ""),
    "arguments as text": (CALLED.replace("ARGUMENTS", "{{ c.function.arguments }}"), '<call>tide{"day": 3}'),
    "first call only": (
        "{{ m.content }}{{ '<call>' ~ m.tool_calls[0].function | tojson if m.tool_calls }}",
        '<call>{"name": "tide"',
    ),
    "nine-letter ids": (
        CALLED.replace("ARGUMENTS", "{{ c.function.arguments | tojson if c.id | length == 9 else 1 / 0 }}"),
        "<call>tide",
    ),
}


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("layout", ["trl", "openai"])
def test_what_a_template_has_no_place_for_is_kept_as_text_or_reported(task, logged, name, layout):
    body, own_call = NARROW[name]
    task.inputs.processor.chat_template = EACH.replace("BODY", body)
    text = written(task, [RECORDS[layout]])
    assert [part for part in (*PARTS, own_call) if part not in text] == []
    assert "does not use reasoning in 1 conversation" in logged.text and "no place for tool lists in 1" in logged.text
    assert ("tool calls in 1" in logged.text) == (not own_call)


@given(roles=st.lists(st.sampled_from(["system", "user", "assistant", "tool", "narrator"]), min_size=1, max_size=6))
@settings(derandomize=True, max_examples=25)
def test_no_turn_is_lost_whatever_the_roles(roles):
    chat, tokenizer = [{"role": role, "content": f"turn {i}."} for i, role in enumerate(roles)], tiny.tokenizer()
    (sample,) = Reader("text").read([chat]).items
    for template in (TEMPLATE, EACH.replace("BODY", NARROW["two roles"][0])):
        tokenizer.chat_template = template
        text = ChatTemplate(tokenizer).render(sample.turns, {})
        assert all(text.count(message["content"]) == 1 for message in chat)


def test_a_real_template_with_no_tools_gets_all_of_a_chat():
    (sample,) = Reader("text").read([RECORDS["sharegpt"]]).items
    template = ChatTemplate(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    text = template.render(sample.turns, sample.template_arguments)
    assert text.startswith(f"<|im_start|>system\n{SYSTEM}") and all(part in text for part in (*PARTS, THOUGHT))


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}"])
def test_plain_text_holds_all_of_a_chat(task, logged, template):
    task.inputs.processor.chat_template = template
    assert written(task, [RECORDS["openai"]]) is None
    assert ("refuses 1 conversation" in logged.text) == bool(template)
    (sample,) = Reader("text").read([RECORDS["openai"]]).items
    assert all(part in sample.value for part in (*PARTS, THOUGHT))


def test_a_record_that_is_used_whole_gets_no_warning(task, logged):
    written(task, [RECORDS["openai"] | {"notes": ""}])
    assert [record.message for record in logged.records if record.levelno > logging.INFO] == []


def test_unused_columns_fields_and_parts_are_reported(task, logged):
    photo = {"role": "user", "name": "Ann", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}, ASK]}
    chat = [CHAT[0], photo, {**CHAT[-1], "weight": 1}]
    written(task, [{"messages": chat, "system": "Another.", "source": "web"}])
    unused = ["'image_url' in 1 row", "system prompts beside", "the column 'source'", "'weight' in 1", "names in 1"]
    assert [part for part in unused if part not in logged.text] == []


def test_an_unused_column_and_cut_texts_are_reported_for_any_model(source, logged):
    task = task_for(tiny.build("classifier"), source("classifier"))
    written(task, [{"text": "the sea " * words, "label": 1, "title": "Waves"} for words in (1, 2, 100)])
    assert "the column 'title'" in logged.text and f"1 of 3 texts are cut to {task.inputs.limit} tokens" in logged.text


@pytest.mark.parametrize("windows", [3, 100])
def test_a_long_chat_keeps_its_last_turn_and_a_gap_is_reported(task, logged, windows):
    chat = [{"role": "user", "content": "the town was old " * 300}, {"role": "assistant", "content": "at home"}]
    batches = task.calibration_batches(Reader("text").read([chat]), None, windows * task.inputs.limit)
    ids = [token for batch in batches for token in batch.arguments["input_ids"][0].tolist()]
    assert len(batches) <= windows and task.inputs.processor.decode(ids).endswith("at home")
    assert ("only in part" in logged.text) == (windows == 3)


def test_a_batch_of_chats_and_texts_gives_each_its_own_form(source):
    inputs = task_for(tiny.build("classifier"), source("classifier")).inputs
    inputs.processor.chat_template = "[MASK] " + TEMPLATE
    samples = [*Reader("text").read([CHAT[:2]]).items, *Reader("text").read(["the sea"]).items]
    batch = inputs.encode(samples)
    rows = [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    assert rows == [inputs.processor.apply_chat_template(CHAT[:2]).input_ids, inputs.processor("the sea").input_ids]
