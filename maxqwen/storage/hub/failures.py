"""Says in a line why a request to the hub failed, and what to do.

This package takes `httpx` from huggingface_hub, whose releases differ in the HTTP client whose errors they raise.
"""

import json

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status of a failed request, or None if there was no response."""
    return getattr(getattr(error, "response", None), "status_code", None)


def explain(error: BaseException) -> str:
    """Returns the cause of a failed request and its remedy, to follow the repository's name in a message."""
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx

    status = status_of(error)
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Accept its terms on its hub page, then {_LOG_IN}"
    if status in (401, 403, 404):
        return (
            f"there is no such folder here, and the hub has no such repository or refuses it (HTTP {status}). "
            f"Check the spelling; if it is private, {_LOG_IN}"
        )
    if status == 429:
        return f"the hub's rate limit was reached (HTTP 429). Wait a few minutes; for a higher limit, {_LOG_IN}"
    if status is not None:
        return f"the hub answered HTTP {status}. Try again later"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that, or give a local path"
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError | json.JSONDecodeError):
        return (
            f"it is not in the cache, and {constants.ENDPOINT} cannot be reached ({error}). "
            "Check the network, or give a local path"
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}, in {constants.HF_HUB_CACHE}. HF_HOME moves the cache"
    return f"the transfer was cut off ({str(error).partition(chr(10))[0]}). Run the command again"
