"""Makes each episode's environment: the built-in maths task, a user's reward function, or a user's class."""

import asyncio
import copy
import importlib
import importlib.util
import inspect
import json
import math
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from maxqwen.chat.reply import Message, Reply
from maxqwen.config.schema import Config, RewardConfig
from maxqwen.data.columns import Problem
from maxqwen.envs.grading import Grade, grade
from maxqwen.envs.protocol import StepResult
from maxqwen.errors import UserError

_RESERVED_NAMES = ("mean", "std", "uniform_groups")


class Environments:
    def __init__(self, config: Config) -> None:
        self._instruction, self._reward = config.data.instruction, config.reward
        self._code = _load(config.environment.name) if config.environment.name else None
        self.is_builtin = self._code is None
        # Then a prompt costs nothing to make, and has no effect on anything.
        self.asks_questions = not inspect.isclass(self._code)
        if config.data.prompt and not self.asks_questions:
            raise UserError(f"data.prompt has no use with {config.environment.name}, whose reset writes the prompt")

    def start(self, problem: Problem, keep: Callable[[Any], object]) -> tuple[Any, Sequence[Message]]:
        """The environment of a new episode, and its first messages. `keep` gets it before a reset that may fail."""
        if self._code is None:
            return _Maths(problem, self._reward), problem.messages(self._instruction)
        task = problem.task()
        if self.asks_questions:
            return _Judged(self._code, task, problem.tools), problem.messages(self._instruction)
        keep(environment := self._code())
        return environment, _checked_messages(_awaited(environment.reset(task)), "reset")


def checked_step(environment: Any, reply: Reply) -> StepResult:
    result = _awaited(environment.step(reply))
    if not isinstance(result, StepResult):
        raise TypeError(f"step returned {type(result).__name__}, not maxqwen.StepResult")
    for name, reward in result.rewards.items():
        if not isinstance(name, str) or name in _RESERVED_NAMES:
            raise ValueError(f"a reward cannot be called {name!r}")
        if not isinstance(reward, Real | np.bool_) or not math.isfinite(reward):
            raise ValueError(f"the reward {name!r} is {reward!r}, not a finite number")
    messages = [] if result.done else _checked_messages(result.messages, "a step that is not done")
    info = json.loads(json.dumps(dict(result.info), default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))
    return StepResult(messages, {name: float(x) for name, x in result.rewards.items()}, bool(result.done), info)


def close(environment: Any) -> None:
    _awaited(environment.close())


def describe_failure(error: BaseException) -> str:
    """The error, and the innermost line that is neither ours nor a library's."""
    ours = (str(Path(__file__).parents[1]) + "/", sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    where = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:300]}{where}"


class _Maths:
    def __init__(self, problem: Problem, config: RewardConfig) -> None:
        self._gold, self._others, self._config = problem.answer, problem.other_answers, config
        self.tools = problem.tools

    def step(self, reply: Reply) -> StepResult:
        # A reply that was cut off has no last answer: its "18" may be the start of "180".
        result, config = Grade(correct=False, formatted=False, answer=None), self._config
        if not reply.truncated:
            prefilled = reply.reasoning_prefilled
            for gold in (self._gold, *self._others):
                result = grade(reply, gold, reasoning_prefilled=prefilled, require_tags=config.require_tags)
                if result.correct:
                    break
        rewards = {"correct": config.correct * result.correct, "format": config.format * result.formatted}
        return StepResult(rewards=rewards, info=vars(result) | {"gold": self._gold})


class _Judged:
    def __init__(self, function: Callable[..., Any], task: Any, tools: Any) -> None:
        self._function, self._task = function, task
        self.tools = tools

    def step(self, reply: Reply) -> StepResult:
        rewards = _awaited(self._function(reply, self._task))
        name = getattr(self._function, "__name__", "reward")
        return StepResult(rewards=rewards if isinstance(rewards, Mapping) else {name: rewards})


def _awaited(value: Any) -> Any:
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def _checked_messages(messages: Any, source: str) -> list[Message]:
    is_list = isinstance(messages, Sequence) and len(messages) > 0
    if not is_list or not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages):
        raise TypeError(f"{source} must give a list of messages with a role and a content, not {messages!r:.80}")
    return [copy.deepcopy(dict(message)) for message in messages]


def _load(spec: str) -> Callable[..., Any]:
    where, _, name = spec.rpartition(":")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise UserError(f"environment.name: {where}: no such file")
    try:
        module = _import_file(Path(where).expanduser()) if where.endswith(".py") else _import_module(where)
    except Exception as error:
        raise UserError(f"environment.name: {where} could not be imported: {describe_failure(error)}") from None
    code = getattr(module, name, None)
    if not callable(code):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"environment.name: {where} has no class or function {name}. It has: {', '.join(own)}")
    if inspect.isclass(code):
        fits = _takes(code, 0) and all(hasattr(code, method) for method in ("reset", "step"))
        wanted = "a class needs reset(task), step(reply) and a constructor without arguments"
    else:
        fits, wanted = _takes(code, 2), "a reward function takes (reply, task)"
    if not fits:
        raise UserError(f"environment.name={spec}: {wanted}")
    return code


def _takes(code: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(code).bind(*[None] * arguments)
    except TypeError:
        return False
    return True


def _import_module(name: str) -> Any:
    # `python -m` looks in the working directory, and the `maxqwen` script should find the same modules.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    # Last, so that it can import the files beside it and none of them hides a library.
    sys.path.append(str(path.resolve().parent))
    spec: Any = importlib.util.spec_from_file_location(f"_environment_{path.stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
