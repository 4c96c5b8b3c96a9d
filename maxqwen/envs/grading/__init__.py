"""Decides whether a completion's answer, outside its reasoning, equals the reference answer."""

from maxqwen.envs.grading.grader import Grade, grade

__all__ = ["Grade", "grade"]
