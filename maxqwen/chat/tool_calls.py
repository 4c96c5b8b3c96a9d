"""Reads the tool calls in a reply: Qwen3.5's `<function=...>` form, and the JSON form of Qwen3 and Hermes."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from maxqwen.chat.tools import CALL_CLOSE, CALL_OPEN

type Schema = Mapping[str, Any]

# A tag within a line is only mentioned, unless a call follows it.
_START = re.compile(rf"(?m:^){CALL_OPEN}\s*|{CALL_OPEN}\s*(?=\{{|<function=)")
_END = re.compile(rf"\s*{CALL_CLOSE}|(?=\s*(?:{CALL_OPEN}|\Z))")
_END_OF_MALFORMED = re.compile(rf"{CALL_CLOSE}|(?={CALL_OPEN})|\Z")
_FUNCTION = re.compile(r"<function=([^<>\n]+)>")
_FUNCTION_END = re.compile(rf"\s*(?:</function>|(?={CALL_CLOSE}))")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
# A value may mention any tag, so it ends only where the rest of a call follows. Its own closing tag may be missing.
_VALUE_END = re.compile(
    rf"</parameter>(?=\s*(?:<parameter=|</function>|{CALL_CLOSE}))"
    rf"|(?=</function>\s*{CALL_CLOSE}|{CALL_CLOSE}\s*{CALL_OPEN}|(?<=\n)<parameter=(?P<next>[^<>\n]+)>)"
)
_JSON = json.JSONDecoder(strict=False)  # Models write line breaks into strings.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class ToolCall(NamedTuple):
    """A call that the model wrote.

    Attributes:
        name: the tool's name, which may be one that it was not offered.
        arguments: the values by name, each of the type that the tool's schema gives it. A value that does not fit its
            type, or has none, stays as it was written.
    """

    name: str
    arguments: dict[str, Any]


class MalformedCall(NamedTuple):
    """What began as a call and cannot be read as one."""

    text: str
    reason: str


class _CutOff(ValueError):
    """The text ends inside a value."""


def split_calls(content: str, tools: Sequence[Schema] | None) -> list[str | ToolCall | MalformedCall]:
    """Divides what follows a reply's reasoning into its calls and the text around them."""
    functions = (_part(tool, "function") or tool for tool in tools or () if isinstance(tool, Mapping))
    schemas = {str(function.get("name")): _part(function, "parameters") for function in functions}
    parts: list[str | ToolCall | MalformedCall] = []
    at = 0
    while start := _START.search(content, at):
        parts.append(content[at : start.start()])
        read = _json_call if content.startswith("{", start.end()) else _tagged_call
        try:
            call, at = read(content, start.end(), schemas)
            at = _expect(_END, content, at, CALL_CLOSE).end()
            parts.append(call)
        except (ValueError, RecursionError) as error:
            at = next(_END_OF_MALFORMED.finditer(content, start.end())).end()
            at = len(content) if isinstance(error, _CutOff) else at
            parts.append(MalformedCall(content[start.start() : at], str(error)))
    return [part for part in (*parts, content[at:]) if part]


def _json_call(text: str, at: int, schemas: Mapping[str, Schema]) -> tuple[ToolCall, int]:
    try:
        call, at = _JSON.raw_decode(text, at)
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error.msg}") from None
    if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError('it needs a "name", and "arguments" that are an object')
    _check_portable(call | {"arguments": arguments})
    schema = schemas.get(call["name"], {})
    for key, value in arguments.items():
        if isinstance(value, str) and "string" not in (types := _types_of(key, schema)):
            arguments[key] = _typed(value, types)
    return ToolCall(call["name"], arguments), at


def _tagged_call(text: str, at: int, schemas: Mapping[str, Schema]) -> tuple[ToolCall, int]:
    function = _expect(_FUNCTION, text, at, "<function=NAME> or a JSON object")
    name = function[1].strip()
    schema = schemas.get(name, {})
    arguments: dict[str, Any] = {}
    at = function.end()
    while parameter := _PARAMETER.match(text, at):
        key = parameter[1].strip()
        if key in arguments:
            raise ValueError(f"it gives {key} twice")
        end = _end_of_value(text, parameter.end(), _part(schema, "properties"), {key, *arguments})
        # Exactly one line break at each end belongs to the form: code keeps its indentation and its last blank line.
        value = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(value, _types_of(key, schema))
        at = end.end()
    return ToolCall(name, arguments), _expect(_FUNCTION_END, text, at, "<parameter=NAME> or </function>").end()


def _end_of_value(text: str, start: int, known: Schema, given: set[str]) -> re.Match[str]:
    for end in _VALUE_END.finditer(text, start):
        if not end["next"] or (end["next"] not in given and (end["next"] in known or not known)):
            return end
    raise _CutOff("it is cut off, or lacks </parameter> and </function>")


def _expect(pattern: re.Pattern[str], text: str, at: int, what: str) -> re.Match[str]:
    if found := pattern.match(text, at):
        return found
    raise ValueError(f"{what} was expected" if text[at:].strip() else "it is cut off")


def _typed(text: str, types: set[str]) -> Any:
    """A value has no type of its own: `007` and `true` are text wherever the schema wants nothing else."""
    with contextlib.suppress(ValueError, RecursionError):
        value = _JSON.decode(_PYTHON_WORDS.get(text.strip(), text))
        _check_portable(value)
        kind = _TYPE_NAMES[type(value)]
        if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
            return value
        if kind == "number" and "integer" in types and value.is_integer():
            return int(value)
    return text


def _check_portable(value: Any) -> None:
    """Python's decoder lets through NaN, infinity and halves of characters, which no client or tokenizer takes."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()


def _types_of(key: str, parameters: Schema) -> set[str]:
    """The JSON types that a parameter may have: none if the tool has no such parameter, and all if it names none."""
    properties = _part(parameters, "properties")
    if key not in properties:
        return set()
    types: set[str] = set()
    followed = set()
    waiting = [properties[key]]
    while waiting:
        if not isinstance(schema := waiting.pop(), Mapping):
            continue
        types.update(map(str, _listed(schema.get("type", []))))
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum", []))
        types.update(_TYPE_NAMES.get(type(value), "string") for value in values)
        waiting += [each for word in ("anyOf", "oneOf", "allOf") for each in _listed(schema.get(word))]
        if (reference := str(schema.get("$ref"))) not in followed:
            followed.add(reference)
            section, _, name = reference.removeprefix("#/").partition("/")
            waiting.append(_part(parameters, section).get(name))
    return types or set(_TYPE_NAMES.values())


def _part(schema: Schema, key: str) -> Schema:
    """Schemas come from users and clients, and any part of one may be missing or of another type."""
    part = schema.get(key)
    return part if isinstance(part, Mapping) else {}


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]
