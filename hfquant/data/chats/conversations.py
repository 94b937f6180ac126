"""Chats, instructions with their outputs, and prompts with their answers, each as the turns of one conversation."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

from hfquant.data.cells import structure, without_filler
from hfquant.data.chats.messages import is_chat, read_text, read_tools, read_turns
from hfquant.data.columns import ANSWER_NAMES, CHAT_NAMES, PROMPT_NAMES, Columns, as_text, is_blank
from hfquant.data.samples import Turn
from hfquant.data.tables import Table


class Conversation(NamedTuple):
    turns: tuple[Turn, ...]
    template_arguments: dict[str, Any]
    unused: set[str]  # names of the row's parts that the turns leave out


@dataclass(frozen=True)
class ChatColumns:
    """The position of each column that holds a part of the conversation, in the order spoken."""

    options: int | None = None  # TRL's `chat_template_kwargs`
    tools: int | None = None
    system: int | None = None
    history: int | None = None  # earlier [prompt, answer] pairs
    prompt: int | None = None  # or the whole chat
    context: int | None = None  # Alpaca's `input`, which is part of the user's turn
    reasoning: int | None = None
    answer: int | None = None

    @property
    def positions(self) -> list[int]:
        return [position for position in astuple(self) if position is not None]

    def read(self, rows: list[list[Any]]) -> list[Conversation]:
        columns = {i: without_filler([row[i] for row in rows]) for i in self.positions}
        return [self._conversation({i: cells[row] for i, cells in columns.items()}) for row in range(len(rows))]

    def _conversation(self, cells: dict[int | None, Any]) -> Conversation:
        unused: set[str] = set()

        def text(position: int | None) -> str:
            return read_text(cells.get(position), unused)

        prompt, answer = (read_turns(cells.get(position), unused) for position in (self.prompt, self.answer))
        if not prompt and not is_chat(structure(cells.get(self.prompt))):
            prompt = [Turn("user", "\n\n".join(filter(None, map(text, (self.prompt, self.context)))))]
        if answer and answer[0].role in ("system", "developer", "user"):  # it may repeat the prompt, as `chosen` does
            prompt = [] if {turn.text.strip() for turn in prompt} <= {turn.text.strip() for turn in answer} else prompt
        answer = answer or [Turn("assistant", text(self.answer))]
        if reasoning := text(self.reasoning):
            answer[-1] = answer[-1]._replace(reasoning="\n".join(filter(None, [reasoning, answer[-1].reasoning])))
        turns = [*_history(cells.get(self.history), unused), *prompt, *answer]
        turns = [turn for turn in turns if turn.text or turn.role == "tool"]
        system = "\n".join(turn.text for turn in read_turns(cells.get(self.system), unused)) or text(self.system)
        if system and turns and turns[0].role != "system":
            turns.insert(0, Turn("system", system))
        elif system and turns and system != turns[0].content.strip():
            unused.add("system prompts beside a chat that has its own")

        options = structure(cells.get(self.options))
        if not isinstance(options, Mapping):
            unused.update([] if is_blank(options) else ["template options that are not a JSON object"])
            options = {}
        arguments = {str(key): value for key, value in options.items() if value is not None}
        if tools := [*read_tools(cells.get(self.tools), unused), *read_tools(arguments.pop("tools", None), unused)]:
            arguments["tools"] = tools
        return Conversation(tuple(turns), arguments, unused)


def _history(cell: Any, unused: set[str]) -> list[Turn]:
    if turns := read_turns(cell, unused):
        return turns
    found = structure(cell)
    for pair in found if isinstance(found, list) else [found]:
        if isinstance(pair, list) and len(pair) == 2:
            turns += [Turn("user", read_text(pair[0], unused)), Turn("assistant", read_text(pair[1], unused))]
        elif not is_blank(pair):
            unused.add("histories that are not pairs of a prompt and an answer")
    return turns


def find_layout(columns: Columns, candidates: list[int]) -> ChatColumns | None:
    """Finds which of the `candidates` columns make up a conversation, or returns None if none do.

    Its tools, template options and system prompt may be in any column, since a chat is not the same without them.
    """

    def first(*names: str) -> int | None:
        return next((i for i in columns.named(names) if i in candidates), None)

    def final_roles(position: int) -> list[str]:
        cells = map(structure, without_filler(columns.values[position][:20]))
        chats = (read_turns(cell, set()) for cell in cells if isinstance(cell, list))
        return [turns[-1].role for turns in chats if turns]

    reasoning = first("reasoningcontent", "reasoning", "thinking")
    if reasoning is not None and all(len(as_text(cell)) < 8 for cell in columns.values[reasoning]):
        reasoning = None  # a switch, such as "on" or "high"
    layout = ChatColumns(
        options=columns.first(["chattemplatekwargs"]),
        tools=columns.first(["tools", "functions"]),
        system=columns.first(["system", "systemprompt", "instructions"]),
        history=first("history"),
        reasoning=reasoning,
    )
    prompt, answer = first(*PROMPT_NAMES), first(*ANSWER_NAMES)
    if chats := [i for i in candidates if i not in (layout.history, layout.system) and final_roles(i)]:
        chat = next((i for i in columns.named((*CHAT_NAMES, *PROMPT_NAMES)) if i in chats), None)
        if chat is None and answer in chats:
            return replace(layout, prompt=prompt, answer=answer)
        chat = chats[0] if chat is None else chat
        if chat not in columns.named(PROMPT_NAMES) and "assistant" in final_roles(chat):  # it has its own answer
            return replace(layout, prompt=chat, reasoning=None)
        return replace(layout, prompt=chat, answer=answer)
    context = first(*(name for name in ("input", "context") if first(name) != prompt))
    is_instruction = prompt is not None and prompt == first("instruction")
    if prompt is None or (answer is None and not (is_instruction and context is not None)):
        return None
    return replace(layout, prompt=prompt, context=context, answer=answer)


def with_request_opened(table: Table) -> Table:
    """Unpacks a column of OpenAI API requests, as in batch files, into columns such as `messages` and `tools`."""

    def request(cell: Any) -> Mapping[str, Any] | None:
        found = structure(cell) if isinstance(cell, str) else cell
        return found if isinstance(found, Mapping) and is_chat(structure(found.get("messages"))) else None

    if (
        name := next((name for name, cell in zip(table.columns, table.rows[0], strict=False) if request(cell)), None)
    ) is None:
        return table
    records = [dict(zip(table.columns, row, strict=False)) for row in table.rows]
    for record in records:
        if inner := request(record[name]):
            del record[name]
            record.update(inner)
    return Table.of_records(records, table.notes)
