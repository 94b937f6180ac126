"""What Ollama needs beside a GGUF file: the chat template in Go's syntax, the stop tokens and the sampling defaults.

Before 0.30, Ollama runs no Jinja. So the source's template is rendered with marks in place of the messages, and the
text between the marks makes up the Go template. `ollama create` reads the Modelfile. A pull from the Hub reads
`template` and `params`.
"""

import json
from collections.abc import Callable
from functools import partial
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple

from gguf import Keys
from jinja2 import TemplateError

from hfquant.report.results import RECOMMENDED, Report
from hfquant.source.client import Client
from hfquant.targets.gguf.file.contents import Contents, setting

MODELFILE = "Modelfile"
MARK, TODAY = "\ue000", "\ue001"  # private-use characters, which no template writes itself
# Hides transformers' function of this name. An argument cannot, since transformers lets only plain data through.
MARKED_DATE = "{% macro strftime_now(format) %}" + TODAY + "{% endmacro %}\n"
THINK, END_THINK = "<think>", "</think>"
# Ollama parts the reasoning from the answer by the tags that it finds around `.Thinking`. That branch never runs, since
# templates leave out the reasoning of earlier answers. Then come the chat with reasoning turned off, and the default.
THINKING = (
    "{{ range .Messages }}{{ if false }}" + THINK + "{{ .Thinking }}" + END_THINK + "{{ end }}{{ end }}"
    "{{ if and .IsThinkSet (not .Think) }}%s{{ else }}%s{{ end }}"
)
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}
NO_TOOLS = "Tool calls need llama-server, or Ollama 0.30 or later, which run the source's own chat template."
NO_TEMPLATE = (
    "The source's chat template has no form that hfquant can give Ollama, which before 0.30 uses its own guess."
)
NEEDS_LLAMA_SERVER = "It needs Ollama 0.30 or later. Earlier releases fail on it, or give wrong results."


class Chat(NamedTuple):
    """The text that a template puts around the messages."""

    opening: str  # before the first question, if there is no system message
    system: tuple[str, str]  # before the system message, and from there to the first question
    before_answer: str  # an earlier one
    after_answer: str  # up to the next question
    prompt: str  # after the last question


def write_ollama_files(report: Report, folder: Path, layout: Contents, client: Client) -> None:
    """Writes `template` and `params`, and gives the report the Modelfile, which is to name the recommended file."""
    if _needs_llama_server(layout):
        report.caveats.append(NEEDS_LLAMA_SERVER)
    projectors = [name for name in report.variants[0].other_files if name.startswith("mmproj-")]
    lines = [f"FROM ./{name}" for name in (RECOMMENDED, *projectors)]
    if setting(layout.metadata, Keys.LLM.POOLING_TYPE) is None:
        if template := _template(report, layout, client):
            (folder / "template").write_bytes(template.encode())
            lines.append(f'TEMPLATE """{template}"""')
        parameters = _parameters(layout, client)
        (folder / "params").write_bytes(json.dumps(parameters, indent=2).encode() + b"\n")
        lines += [f'PARAMETER stop "{stop}"' for stop in parameters.pop("stop")]
        lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    report.packaging = report.packaging.model_copy(update={"pointers": {MODELFILE: "\n".join(lines) + "\n"}})


def _needs_llama_server(layout: Contents) -> bool:
    """Whether the file has something that neither Ollama's own engine nor the old llama.cpp inside it can take.

    Ollama 0.30 replaced both with llama-server. No key in the file can mend these.
    """
    value, name = partial(setting, layout.metadata), layout.architecture
    if layout.projector:  # which always takes the old llama.cpp
        return name.startswith(("gemma4", "qwen35", "qwen3vl"))
    scaling, attention_factor = value(Keys.Rope.SCALING_TYPE), value(Keys.Rope.SCALING_ATTN_FACTOR) or 1
    return (
        name in ("modern-bert", "nomic-bert")  # the second loses every word with a capital
        or value(Keys.LLM.NEXTN_PREDICT_LAYERS) is not None
        or scaling == "longrope"
        or (scaling == "yarn" and name.startswith(("qwen3", "lfm2")))  # it drops YaRN's attention factor
        or (name in ("gpt-oss", "mistral3") and not isclose(attention_factor, 1, rel_tol=1e-6))
        or (name == "gemma3" and value(Keys.Rope.FREQ_BASE_SWA) not in (None, 10_000))
    )


