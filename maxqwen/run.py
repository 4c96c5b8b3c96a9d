"""A run in its folder: where it resumes from, its logs and its checkpoints. One host writes, and all agree."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from absl import logging
from jax.sharding import Mesh

from maxqwen import hosts, run_folder
from maxqwen.checkpoint import Checkpoints
from maxqwen.config.schema import Config
from maxqwen.config.sources import keep_pins
from maxqwen.errors import UserError
from maxqwen.metrics import RunLog


def with_earlier_pins(config: Config) -> Config:
    folder = run_folder.run_path(config.output_dir)
    return keep_pins(config, run_folder.read_run_config(folder)) if run_folder.has_checkpoints(folder) else config


@contextmanager
def open_run(config: Config, mesh: Mesh, identity: Callable[[], dict[str, Any]]) -> Iterator["Run"]:
    """`mesh` is the trainer's. `identity` says what must not change when the run resumes."""
    if any(other != config.model_dump(mode="json") for other in hosts.gather(config.model_dump(mode="json"))):
        raise UserError("the hosts were started with different settings; give each the same config and overrides")
    with ExitStack() as stack:
        folder = run_folder.run_path(config.output_dir)
        if hosts.leads():
            stack.enter_context(run_folder.exclusive(folder))
        hosts.gather(None)
        yield Run(config, mesh, identity, stack)


class Run:
    def __init__(self, config: Config, mesh: Mesh, identity: Callable[[], dict[str, Any]], stack: ExitStack) -> None:
        self.folder = run_folder.run_path(config.output_dir)
        self._steps, self._stack = config.steps, stack
        self._log: RunLog | None = None
        start = None
        if hosts.holds(mesh):
            self._checkpoints = Checkpoints(self.folder, config.checkpoint.keep, mesh)
            start = self._find_start(identity)
        self.done, self.progress = hosts.from_leader(start)

    def _find_start(self, identity: Callable[[], dict[str, Any]]) -> tuple[int, Any]:
        done = max(self._checkpoints.steps, default=0)
        if not done:
            run_folder.check_unused(self.folder)
        self._identity = identity()  # Now, while the source is as the run finds it.
        if not done:
            return 0, None
        run_folder.check_same_run(self.folder, self._checkpoints.origin(done), self._identity)
        if done > self._steps:
            raise UserError(f"{self.folder} is already at step {done}, past steps={self._steps}")
        logging.info("Resuming %s after step %d", self.folder, done)
        return done, self._checkpoints.progress(done)

    def restore(self, shapes: dict[str, Any]) -> dict[str, Any]:
        return self._checkpoints.restore(self.done, shapes)

    def begin(self, resolved: Config) -> None:
        """The first change to the folder's files, so call it once nothing more can be refused."""
        if hosts.leads():
            run_folder.write_config(self.folder, resolved)
            log = RunLog(self.folder, total_steps=self._steps, resume_step=self.done or None)
            self._log = self._stack.enter_context(log)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self._log:
            self._log.scalars(step, values)

    def samples(self, step: int, samples: Sequence[Mapping[str, Any]], tag: str) -> None:
        if self._log:
            self._log.samples(step, samples, tag=tag)

    def save(self, step: int, state: dict[str, Any], progress: Any) -> None:
        """For the trainer's hosts, together."""
        if self._log:
            self._log.flush()
        self._checkpoints.save(step, state, self._identity, progress)
