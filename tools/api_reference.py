"""Generates docs/api.md from signatures and docstrings.

griffe reads the source without importing it, so optional packages such as Tunix need not be installed.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

_ROOT = Path(__file__).parents[1]
_LINE_LENGTH = 100
# The model's other members serve the trainer and the engine.
_ONLY_MEMBERS = {"Model": ("logits",)}
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
_INTRODUCTION = """\
# Python interface

`make docs` generates this page from the docstrings. The names here are public, and all others may change.
"""


def api_page() -> str:
    """Returns the page, with an entry for each public name."""
    loader = griffe.GriffeLoader(search_paths=[_ROOT], allow_inspection=False)
    package = loader.load("maxqwen")
    kernels = loader.load("kernels_pallas")
    tunix = package["integrations.tunix"]
    parts = [_INTRODUCTION]
    for module, names in ((package, package.exports), (kernels, ["gated_delta_rule"]), (tunix, tunix.exports)):
        parts.append(f"## {module.path}\n")
        items = {str(name): module[str(name)] for name in names or ()}
        for name, item in items.items():
            parts.extend(entry(item, f"{module.path}.{name}"))
            # Users need the members of what a function returns, though they never import its class.
            returned = getattr(item.returns, "canonical_path", "") if item.is_function else ""
            if returned.startswith("maxqwen.") and returned.rpartition(".")[2] not in items:
                parts.extend(entry(loader.modules_collection[returned], str(item.returns)))
    # Outside code, Markdown would take `<answer>` for HTML and hide it.
    return re.sub(r"(`+).*?\1|<", lambda found: found[0] if found[1] else "&lt;", "\n".join(parts), flags=re.DOTALL)


def entry(item: Any, title: str, level: int = 3) -> Iterator[str]:
    """Yields the paragraphs that describe a function, or a class with its public members, inherited ones too."""
    yield f"{'#' * level} `{title}`\n"
    yield f"```python\n{_signature(item)}\n```\n"
    yield from _paragraphs(item.docstring)
    if not item.is_class:
        return
    if constructor := item.all_members.get("__init__"):
        yield from _paragraphs(constructor.docstring)
    names = _ONLY_MEMBERS.get(item.name) or [name for name in item.all_members if not name.startswith("_")]
    members = [item.all_members[name] for name in names]
    described = {
        each.name: each.description
        for section in _sections(item.docstring)
        if section.kind is griffe.DocstringSectionKind.attributes
        for each in section.value
    }
    attributes = [each for each in members if each.is_attribute and (each.name in described or _is_declared(each))]
    if attributes:
        yield "".join(_attribute(each, described.get(each.name)) for each in attributes)
    for method in members:
        if method.is_function:
            yield from entry(method, f"{item.name}.{method.name}", level + 1)


def _sections(docstring: Any) -> list[Any]:
    return docstring.parse("google", warnings=False) if docstring else []


def _paragraphs(docstring: Any) -> Iterator[str]:
    """Yields a docstring as Markdown, with `Args:` and the like as lists. `entry` lists the `Attributes:`."""
    for section in _sections(docstring):
        if section.kind is griffe.DocstringSectionKind.text:
            yield f"{section.value}\n"
        elif section.kind is griffe.DocstringSectionKind.admonition:
            yield f"{section.title}:\n\n```\n{section.value.description}\n```\n"
        elif section.kind is griffe.DocstringSectionKind.examples:
            yield from (f"```\n{text}\n```\n" for _, text in section.value)
        elif section.kind is not griffe.DocstringSectionKind.attributes:
            yield f"{section.kind.value.capitalize()}:\n"
            yield "".join(
                _list_item(getattr(each, "name", "") or each.annotation, each.description) for each in section.value
            )


def _list_item(name: object, description: str) -> str:
    return "- " + ": ".join(filter(None, [f"`{name}`" if name else "", " ".join(description.split())])) + "\n"


def _is_declared(attribute: Any) -> bool:
    """A property or a field is public. What `__init__` assigns is public only if it is described."""
    return bool(attribute.labels & {"property", "class-attribute"} or attribute.docstring or attribute.value is None)


def _attribute(attribute: Any, description: str | None) -> str:
    annotation = f": {attribute.annotation}" if attribute.annotation else ""
    comment = attribute.lines[-1].partition("  # ")[2]
    own = attribute.docstring.value if attribute.docstring else comment
    return _list_item(f"{attribute.name}{annotation}", description or own)


def _signature(item: Any) -> str:
    if item.is_attribute:
        return "\n".join(item.lines)
    if item.is_class:
        head = f"class {item.name}"
        tail = ""
    else:
        head = f"{'async ' if 'async' in item.labels else ''}def {item.name}"
        tail = f" -> {item.returns}" if item.returns else ""
    parameters = [] if item.name in _ONLY_MEMBERS else list(_parameters(item))
    if item.is_class and not parameters:
        return head
    one_line = f"{head}({', '.join(parameters)}){tail}"
    if len(one_line) <= _LINE_LENGTH:
        return one_line
    return f"{head}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){tail}"


def _parameters(item: Any) -> Iterator[str]:
    has_star = False
    for parameter in item.parameters:
        stars = _STARS.get(parameter.kind, "")
        if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
            yield "*"
        has_star = bool(stars) or parameter.kind is griffe.ParameterKind.keyword_only
        if parameter.name not in ("self", "cls"):
            annotation = f": {parameter.annotation}" if parameter.annotation else ""
            default = f" = {parameter.default}" if parameter.default is not None and not stars else ""
            yield f"{stars}{parameter.name}{annotation}{default}"
