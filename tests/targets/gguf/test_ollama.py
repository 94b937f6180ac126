"""Ollama, given the folder's Modelfile, prompts as the source's template does, and computes and stops as it does."""

import json
import os
import socket
import subprocess
import time
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection

import gguf_models
import llama_cpp_tools
import peft
import pytest
import torch
import transformers

import hfquant
from hfquant.report.results import Report
from hfquant.targets.gguf.ollama import NEEDS_LLAMA_SERVER

TEMPLATES = {
    "own markers": (
        "{{ bos_token }}{% for m in messages %}{% if loop.first and m.role != 'system' %}Be brief.\n{% endif %}"
        "## {{ m.role | upper }}\n{{ m.content }}{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
        "{% if add_generation_prompt %}## ASSISTANT\n{% endif %}"
    ),
    "Go's and a Modelfile's syntax": (
        '{% for m in messages %}{{ \'{{ .Prompt }} """\\nFROM x {\' }}'
        '{{ m.role }}"{{ m.content }}"{% endfor %}{{ \'"\' }}'
    ),
    "the date": (
        "\n{% if strftime_now is defined %}It is {{ strftime_now('%Y-%m-%d') }}.{% endif %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<a>"
    ),
    "parts": "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}<a>",
}
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}{% endfor %}<a>"
# The end of a template, and Ollama's prompt for "hi" by default and with `think` off. None if it must not offer that.
REASONING = {
    "left to the model": ("{{ '<think></think>' if enable_thinking is false }}", "<a>", "<a><think></think>"),
    "opened, with a switch": (
        "<think>{{ '</think>' if enable_thinking is false }}",
        "<a><think>",
        "<a><think></think>",
    ),
    "always opened": ("<think>", "<a><think>", "<a><think></think>"),
    "off by default": ("<think>{{ '</think>' if not enable_thinking }}", "<a><think></think>", None),
    "only left out of earlier answers": ("", "<a>", None),
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
WIDE_WINDOW = {"sliding_window": 64}  # Ollama's windows have one token too many, which shows in one of 8
# The families that Ollama 0.24 runs in its own engine, which reads other keys than llama.cpp does.
OWN_ENGINE = {
    "qwen3": {},
    "qwen3_moe": gguf_models.EVERY_EXPERT,
    "qwen3_5": {},
    "qwen3_5_moe": gguf_models.EVERY_EXPERT,
    "gemma3": WIDE_WINDOW,
    "gemma4": WIDE_WINDOW,
    "gemma4_moe": WIDE_WINDOW | {"top_k_experts": 4},
    "gpt_oss": WIDE_WINDOW | gguf_models.EVERY_EXPERT | {"rope_parameters": YARN | {"truncate": True}},
    "lfm2": {},
    "ministral3": {},
}
CHATS = [["user"], ["system", "user"], ["system", "user", "assistant", "user", "assistant", "user"]]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Yields a function that creates a model from a folder, and returns one that calls an endpoint on it."""
    program, home = llama_cpp_tools.program("ollama"), tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}

    def ask(method, path, body=None):
        with closing(HTTPConnection(address, timeout=120)) as connection:
            connection.request(method, path, json.dumps(body))
            return json.loads(connection.getresponse().read())

    def create(folder):
        subprocess.run(
            [program, "create", "my-model", "-f", "Modelfile"],
            cwd=folder,
            env=environment,
            check=True,
            capture_output=True,
        )
        return lambda endpoint, **body: ask("POST", f"/api/{endpoint}", {"model": "my-model", "stream": False, **body})

    with subprocess.Popen(
        [program, "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        while server.poll() is None:
            with suppress(OSError):
                ask("GET", "/api/version")
                break
            time.sleep(0.1)
        yield create
        server.terminate()


def converted(source):
    return hfquant.convert(source, "F16", source.with_name("out"), to="gguf", benchmark=False).folder


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_the_source_s(ollama, name, tmp_path):
    gguf_models.save(source := tmp_path / "tiny", "llama")
    (source / "chat_template.jinja").write_text(TEMPLATES[name])
    ask, words = ollama(folder := converted(source)), transformers.AutoTokenizer.from_pretrained(source)
    for roles in CHATS:
        messages = [{"role": role, "content": f"text {number}"} for number, role in enumerate(roles)]
        as_parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        expected = words.apply_chat_template(
            as_parts if "parts" in name else messages, add_generation_prompt=True, tokenize=False
        )
        found = ask("chat", messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert found == expected.removeprefix(words.bos_token)  # Ollama adds that token itself
    assert f'TEMPLATE """{(folder / "template").read_text()}"""' in (folder / "Modelfile").read_text()


@pytest.mark.parametrize("name", REASONING)
def test_reasoning_is_kept_apart_from_the_answer_and_can_be_turned_off(ollama, name, tmp_path):
    ending, by_default, turned_off = REASONING[name]
    model = gguf_models.save(source := tmp_path / "tiny", "llama").requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = 100  # so that it always says "a"
    model.lm_head.weight.zero_()[gguf_models.tokenizer("llama-bpe").vocab["a"], 0] = 1
    model.save_pretrained(source)
    (source / "chat_template.jinja").write_text(TURNS + ending)
    chat = partial(ollama(converted(source)), "chat", messages=[{"role": "user", "content": "hi"}])
    default, off, on = (chat(_debug_render_only=True, think=think) for think in (None, False, True))
    assert default["_debug_info"]["rendered_template"] == "<user>hi" + by_default
    assert off["_debug_info"]["rendered_template"] == "<user>hi" + (turned_off or by_default)
    assert ("does not support thinking" in on.get("error", "")) == (turned_off is None)
    message = chat(options={"num_predict": 3, "temperature": 0})["message"]
    assert (message.get("thinking"), message["content"]) == (
        ("aaa", "") if by_default.endswith("<think>") else (None, "aaa")
    )


@pytest.mark.parametrize("family", OWN_ENGINE)
def test_ollama_s_own_engine_predicts_as_the_source_does(ollama, family, tmp_path):
    model = gguf_models.save(source := tmp_path / "tiny", family, **OWN_ENGINE[family])
    ids = transformers.AutoTokenizer.from_pretrained(source)(gguf_models.PROSE, return_tensors="pt").input_ids
    # The schema makes the token printable, or else Ollama reports nothing. The probabilities are from before it.
    body = {"raw": True, "format": {"type": "boolean"}, "logprobs": True, "top_logprobs": 20}
    reply = ollama(folder := converted(source))(
        "generate", prompt=gguf_models.PROSE, options={"num_predict": 1}, **body
    )
    found = torch.tensor([one["logprob"] for one in reply["logprobs"][0]["top_logprobs"]])
    expected = model(ids).logits[0, -1].log_softmax(-1)
    assert reply["prompt_eval_count"] == ids.shape[1]
    # As in test_models.py, with four more roundings to F16 in each layer's attention.
    assert (found - expected.topk(20).values).square().mean().sqrt() < (12 * 6) ** 0.5 * 2**-11 * expected.std()
    assert NEEDS_LLAMA_SERVER not in Report.read(folder).caveats


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("modernbert", {"pooling": "mean"}),
        ("nomic_bert", {"pooling": "mean"}),
        ("qwen3", {"rope_parameters": YARN}),
        ("gpt_oss", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
        ("ministral3", {"rope_parameters": gguf_models.MINISTRAL_ROPE | {"mscale": 0.7}}),
        ("gemma3", {"rope_local_base_freq": 50.0}),
    ],
)
def test_the_card_names_the_ollama_that_a_file_needs(family, options, tmp_path):
    gguf_models.save(source := tmp_path / "tiny", family, **options)
    assert "needs Ollama 0.30" in (converted(source) / "README.md").read_text()


def test_a_lora_fine_tune_with_its_own_template_and_eos_answers_and_stops(ollama, tmp_path):
    gguf_models.save(base := tmp_path / "base", "llama")
    words = transformers.AutoTokenizer.from_pretrained(
        base, eos_token="<|endoftext|>", chat_template=TEMPLATES["own markers"]
    )
    question, answer = [{"role": "user", "content": "hello"}], "The ferry leaves"
    prompt = words.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").input_ids
    ids = torch.cat(
        [prompt, words(answer + words.eos_token, add_special_tokens=False, return_tensors="pt").input_ids], 1
    )
    labels = ids.where(torch.arange(ids.shape[1]) >= prompt.shape[1], -100)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        model(ids, labels=labels).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    model.save_pretrained(adapter := tmp_path / "adapter"), words.save_pretrained(adapter)
    transformers.GenerationConfig(do_sample=True, top_k=1, temperature=0.7).save_pretrained(adapter)

    reply = ollama(folder := converted(adapter))("chat", messages=question, options={"num_predict": 40})
    assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
    assert reply["prompt_eval_count"] == prompt.shape[1]
    parameters = json.loads((folder / "params").read_text())
    assert parameters["stop"][0] == "<|endoftext|>" and (parameters["top_k"], parameters["repeat_penalty"]) == (1, 1)
