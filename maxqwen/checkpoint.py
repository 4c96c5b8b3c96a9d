"""A run's Orbax checkpoints. Each holds the learner's state, a format version and what the run was made from."""

import shutil
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from maxqwen.errors import RunError, UserError

FORMAT = 1


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int | None = None) -> None:
        """Without `keep`, read-only, which is safe beside a run in progress."""
        self.folder = run_folder.resolve() / "checkpoints"
        # Orbax would remove what a killed save left in a thread, which outlives a command that stops early.
        for unfinished in self.folder.glob(f"*{ocp.path.step.TMP_DIR_SUFFIX}*") if keep else ():
            shutil.rmtree(unfinished)
        # Saves are synchronous: a failed write then fails its own step, and the next update may donate the state.
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, enable_async_checkpointing=False, read_only=not keep)
        self._manager = ocp.CheckpointManager(self.folder, options=options, item_names=("state", "run"))

    @property
    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, state: dict[str, Any], origin: dict[str, Any], progress: Any = None) -> None:
        """`origin` and `progress` are JSON: what the run was made from, and where it stands in its data."""
        run = ocp.args.JsonSave({"format": FORMAT, "origin": origin, "progress": progress})
        try:
            self._manager.save(step, args=ocp.args.Composite(state=ocp.args.PyTreeSave(state), run=run), force=True)
        except (OSError, ValueError) as error:
            raise RunError(
                f"the checkpoint of step {step} could not be written to {self.folder}; earlier ones are whole. "
                f"{_first_line(error)}"
            ) from None

    def origin(self, step: int) -> dict[str, Any]:
        return self._run(step)["origin"]

    def progress(self, step: int) -> Any:
        return self._run(step)["progress"]

    def _run(self, step: int) -> dict[str, Any]:
        run = self._read(step, "run", ocp.args.JsonRestore())
        if run.get("format") != FORMAT:
            raise UserError(f"{self.folder / str(step)} has format {run.get('format')}; this maxqwen reads {FORMAT}")
        return run

    def restore(self, step: int, shapes: dict[str, Any]) -> dict[str, Any]:
        """Reads the parts of the state that `shapes` names into its shardings, whatever mesh saved them."""
        placements = jax.tree.map(lambda x: ocp.ArrayRestoreArgs(dtype=x.dtype, sharding=x.sharding), shapes)
        return self._read(step, "state", ocp.args.PyTreeRestore(shapes, placements, partial_restore=True))

    def _read(self, step: int, item: str, args: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**{item: args}))[item]
        except Exception as error:  # Orbax reports a damaged file as a bare Exception.
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            raise UserError(
                f"{self.folder / str(step)} is damaged ({_first_line(error)}). "
                "Move it out of that folder to continue from the checkpoint before it"
            ) from None


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:300]
