"""Reads the JSON files of a model's folder."""

import json
from typing import Any

from etils import epath

from maxqwen.errors import UserError
from maxqwen.storage import files


def read_json_object(path: epath.Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object. Any other content raises a `UserError` that names the file."""
    text = files.read_text(path)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON, or cut off: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object")
    return content
