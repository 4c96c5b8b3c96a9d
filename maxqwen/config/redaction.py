"""Makes text from a model, a file or a user's code safe to show, by hiding secrets and escaping control codes."""

import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

# Control codes but for tab and newline, line separators, direction overrides, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_MASK = "***"
_PASSWORD_NAME = re.compile(r"(?:SECRETS?|PASS(?:WORD|WD|PHRASE|CODE)?|_PWD?)(?![A-Z])", re.IGNORECASE)
_KEY_NAME = re.compile(
    r"(?:KEYS?|TOKENS?|CRED(?:ENTIAL)?S?|AUTH(?:ORIZATION)?|BEARER|COOKIES?|JWT|WEBHOOK|_PAT|_SK|^SIG)(?![A-Z])",
    re.IGNORECASE,
)
# HF_TOKEN_PATH says where a secret is, and AUTH_TYPE what kind it is.
_ABOUT_A_SECRET = re.compile(r"_(?:PATH|FILE|DIR|SOCK|NAME|TYPE|MODE|METHOD|COLUMN|FIELD|USER|HOST)$", re.IGNORECASE)
_URL_LOGIN = re.compile(r"://([^\s/:@]*)(?::(\S+))?@")
_SETTING = re.compile(r"(?<![\w-])([\w-]+)(?:=|\": ?\")([^\s;&,\"]+)")  # in a query, a connection string or JSON
_SHORTEST_SECRET = 6
_UNMISTAKABLE = 12  # So many characters of a secret occur in no ordinary text.


def printable(text: str) -> str:
    """Masks secrets, and writes control codes as Python would escape them."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), masked(text))


def masked(value: Any) -> Any:
    """Returns text or JSON data with `***` in place of each secret that an environment variable holds."""
    # Read each time, since a user's code may load its keys late.
    secrets = {form for name in os.environ for form in _spellings(name, os.environ.get(name, ""))}
    return _masked(value, sorted(secrets, key=len, reverse=True))


def _masked(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {_masked(name, secrets): _masked(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, _MASK)
    for secret in secrets:  # A message may have been cut in the middle of one.
        first, *pieces = value.split(secret[:_UNMISTAKABLE])
        rest = secret[_UNMISTAKABLE:]
        ends = (piece.removeprefix(os.path.commonprefix([piece, rest])) for piece in pieces)  # noqa: RUF071
        value = _MASK.join([first, *ends])
    return value


@functools.lru_cache(maxsize=4096)
def _spellings(name: str, value: str) -> frozenset[str]:
    """Returns a variable's secrets, as they are and as an error may quote them: in a repr, JSON or a URL."""
    spellings: set[str] = set()
    for secret in _secrets(name, value.strip()):
        raw = os.fsencode(secret)
        spellings |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(raw), quote_plus(raw)}
    return frozenset(spellings)


def _secrets(name: str, value: str) -> Iterator[str]:
    for user, password in _URL_LOGIN.findall(value):
        if password:
            yield f"{user}:{password}@"  # In its place, even a password that is a common word can be told.
            yield from (each for each in (password, unquote(password)) if _looks_secret("PASSWORD", each))
        elif len(user) >= _UNMISTAKABLE:  # A token in the user's place.
            yield user
    for setting, text in _SETTING.findall(value):
        if _looks_secret(setting, text):
            yield text
    if not _looks_secret(name, value):
        return
    if "://" not in value:
        yield value
        # One of several keys, or the token after "Bearer".
        yield from (piece for piece in re.split(r"[\s,;:'\"]+", value) if _is_random(piece))
    elif _is_random(ending := value.partition("://")[2].partition("/")[2].rpartition("/")[2]):
        yield ending


def _looks_secret(name: str, value: str) -> bool:
    is_default = value.upper() in name.upper()  # POSTGRES_PASSWORD=postgres
    is_path = os.path.isabs(value) and os.path.exists(value)
    if len(value) < _SHORTEST_SECRET or is_default or is_path or _ABOUT_A_SECRET.search(name):
        return False
    # MAX_TOKENS=131072, SORT_KEY=question and EOS_TOKEN=<|im_end|> are settings, though a password may look so.
    is_setting = re.fullmatch(r"[\d_.,]{1,11}|[a-z_]{1,11}|[A-Z_]{1,11}|<.*>", value)
    return bool(_PASSWORD_NAME.search(name) or (_KEY_NAME.search(name) and not is_setting))


def _is_random(text: str) -> bool:
    return len(text) >= _UNMISTAKABLE and bool(re.search(r"\d|[a-z][A-Z]", text))
