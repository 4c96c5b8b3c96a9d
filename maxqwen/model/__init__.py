"""The language model."""

from maxqwen.model.language_model import Execution, Model, placed_for_training, resolve_dtype

__all__ = ["Execution", "Model", "placed_for_training", "resolve_dtype"]
