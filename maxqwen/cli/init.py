"""`maxqwen init` writes an environment, data and configs that run on the bundled model."""

import argparse
import itertools
import shlex
from pathlib import Path

from maxqwen.config.reader import recipes_dir
from maxqwen.errors import RunError, UserError, writing

_ROWS = {"train.jsonl": 500, "test.jsonl": 100, "solutions_train.jsonl": 500, "solutions_test.jsonl": 100}


def starter_files(multi_turn: bool) -> dict[str, str]:
    """Returns the text of each file to write, by its name."""
    starter = recipes_dir() / "starter"
    kind = "multi_turn" if multi_turn else "single_turn"
    sources = {"environment.py": f"{kind}.py", "rl.yml": f"{kind}.yml", "sft.yml": "sft.yml"}
    contents = {name: (starter / source).read_text() for name, source in sources.items()}
    for name, count in _ROWS.items():
        with (recipes_dir() / "quickstart" / name).open() as rows:
            contents[name] = "".join(itertools.islice(rows, count))
    return contents


def main(argv: list[str] | None = None) -> None:
    """Writes all of the starter files into the folder, or none of them."""
    description = "Writes an environment, data and configs that run on the bundled model, for you to make your own."
    parser = argparse.ArgumentParser("maxqwen init", description=description)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--multi-turn", action="store_true", help="a task of several turns, with a tool's results")
    arguments = parser.parse_args(argv)
    folder = Path(arguments.folder).expanduser()
    contents = starter_files(arguments.multi_turn)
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
    commands = "".join(f"\n  maxqwen {kind} {shlex.quote(str(folder / f'{kind}.yml'))}" for kind in ("rl", "sft"))
    print(f"Wrote {', '.join(contents)} in {folder}. Try:{commands}")
