"""Plays episodes on an OpenEnv server, through OpenEnv's own client."""

import json
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from maxqwen.chat.reply import Message, Reply
from maxqwen.envs.protocol import Environment, StepResult
from maxqwen.errors import UserError


def openenv_environment(
    url: str,
    action: str | Callable[[Reply], Mapping[str, Any]],
    observation: str | Callable[[dict[str, Any]], str] | None = None,
    *,
    system: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> type[Environment]:
    """Returns an environment class whose episodes are sessions on an OpenEnv server. It needs the `openenv` extra.

    A row's columns are the arguments of the server's `reset`, such as `seed`. Its rewards add up as `reward`.

    Args:
        url: the server's address.
        action: the field of the action that takes a reply's content, or a function that makes the action from a reply.
            If that raises `ValueError`, or the server finds the action invalid, the model is told and may try again.
        observation: the field of an observation that the model sees, or a function that makes a text of it. By default,
            the model sees all of it but its `metadata`, as JSON.
        system: a system message to put first.
        headers: HTTP headers for the connection, such as `Authorization`.
    """
    if not find_spec("openenv"):
        raise UserError("openenv_environment needs OpenEnv: install maxqwen with its extra, maxqwen[openenv]")
    if not isinstance(url, str) or not url.startswith(("http://", "https://", "ws://", "wss://")):
        raise UserError("url must be an OpenEnv server's address, such as http://127.0.0.1:8000")
    if not (isinstance(action, str) or callable(action)):
        raise UserError(f"action is a field's name or a function, not {action!r:.60}")
    from openenv.core.generic_client import GenericEnvClient

    def shown(seen: dict[str, Any]) -> Message:
        part: Any = {name: value for name, value in seen.items() if name != "metadata"}
        if observation is not None:
            part = observation(seen) if callable(observation) else seen[observation]
        return {"role": "user", "content": part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)}

    class OpenEnvEnvironment:
        def __init__(self) -> None:
            # environment.timeout is the only limit on a call.
            self._client = GenericEnvClient(url, message_timeout_s=None, headers=dict(headers or {}))

        async def reset(self, task: Mapping[str, Any]) -> list[Message]:
            result = await self._client.reset(**task)
            opening: list[Message] = [{"role": "system", "content": system}] if system else []
            return [*opening, shown(result.observation)]

        async def step(self, reply: Reply) -> StepResult:
            try:
                chosen = action(reply) if callable(action) else {action: reply.content}
            except ValueError as error:
                return _try_again(str(error))
            try:
                result = await self._client.step(chosen)
            except RuntimeError as error:
                if "(code: VALIDATION_ERROR)" not in str(error):  # The client has no type for it.
                    raise
                return _try_again("the action is not valid")
            messages = [] if result.done else [shown(result.observation)]
            return StepResult(messages, {"reward": result.reward or 0.0}, result.done)

        async def close(self) -> None:
            await self._client.close()

    return OpenEnvEnvironment  # type: ignore[return-value]


def _try_again(reason: str) -> StepResult:
    return StepResult([{"role": "user", "content": f"Error: {reason}"}], {"reward": 0.0}, done=False)
