"""Prints docs/settings.md from the schema: `make settings`."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from maxqwen.config.schema import Config, Section

_INTRODUCTION = """\
# Settings

`make settings` generates this page from `maxqwen/config/schema.py`.

A config is a YAML file or the name of a recipe in `configs/`. `key=value` on the command line replaces the file's
value, and `base_config` names a file or recipe whose values lie beneath the file's own. In any text value,
`${recipes}` stands for the recipes' folder and `${here}` for the config file's own. Other relative paths start at the
working directory. An unknown or repeated key is an error.

```yaml
base_config: qwen35_0.8b_gsm8k
output_dir: runs/mine
data:
  train: my_problems.jsonl
```

| Key | Default | Meaning |
|---|---|---|
"""


def settings_page() -> str:
    return _INTRODUCTION + "".join(_rows(Config, ""))


def _rows(section: type[Section], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from _rows(kind, f"{prefix}{name}.")
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
        choices = f" One of {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
        yield f"| `{prefix}{name}` | {default} | {field.description}{choices} |\n"


if __name__ == "__main__":
    print(settings_page(), end="")
