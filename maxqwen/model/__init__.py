"""The language model."""

from maxqwen.model.language_model import Execution, Model, configured_model, placed_for_training, resolve_dtype

__all__ = ["Execution", "Model", "configured_model", "placed_for_training", "resolve_dtype"]
