"""`data.prompt`: a text with the names of columns in braces, which LaTeX's braces pass through."""

import re
from collections.abc import Callable

from maxqwen.errors import UserError

_NAME = r"[^\W\d](?:[\w .-]*\w)?"
_PIECE = re.compile(
    r"(?P<line_break>\\n(?![a-z]))"
    rf"|(?:\\[A-Za-z]+(?:\[\w*\])?|[\^_])(?:\{{[^{{}}]*\}}|\{{\{{{_NAME}\}}\}})+"  # \frac{a}{b}, x^{n}
    rf"|\{{\{{ *(?P<doubled>{_NAME}) *\}}\}}"
    rf"|\{{(?P<single>{_NAME})\}}"
)


class Template:
    """A prompt in which `{name}` and `{{ name }}` stand for a column, except as the argument of a LaTeX command."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = [name for piece in _PIECE.finditer(text) if (name := piece["doubled"] or piece["single"])]
        if not self.columns:
            raise UserError(
                f"data.prompt names no column, so every prompt would be {text[:60]!r}. Write a column as {{question}}"
            )

    def fill(self, value_of: Callable[[str], str]) -> str:
        """Inserts each column's value, in one pass, so that braces and backslashes in a value stay as they are."""

        def replacement(piece: re.Match[str]) -> str:
            name = piece["doubled"] or piece["single"]
            return value_of(name) if name else "\n" if piece["line_break"] else piece[0]

        return _PIECE.sub(replacement, self._text)
