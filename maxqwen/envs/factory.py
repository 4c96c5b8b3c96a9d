"""Makes each episode's environment: the built-in maths task, a user's reward function, or a user's class."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from maxqwen.chat.reply import Message, Reply
from maxqwen.config.schema import DataConfig, RewardConfig
from maxqwen.config.sources import GIVEN_PREFIX
from maxqwen.data.columns import Problem
from maxqwen.envs.calls import invoke
from maxqwen.envs.failures import describe_failure
from maxqwen.envs.grading import Grade, grade
from maxqwen.envs.protocol import StepResult
from maxqwen.errors import UserError


class Environments:
    """Makes an environment for each episode, from `code` or else from what `name` names. Neither means maths."""

    def __init__(
        self, name: str | None, data: DataConfig, reward: RewardConfig, code: Callable[..., Any] | None = None
    ) -> None:
        self._instruction = data.instruction
        self._reward = reward
        self._code = code
        if code is not None:
            _check_signature(code, "environment")
        elif name:
            self._code = _load(name)
        self.is_builtin = self._code is None
        # Then a prompt costs nothing to make, and has no effect on anything.
        self.asks_questions = not inspect.isclass(_unwrapped(self._code))
        if data.prompt and not self.asks_questions:
            raise UserError(f"data.prompt has no use with {name}, whose reset writes the prompt")

    def for_question(self, problem: Problem) -> tuple[Any, Sequence[Message]]:
        """If the task `asks_questions`: the environment that scores a reply, and the messages that ask for it."""
        environment = _Maths(problem, self._reward) if self._code is None else _Judged(self._code, problem)
        return environment, problem.messages(self._instruction)

    def make(self) -> Any:
        """Otherwise: a new instance of the user's class."""
        assert self._code
        return self._code()


def name_in_settings(environment: Callable[..., Any] | str) -> str:
    """What `environment.name` records of an environment that was given in Python."""
    return environment if isinstance(environment, str) else GIVEN_PREFIX + _name_of(environment)


class _Maths:
    def __init__(self, problem: Problem, config: RewardConfig) -> None:
        self._gold = problem.answer
        self._others = problem.other_answers
        self._config = config
        self.tools = problem.tools

    def step(self, reply: Reply) -> StepResult:
        # A reply that was cut off has no last answer: its "18" may be the start of "180".
        result = Grade(correct=False, formatted=False, answer=None)
        config = self._config
        if not reply.truncated:
            prefilled = reply.reasoning_prefilled
            for gold in (self._gold, *self._others):
                result = grade(reply, gold, reasoning_prefilled=prefilled, require_tags=config.require_tags)
                if result.correct:
                    break
        rewards = {"correct": config.correct * result.correct, "format": config.format * result.formatted}
        return StepResult(rewards=rewards, info=vars(result) | {"gold": self._gold})


class _Judged:
    def __init__(self, function: Callable[..., Any], problem: Problem) -> None:
        self._function = function
        self._problem = problem
        self.tools = problem.tools

    async def step(self, reply: Reply) -> StepResult:
        rewards = await invoke(self._function, reply, self._problem.task())
        if isinstance(rewards, StepResult):
            return dataclasses.replace(rewards, messages=(), done=True)
        name = _name_of(self._function)
        return StepResult(rewards=rewards if isinstance(rewards, Mapping) else {name: rewards})


def _name_of(code: Any) -> str:
    name = getattr(_unwrapped(code), "__name__", "")
    return name if name.isidentifier() else "reward"


def _load(spec: str) -> Callable[..., Any]:
    if spec.startswith(GIVEN_PREFIX):
        raise UserError(
            f"environment.name={spec} stands for code that was passed from Python, and a run does not store it. Set "
            "environment.name to file.py:name, or pass it to the trainer again as environment="
        )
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
    _check_signature(code, f"environment.name={spec}")
    return code


def _check_signature(code: Any, given_as: str) -> None:
    kind = _unwrapped(code)
    if inspect.isclass(kind):
        if not (_takes(code, 0) and hasattr(kind, "reset") and hasattr(kind, "step")):
            raise UserError(f"{given_as}: a class needs reset(task), step(reply) and a constructor without arguments")
    elif hasattr(code, "reset") and hasattr(code, "step"):
        raise UserError(f"{given_as}: give the class and not an instance of it, since each episode needs its own")
    elif not _takes(code, 2):
        raise UserError(f"{given_as}: a reward function takes (reply, task)")


def _unwrapped(code: Any) -> Any:
    return code.func if isinstance(code, functools.partial) else code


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
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
