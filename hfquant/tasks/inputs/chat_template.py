"""Writes a conversation through a model's chat template, and tells which parts of it the template leaves out.

A template silently skips whatever it was not written for: tools, calls, a role. So it is first run on a stand-in, in
which every text is a marker, and the markers missing from its output show what would be lost. If something would, the
conversation is given to it in another `Form`. A template that takes the conversation whole gets it unchanged.
"""

import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import Flag, auto
from functools import cached_property, reduce
from itertools import count
from operator import or_
from typing import Any, NamedTuple

from hfquant.common.progress import log
from hfquant.data.chats.messages import REASONING_KEYS
from hfquant.data.samples import Call, Sample, Turn, as_json, counted
from hfquant.errors import some

# Templates leave these out on purpose, as Qwen's does the reasoning of earlier turns, so no other form is tried.
REASONING, PREAMBLES, NAMES = "reasoning", "text beside a tool call", "speakers' names"
OPTIONAL = {REASONING, PREAMBLES, NAMES}
LINKS = {"id", "tool_call_id", "name"}  # a message's fields that only tie a result to its call


class Form(Flag):
    """The changes that fit a conversation to a template."""

    AS_GIVEN = 0
    CONTENT_AS_PARTS = auto()
    ARGUMENTS_AS_JSON = auto()
    CALL_IDS = auto()
    ONE_CALL_A_TURN = auto()
    DEVELOPER_AS_SYSTEM = auto()
    TOOLS_AS_TEXT = auto()
    CALLS_AS_TEXT = auto()
    RESULTS_AS_USER = auto()
    SYSTEM_AS_USER = auto()
    OTHERS_AS_USER = auto()  # any other role, and a system turn that is not the first


AS_TEXT = {
    Form.TOOLS_AS_TEXT: "tool lists",
    Form.CALLS_AS_TEXT: "tool calls",
    Form.RESULTS_AS_USER: "tool results",
    Form.SYSTEM_AS_USER: "system prompts",
    Form.OTHERS_AS_USER: "turns of other roles",
}
ALL_AS_TEXT = reduce(or_, AS_TEXT)
_ASK, _ANSWER, _RESULT, _CALL = Turn("user", "a"), Turn("assistant", "a"), Turn("tool", "a"), Call("a", {"a": "a"})
_TOOLS: dict[str, Any] = {"tools": [{}]}
_CALLING = [_ASK, Turn("assistant", "", calls=(_CALL,)), _RESULT, _ANSWER]
# A small conversation, its tools, and the forms to try in turn if the template loses a part of it.
TRIALS: tuple[tuple[list[Turn], dict[str, Any], list[Form]], ...] = (
    ([_ASK, _ANSWER], {}, [Form.CONTENT_AS_PARTS]),
    ([Turn("system", "a"), _ASK, _ANSWER], {}, [Form.SYSTEM_AS_USER]),
    ([Turn("developer", "a"), _ASK, _ANSWER], {}, [Form.DEVELOPER_AS_SYSTEM]),
    ([_ASK, _ANSWER], _TOOLS, [Form.TOOLS_AS_TEXT]),
    (
        _CALLING,
        _TOOLS,
        [
            Form.ARGUMENTS_AS_JSON,
            Form.CALL_IDS,
            Form.CALL_IDS | Form.ARGUMENTS_AS_JSON,
            Form.CALLS_AS_TEXT,
            Form.RESULTS_AS_USER,
            Form.CALLS_AS_TEXT | Form.RESULTS_AS_USER,
        ],
    ),
    ([_ASK, Turn("assistant", "", calls=(_CALL, _CALL)), _RESULT, _RESULT, _ANSWER], _TOOLS, [Form.ONE_CALL_A_TURN]),
)


class Fit(NamedTuple):
    """The form in which a template takes one conversation, and what that form costs."""

    form: Form
    lost: frozenset[str]  # the kinds of part that the template drops even in this form
    as_text: tuple[str, ...]  # the kinds of part that the form writes as a turn's text, as they have no other place


