"""Your task. The model calls the tools until it writes a reply without a call, and `judge` scores that reply."""

from typing import Any

from maxqwen import Reply, grade, tool_environment


def add(terms: list[int]) -> int:
    """Adds whole numbers.

    Args:
        terms: the numbers. Give a negative one to subtract it.
    """
    return sum(terms)


def judge(reply: Reply, task: dict[str, Any], messages: list[dict[str, Any]]) -> dict[str, float]:
    """`task` is one row of the data file, and `messages` is the whole episode. Rewards are logged by name."""
    result = grade(reply, task["answer"], reasoning_prefilled=reply.reasoning_prefilled)
    used_tool = any(message["role"] == "tool" and not message["is_error"] for message in messages)
    return {"correct": result.correct and not reply.truncated, "used_tool": 0.1 * used_tool}


# The model is shown each tool's name, signature and docstring. The question is the row's column `question`.
Task = tool_environment([add], reward=judge)
