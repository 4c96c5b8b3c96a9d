"""The processes of a run. Each runs the same program; on one host, all of this does nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from maxqwen.distributed.hosts.links import FailureMonitor, HostGroup, connect
from maxqwen.distributed.hosts.startup import start_distributed
from maxqwen.errors import Stopped, UserError

# Every host must use a channel in the same order, so each thread has its own.
Channel = Literal["main", "rollout"]
_groups: dict[str, HostGroup] = {}
_monitors: list[FailureMonitor] = []  # this process's one, once it has joined
_process_indices: list[int] = []  # jax's number for each host


@contextmanager
def joined() -> Iterator[None]:
    """Joins the other hosts, if there are any. When one of them fails or dies, all exit and say so."""
    if not _monitors and start_distributed():  # jax can join only once, so a later run keeps the connections.
        _groups.update({name: connect(name) for name in ("main", "rollout", "monitor")})
        _monitors.append(FailureMonitor(_groups["monitor"]))
    if not _monitors:
        yield
        return
    [monitor] = _monitors
    monitor.begin()
    stopped = None
    try:
        _process_indices[:] = gather(jax.process_index())
        try:
            yield
        except Stopped as error:
            stopped = error
        gather(None)  # A sampler's host may wait here through a long export.
        monitor.finish(_groups["main"])
    except BaseException as error:
        monitor.fail(error)
    if stopped:
        raise stopped


def count() -> int:
    """The number of hosts in the run."""
    return _groups["main"].size if _groups else 1


def index() -> int:
    """This host's number, from 0."""
    return _groups["main"].index if _groups else 0


def index_of(device: Any) -> int:
    """The number of the host that has this device."""
    return _process_indices.index(device.process_index)


def leads(mesh: Mesh | None = None) -> bool:
    """Whether this host has the first device. The leader of all is a trainer's host, and writes the run's files."""
    first = jax.devices()[0] if mesh is None else mesh.devices.flat[0]
    return not _groups or first.process_index == jax.process_index()


def holds(mesh: Mesh) -> bool:
    """Whether this host has any of the mesh's devices."""
    return not _groups or bool(mesh.local_devices)


def gather[T](value: T, channel: Channel = "main") -> list[T]:
    """Every host's value: plain data, NumPy arrays and our own dataclasses. Tuples arrive as lists."""
    return _groups[channel].gather(value) if _groups else [value]


def check_same(facts: Mapping[str, Any], remedy: str) -> None:
    """Raises UserError if two hosts give different values for one fact. Every host must call it."""
    seen: dict[str, tuple[int, Any]] = {}
    for host, known in enumerate(gather(dict(facts))):
        for what, value in known.items():
            first, expected = seen.setdefault(what, (host, value))
            if first != host and value != expected:
                difference = f"host {first} has {expected}, host {host} has {value}"
                raise UserError(f"the hosts differ in {what}: {difference}. {remedy}")


def from_leader(value: Any, channel: Channel = "main", mesh: Mesh | None = None) -> Any:
    """The value that the leader passed, or the leader of `mesh`. Every host must call it."""
    return next(offer for offer in gather([value] if leads(mesh) else [], channel) if offer)[0]


def deal[T](whole: Sequence[T], channel: Channel = "main") -> list[T]:
    """This host's `whole[index() :: count()]` of the leader's `whole`. What the others pass is not used."""
    if not _groups:
        return list(whole)
    return _groups[channel].scatter([whole[at :: count()] for at in range(count())] if leads() else [])


def interleave[T](share: list[T], channel: Channel = "main") -> list[T]:
    """The whole list of which each host has `whole[index() :: count()]`."""
    shares = gather(share, channel)
    return [shares[at % len(shares)][at // len(shares)] for at in range(sum(map(len, shares)))]
