"""The model that a run starts from."""

from maxqwen.config.schema import Config
from maxqwen.weights.origin import Origin


def starting_point(config: Config) -> Origin:
    """What `model.path` names. It reads no weights and writes nothing."""
    return Origin(config.model, config.seed)
