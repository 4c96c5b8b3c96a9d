"""Reads a config: its chain of base files, the file itself, then `key=value` overrides, checked by a schema."""

import difflib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
import yaml
from etils import epath

from maxqwen.config import document, values
from maxqwen.errors import UserError
from maxqwen.storage import files

_MAX_BYTES = 256 * 1024
_SUFFIXES = (".yml", ".yaml")


def recipes_dir() -> Path:
    """The bundled recipes: inside the package when it is installed from a wheel, configs/ in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"


class Given(pydantic.BaseModel):
    """Which of a command's settings came from where, by their dotted keys."""

    file: str
    written: dict[str, Any]  # what the file and its bases say, as JSON, with `${here}` and `${recipes}` left in
    overridden: list[str]


class Request(NamedTuple):
    """What a command asks for. It is not checked yet, since a run's saved settings may complete it."""

    settings: dict[str, Any]  # by dotted key
    given: Given
    origins: dict[values.Key, str]


def read_config[T: pydantic.BaseModel](schema: type[T], source: str, overrides: Sequence[str] = ()) -> T:
    """Reads the file or bundled recipe `source`. Of two overrides of one key, the later wins."""
    return validate(schema, read_request(schema, source, overrides))


def read_request(schema: type[pydantic.BaseModel], source: str, overrides: Sequence[str] = ()) -> Request:
    """The settings that `source` and the overrides name, without the defaults."""
    path = _locate(source, named_by=None)
    file_layers = list(_file_layers(path, ()))
    override_layers = [(path, _override_layer(override)) for override in overrides]
    settings, origins = _convert(schema, file_layers + override_layers, expand=True)
    written, _ = _convert(schema, file_layers, expand=False)
    overridden, _ = _convert(schema, override_layers, expand=False)
    given = Given(file=str(path), written=json.loads(json.dumps(written)), overridden=list(overridden))
    return Request(settings, given, origins)


def validate[T: pydantic.BaseModel](schema: type[T], request: Request) -> T:
    """Fills in the defaults, and names every setting that the schema refuses."""
    try:
        return schema.model_validate(_over_defaults(schema, values.nested(request.settings)))
    except pydantic.ValidationError as error:
        problems = dict.fromkeys(_explain(problem, request.origins, request.given.file) for problem in error.errors())
        raise UserError("\n".join(problems)) from None


def settings_of(config: pydantic.BaseModel) -> dict[str, Any]:
    """Every setting as JSON, by its dotted key."""
    return values.dotted(type(config), config.model_dump(mode="json"))


def dump_config(config: pydantic.BaseModel) -> str:
    """YAML with every setting spelled out, which `read_config` reads back equal."""
    settings = config.model_dump(mode="json", round_trip=True)
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Double quotes keep "None" apart from null, and are the one style that escapes every kind of line break.
        needs_quotes = text.lower() in values.NULL_WORDS or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _convert(
    schema: type[pydantic.BaseModel], layers: list[tuple[epath.Path, document.Mapping]], *, expand: bool
) -> tuple[dict[str, Any], dict[values.Key, str]]:
    settings: dict[str, Any] = {}
    origins: dict[values.Key, str] = {}
    for file, layer in layers:
        here = str(file.parent) if files.is_remote(file) else os.path.abspath(file.parent)
        converter = values.Converter(schema, {"recipes": str(recipes_dir()), "here": here} if expand else {})
        settings = values.merge(settings, converter.settings(layer))
        origins |= converter.origins
    return values.dotted(schema, settings), origins


def _locate(name: str, named_by: epath.Path | None) -> epath.Path:
    name = name.replace("${recipes}", str(recipes_dir()))
    path = files.user_path(name)
    if named_by is not None and not files.is_remote(path):
        path = files.user_path(named_by.parent / path)
    recipes = {file.stem: epath.Path(file) for file in sorted(recipes_dir().glob("*")) if file.suffix in _SUFFIXES}
    recipe = recipes.get(name.removesuffix(".yml").removesuffix(".yaml"))
    with files.reading(path):
        # A run folder may well be called like the recipe that wrote it, so only a file hides a recipe.
        if path.exists() and not path.is_dir():
            return path
        if recipe is not None:
            return recipe
        if path.is_dir():
            raise UserError(f"{path} is a folder; name a YAML file")
    near = difflib.get_close_matches(path.stem, recipes, n=1)
    hint = f"Did you mean the recipe {near[0]}?" if near else f"The bundled recipes are: {', '.join(recipes)}."
    raise UserError(f"{path} is neither a file nor a bundled recipe. {hint}")


def _file_layers(path: epath.Path, children: tuple[str, ...]) -> Iterator[tuple[epath.Path, document.Mapping]]:
    """Yields the file's bases, deepest first, and then the file."""
    identity = str(path) if files.is_remote(path) else os.path.realpath(path)
    if identity in children:
        raise UserError(f"base_config goes in a circle: {' -> '.join((*children, identity))}")
    if len(children) > document.MAX_DEPTH:
        raise UserError(f"{path}: base_config is chained deeper than the limit of {document.MAX_DEPTH} files")
    root = document.parse_document(files.read_text(path, max_bytes=_MAX_BYTES), lambda line: f"{path}:{line}")
    if root is None:
        return
    if not isinstance(root, document.Mapping):
        raise UserError(f"{root.origin}: a config is made of `key: value` lines, with a space after each colon")
    base = root.entries.pop("base_config", None)
    if base is not None:
        if not isinstance(base, document.Scalar):
            raise UserError(f"{base.origin}: base_config must be one path or recipe name")
        if base.text.lower() not in values.NULL_WORDS:
            try:
                base_path = _locate(base.text, named_by=path)
            except UserError as error:
                raise UserError(f"{base.origin}: base_config: {error}") from None
            yield from _file_layers(base_path, (*children, identity))
    yield path, root


def _override_layer(override: str) -> document.Mapping:
    key, equals, text = override.partition("=")
    key = key.strip().removeprefix("--")
    if not equals or not key:
        raise UserError(f"{override!r} is not an override; write key=value, with no space around '='")
    if key == "base_config":
        raise UserError("base_config can be set only in a file; name that config as the command's first argument")
    return document.Mapping({key: values.Override(text, "command line")}, "command line")


def _over_defaults(section: type[pydantic.BaseModel], settings: dict[str, Any]) -> dict[str, Any]:
    """Setting one key of a section keeps what the schema's default for that section gives its other keys."""
    filled = dict(settings)
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, pydantic.BaseModel):
            default = field.default
            beneath = default.model_dump(exclude_unset=True) if isinstance(default, pydantic.BaseModel) else {}
            if name in settings or field.is_required():
                filled[name] = _over_defaults(field.annotation, values.merge(beneath, settings.get(name, {})))
    return filled


def _explain(problem: Any, origins: dict[values.Key, str], file: str) -> str:
    key = tuple(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{file}: {'.'.join(key)} is required"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
    if isinstance(problem["input"], dict):  # A rule about a whole section, which no one line broke.
        return f"{file}: {'.'.join(key)}: {message}" if key else f"{file}: {message}"
    while key not in origins and key[:-1] in origins:  # Drops list positions and pydantic's union labels.
        key = key[:-1]
    where, name = origins.get(key, file), ".".join(key)
    if message.startswith("Input should"):
        return f"{where}: {name} must{message.removeprefix('Input should')}, not {problem['input']!r}"
    return f"{where}: {name}: {message}"
