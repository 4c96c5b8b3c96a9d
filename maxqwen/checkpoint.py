"""A run's Orbax checkpoints. Each holds the learner's state, a format version and what the run was made from."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from absl import flags
from etils import epath
from jax.sharding import Mesh

from maxqwen import files, hosts
from maxqwen.errors import RunError, UserError
from maxqwen.files import bucket, lease

FORMAT = 1
# How tensorstore, which Orbax quotes, says that a bucket refused a request or did not answer.
_STORE_FAULTS = ("PERMISSION_DENIED", "UNAUTHENTICATED", "UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED")


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int | None = None, mesh: Mesh | None = None) -> None:
        """Without `keep`, read-only, which is safe beside a run in progress.

        On many hosts, those that hold a part of `mesh` do everything here together.
        """
        self.folder = (run_folder if files.is_remote(run_folder) else run_folder.resolve()) / "checkpoints"
        # Saves are synchronous: a failed write then fails its own step, and the next update may donate the state.
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, enable_async_checkpointing=False, read_only=not keep)
        if mesh is not None and hosts.count() > 1:
            options = dataclasses.replace(options, create=False, multiprocessing_options=_among(mesh))
        with files.reading(self.folder):
            if keep and hosts.leads():
                self.folder.mkdir(parents=True, exist_ok=True)
                self._remove_unfinished()
            self._manager = ocp.CheckpointManager(self.folder, options=options, item_names=("state", "run"))

    def _remove_unfinished(self) -> None:
        """Orbax would remove what a killed save left in a thread, which outlives a command that stops early."""
        if not files.is_remote(self.folder):
            for unfinished in self.folder.glob(f"*{ocp.path.step.TMP_DIR_SUFFIX}*"):
                shutil.rmtree(unfinished)
        elif self.folder.exists():
            # A bucket cannot rename a folder, so Orbax writes in place and adds a marker last.
            for step in epath.Path(self.folder).iterdir():
                if step.name.isdigit() and not ocp.path.step.is_path_finalized(step):
                    step.rmtree()

    @property
    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, state: dict[str, Any], origin: dict[str, Any], progress: Any = None) -> None:
        """`origin` and `progress` are JSON: what the run was made from, and where it stands in its data."""
        run = ocp.args.JsonSave({"format": FORMAT, "origin": origin, "progress": progress})
        if hosts.count() > 1:  # Orbax refuses device arrays that one host of several has alone.
            state = jax.tree.map(lambda x: jax.device_get(x) if x.is_fully_addressable else x, state)
        try:
            lease.confirm(self.folder)
            with bucket.errors():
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
            with bucket.errors():
                return self._manager.restore(step, args=ocp.args.Composite(**{item: args}))[item]
        except Exception as error:  # Orbax reports a damaged file as a bare Exception.
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            if isinstance(error, bucket.BucketError) or any(fault in str(error) for fault in _STORE_FAULTS):
                raise RunError(f"{self.folder / str(step)} cannot be read: {_first_line(error)}") from None
            raise UserError(
                f"{self.folder / str(step)} is damaged ({_first_line(error)}). "
                "Move it out of that folder to continue from the checkpoint before it"
            ) from None


def _among(mesh: Mesh) -> ocp.options.MultiprocessingOptions:
    members = {hosts.index_of(device) for device in mesh.devices.flat}
    if len(members) == hosts.count():
        return ocp.options.MultiprocessingOptions(primary_host=jax.devices()[0].process_index)
    # A barrier among some hosts takes the coordinator's numbers for them, which on TPU are not `process_index`.
    flags.FLAGS.mark_as_parsed()
    flags.FLAGS["experimental_orbax_use_distributed_process_id"].value = True
    return ocp.options.MultiprocessingOptions(primary_host=hosts.index_of(jax.devices()[0]), active_processes=members)


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:300]
