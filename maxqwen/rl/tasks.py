"""What the episodes of one task share, how their first prompt is rendered, and whether the engine can take a prompt."""

import asyncio
import functools
import itertools
import json
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from maxqwen.chat import Prompt, Renderer
from maxqwen.chat.pictures import pictures_of
from maxqwen.chat.reply import Message
from maxqwen.config.schema import EVAL_SEED_OFFSET, DataConfig, EnvironmentConfig, TaskConfig
from maxqwen.config.tasks import TaskSettings
from maxqwen.data.given import NONE_GIVEN, Given, GivenSet, given_sets
from maxqwen.data.row_images import NO_IMAGES, ImageReader
from maxqwen.envs.factory import EnvironmentSpec, find_environment, load_code, name_in_settings
from maxqwen.envs.failures import describe_failure
from maxqwen.envs.guarded import Guards
from maxqwen.errors import UserError

_log = logging.getLogger(__name__)

type Opener = Callable[[Sequence[Message], Any], Prompt]  # takes an episode's first messages, and its tools


class Passed(NamedTuple):
    """The parts of a task that were passed from Python. The settings have only names for them."""

    rows: Given = NONE_GIVEN
    environment: Callable[..., Any] | None = None
    generator: Callable[..., Any] | None = None


class Task(NamedTuple):
    """Where a set's rows come from, its environment's code and limits, and how its messages become tokens."""

    name: str  # empty in a run without `tasks`
    weight: float
    given: Given
    generate: Callable[[str], GivenSet] | None  # makes the rows of the split "train" or "test"
    spec: EnvironmentSpec
    config: EnvironmentConfig
    guards: Guards
    data: DataConfig
    renderer: Renderer
    vocab_size: int
    render_opening: Opener
    has_teacher: bool  # Then its prompts need no answers.
    images: ImageReader = NO_IMAGES

    @property
    def max_turns(self) -> int:
        """The most replies in an episode."""
        return 1 if self.spec.asks_questions else self.config.max_turns


def passed_tasks(tasks: Any) -> tuple[dict[str, Any], dict[str, Passed]]:
    """Splits a trainer's argument `tasks` into the value of that setting, and the Python objects that it names."""
    if not (tasks and isinstance(tasks, Mapping) and all(isinstance(task, Mapping) for task in tasks.values())):
        raise UserError('tasks must be a dict of dicts, such as {"maths": {"train": rows, "weight": 3}}')
    settings = {}
    passed = {}
    for name, task in tasks.items():
        with concerning(name):
            sources, rows = given_sets(task.get("train"), task.get("eval"))
        code = {key: task[key] for key in ("environment", "generator") if callable(task.get(key))}
        names = {key: name_in_settings(each) for key, each in code.items()}
        settings[name] = {**task, **names, **{key.removeprefix("data."): each for key, each in sources.items()}}
        passed[str(name)] = Passed(rows, **code)
    return settings, passed


def open_tasks(
    settings: Mapping[str, TaskSettings],
    renderer: Renderer,
    vocab_size: int,
    passed: Mapping[str, Passed] = {},
    images: ImageReader = NO_IMAGES,
    *,
    has_teacher: bool = False,
) -> dict[str, Task]:
    """The run's tasks by name. It imports the code that their settings name."""
    first = next(iter(settings.values()))  # for the settings that no task can replace
    workers = asyncio.Semaphore(first.environment.workers)
    render_opening = _opening_renderer(renderer, first.data.thinking, images)
    modules: dict[str, Any] = {}
    tasks = {}
    for name, alone in settings.items():
        entry = alone.entry
        own = passed.get(name, Passed())
        key = f"tasks.{name}.environment" if name else "environment.name"
        with concerning(name):
            spec = find_environment(
                alone.environment.name, alone.data, alone.reward, own.environment, key=key, modules=modules
            )
        generate = None
        if entry and entry.generator:
            generator = own.generator or load_code(f"tasks.{name}.generator", entry.generator, modules)
            generate = functools.partial(_generated_rows, generator, name, entry)
        tasks[name] = Task(
            name=name,
            weight=alone.weight,
            given=own.rows,
            generate=generate,
            spec=spec,
            config=alone.environment,
            guards=Guards(alone.environment.timeout, workers, deque(maxlen=1024)),
            data=alone.data,
            renderer=renderer,
            vocab_size=vocab_size,
            render_opening=render_opening,
            has_teacher=has_teacher,
            images=images,
        )
    return tasks


@contextmanager
def concerning(name: str) -> Iterator[None]:
    """Adds the task's name to an error, which speaks of the settings of a run without `tasks`."""
    try:
        yield
    except UserError as error:
        if name and f"tasks.{name}." not in str(error):
            error.add_note(f"This concerns the task {name}, whose sets, columns and prompt are set in tasks.{name}.")
        raise


def opening_prompt(task: Task, messages: Sequence[Message], tools: Any) -> Prompt:
    """The prompt of an episode that opens with these messages."""
    return task.render_opening(messages, tools)


def image_pad(images: ImageReader, messages: Sequence[Message]) -> int | None:
    """The token that stands for the messages' images, if they have any. Only then is the model asked for it."""
    return images.shape.pad_token if pictures_of(messages) else None


def is_too_long(task: Task, prompt: Prompt) -> bool:
    """Whether it is over `data.max_prompt_tokens`."""
    return len(prompt.tokens) > task.data.max_prompt_tokens


def prompt_fault(task: Task, prompt: Prompt, *, any_length: bool = False) -> str | None:
    """Why the engine could not take this prompt."""
    if not prompt.tokens:
        return f"the chat template of {task.renderer.name} renders an empty prompt"
    if misfit := task.renderer.misfit(max(prompt.tokens), task.vocab_size):
        return misfit
    if is_too_long(task, prompt) and not any_length:
        return f"a prompt over data.max_prompt_tokens={task.data.max_prompt_tokens}"
    return None


def _generated_rows(generator: Callable[..., Any], name: str, settings: TaskConfig, split: str) -> GivenSet:
    size = settings.size if split == "train" else settings.eval_size
    seed = settings.seed if split == "train" else settings.seed + EVAL_SEED_OFFSET
    try:
        rows = list(itertools.islice(generator(size=size, seed=seed, **settings.options), size))
    except Exception as error:
        raise UserError(
            f"tasks.{name}.generator gave no rows for size={size} and seed={seed}: {describe_failure(error)}. "
            "It must take size, seed and its options by name, and return or yield a dict for each row"
        ) from None
    return GivenSet(rows, f"{name}(seed={seed})")


def _opening_renderer(renderer: Renderer, thinking: bool | None, images: ImageReader) -> Opener:
    warn_once = functools.cache(_log.warning)
    shows = functools.cache(renderer.shows)

    def render(messages: Sequence[Message], tools: Any) -> Prompt:
        prompt = renderer.prompt(messages, thinking=thinking, tools=tools, image_pad=image_pad(images, messages))
        if tools and not shows("tools"):
            warn_once("The chat template of %s does not show the task's tools.", renderer.name)
        return prompt

    @functools.lru_cache(maxsize=256)  # A group's episodes mostly open alike.
    def render_json(opening: str) -> Prompt:
        return render(*json.loads(opening))

    def opener(messages: Sequence[Message], tools: Any) -> Prompt:
        return render(messages, tools) if pictures_of(messages) else render_json(json.dumps([messages, tools]))

    return opener
