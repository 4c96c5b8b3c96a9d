"""Turns a parsed document's text into the types that the schema asks for."""

import decimal
import math
import re
import types
import typing
from typing import Any

import pydantic

from maxqwen.config import document
from maxqwen.config.document import Mapping, Node, Scalar, Sequence
from maxqwen.config.suggestions import suggest_key
from maxqwen.errors import UserError

NULL_WORDS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_INFINITY = re.compile(r"[+-]?\.?inf", re.IGNORECASE)
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", types.NoneType: "null"}
_NO_MATCH = object()
_MAX_UNKNOWN_SHOWN = _MAX_KEY_CHARS = 100

type Key = tuple[str, ...]


class Converter:
    """Converts one file or one override, and records where each of its keys was set."""

    def __init__(self, schema: type[pydantic.BaseModel], places: dict[str, str]) -> None:
        self._schema = schema
        self._places = places
        self._unknown: list[tuple[str, str]] = []
        self.origins: dict[Key, str] = {}

    def settings(self, root: Mapping) -> dict[str, Any]:
        """Names all unknown keys at once, since a config from another trainer has dozens."""
        values = self._section(root, self._schema, ())
        lines = [
            f"{origin}: unknown key {key}. {suggest_key(key, self._schema)}"
            for origin, key in self._unknown[:_MAX_UNKNOWN_SHOWN]
        ]
        if lines:
            raise UserError("\n".join(lines))
        return values

    def _section(self, node: Mapping, section: type[pydantic.BaseModel], key: Key) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for written, child in node.entries.items():
            name, _, rest = written.partition(".")
            field = section.model_fields.get(name)
            if field is None or (rest and not any(map(_has_keys, _options(field.annotation)))):
                self._unknown.append((child.origin, ".".join((*key, written))[:_MAX_KEY_CHARS]))
                continue
            if rest:
                child = Mapping({rest: child}, child.origin)
            value = self._value(child, field.annotation, (*key, name))
            if name in values and not (isinstance(value, dict) and isinstance(values[name], dict)):
                first = self.origins[*key, name]
                raise UserError(f"{child.origin}: {'.'.join((*key, name))} is repeated; it is also at {first}")
            values = merge(values, {name: value})
            self._record((*key, name), child, is_leaf=not isinstance(value, dict))
        return values

    def _record(self, key: Key, node: Node, *, is_leaf: bool) -> None:
        if is_leaf and key in self.origins:
            raise UserError(f"{node.origin}: {'.'.join(key)} is repeated; it is also at {self.origins[key]}")
        self.origins[key] = node.origin

    def _value(self, node: Node, annotation: Any, key: Key) -> Any:
        options = _options(annotation)
        if isinstance(node, Override):
            node = node.parsed(structured=any(_has_keys(option) or _is_list(option) for option in options))
        for option in sorted(options, key=_strictness):
            value = self._as(node, option, key)
            if value is not _NO_MATCH:
                return value
        raise UserError(f"{node.origin}: {'.'.join(key)} must be {_describe(options)}, not {_show(node)}")

    def _as(self, node: Node, option: Any, key: Key) -> Any:
        is_null = isinstance(node, Scalar) and not node.quoted and node.text.lower() in NULL_WORDS
        if option is types.NoneType:
            return None if is_null else _NO_MATCH
        if typing.get_origin(option) is typing.Literal:
            choices = typing.get_args(option)
            matches = (c for c in choices if isinstance(node, Scalar) and _is_choice(node.text, c))
            return next(matches, _NO_MATCH)
        if is_null:
            if isinstance(node, Scalar) and not node.text and (option is str or _is_section(option)):
                return "" if option is str else {}  # The second is a section whose keys are all commented out.
            return _NO_MATCH
        if _is_list(option):
            return self._list(node.items if isinstance(node, Sequence) else [node], option, key)
        if _has_keys(option):
            if not isinstance(node, Mapping):
                return _NO_MATCH
            if _is_section(option):
                return self._section(node, option, key)
            value_type = typing.get_args(option)[1]
            return {name: self._value(child, value_type, (*key, name)) for name, child in node.entries.items()}
        if not isinstance(node, Scalar):
            return _NO_MATCH
        return _scalar(re.sub(r"\$\{(\w+)\}", lambda found: self._places.get(found[1], found[0]), node.text), option)

    def _list(self, items: list[Node], option: Any, key: Key) -> Any:
        item_types = typing.get_args(option)
        if typing.get_origin(option) is list or item_types[-1] is Ellipsis:
            item_types = item_types[:1] * len(items)
        if len(item_types) != len(items):
            return _NO_MATCH
        values = [self._value(item, item_types[index], (*key, str(index))) for index, item in enumerate(items)]
        return typing.get_origin(option)(values)