class ChatTemplate:
    """The chat template of one tokenizer. In the methods, `arguments` are a sample's `template_arguments`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.source = tokenizer, tokenizer.chat_template
        sources = self.source.values() if isinstance(self.source, dict) else [self.source]  # by name, if it has several
        # Data may set a template's variables, but not the other parameters, one of which replaces the template.
        reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations", "self"}
        self._names = set(re.findall(r"\w+", " ".join(sources))) - (reserved - {"documents"})
        self._fits: dict[int, Fit | None] = {}  # by the hash of a stand-in
        self._refusal, self._has_warned = "", False

    def render(self, turns: Sequence[Turn], arguments: Mapping[str, Any]) -> str | None:
        """Returns the conversation as the template writes it, or None if every form is refused or loses a part."""
        if (fit := self.fit(turns, arguments)) is None:
            return None
        if (text := self._written(turns, arguments, fit.form)) is None and not self._has_warned:
            log.warning(
                "The chat template fails on some conversations (%r), so their tools are written as text.", self._refusal
            )
            self._has_warned = True
        return text or self._written(turns, arguments, self._usual_form | ALL_AS_TEXT)

    def fit(self, turns: Sequence[Turn], arguments: Mapping[str, Any]) -> Fit | None:
        """Finds the least changed form of the conversation in which the template drops only `OPTIONAL` parts."""
        marked, marked_arguments, kinds = _stand_in(turns, arguments)
        shape = hash(repr((marked, marked_arguments)))
        if shape not in self._fits:
            self._fits[shape] = None
            for form in self._forms():
                if (lost := self._lost(marked, marked_arguments, kinds, form)) is not None and lost <= OPTIONAL:
                    given = _messages(marked, marked_arguments, Form.AS_GIVEN)
                    folded = (
                        AS_TEXT[flag]
                        for flag in AS_TEXT
                        if flag in form and _messages(marked, marked_arguments, flag) != given
                    )
                    self._fits[shape] = Fit(form, frozenset(lost), tuple(folded))
                    break
        return self._fits[shape]

    def reads(self, name: str) -> bool:
        """Whether the template mentions this variable, or this field of a message."""
        return name in self._names

    def _forms(self) -> Iterator[Form]:
        yield Form.AS_GIVEN
        yield (usual := self._usual_form)
        yield (usual := usual | Form.OTHERS_AS_USER)
        yield (usual := usual | Form.CALL_IDS | Form.ONE_CALL_A_TURN)
        yield usual | Form.CALLS_AS_TEXT | Form.RESULTS_AS_USER
        yield usual | ALL_AS_TEXT

    @cached_property
    def _usual_form(self) -> Form:
        """The changes that this template needs in general, found by running it on the small `TRIALS`."""
        form = Form.AS_GIVEN
        for turns, arguments, cures in TRIALS:
            for cure in (Form.AS_GIVEN, *cures):
                if (lost := self._lost(*_stand_in(turns, arguments), form | cure)) is not None and lost <= OPTIONAL:
                    form |= cure
                    break
        return form

    def _lost(self, turns: list[Turn], arguments: dict[str, Any], kinds: dict[str, str], form: Form) -> set[str] | None:
        """Returns the kinds of marker in a stand-in that the template drops, or None if the template refuses it."""
        if (text := self._written(turns, arguments, form)) is None:
            return None
        written = set(re.findall(r"mark\d+x", text.lower()))
        lost = {kind for marker, kind in kinds.items() if marker not in written}
        is_repr = "{'argument': " in text  # a template that expects JSON text prints a mapping as Python does
        return lost | {"tool calls"} if is_repr else lost

    def _written(self, turns: Sequence[Turn], arguments: Mapping[str, Any], form: Form) -> str | None:
        options = {name: value for name, value in arguments.items() if self.reads(name)}
        tools = None if Form.TOOLS_AS_TEXT in form else arguments.get("tools")
        try:
            return self.tokenizer.apply_chat_template(
                _messages(turns, arguments, form), tools, tokenize=False, **options
            )
        except Exception as error:  # a template is the model's own code, and may raise anything
            self._refusal = str(error)[:160]
            return None


def conversation_findings(samples: Sequence[Sample], template: ChatTemplate | None) -> list[str]:
    """Returns a clause for the log on each way in which conversations do not reach the model as written."""
    lost, as_text, plain = Counter[str](), Counter[str](), 0
    for sample in filter(lambda sample: sample.turns, samples):
        fit = template.fit(sample.turns, sample.template_arguments) if template else None
        names = {name for turn in sample.turns for name in turn.fields if name not in LINKS}
        names |= sample.template_arguments.keys() - {"tools"}
        lost.update(f"{name!r:.40}" for name in sorted(names) if not (template and fit and template.reads(name)))
        if fit:
            lost.update(sorted(fit.lost))
            as_text.update(fit.as_text)
        else:
            lost[NAMES] += any("name" in turn.fields and turn.role != "tool" for turn in sample.turns)
            plain += template is not None

    def listed(counts: Counter[str]) -> str:
        return some((f"{kind} in {counted(count, 'conversation')}" for kind, count in (+counts).items()), 12)

    reader = "the chat template" if template else "the model has no chat template, and"
    findings = [f"{reader} does not use {listed(lost)}"] if +lost else []
    if as_text:
        findings.append(f"the chat template has no place for {listed(as_text)}, so they are written as a turn's text")
    if plain:
        findings.append(f"the chat template refuses {counted(plain, 'conversation')}, read as plain text instead")
    return findings


def _stand_in(turns: Sequence[Turn], arguments: Mapping[str, Any]) -> tuple[list[Turn], dict[str, Any], dict[str, str]]:
    """Replaces each text of a conversation by a marker. Returns its turns, its arguments and each marker's kind."""
    kinds: dict[str, str] = {}
    ids: dict[str, str] = {}

    def mark(kind: str) -> str:
        kinds[marker := f"mark{len(kinds)}x"] = kind
        return marker

    def link(given: Any) -> str:
        """Replaces an id by a number of the same length, since some templates refuse any length but nine."""
        return ids.setdefault(str(given), str(len(ids)).zfill(len(str(given))))

    def marked(turn: Turn) -> Turn:
        content = "<think>" + mark(REASONING) + "</think>" if "</think>" in turn.content else ""
        if turn.content.rpartition("</think>")[2].strip():
            content += mark(PREAMBLES if turn.calls else "turns")
        calls = (
            Call(
                mark("tool calls"),
                {"argument": mark("tool calls")} if isinstance(call.arguments, Mapping) else mark("tool calls"),
                call.id and link(call.id),
            )
            for call in turn.calls
        )
        fields = {key: link(value) if key in LINKS else value for key, value in turn.fields.items()}
        fields |= {"name": mark(NAMES)} if "name" in fields and turn.role != "tool" else {}
        return Turn(turn.role, content, turn.reasoning and mark(REASONING), tuple(calls), fields)

    marked_arguments = dict(arguments)
    if "tools" in arguments:
        schema = {"type": "object", "properties": {"argument": {"type": "string", "description": "a"}}, "required": []}
        function = {"name": mark("tool lists"), "description": "a", "parameters": schema}
        marked_arguments["tools"] = [{"type": "function", "function": function}]
    return list(map(marked, turns)), marked_arguments, kinds


