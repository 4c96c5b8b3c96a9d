"""What the digests in run folders of format 1 cover, so that those runs resume and changed data is still refused.

They cover fewer columns than the model sees, and read a few LaTeX commands through their single backslashes.
Nothing is trained from these readings. They are part of the format, and must not change.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from maxqwen.data.answers.extraction import gold_answer
from maxqwen.data.cells import fold, is_empty, plain, scalar_text, task_of, whole_as_whole
from maxqwen.data.columns import Problem
from maxqwen.data.conversations import ChatColumns, Conversation
from maxqwen.data.messages import REASONING, ROLES, Message, content_text, objects
from maxqwen.data.tables.row import Row, flatten
from maxqwen.errors import UserError

_QUESTIONS = ("question", "problem", "prompt", "query", "input")
_ANSWERS = (
    *("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "expected_answer", "gold", "target"),
    *("solution", "response", "label"),
)
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
_COMPLETIONS = ("completion", "response", "output", "solution", "answer")
_EATEN_BACKSLASH = re.compile(r"\x08(?=[a-z])|\x0c(?=rac|box|orall)|\t(?=imes\b|ext\{|heta\b)|\r(?=ight\b)")


def stored_problem(row: Row, question: str | None, answer: str | None, needs: Sequence[str]) -> Problem | None:
    """Reads a row as an RL run of format 1 did, or gives None for a row that no such run can have had."""
    cells = _with_unix_lines(row)
    texts = _question_and_answer(cells, question, answer, needs)
    if not texts:
        return None
    task = None if "answer" in needs else task_of(dataclasses.replace(row, cells=cells))
    return Problem(texts[0], texts[1], row.origin, task)


def _question_and_answer(
    given: dict[str, Any], question: str | None, answer: str | None, needs: Sequence[str]
) -> list[str] | None:
    cells = {fold(name): cell for name, cell in flatten(given).items()}
    texts = {"question": "", "answer": ""}
    for role, named, usual in (("question", question, _QUESTIONS), ("answer", answer, _ANSWERS))[: len(needs)]:
        cell = cells.get(_first(cells, named, usual))
        if isinstance(cell, list) and len(cell) == 1:
            cell = cell[0].get("content") if isinstance(cell[0], dict) else cell[0]
        try:
            text = _with_backslashes(scalar_text(cell, role)).replace("\r\n", "\n").strip()
        except UserError:
            return None
        texts[role] = text if role == "question" else whole_as_whole(gold_answer(text) or "")
        if not texts[role]:
            return None
    return list(texts.values())


class Format1Columns(ChatColumns):
    """Reads the conversations that an SFT run's digest covers."""

    def read(self, row: Row) -> Conversation:
        """Reads a row as format 1 did. A row that no such run can have had gives no messages."""
        given = _with_unix_lines(row).items()
        cells = {fold(name): cell for name, cell in given if isinstance(cell, str) or not is_empty(cell)}
        try:
            messages = self._messages(cells)
            if (system := cells.get("system") or cells.get("systemprompt")) and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": content_text(system)})
            tools = objects(cells.get("tools") or [], "tools")
        except (UserError, LookupError, TypeError, ValueError):
            return Conversation(row.origin, [], None)
        asked = False
        for message in messages:
            asked |= message["role"] == "user"
            if message["role"] == "assistant" and not asked:
                message["weight"] = 0
            for key in ("content", "reasoning_content"):
                if message["role"] != "tool" and isinstance(message.get(key), str):
                    message[key] = _with_backslashes(message[key])
        return Conversation(row.origin, plain(messages), plain(tools) or None)

    def _messages(self, cells: dict[str, Any]) -> list[Message]:
        if (chat := _first(cells, None, _CHATS)) and not (self.prompt or self.completion):
            return list(map(_message, objects(cells[chat], chat)))
        asked = cells[prompt := _first(cells, self.prompt, _PROMPTS)]
        if prompt == "instruction" and cells.get("input"):
            asked = f"{content_text(asked)}\n\n{content_text(cells['input'])}"
        context = [each | {"weight": 0} if each["role"] == "assistant" else each for each in _side(asked, "user")]
        return context + _side(cells[_first(cells, self.completion, _COMPLETIONS)], "assistant")


def _with_unix_lines(row: Row) -> dict[str, Any]:
    return {
        name: re.sub(r"\r\n?", "\n", cell) if row.delimiter and isinstance(cell, str) else cell
        for name, cell in row.cells.items()
    }


def _first(cells: dict[str, Any], named: str | None, usual: Sequence[str]) -> str:
    return next((name for name in map(fold, [named] if named else usual) if name in cells), "")


def _with_backslashes(text: str) -> str:
    return _EATEN_BACKSLASH.sub(lambda eaten: json.dumps(eaten[0]).strip('"'), text)


def _side(cell: Any, role: str) -> list[Message]:
    return list(map(_message, objects(cell, role) if isinstance(cell, list) else [{"role": role, "content": cell}]))


def _message(given: dict[str, Any]) -> Message:
    entry = {key: value for key, value in given.items() if value is not None}
    speaker = str(entry.pop("role", entry.pop("from", None))).strip().lower()
    content = entry.pop("content", entry.pop("value", None))
    if (role := ROLES[speaker]) != "assistant":
        parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
        if role == "tool" and isinstance(content, dict | list) and not (parts and content):
            content = json.dumps(plain(content), ensure_ascii=False, default=str)
        return entry | {"role": role, "content": content_text(content)}
    calls = entry.pop("tool_calls", entry.pop("function_call", None))
    if speaker == "function_call":
        calls = content
        content = None
    message: Message = {"weight": 1} | entry | {"role": role, "content": content_text(content)}
    if isinstance(message["weight"], str):
        message["weight"] = int(message["weight"])
    if reasoning := next(filter(str.strip, [content_text(message.pop(key, None)) for key in REASONING]), None):
        message["reasoning_content"] = reasoning
    for call in objects(calls or [], "tool_calls"):
        function = call.get("function") or call
        [arguments] = objects(function.get("arguments") or {}, "arguments")
        called = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        message.setdefault("tool_calls", []).append(({"id": call["id"]} if call.get("id") else {}) | called)
    return message
