"""A run's Orbax checkpoints. Each holds the learner's state and a JSON record, with checksums of both."""

import json
import logging
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from absl import flags
from etils import epath
from jax.sharding import Mesh

from maxqwen import files, hosts
from maxqwen.errors import RunError, UserError, is_out_of_device_memory
from maxqwen.files import bucket, lease
from maxqwen.run_folder import FORMAT, NewerFormat, read_record

# How tensorstore, which Orbax quotes, says that a bucket refused a request or did not answer.
_STORE_FAULTS = ("PERMISSION_DENIED", "UNAUTHENTICATED", "UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED")
_UNFINISHED = ocp.path.step.TMP_DIR_SUFFIX
# A bucket cannot rename a folder, so Orbax writes in place and adds this last.
_MARKER = "commit_success.txt"


class Checkpoints:
    def __init__(self, run_folder: Path, mesh: Mesh | None = None) -> None:
        """Reading is safe beside a run in progress. On many hosts, those with a part of `mesh` act together."""
        self.folder = epath.Path(run_folder if files.is_remote(run_folder) else run_folder.resolve()) / "checkpoints"
        among = _among(mesh) if mesh is not None and hosts.count() > 1 else ocp.options.MultiprocessingOptions()
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(
                multiprocessing_options=among, async_options=ocp.AsyncOptions(create_directories_asynchronously=False)
            )
        )
        # Saves are synchronous: a failed write then fails its own step, and the next update may donate the state.
        self._orbax = ocp.Checkpointer(handler, multiprocessing_options=among)
        with files.reading(self.folder):
            self.steps = sorted(int(path.name) for path in self._listing() if _is_whole(path))

    def save(self, step: int, state: dict[str, Any], record: dict[str, Any], keep: int | None) -> None:
        """`record` is JSON. Older checkpoints go only once this one is whole, until `keep` are left; None keeps all."""
        record = {"format": FORMAT, **record, "state_checksums": _checksums(state)}
        run = ocp.args.JsonSave(record | {"checksum": _json_checksum(record)})
        if hosts.count() > 1:  # Orbax refuses device arrays that one host of several has alone.
            state = jax.tree.map(lambda x: jax.device_get(x) if x.is_fully_addressable else x, state)
        try:
            lease.confirm(self.folder)
            with bucket.errors():
                self._orbax.save(self.folder / str(step), ocp.args.Composite(state=ocp.args.PyTreeSave(state), run=run))
        except (OSError, ValueError) as error:
            if not files.is_remote(self.folder):
                with suppress(OSError):  # On a full disk it would hold the last of the room.
                    self.remove_unfinished()
            raise RunError(
                f"the checkpoint of step {step} could not be written to {self.folder}; earlier ones are whole. "
                f"{_cause(error)}"
            ) from None
        steps = [*self.steps, step]
        older, self.steps = (steps[:-keep], steps[-keep:]) if keep else ([], steps)
        for old in older if hosts.leads() else ():
            self._remove(self.folder / str(old))

    @bucket.errors()
    def remove_unfinished(self) -> None:
        """What a killed run left. For the run that holds the folder."""
        for path in self._listing() if hosts.leads() else ():
            if _UNFINISHED in path.name or (path.name.isdecimal() and not _is_whole(path)):
                path.rmtree()

    def record(self, step: int) -> dict[str, Any]:
        with self._reading(step):
            record = read_record(self.folder / str(step))
            if record.pop("checksum") != _json_checksum(record):
                raise ValueError("run/metadata does not match its checksum")
        return record

    def restore(self, step: int, shapes: dict[str, Any]) -> dict[str, Any]:
        """Reads the parts of the state that `shapes` names into its shardings, whatever mesh saved them."""
        saved = self.record(step)["state_checksums"]
        placements = jax.tree.map(lambda x: ocp.ArrayRestoreArgs(dtype=x.dtype, sharding=x.sharding), shapes)
        wanted = ocp.args.Composite(state=ocp.args.PyTreeRestore(shapes, placements, partial_restore=True))
        with self._reading(step), _only_the_first_failure():
            state = self._orbax.restore(self.folder / str(step), wanted)["state"]
            if changed := [name for name, checksum in _checksums(state).items() if checksum != saved[name]]:
                raise ValueError(f"{changed[0]} does not match its checksum")
        return state

    def _listing(self) -> list[epath.Path]:
        return list(self.folder.iterdir()) if self.folder.exists() else []

    @bucket.errors()
    def _remove(self, checkpoint: epath.Path) -> None:
        """It stops counting in one move, so that a kill leaves no part of it to be taken for the whole."""
        with suppress(FileNotFoundError):  # The user may have moved it somewhere safe.
            if files.is_remote(checkpoint):
                (checkpoint / _MARKER).unlink()
            else:
                checkpoint = checkpoint.rename(f"{checkpoint}{_UNFINISHED}")
            checkpoint.rmtree()

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        path = self.folder / str(step)
        try:
            with bucket.errors():
                yield
        except Exception as error:  # Orbax reports a damaged file as a bare Exception.
            if isinstance(error, NewerFormat | MemoryError) or is_out_of_device_memory(error):
                raise
            refused = isinstance(error, bucket.BucketError | PermissionError)
            if refused or any(fault in str(error) for fault in _STORE_FAULTS):
                raise RunError(f"{path} cannot be read: {_cause(error)}") from None
            earlier = [each for each in self.steps if each < step]
            then = f"continue from step {earlier[-1]}" if earlier else "start again, since there is no earlier one"
            raise UserError(f"{path} is damaged ({_cause(error)}). Move it out of that folder to {then}") from None


@contextmanager
def _only_the_first_failure() -> Iterator[None]:
    """Orbax raises that one. asyncio would print a traceback for each other read that fails while it is cancelled."""

    def wanted(record: logging.LogRecord) -> bool:
        return "during asyncio.run() shutdown" not in record.getMessage()

    logger = logging.getLogger("asyncio")
    logger.addFilter(wanted)
    try:
        yield
    finally:
        logger.removeFilter(wanted)


def _is_whole(path: epath.Path) -> bool:
    return path.name.isdecimal() and (not files.is_remote(path) or (path / _MARKER).exists())


def _checksums(state: dict[str, Any]) -> dict[str, int]:
    """Orbax checks no array's bytes. Sums of bits are alike on every mesh; an array read in 16 bits has none."""
    named = jax.tree.leaves_with_path(state)
    arrays = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in named if x.dtype.itemsize == 4}
    return {name: int(total) for name, total in jax.device_get(_sum_bits(arrays)).items()}


@jax.jit
def _sum_bits(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: jax.lax.bitcast_convert_type(x, jnp.uint32).sum() for name, x in arrays.items()}


def _json_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _among(mesh: Mesh) -> ocp.options.MultiprocessingOptions:
    members = {hosts.index_of(device) for device in mesh.devices.flat}
    if len(members) == hosts.count():
        return ocp.options.MultiprocessingOptions(primary_host=jax.devices()[0].process_index)
    # A barrier among some hosts takes the coordinator's numbers for them, which on TPU are not `process_index`.
    flags.FLAGS.mark_as_parsed()
    flags.FLAGS["experimental_orbax_use_distributed_process_id"].value = True
    return ocp.options.MultiprocessingOptions(primary_host=hosts.index_of(jax.devices()[0]), active_processes=members)


def _cause(error: Exception) -> str:
    if code := re.search(r"os_error_code='(\d+)'", str(error)):  # Tensorstore puts it after several long paths.
        return os.strerror(int(code[1]))
    return (str(error).splitlines() or [type(error).__name__])[0][:300]
