"""Compares the answer found in a completion with the reference."""

import dataclasses

from maxqwen.errors import UserError
from maxqwen.grading import extraction, symbolic
from maxqwen.grading.values import Value, read_value


@dataclasses.dataclass(frozen=True)
class Grade:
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
    reference = extraction.gold_answer(str(gold))
    if reference is None:
        raise UserError(f"the reference {str(gold)[:80]!r} holds no answer: give a value, `#### value` or \\boxed{{}}")
    answer, formatted = extraction.final_answer(completion, reasoning_prefilled=reasoning_prefilled)
    if answer is None or (require_tags and not formatted):
        return Grade(False, formatted, answer)
    verdict = _equal(answer, reference)
    return Grade(bool(verdict), formatted, answer, grader_failed=verdict is None)


def _equal(answer_text: str, gold_text: str) -> bool | None:
    answer, gold = read_value(answer_text), read_value(gold_text, is_gold=True)
    if answer.spelling == gold.spelling:
        return True
    if gold.number is not None and answer.number is not None:
        return _equal_numbers(answer, gold)
    if gold.digits_in_base is not None:
        return answer.spelling == gold.digits_in_base
    if gold.latex is None or answer.latex is None:
        return False
    if gold.number is not None:
        return answer.single is not None and symbolic.equivalent(gold.single or gold.latex, answer.single)
    return symbolic.equivalent(gold.latex, answer.latex)


def _equal_numbers(answer: Value, gold: Value) -> bool:
    """A percent sign on one side only is either a unit that the other left out (50), or a hundredth (0.5)."""
    assert answer.number is not None and gold.number is not None
    scale = 100 if answer.percent else 1, 100 if gold.percent else 1
    return answer.number == gold.number or answer.number / scale[0] == gold.number / scale[1]
