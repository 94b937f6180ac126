"""Reads chat messages and tool lists, as the OpenAI API, TRL and LlamaFactory write them, into one form.

Each function adds to `unused` a name for whatever it has to leave out, such as "image_url parts".
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from hfquant.data.cells import structure
from hfquant.data.columns import as_text, is_blank
from hfquant.data.samples import Call, Turn, as_json

ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "function_call", "tool_call", "reasoning"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function_call_output", "tool_response"), "tool"),
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal", "output", "summary")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call")
CALL_KINDS = ("function_call", "tool_call")  # the role or the type of a message, or of a part, that is itself a call
TEXT_KINDS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
READ_KEYS = {*ROLE_KEYS, *CONTENT_KEYS, *REASONING_KEYS, *CALL_KEYS, "type", "call_id"}
TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of messages, in OpenAI's format or in ShareGPT's."""
    if not isinstance(value, list | tuple) or not value or not all(isinstance(turn, Mapping) for turn in value):
        return False
    return any(key in value[0] for key in ROLE_KEYS) and any(key in value[0] for key in (*CONTENT_KEYS, *CALL_KEYS))


def read_turns(cell: Any, unused: set[str]) -> list[Turn]:
    """Returns the turns of a cell that holds a list of messages, or one message. Any other cell has none."""
    found = structure(cell)
    messages = [structure(message) for message in (found if isinstance(found, list) else [found])]
    turns: list[Turn] = []
    for message in messages if is_chat(messages) else ():
        turn, last = _turn(message, unused), turns[-1] if turns else None
        # ShareGPT and the Responses API may give one turn's reasoning, text and calls a message each.
        is_continued = last and (_kind(message) in CALL_KINDS or not (last.content or last.calls))
        if last and is_continued and last.role == turn.role == "assistant":
            content, reasoning = _lines(last.content, turn.content), _lines(last.reasoning, turn.reasoning)
            turns[-1] = Turn(turn.role, content, reasoning, last.calls + turn.calls, {**last.fields, **turn.fields})
        elif turn.text or turn.role == "tool":
            turns.append(turn)
        else:
            unused.add("messages with no text")
    return turns


def read_tools(cell: Any, unused: set[str]) -> list[dict[str, Any]]:
    """Returns a cell's tools, each as `{"type": "function", "function": {...}}`, which chat templates take."""
    found, tools = structure(cell), []
    for tool in map(structure, found if isinstance(found, list) else [found]):
        if not isinstance(tool, Mapping):
            unused.update([] if is_blank(tool) else ["tools that are not JSON objects"])
        elif tool.get("name") and tool.get("type") in (None, "function") and not tool.get("function"):
            tools.append({"type": "function", "function": {key: tool[key] for key in tool if key != "type"}})
        elif tool:
            tools.append(dict(tool))
    return tools


def read_text(cell: Any, unused: set[str]) -> str:
    """Returns the text of a cell that is no chat, such as an instruction or an answer."""
    return _turn({"content": cell}, unused).text.strip()


def _kind(message: Mapping[str, Any]) -> str:
    return str(next((message[key] for key in (*ROLE_KEYS, "type") if message.get(key)), "user")).strip().lower()


def _turn(message: Mapping[str, Any], unused: set[str]) -> Turn:
    given, kind = {key: value for key, value in message.items() if not _is_empty(value)}, _kind(message)
    role = ROLES.get(kind, kind)
    if kind in CALL_KINDS and given.keys().isdisjoint(CONTENT_KEYS):
        return Turn(role, "", calls=tuple(_calls(given, unused)))
    texts: list[str] = []
    thoughts = [_verbatim(given[key]) for key in REASONING_KEYS if key in given]
    calls = [call for key in CALL_KEYS if key in given for call in _calls(given[key], unused)]
    for part in (part for key in CONTENT_KEYS if key in given for part in _parts(given[key], role)):
        of_part = part.get("type") or "text"
        value = next((part[key] for key in (*CONTENT_KEYS, *REASONING_KEYS) if part.get(key) is not None), None)
        if of_part in CALL_KINDS or kind in CALL_KINDS:
            said, called = _text_and_calls(part if value is None else value, unused)
            texts, calls = [*texts, said], [*calls, *called]
        elif value == "" or _verbatim(value):
            (thoughts if of_part in REASONING_KEYS or kind == "reasoning" else texts).append(_verbatim(value))
            unused.update(
                f"the field {key!r:.40} of parts" for key in part.keys() - READ_KEYS if not _is_empty(part[key])
            )
        else:
            unused.add("parts with no text" if of_part == "text" else f"parts of type {of_part!r:.40}")
    fields = {str(key): value for key, value in given.items() if key not in READ_KEYS}
    fields |= {"tool_call_id": given["call_id"]} if "call_id" in given else {}
    return Turn(role, _lines(*texts), _lines(*dict.fromkeys(thoughts)), tuple(calls), fields)


def _parts(content: Any, role: str) -> list[Mapping[str, Any]]:
    """Returns a message's content as typed parts. A number or any structured value becomes JSON text."""
    parts = [part for part in (content if isinstance(content, list) else [content]) if part is not None]
    if role == "tool":
        is_data = not all(isinstance(part, Mapping) and part.get("type") in TEXT_KINDS for part in parts)
    else:
        is_data = isinstance(content, Mapping) and not as_text(content)
    if is_data and not isinstance(content, str):
        return [{"text": as_json(content)}]
    return [part if isinstance(part, Mapping) else {"text": _verbatim(part)} for part in parts]


def _verbatim(value: Any) -> str:
    """Returns a string unstripped, as a chat template may keep it. Any other value gives its texts, or its JSON."""
    return value if isinstance(value, str) else "" if value is None else as_text(value) or as_json(value)


def _text_and_calls(value: Any, unused: set[str]) -> tuple[str, list[Call]]:
    """Splits a message into its text and its tool calls.

    LlamaFactory writes calls as JSON, which may follow the model's thoughts, or stand in <tool_call> tags.
    """
    if not isinstance(value, str):
        return "", _calls(value, unused)
    thoughts, end, rest = value.rpartition("</think>")
    tagged = TAGGED_CALL.findall(rest)
    found = [structure(text) for text in tagged or [rest]]
    failed: set[str] = set()
    calls = [call for each in found for call in _calls(each, failed)]
    if failed or not calls:  # such as a call in Python's notation, which stays the turn's text
        return value, []
    return (thoughts + end + (TAGGED_CALL.sub("", rest) if tagged else "")).strip(), calls


def _calls(value: Any, unused: set[str]) -> list[Call]:
    found, calls = structure(value), []
    for call in map(structure, found if isinstance(found, list) else [found]):
        function = structure(call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not function.get("name"):
            unused.add("tool calls that name no function")
            continue
        arguments: Any = next(
            (function[key] for key in ("arguments", "parameters", "args") if not is_blank(function.get(key))), {}
        )
        calls.append(Call(str(function["name"]), _parsed(arguments), call.get("call_id") or call.get("id")))
    return calls


def _parsed(arguments: Any) -> Any:
    """Parses a call's arguments, which the OpenAI API gives as JSON text, for templates. Invalid JSON stays text."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def _is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list) and not value)


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
