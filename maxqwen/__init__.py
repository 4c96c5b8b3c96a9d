"""Post-training for Qwen3.5 in JAX. What `__all__` names is public; of the modules, only `integrations.tunix` is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maxqwen.environment import Environment, Reply, StepResult
    from maxqwen.grading import grade
    from maxqwen.weights.load import load_model

__all__ = ["Environment", "Reply", "StepResult", "grade", "load_model"]
_HOMES = {"grade": "maxqwen.grading", "load_model": "maxqwen.weights.load"}
_HOMES |= dict.fromkeys(["Environment", "Reply", "StepResult"], "maxqwen.environment")


def __getattr__(name: str) -> Any:
    # On first use, so that grading and `maxqwen --help` do not wait for jax.
    if name not in _HOMES:
        raise AttributeError(f"module 'maxqwen' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
