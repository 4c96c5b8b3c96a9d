"""Turns YAML text or Python values into PyYAML's tree of nodes, in which every scalar is still text.

YAML's own guesses (`no` is false, `010` is 8, `2e-5` is a string) are turned off, so that the schema decides the types.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import yaml

from maxqwen.errors import UserError

MAX_DEPTH = 16
_MAX_ALIASES = 100
_MAX_VALUES = 10_000

# A scalar's tag says how it was written, which decides whether `null` or `[a]` is text.
YAML_TAG = "tag:yaml.org,2002:"
QUOTED = f"{YAML_TAG}str"
UNQUOTED = "unquoted"
COMMAND_LINE = "command line"
PYTHON_STRING = "Python string"
PYTHON_OBJECT = "Python object"  # such as a number or None, which a text setting refuses
_ALLOWED_TAGS = {YAML_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}


def parse_yaml(text: str, origin_of_line: Callable[[int], str]) -> yaml.Node | None:
    """Returns the text's one YAML document, or None when it is empty. Errors begin with `origin_of_line(line)`."""
    try:
        return _Loader(text).only_document()
    except _Refused as error:
        raise UserError(f"{origin_of_line(error.line)}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "a tab; indent and separate with spaces" if "'\\t'" in str(error.problem) else error.problem
        if pasted := re.search(r"^[ \t]*\xa0|:\xa0", text, re.MULTILINE):
            line = text.count("\n", 0, pasted.end()) + 1
            problem = "a non-breaking space; type a plain one"
        start = error.context_mark
        context = f" ({error.context} that starts on line {start.line + 1})" if start and start.line + 1 != line else ""
        raise UserError(f"{origin_of_line(line)}: not valid YAML: {problem}{context}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{origin_of_line(line)}: not valid YAML: control character {error.character:#04x}") from None


def from_python(value: Any) -> yaml.Node:
    """Returns the tree of a Python value."""
    if isinstance(value, Mapping):
        entries = [(yaml.ScalarNode(QUOTED, str(key)), from_python(item)) for key, item in value.items()]
        return yaml.MappingNode(f"{YAML_TAG}map", entries)
    if isinstance(value, list | tuple):
        return yaml.SequenceNode(f"{YAML_TAG}seq", [from_python(item) for item in value])
    if isinstance(value, os.PathLike):
        return yaml.ScalarNode(QUOTED, os.fsdecode(value))
    if isinstance(value, str):
        return yaml.ScalarNode(PYTHON_STRING, str(value))
    if getattr(value, "ndim", 0):  # An array of NumPy or JAX.
        return from_python(list(value))
    # A NumPy scalar prints as the number that was typed: float32(1e-5) gives 1e-05, where `item` adds rounding.
    return yaml.ScalarNode(PYTHON_OBJECT, str(value))


class _Refused(Exception):
    """The text is valid YAML that a config may not hold, at the given node or event."""

    def __init__(self, problem: str, place: Any) -> None:
        super().__init__(problem)
        self.line = place.start_mark.line + 1


class _Loader(yaml.SafeLoader):
    """Adds what PyYAML lacks: it lets a repeated key win silently, and has no limit on what aliases expand to."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._aliases = 0
        self._values = 0
        self._anchor_sizes: dict[str, int] = {}

    def only_document(self) -> yaml.Node | None:
        root = None
        while self.check_node():
            start = self.peek_event()
            node: Any = self.get_node()
            self._anchor_sizes.clear()
            if (node.tag, node.value) == (UNQUOTED, ""):  # As after a closing `---`.
                continue
            if root is not None:
                raise _Refused("a second YAML document; a config is one", start)
            root = node
        return root

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        is_unquoted = kind is yaml.ScalarNode and implicit[0] and value != "<<"
        return UNQUOTED if is_unquoted else super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        values_before = self._values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchor_sizes:
                raise _Refused(f"*{event.anchor} names no finished anchor; quote text that starts with '*'", event)
            self._aliases += 1
            self._values += self._anchor_sizes[event.anchor]
        elif event.tag is None or event.tag in _ALLOWED_TAGS:
            self._values += 1
        else:
            raise _Refused(f"the tag {event.tag} is not supported; quote text that starts with '!'", event)
        for count, limit, unit in (
            (self._depth, MAX_DEPTH, "levels of nesting"),
            (self._aliases, _MAX_ALIASES, "aliases"),
            (self._values, _MAX_VALUES, "values, counting what aliases repeat"),
        ):
            if count > limit:
                raise _Refused(f"more than the limit of {limit:,} {unit}", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._anchor_sizes[event.anchor] = self._values - values_before
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _Refused("a key must be a plain name", key)
            if key.value in lines:
                raise _Refused(f"{key.value} is repeated; it is also at line {lines[key.value]}", key)
            lines[key.value] = key.start_mark.line + 1
        self.flatten_mapping(node)  # Puts what `<<` merges first, so that the mapping's own keys win below.
        node.value = list({key.value: (key, value) for key, value in node.value}.values())
        return node