def _parameters(layout: Contents, client: Client) -> dict[str, Any]:
    """Ollama's own default has a repetition penalty, which a source has only if it says so."""
    given = {name: setting(layout.metadata, f"general.sampling.{key}") for key, name in SAMPLING.items()}
    stops = map(client.tokenizer.convert_ids_to_tokens, client.stop_ids)
    return {
        # A Modelfile has no escapes. Ollama also stops at the ids in the GGUF file.
        "stop": [stop for stop in stops if isinstance(stop, str) and stop.isprintable() and '"' not in stop],
        "repeat_penalty": 1.0,
        **{name: value for name, value in given.items() if value is not None},
    }


def _template(report: Report, layout: Contents, client: Client) -> str | None:
    source = client.chat_template
    if not (source := source.get("default") if isinstance(source, dict) else source):
        return None
    start = client.tokenizer.bos_token if setting(layout.metadata, Keys.Tokenizer.ADD_BOS) else None

    def render(wrap: Callable[[str], Any], *roles: str, **options: bool) -> list[str]:
        text = client.tokenizer.apply_chat_template(
            [{"role": role, "content": wrap(MARK)} for role in roles],
            chat_template=MARKED_DATE + source,
            add_generation_prompt=True,
            tokenize=False,
            **options,
        )
        return str(text).removeprefix(start or "").split(MARK)

    def chat_with(**options: bool) -> Chat | None:
        # A template for images may take a message only as a list of parts.
        chats = (_chat(partial(render, wrap, **options)) for wrap in (str, lambda x: [{"type": "text", "text": x}]))
        return next(filter(None, chats), None)

    if (chat := chat_with()) is None:
        report.caveats.append(NO_TEMPLATE)
        return None
    if "tool_calls" in source:
        report.caveats.append(NO_TOOLS)
    if THINK in source and (direct := _without_reasoning(chat, chat_with(enable_thinking=False))):
        return THINKING % (go_template(direct), go_template(chat))
    return go_template(chat)


def _without_reasoning(default: Chat, switched_off: Chat | None) -> Chat | None:
    """Returns the chat that makes a model answer at once, or None unless the model is seen to reason by default.

    Ollama must not be told that another model reasons: it would wait for that to end before enforcing a JSON schema.
    """
    if switched_off is None or default.prompt.rstrip().endswith(END_THINK):
        return None
    if switched_off.prompt.rstrip().endswith(THINK):  # the template has no switch, and opens the reasoning itself
        return switched_off._replace(prompt=switched_off.prompt + END_THINK)
    return None if switched_off == default else switched_off


def _chat(render: Callable[..., list[str]]) -> Chat | None:
    """Returns None unless the same pieces make up chats of one, two and three questions."""
    try:
        opening, before_answer, after_answer, prompt = render("user", "assistant", "user")
        is_regular = render("user") == [opening, prompt]
        is_regular &= render(*2 * ("user", "assistant"), "user") == [
            opening,
            *2 * (before_answer, after_answer),
            prompt,
        ]
    except (TemplateError, TypeError, ValueError):
        return None
    try:
        before_system, after_system, _ = render("system", "user")
    except (TemplateError, TypeError, ValueError):  # it has no system role, so that message opens the first question
        before_system, after_system = opening, "\n\n"
    return Chat(opening, (before_system, after_system), before_answer, after_answer, prompt) if is_regular else None


def go_template(chat: Chat) -> str:
    """Ollama joins neighbouring messages of one role. A last answer is left open, to be continued."""
    opening, before_system, after_system, before_answer, after_answer, prompt = map(
        _literal, (chat.opening, *chat.system, *chat[2:])
    )
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ $answered := false }}{{ range .Messages }}"
        f'{{{{ if eq .Role "assistant" }}}}{before_answer}{{{{ .Content }}}}{{{{ $answered = true }}}}'
        f'{{{{ else if ne .Role "system" }}}}{{{{ if $answered }}}}{after_answer}{{{{ end }}}}'
        "{{ .Content }}{{ $answered = false }}{{ end }}"
        f"{{{{ end }}}}{{{{ if not $answered }}}}{prompt}{{{{ end }}}}"
    )


def _literal(text: str) -> str:
    """Returns Go's source for a text. One that Go or a Modelfile could read as syntax becomes a quoted string."""

    def quoted(piece: str) -> str:
        is_plain = not set(piece) & set('{}"\r')
        return piece if is_plain else f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}"

    return "{{ currentDate }}".join(map(quoted, text.split(TODAY)))
