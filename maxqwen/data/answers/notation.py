"""Undoes the ways in which one value can be dressed: LaTeX, Markdown, currency signs and Unicode."""

import re
import unicodedata

_FUNCTION = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|exp|sqrt|abs")
_SHORT_WORDS = "or|to|is|of|in|no|on|at|by|as|so|be|it|he|we|if|ok|tv"
_WORD = re.compile(rf"(?<![\\A-Za-z_])(?:[A-Za-z]{{3,}}|(?i:{_SHORT_WORDS})\b)(?!_)|[\u3400-\u9fff]+")
_NOT_WORDS = re.compile(r"\\(?:begin|end|operatorname)\{[^{}]*\}|_\{[^{}]*\}")
_APPROXIMATELY = r"(?:about|approximately|approx\.?|around|roughly|exactly|indeed|therefore|thus|then|still|actually)"
_FILLER = re.compile(rf"(?:[,\s]*{_APPROXIMATELY}[,:\s]+)*", re.IGNORECASE)

# NFKC would do most of this, but it also turns 5² into 52.
_CHARACTERS = str.maketrans(
    {chr(0xFF01 + offset): chr(0x21 + offset) for offset in range(94)}
    | dict.fromkeys("−–‐‑", "-")
    | dict.fromkeys("\u00a0\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u200b\ufeff\ufe0f✅✔✓☑🎉👉", "")
    | {"×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "≈": r"\approx ", "°": r"^\circ "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "∪": r"\cup ", "。": ".", "’": "'"}
    | {c: r" \frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", c).split("⁄")) for c in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"√\s*(\d+(?:\.\d+)?|[a-z])", r"\\sqrt{\1}"),
        (r"(?:√|(?<![\\a-z])sqrt)\s*\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\\\\", "\0"),  # A matrix's row break, set aside so that its second half starts no command.
        (r"\{,\}|,\\!\s*", ","),
        (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])|\\!", ""),
        (r"\\[,;: ]|\\q?quad|~", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\?[$€£¥₹]|\\[()\[\]]|`", ""),
        (r"\\%", "%"),
        (r"(?<=[\w)])\*\*(?=[\d(])", "^"),
        (r"\*\*+|__+", ""),
        (r"\0", r"\\\\"),
        (r"\s+", " "),
    )
]
_STYLE = re.compile(r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mathit|mbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_MAX_WRAPPERS = 3


def tidy(text: str) -> str:
    """Rewrites a value as plain LaTeX. `\\text{}` stays, because it tells units from variables."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda run: f"^{{{run[0].translate(_SUPERSCRIPTS)}}}", text.translate(_CHARACTERS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    for _ in range(_MAX_WRAPPERS):
        text = _STYLE.sub(r"\1", text)
    return _trim(text)


def unwrap(text: str) -> str:
    """Rewrites a value as `tidy` does, and also opens text commands such as `\\text{}`."""
    text = tidy(text)
    for _ in range(_MAX_WRAPPERS):
        text = _TEXT.sub(r" \1 ", text)
    return _trim(re.sub(r"\s+", " ", text))


def without_filler(plain: str) -> str:
    """Removes the words that may open an answer and say nothing, such as "approximately"."""
    filler = _FILLER.match(plain)
    return plain[filler.end() if filler else 0 :]


def words(text: str) -> list[str]:
    """The words of prose in a text, as opposed to variables, functions and commands."""
    return [word for word in _WORD.findall(_NOT_WORDS.sub(" ", text)) if not _FUNCTION.fullmatch(word)]


def starts_with_value(plain: str) -> bool:
    """Whether the text opens with a number, a formula or a choice, as opposed to prose."""
    plain = without_filler(plain)
    return bool(re.match(r"[-+(\[.]*(?:\d|\\[a-z{])|[A-Za-z]\w? ?=|\(?[A-J]\)", plain)) or not words(plain)


def _trim(text: str) -> str:
    return text.lstrip(" *_\"'").rstrip(' .,;:*_"')
