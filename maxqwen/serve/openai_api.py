"""OpenAI's chat completions. An option that is not declared here is refused."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field, model_validator

from maxqwen import engine
from maxqwen.chat import Renderer
from maxqwen.engine.remote import wire
from maxqwen.errors import UserError
from maxqwen.serve.guard import read_json
from maxqwen.serve.prompts import checked_prompt
from maxqwen.serve.responses import Stream, while_connected
from maxqwen.serve.worker import Submission, Worker

# What some clients always send, and which asks for nothing.
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "store": False,
    "response_format": {"type": "text"},
    "tools": [],
    "tool_calls": [],
    "tool_choice": "none",
    "annotations": [],
}


class _Options(wire.Message):
    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value not in (None, _NEUTRAL.get(name))}


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(
        isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text" for part in content
    ):
        raise ValueError("only text is supported")
    return "".join(part["text"] for part in content) if all(type(part["text"]) is str for part in content) else content


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class _Turn(_Options):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]
    reasoning_content: str | None = None


class _StreamOptions(_Options):
    include_usage: bool = False


class _TemplateOptions(_Options):
    enable_thinking: bool | None = None


class _Chat(_Options):
    messages: Annotated[list[_Turn], Field(min_length=1, fail_fast=True)]
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: wire.Temperature = 1.0
    top_k: wire.TopK = 0
    top_p: wire.TopP = 1.0
    stop: Annotated[wire.Stops, BeforeValidator(_listed)] = Field(default_factory=list)
    n: int = Field(default=1, ge=1, le=128)
    seed: int = Field(default_factory=partial(secrets.randbits, 63), ge=-(2**63), lt=2**63)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()


def openai_routes(worker: Worker, renderer: Renderer, body_limit: int, name: str) -> APIRouter:
    """Returns the routes under `/v1`, which offer the model as `name`."""
    routes = APIRouter(prefix="/v1")
    started = int(time.time())

    @routes.get("/models")
    async def models() -> Response:
        model = {"id": name, "object": "model", "created": started, "owned_by": "maxqwen"}
        return JSONResponse({"object": "list", "data": [model]})

    @routes.post("/chat/completions")
    async def complete(http: Request) -> Response:
        worker.check_room()
        chat = wire.parse(_Chat, await read_json(http, body_limit))
        if chat.model not in (None, name):
            raise wire.Refusal(404, f"model: this server has only {name!r}")
        request = await asyncio.to_thread(_request, chat, worker, renderer)
        submission = worker.submit([request], streaming=chat.stream)
        answer = _Answer(submission, request, renderer, name)
        if chat.stream:
            events = answer.events(chat.stream_options.include_usage)
            return Stream(events, "text/event-stream", partial(worker.cancel, submission))
        try:
            return JSONResponse(await while_connected(http, answer.whole()))
        finally:
            worker.cancel(submission)

    return routes


def _request(chat: _Chat, worker: Worker, renderer: Renderer) -> engine.Request:
    limit = worker.engine.capacity.max_new_tokens
    most = chat.max_completion_tokens or chat.max_tokens or limit
    if chat.max_tokens not in (None, most):
        raise wire.Refusal(400, "max_tokens and max_completion_tokens disagree; give one")
    if most > limit:
        raise wire.Refusal(400, f"{most:,} new tokens were asked for, and --max-new-tokens is {limit:,}")
    sampling = engine.Sampling(most, chat.temperature, chat.top_k, chat.top_p, tuple(chat.stop))
    messages = [
        turn.model_dump(exclude_none=True) | {"role": turn.role.replace("developer", "system")}
        for turn in chat.messages
    ]
    thinking = chat.chat_template_kwargs.enable_thinking
    try:
        prompt, stable_tokens = checked_prompt(
            renderer,
            messages,
            vocab_size=worker.engine.shapes.architecture.vocab_size,
            limit=worker.engine.capacity.max_prompt_tokens,
            thinking=thinking,
        )
    except UserError as error:
        raise wire.Refusal(400, str(error)) from None
    seed = (chat.seed % 2**64,)
    return engine.Request(
        0,
        prompt.tokens,
        chat.n,
        sampling,
        seed,
        prompt.reasoning_prefilled,
        resumable=True,
        stable_tokens=stable_tokens,
    )


class _Answer:
    def __init__(self, submission: Submission, request: engine.Request, renderer: Renderer, model: str) -> None:
        self._submission = submission
        self._prompt_tokens = len(request.prompt)
        self._new_tokens = 0
        self._streams = [
            renderer.stream(request.reasoning_prefilled, request.sampling.stop) for _ in range(request.samples)
        ]
        self._envelope = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        choices: list[dict[str, Any]] = [
            {"index": index, "message": {"role": "assistant", "content": "", "reasoning_content": None}}
            for index in range(len(self._streams))
        ]
        async for change in self._changes():
            if change:
                choice = choices[change["index"]]
                choice["finish_reason"] = change["finish_reason"]
                for field, text in change["delta"].items():
                    choice["message"][field] = (choice["message"][field] or "") + text
        return self._envelope | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        def chunk(*choices: dict[str, Any], **rest: Any) -> str:
            body = self._envelope | {"object": "chat.completion.chunk", "choices": choices} | rest
            return f"data: {json.dumps(body)}\n\n"

        for index in range(len(self._streams)):
            yield chunk({"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None})
        try:
            async for change in self._changes():
                yield chunk(change) if change else ": waiting\n\n"
        except wire.Refusal as refusal:
            yield f"data: {json.dumps(refusal.body())}\n\n"
            return
        if with_usage:
            yield chunk(usage=self._usage())
        yield "data: [DONE]\n\n"

    async def _changes(self) -> AsyncIterator[dict[str, Any] | None]:
        async for progress in self._submission.follow():
            if progress is None:
                yield None
                continue
            completion = progress.completion
            self._envelope["system_fingerprint"] = f"version-{completion.version}"
            for field, text in self._streams[completion.index].advance(completion.tokens, progress.finished):
                yield {"index": completion.index, "delta": {field: text}, "finish_reason": None}
            if progress.finished:
                self._new_tokens += len(completion.tokens)
                reason = "length" if completion.truncated else "stop"
                yield {"index": completion.index, "delta": {}, "finish_reason": reason}

    def _usage(self) -> dict[str, int]:
        prompt = self._prompt_tokens
        new = self._new_tokens
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
