"""Error responses, and responses that notice when their client leaves."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from maxqwen.engine.remote.wire import Refusal

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class OptionRefusal(Refusal):
    """A refusal of one option. Clients act on a `code` that they know, such as `context_length_exceeded`."""

    def __init__(self, option: str, reason: str, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(status, f"{option}: {reason}")
        self.option = option
        self.code = code


def error_body(refusal: Refusal) -> dict[str, Any]:
    """Returns the refusal's body, with every field that OpenAI's errors have."""
    fields = {"param": None, "code": "invalid_api_key" if refusal.status == 401 else None}
    if isinstance(refusal, OptionRefusal):
        fields = {"param": refusal.option, "code": refusal.code}
    return {"error": refusal.body()["error"] | fields}


def refused(refusal: Refusal) -> Response:
    """Returns the error response for a refusal."""
    return JSONResponse(error_body(refusal), refusal.status, _HEADERS.get(refusal.status))


class Stream(StreamingResponse):
    """A streamed response that calls `at_end` however it ends.

    A generator's own `finally` would not run if the client left before the first part.
    """

    def __init__(self, parts: AsyncIterator[str], media_type: str, at_end: Callable[[], None]) -> None:
        super().__init__(parts, media_type=media_type, headers={"cache-control": "no-cache"})
        self._at_end = at_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._at_end()


async def while_connected[Result](request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Awaits `work`, and cancels it if the client leaves. The request's body must have been read already."""
    working = asyncio.create_task(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refusal(400, "the client left")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
