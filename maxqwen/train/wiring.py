"""Takes from the whole config the sections for the parts that every kind of training has."""

from typing import Any

from maxqwen.chat import Renderer
from maxqwen.config.schema import Config
from maxqwen.data.row_images import ImageReader
from maxqwen.train.resumed_images import as_trained
from maxqwen.train.starting_point import starting_point
from maxqwen.train.tower import image_reader, run_vision
from maxqwen.weights.origin import Origin


def run_origin(config: Config) -> Origin:
    """The model that the run starts from."""
    return starting_point(config.model, config.lora, config.seed, config.output_dir)


def run_images(config: Config, origin: Origin, renderer: Renderer, *, keeps_size: bool = False) -> ImageReader:
    """The reader of the run's images."""
    return as_trained(image_reader(config.images, origin, renderer, keeps_size=keeps_size), config.output_dir)


def workload_fields(config: Config) -> dict[str, Any]:
    """The fields that every `Workload` has. With `images.enabled=true`, it reads the shape of the model's tower."""
    return {
        "model": config.model,
        "images": config.images,
        "lora": config.lora,
        "mesh": config.mesh,
        "trainer": config.trainer,
        "optimizer": config.optimizer,
        "steps": config.steps,
        "vision": run_vision(config.images, run_origin(config)) if config.images.enabled else None,
    }
