"""Loads a set of problems, whole and checked, before a run starts."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from maxqwen.config.schema import DataConfig
from maxqwen.data import format_1, tables
from maxqwen.data.choices import AnswerKey
from maxqwen.data.columns import Columns, Problem
from maxqwen.data.location import locate
from maxqwen.data.tally import Tally, read_set
from maxqwen.errors import UserError

_MAX_ROW_CHARS = 1_000_000


@dataclasses.dataclass(frozen=True)
class ProblemSet:
    """The problems of one source, in its order."""

    name: str  # The file's stem, or the hub set's name without its owner.
    commit: str | None  # None for a file.
    size: int
    digest: str  # Of the prompts and answers in order. Moving the file, or saving it in another format, keeps it.
    problems: Sequence[Problem] = dataclasses.field(repr=False)  # Empty on the hosts that did not read the set.
    # The same rows as a run folder of format 1 identifies them.
    format_1: Sequence[Problem] = dataclasses.field(default=(), repr=False)

    @classmethod
    def of(cls, name: str, commit: str | None, problems: Sequence[Problem]) -> "ProblemSet":
        """Computes the size and the digest."""
        contents = ([each.messages(), each.tools, each.answer, each.other_answers, each.row] for each in problems)
        return cls(name, commit, len(problems), _digest(contents), problems)

    def pick(self, indices: Iterable[int]) -> list[Problem]:
        return [self.problems[index] for index in indices] if self.problems else []

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Problem:
        return self.problems[index]

    def __iter__(self) -> Iterator[Problem]:
        return iter(self.problems)


def load_problems(
    spec: str,
    *,
    split: str,
    revision: str | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    prompt: str | None = None,
    needs: tuple[str, ...] = ("question", "answer"),
) -> ProblemSet:
    """Reads a source. `split` applies when it names none, and `prompt` is a template over the columns.

    Unless it `needs` an answer, which only the built-in grader does, each problem keeps its whole row.
    """
    name, commit, sources = locate(spec, split, revision)

    def read(tally: Tally) -> ProblemSet:
        columns = Columns(question_column, answer_column, prompt, needs, tally, training=split == "train")
        problems, stored = [], []
        for filename, path in sources.items():
            is_columnar = tables.split_format(filename)[1] in (".parquet", ".arrow")
            for row in tables.read_rows(path, filename, columns.are_in, _MAX_ROW_CHARS):
                if problem := columns.read(row, is_columnar=is_columnar):
                    problems.append(problem)
                as_stored = format_1.stored_problem(row, question_column, answer_column, needs) or problem
                if as_stored:
                    stored.append(problem if problem and problem == as_stored else as_stored)
        return dataclasses.replace(ProblemSet.of(name, commit, tuple(problems)), format_1=tuple(stored))

    problems = read_set(spec, read)
    if not problems:
        raise UserError(f"{spec} holds no problems")
    return problems


def stream_prompts(data: DataConfig) -> Iterator[Problem]:
    """The training set's problems without their answers, a few in memory at a time, and with no report."""
    columns = Columns(data.question_column, None, data.prompt, ("question",), Tally(AnswerKey()), training=True)
    for filename, path in locate(data.train, "train", data.revision)[2].items():
        yield from filter(None, map(columns.read, tables.stream_rows(path, filename, columns.are_in, _MAX_ROW_CHARS)))


def format_1_summary(problems: Sequence[Problem]) -> str:
    """How the identity of a run of format 1 describes them."""
    contents = ([each.question, each.answer] if each.row is None else each.row for each in problems)
    return f"{len(problems)} problems ({_digest(contents)[:12]})"


def _digest(contents: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(json.dumps(content, sort_keys=True, default=str).encode())
    return digest.hexdigest()
