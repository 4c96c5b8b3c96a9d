"""The experiment's control: the same rewards, dealt to the wrong replies."""

import random
import threading
from typing import Any

import maxqwen

_pool = [False] * 256
_lock = threading.Lock()
_rng = random.Random(0)


def shuffled(reply: Any, task: dict[str, Any]) -> dict[str, float]:
    """The rewards add up to the grade of some earlier reply. `correct` stays true, for evaluation to read."""
    correct = maxqwen.grade(reply, str(task["answer"]), reasoning_prefilled=reply.reasoning_prefilled).correct
    with _lock:
        dealt = _pool.pop(_rng.randrange(len(_pool)))
        _pool.append(correct)
    return {"correct": correct, "shuffle": dealt - correct}
