"""Problems and conversations, from files or the hub, and the order in which a run meets them."""

from maxqwen.data.columns import Problem
from maxqwen.data.order import PromptOrder
from maxqwen.data.problems import ProblemSet, load_problems

__all__ = ["Problem", "ProblemSet", "PromptOrder", "load_problems"]