def _messages(turns: Sequence[Turn], arguments: Mapping[str, Any], form: Form) -> list[dict[str, Any]]:
    """Returns the conversation in this form, as the messages that `apply_chat_template` takes."""
    turns = list(turns)
    if Form.DEVELOPER_AS_SYSTEM in form:
        turns = [turn._replace(role="system") if turn.role == "developer" else turn for turn in turns]
    if Form.TOOLS_AS_TEXT in form and "tools" in arguments:
        first = turns.pop(0) if turns[0].role in ("system", "developer") else Turn("system", "")
        turns.insert(0, _joined(first, Turn(first.role, as_json(arguments["tools"]))))
    if Form.CALLS_AS_TEXT in form:
        turns = [turn._replace(content=turn._replace(reasoning="").text, calls=()) for turn in turns]
    if Form.CALL_IDS in form:
        turns = list(_with_ids(turns))
    if Form.ONE_CALL_A_TURN in form:
        turns = list(_one_call_a_turn(turns))
    return [_message(turn, form) for turn in _recast(turns, form)]


def _recast(turns: list[Turn], form: Form) -> list[Turn]:
    """Makes user turns of the roles that `form` names, and merges them with neighbours so that roles alternate."""
    found: list[Turn] = []
    was_recast = False
    for i, turn in enumerate(turns):
        is_opening = turn.role in ("system", "developer") and not i
        flag = (
            Form.SYSTEM_AS_USER if is_opening else Form.RESULTS_AS_USER if turn.role == "tool" else Form.OTHERS_AS_USER
        )
        if is_recast := turn.role not in ("user", "assistant") and flag in form:
            turn = Turn("user", turn.content)
        if found and found[-1].role == turn.role == "user" and (is_recast or was_recast):
            turn = _joined(found.pop(), turn)
        found.append(turn)
        was_recast = is_recast
    return found


def _joined(first: Turn, second: Turn) -> Turn:
    return first._replace(content="\n\n".join(filter(None, [first.content, second.content])))


def _with_ids(turns: list[Turn]) -> Iterator[Turn]:
    """Numbers the calls in nine characters, as Mistral's templates require, and gives each result its call's id."""
    numbers = count()
    waiting: dict[str, Call] = {}  # by its new id, each call that has no result yet
    for turn in turns:
        if turn.calls:
            waiting = {f"call{next(numbers):05}": call for call in turn.calls}
            turn = turn._replace(calls=tuple(call._replace(id=new) for new, call in waiting.items()))
        elif turn.role == "tool" and waiting:
            new = max(waiting, key=lambda new: waiting[new].id == turn.fields.get("tool_call_id"))
            turn = turn._replace(fields={"name": waiting.pop(new).name, **turn.fields, "tool_call_id": new})
        yield turn


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Puts each of a turn's further calls after the result of the one before it."""
    waiting: list[Turn] = []
    for turn in turns:
        while waiting and turn.role != "tool":
            yield waiting.pop(0)
        yield turn._replace(calls=turn.calls[:1])
        if waiting:
            yield waiting.pop(0)
        waiting += [Turn(turn.role, "", calls=(call,)) for call in turn.calls[1:]]
    yield from waiting


def _message(turn: Turn, form: Form) -> dict[str, Any]:
    content = [{"type": "text", "text": turn.content}] if Form.CONTENT_AS_PARTS in form else turn.content
    message = {"role": turn.role, "content": content, **turn.fields}
    if turn.reasoning:  # templates differ in what they call it
        message |= dict.fromkeys(REASONING_KEYS, turn.reasoning)
    for call in turn.calls:
        is_dumped = Form.ARGUMENTS_AS_JSON in form and not isinstance(call.arguments, str)
        function = {"name": call.name, "arguments": as_json(call.arguments) if is_dumped else call.arguments}
        message.setdefault("tool_calls", []).append(
            {**({"id": call.id} if call.id else {}), "type": "function", "function": function}
        )
    return message
