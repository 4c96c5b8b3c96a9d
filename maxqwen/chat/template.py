"""Renders a chat template with transformers, which runs it in Jinja's sandbox."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from maxqwen.chat.quoting import unquote
from maxqwen.errors import UserError


@functools.cache
def load_template_engine() -> Callable[..., Any]:
    """Imports transformers, which takes a second or two, and returns its function that renders templates."""
    # On import it warns that it cannot run models without PyTorch, which is no concern of ours.
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def render_template(template: str, origin: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    """Returns what the template writes for `messages`. Any failure is a `UserError` that names `origin`."""
    import jinja2.sandbox

    render = load_template_engine()
    try:
        [text], _ = render([messages], chat_template=template, **variables)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{origin}: line {error.lineno} of the chat template is not valid: {error.message}") from None
    except jinja2.sandbox.SecurityError as error:
        raise UserError(f"{origin}: the chat template tried something that its sandbox forbids: {error}") from None
    except Exception as error:  # A template is a program from the model's folder, and can fail in any way.
        raise UserError(f"{origin}: the chat template failed on these messages: {unquote(str(error))}") from None
    return text
