"""Grades a completion: finds its answer, and compares that with the reference."""

import dataclasses

from maxqwen.data.answers import extraction
from maxqwen.data.answers.forms import lists_several
from maxqwen.envs.grading.comparison import equal
from maxqwen.errors import UserError


@dataclasses.dataclass(frozen=True)
class Grade:
    """The grader's verdict on one completion, with the answer that it found there."""

    correct: bool
    formatted: bool  # Reasoning is closed or absent, and the winning answer is in <answer> tags after it.
    answer: str | None
    grader_failed: bool = False  # The symbolic check timed out or failed, so `correct` is False without a verdict.


def grade(completion: str, gold: str, *, reasoning_prefilled: bool, require_tags: bool = False) -> Grade:
    """Grades the last answer outside the reasoning.

    Args:
        completion: what the model wrote after the prompt, special tokens included or not.
        gold: the reference, as a bare value or as a solution that marks its answer.
        reasoning_prefilled: whether the prompt left `<think>` open.
        require_tags: whether an answer that is not `formatted` counts as wrong.
    """
    reference = extraction.gold_answer(str(gold), several=True)
    if reference is None:
        raise UserError(f"the reference {str(gold)[:80]!r} holds no answer: give a value, `#### value` or \\boxed{{}}")
    several = lists_several(reference)
    answer, formatted = extraction.final_answer(completion, reasoning_prefilled=reasoning_prefilled, several=several)
    if answer is None or (require_tags and not formatted):
        return Grade(False, formatted, answer)
    verdict = equal(answer, reference)
    return Grade(bool(verdict), formatted, answer, grader_failed=verdict is None)
