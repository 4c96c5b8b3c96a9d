"""What ends one episode and no other, and how it is described."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maxqwen.config.redaction import masked


class EpisodeFailure(Exception):
    """The environment raised, gave something unusable, or passed its deadline."""


@contextmanager
def fails_episode() -> Iterator[None]:
    """For work on what an environment gave, such as rendering its messages: an error costs just the episode."""
    try:
        yield
    except Exception as error:
        raise failure_from(error) from None


def failure_from(error: BaseException) -> EpisodeFailure:
    """The failure of an episode in which that was raised."""
    return EpisodeFailure(masked(describe_failure(error)))


def describe_failure(error: BaseException) -> str:
    """The error, and the innermost line that is neither ours nor a library's."""
    ours = (str(Path(__file__).parents[1]) + "/", sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    where = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:300]}{where}"
