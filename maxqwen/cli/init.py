"""`maxqwen init` writes an environment, data and configs that run on the bundled model."""

import argparse
import functools
import itertools
import json
import re
import shlex
from pathlib import Path

from maxqwen.chat.tools import CALL_CLOSE, CALL_OPEN
from maxqwen.config.reader import recipes_dir
from maxqwen.errors import RunError, UserError, writing

_ROWS = {"train.jsonl": 500, "test.jsonl": 100, "solutions_train.jsonl": 500, "solutions_test.jsonl": 100}


def starter_files(kind: str) -> dict[str, str]:
    """Returns the text of each file to write, by its name."""
    starter = recipes_dir() / "starter"
    has_tools = kind == "tools"
    sources = {
        "environment.py": f"{kind}.py",
        "rl.yml": f"{kind}.yml",
        "sft.yml": "tools_sft.yml" if has_tools else "sft.yml",
    }
    contents = {name: (starter / source).read_text() for name, source in sources.items()}
    for name, count in _ROWS.items():
        with (recipes_dir() / "quickstart" / name).open() as rows:
            lines = itertools.islice(rows, count)
            contents[name] = "".join(map(_with_call, lines) if has_tools and name.startswith("solutions") else lines)
    return contents


def _with_call(line: str) -> str:
    """Rewrites a worked solution of the quickstart's, so that the tool does its sums."""
    question, solution = json.loads(line)["messages"]
    (start, *first), (_, *second) = re.findall(r"(\d+) ([+-]) (\d+) =", solution["reasoning_content"])
    terms = [int(start), int("".join(first)), int("".join(second))]
    # In the content, since the bundled model's template has no place for `tool_calls`.
    call = f"{CALL_OPEN}\n<function=add>\n<parameter=terms>\n{terms}\n</parameter>\n</function>\n{CALL_CLOSE}"
    plan = re.sub(r":[^,.]*", "", solution["reasoning_content"])
    messages = [
        question,
        {"role": "assistant", "reasoning_content": plan, "content": call},
        {"role": "tool", "content": str(sum(terms))},
        solution | {"reasoning_content": "Done."},
    ]
    return json.dumps({"messages": messages}) + "\n"


def main(argv: list[str] | None = None) -> None:
    """Writes all of the starter files into the folder, or none of them."""
    description = "Writes an environment, data and configs that run on the bundled model, for you to make your own."
    parser = argparse.ArgumentParser("maxqwen init", description=description)
    parser.add_argument("folder", metavar="DIR")
    parser.set_defaults(kind="single_turn")
    add_kind = functools.partial(parser.add_mutually_exclusive_group().add_argument, dest="kind", action="store_const")
    add_kind("--multi-turn", const="multi_turn", help="a task of several turns, as a class")
    add_kind("--tools", const="tools", help="a task in which the model calls a Python function")
    arguments = parser.parse_args(argv)
    folder = Path(arguments.folder).expanduser()
    contents = starter_files(arguments.kind)
    if "://" in arguments.folder or (folder.exists() and not folder.is_dir()):
        raise UserError(f"{arguments.folder} is not a folder on this machine")
    if taken := [name for name in contents if (folder / name).exists(follow_symlinks=False)]:
        raise UserError(f"{folder} already has {', '.join(taken)}. Nothing was written; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    try:
        for name, text in contents.items():
            with writing(folder / name), (folder / name).open("x") as file:
                written.append(folder / name)
                file.write(text)
    except RunError:
        for path in written:  # They would make the same command refuse the folder.
            path.unlink()
        raise
    rl = ["maxqwen", "rl", str(folder / "rl.yml")]
    sft = ["maxqwen", "sft", str(folder / "sft.yml")]
    steps = [sft, [*rl, f"model.path={folder / 'runs/sft/export'}"]] if arguments.kind == "tools" else [rl, sft]
    commands = "".join(f"\n  {shlex.join(step)}" for step in steps)
    print(f"Wrote {', '.join(contents)} in {folder}. Try:{commands}")
