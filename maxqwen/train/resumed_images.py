"""Keeps a run that was trained without images that way when it resumes or is scored."""

from contextlib import suppress
from pathlib import Path

from maxqwen.data.row_images import ImageReader
from maxqwen.errors import UserError
from maxqwen.train.identity import IMAGE_TOKENS, newest_identity
from maxqwen.train.run_folder import run_path


def as_trained(images: ImageReader, run: str | Path) -> ImageReader:
    """Returns the reader, which takes no images if that run has a checkpoint without them and no setting asks."""
    with suppress(OSError, UserError):  # A dry run may not reach the folder, and a run reports that itself.
        saved = newest_identity(run_path(str(run))) if images.enabled is None else {}
        if saved and IMAGE_TOKENS not in saved:
            images.turn_off(f"the run in {run} was trained without images, and stays so unless images.enabled=true")
    return images
