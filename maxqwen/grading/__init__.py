"""Decides whether a completion's answer, outside its reasoning, equals the reference answer."""

from maxqwen.grading.extraction import gold_answer, opens_reasoning
from maxqwen.grading.grader import Grade, grade

__all__ = ["Grade", "gold_answer", "grade", "opens_reasoning"]
