"""What ends one episode and no other: how it is described, and whether a service or the reply is to blame."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from maxqwen.config.redaction import masked

_OURS = str(Path(__file__).parents[1]) + "/"
_MOST_TRACEBACK_CHARS = 8000
# HTTP clients share no exceptions, so theirs are known by name. These are of httpx, requests, aiohttp and openai.
_UNREACHABLE = re.compile(r"ConnectionRefusedError|.*Connect(or)?(Error|Timeout)|gaierror|ToolUnavailable")
_INTERRUPTED = re.compile(r".*(ConnectionError|NetworkError|ProtocolError|IncompleteRead|Timeout(Error|Exception)?)")
_BUSY_STATUSES = (429, 502, 503, 529)


@dataclass(frozen=True)
class Failure:
    """Why a call of the environment gave no result. Its texts have secrets masked."""

    message: str
    cause: str  # under which it is counted, such as KeyError or HTTP_503
    traceback: str = ""
    is_transient: bool = False  # The same call may succeed later.
    is_blameless: bool = False  # No reply could have caused it, as with a service that is down.


class EpisodeFailure(Exception):
    """The environment raised, gave something unusable, or passed its deadline."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


@contextmanager
def fails_episode(cause: str) -> Iterator[None]:
    """For work on what an environment gave, such as rendering its messages: an error costs just the episode."""
    try:
        yield
    except Exception as error:
        raise EpisodeFailure(Failure(masked(describe_failure(error)), cause)) from None


def failure_from(error: BaseException) -> Failure:
    """Describes what users' code raised. It looks at the error's causes too, since clients wrap one another's."""
    if isinstance(error, EpisodeFailure):
        return error.failure
    errors = list(_chain(error))
    status = next(filter(None, map(_http_status, errors)), 0)
    names = [kind.__name__ for each in errors for kind in type(each).__mro__]
    # A reply can make a service hang, answer 500 or drop the connection, so those are not blameless.
    is_blameless = status in _BUSY_STATUSES or any(map(_UNREACHABLE.fullmatch, names))
    is_transient = is_blameless or status == 408 or status >= 500 or any(map(_INTERRUPTED.fullmatch, names))
    cause = f"HTTP_{status}" if status else type(error).__name__
    return Failure(masked(describe_failure(error)), cause, traceback_of(error), is_transient, is_blameless)


def describe_failure(error: BaseException) -> str:
    """The error, and the innermost line that is neither ours nor a library's."""
    others = (_OURS, sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(others)]
    where = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:300]}{where}"


def traceback_of(error: BaseException) -> str:
    """The traceback without our own frames, and with secrets masked. A long one keeps its end."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_OURS)]
    return masked("".join(summary.format()))[-_MOST_TRACEBACK_CHARS:]


def _chain(error: BaseException) -> Iterator[BaseException]:
    errors = [error]
    for each in errors:
        yield each
        below = [each.__cause__ or each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ())]
        errors += [other for other in below if other is not None and other not in errors]


def _http_status(error: BaseException) -> int | None:
    fields = vars(error)  # Not `getattr`, since some clients' properties raise or warn.
    response = fields.get("response")
    statuses = [fields.get(name) for name in ("status_code", "status", "code")] + [getattr(response, "status_code", 0)]
    return next((int(status) for status in statuses if isinstance(status, int) and 400 <= status < 600), None)
