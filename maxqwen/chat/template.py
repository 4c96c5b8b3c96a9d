"""Renders chat templates in Jinja's sandbox, in the dialect that Hugging Face templates are written in."""

import datetime
import functools
import json
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from maxqwen.chat.quoting import unquote
from maxqwen.errors import UserError


def render_template(template: str, origin: str, variables: dict[str, Any]) -> str:
    try:
        return _compile(template).render(variables)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{origin}: line {error.lineno} of the chat template is not valid: {error.message}") from None
    except jinja2.sandbox.SecurityError as error:
        raise UserError(f"{origin}: the chat template tried something that its sandbox forbids: {error}") from None
    except Exception as error:  # A template is a program from the model's folder, and can fail in any way.
        raise UserError(f"{origin}: the chat template failed on these messages: {unquote(str(error))}") from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for other trainers, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter sorts keys and escapes HTML, which would change the prompt.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(template)
