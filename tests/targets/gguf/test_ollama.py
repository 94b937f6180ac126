"""Ollama, given the folder's Modelfile, prompts the model as the source's template does, and stops where it does."""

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
CHATS = [["user"], ["system", "user"], ["system", "user", "assistant", "user", "assistant", "user"]]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Yields a function that creates a model from a folder, and returns one that chats with it."""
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
        return lambda messages, **more: ask(
            "POST", "/api/chat", {"model": "my-model", "messages": messages, "stream": False, **more}
        )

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
    chat, words = ollama(folder := converted(source)), transformers.AutoTokenizer.from_pretrained(source)
    for roles in CHATS:
        messages = [{"role": role, "content": f"text {number}"} for number, role in enumerate(roles)]
        as_parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        expected = words.apply_chat_template(
            as_parts if "parts" in name else messages, add_generation_prompt=True, tokenize=False
        )
        found = chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert found == expected.removeprefix(words.bos_token)  # Ollama adds that token itself
    assert f'TEMPLATE """{(folder / "template").read_text()}"""' in (folder / "Modelfile").read_text()


@pytest.mark.parametrize("name", REASONING)
def test_reasoning_is_kept_apart_from_the_answer_and_can_be_turned_off(ollama, name, tmp_path):
    ending, by_default, turned_off = REASONING[name]
    gguf_models.save(source := tmp_path / "tiny", "llama")
    (source / "chat_template.jinja").write_text(TURNS + ending)
    chat = partial(ollama(converted(source)), [{"role": "user", "content": "hi"}])
    default, off, on = (chat(_debug_render_only=True, think=think) for think in (None, False, True))
    assert default["_debug_info"]["rendered_template"] == "<user>hi" + by_default
    assert off["_debug_info"]["rendered_template"] == "<user>hi" + (turned_off or by_default)
    assert ("does not support thinking" in on.get("error", "")) == (turned_off is None)
    message = chat(options={"num_predict": 8, "temperature": 0})["message"]
    is_reasoning = by_default.endswith("<think>")
    assert (bool(message.get("thinking")), bool(message["content"])) == (is_reasoning, not is_reasoning)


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

    reply = ollama(folder := converted(adapter))(question, options={"num_predict": 40})
    assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
    assert reply["prompt_eval_count"] == prompt.shape[1]
    parameters = json.loads((folder / "params").read_text())
    assert parameters["stop"][0] == "<|endoftext|>" and (parameters["top_k"], parameters["repeat_penalty"]) == (1, 1)