class Override(Scalar):
    """A value from the command line. It is read as YAML only where that is meant, so `a: b # c` stays text."""

    def parsed(self, *, structured: bool) -> Node:
        text = self.text.strip()
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        if quoted or (structured and text.startswith(("[", "{"))):
            return document.parse_document(text, lambda _: self.origin) or self
        return Scalar(self.text, self.origin)


def merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key; any other value, a list too, replaces the one beneath."""
    merged = dict(base)
    for name, value in top.items():
        beneath = merged.get(name)
        merged[name] = merge(beneath, value) if isinstance(value, dict) and isinstance(beneath, dict) else value
    return merged


def dotted(section: type[pydantic.BaseModel], settings: dict[str, Any]) -> dict[str, Any]:
    """Opens the sections, and leaves whole a setting whose value has keys of its own."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        kind: Any = section.model_fields[name].annotation
        if _is_section(kind):
            flat |= {f"{name}.{key}": inner for key, inner in dotted(kind, value).items()}
        else:
            flat[name] = value
    return flat


def nested(settings: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `dotted`."""
    root: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        inner = root
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    return root


def _is_section(option: Any) -> bool:
    return isinstance(option, type) and issubclass(option, pydantic.BaseModel)


def _has_keys(option: Any) -> bool:
    return _is_section(option) or typing.get_origin(option) is dict


def _is_list(option: Any) -> bool:
    return typing.get_origin(option) in (list, tuple)


def _options(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints, which pydantic checks afterwards."""
    origin = typing.get_origin(annotation)
    if isinstance(annotation, typing.TypeAliasType):
        return _options(annotation.__value__)
    if origin is typing.Annotated:
        return _options(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [option for member in typing.get_args(annotation) for option in _options(member)]
    return [annotation]


def _strictness(option: Any) -> int:
    """Orders a union so that text, which accepts anything, comes after the rest, and a list of one comes last."""
    order = (typing.Literal, types.NoneType, bool, int, float)
    kind = typing.get_origin(option) or option
    return order.index(kind) if kind in order else len(order) + _is_list(option)


def _scalar(text: str, kind: Any) -> Any:
    word = text.strip()
    if kind is bool:
        return _BOOLEANS.get(word.lower(), _NO_MATCH)
    if kind is float and _INFINITY.fullmatch(word):
        return float(word.replace(".", ""))
    if kind not in (int, float):
        return text
    if not _NUMBER.fullmatch(word) or math.isinf(float(word)):
        return _NO_MATCH
    if kind is float:
        return float(word)
    number = decimal.Decimal(word)
    return int(number) if number == int(number) else _NO_MATCH


def _is_choice(text: str, choice: Any) -> bool:
    return text.lower() == choice.lower() if isinstance(choice, str) else _scalar(text, type(choice)) == choice


def _describe(options: list[Any]) -> str:
    names = []
    for option in options:
        if typing.get_origin(option) is typing.Literal:
            names.append("one of " + ", ".join(map(str, typing.get_args(option))))
        elif _is_list(option):
            items = typing.get_args(option)
            names.append(f"a list of {len(items)}" if len(items) > 1 and items[-1] is not Ellipsis else "a list")
        else:
            names.append("a section of keys" if _has_keys(option) else _NAMES.get(option, "text"))
    return " or ".join(names)


def _show(node: Node) -> str:
    if isinstance(node, Scalar):
        if node.text.lower() in NULL_WORDS and not node.quoted:
            return "null" if node.text else "empty"
        return repr(node.text[:60])
    return f"a list of {len(node.items)}" if isinstance(node, Sequence) else "a section of keys"
