"""Decides whether a completion's answer, outside its reasoning, equals the reference answer."""

from maxqwen.grading.extraction import gold_answer
from maxqwen.grading.grader import Grade, grade
from maxqwen.grading.reasoning import opens_reasoning

__all__ = ["Grade", "gold_answer", "grade", "opens_reasoning"]
