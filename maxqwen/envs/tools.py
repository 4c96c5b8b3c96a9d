"""A tool, and how a Python function becomes one."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from maxqwen.chat.template import load_template_engine
from maxqwen.envs.calls import invoke
from maxqwen.errors import UserError

# A JSON call may give 7 where a string is wanted, as Qwen3.5's form would.
_ARGUMENTS = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ToolError(Exception):
    """A call's failure, whose message goes to the model as it is."""


class ToolUnavailable(Exception):
    """Raise this in a tool whose failure is no fault of the model's. The episode then fails, and is not trained on."""


class Tool(NamedTuple):
    """What the model is told of a tool, and the coroutine function that takes a call's arguments and the task."""

    name: str
    description: str
    parameters: dict[str, Any]
    run: Callable[[dict[str, Any], Any], Awaitable[Any]]

    @property
    def schema(self) -> dict[str, Any]:
        """The tool as chat templates and OpenAI clients take it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class _WithoutTitles(GenerateJsonSchema):
    """A title repeats a name, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value  # Models are used to a type that comes first.


def function_tool(function: Callable[..., Any]) -> Tool:
    """Describes a function by its signature and its docstring. A call's arguments are checked against the former."""
    inner = function.func if isinstance(function, functools.partial) else function
    name = getattr(inner, "__name__", "")
    if not callable(function) or not name.isidentifier():
        raise UserError(f"a tool is a function with a name, not {function!r:.60}")
    load_template_engine()  # It imports transformers quietly.
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    description, notes, _ = parse_google_format_docstring(inspect.getdoc(inner) or "")
    try:
        parameters = dict(inspect.signature(function, eval_str=True).parameters)
        for bound in getattr(function, "keywords", ()):  # What a partial binds may be a key, and is not for the model.
            parameters.pop(bound, None)
        takes_task = "task" in parameters and parameters["task"].kind is inspect.Parameter.KEYWORD_ONLY
        # Fields are numbered, because pydantic keeps names such as `json` and `schema` for itself.
        shown = {
            f"p{n}": each for n, each in enumerate(parameters.values()) if not (takes_task and each.name == "task")
        }
        fields: dict[str, Any] = {key: _field(each, (notes or {}).get(each.name)) for key, each in shown.items()}
        model = pydantic.create_model(name, __config__=_ARGUMENTS, **fields)
        schema = model.model_json_schema(schema_generator=_WithoutTitles)
    except (ValueError, NameError, pydantic.PydanticUserError) as error:
        raise UserError(f"the tool {name} has no JSON schema: {str(error).split('. ')[0].splitlines()[0]}") from None

    async def run(arguments: dict[str, Any], task: Any) -> Any:
        try:
            checked = model.model_validate(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise ToolError(f"the arguments of {name} are not valid. {'; '.join(faults)}") from None
        values = {
            each.name: getattr(checked, key)
            for key, each in shown.items()
            if each.name in arguments or isinstance(each.default, FieldInfo)
        }
        return await invoke(functools.partial(function, **values, **({"task": task} if takes_task else {})))

    del schema["title"], schema["additionalProperties"]
    return Tool(name, description or "", schema, run)


def _field(parameter: inspect.Parameter, note: str | None) -> Any:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise ValueError(f"its parameter {parameter} cannot be given by name")
    kind: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
    field = pydantic.Field(alias=parameter.name, description=note) if note else pydantic.Field(alias=parameter.name)
    return Annotated[kind, field], ... if parameter.default is parameter.empty else parameter.default
