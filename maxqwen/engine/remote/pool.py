"""Keeps a trainer's servers on its newest weights, and knows which of them are ready to sample."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from maxqwen.engine import Capacity
from maxqwen.engine.remote import transfer
from maxqwen.engine.remote.client import Client, Lost, Unfit
from maxqwen.engine.remote.transfer import Snapshot
from maxqwen.engine.remote.wire import Description, Refusal
from maxqwen.errors import RunError, UserError

_log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
_POLL_SECONDS = 0.02
_COUNTS = ("sync/bytes", "sync/full_transfers", "sync/delta_transfers", "sync/fallbacks")


@dataclass(eq=False)
class Server:
    """What the trainer knows about one server."""

    client: Client
    description: Description | None = None  # None while it is down
    problem: str | None = None  # why it was last of no use
    retry_at: float = 0.0
    probing: bool = False
    transfer_began: float | None = None


class ServerPool:
    """A run's servers, which it probes and sends the current weights to.

    Other threads only talk to the servers. What they learn takes effect in `poll`, on the caller's thread.
    """

    def __init__(self, clients: Sequence[Client], traits: dict[str, str], capacity: Capacity, timeout: float) -> None:
        self.servers = [Server(client) for client in clients]
        self.current: Snapshot | None = None
        self._base: Snapshot | None = None
        self._traits = traits
        self._capacity = capacity
        self._timeout = timeout
        self._callbacks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._counts: Counter[str] = Counter()
        self._longest_transfer = 0.0
        self._started = False
        self._closed = False
        self.note_progress()

    def ready(self) -> list[Server]:
        """The servers that are up and hold the current weights."""
        checksum = self.current and self.current.checksum
        return [
            server
            for server in self.servers
            if checksum and server.description and server.description.checksum == checksum and not server.transfer_began
        ]

    def withdraw(self) -> Snapshot | None:
        """Waits for transfers in progress to end, and then gives up and returns the current weights."""
        while self._transferring():
            self._run_callbacks(_POLL_SECONDS)
        held = self.current
        self.current = None
        return held

    def publish(self, snapshot: Snapshot, base: Snapshot | None) -> None:
        """Makes these the current weights, and returns when every server that is up, and at least one, has them."""
        self.current = snapshot
        self._base = base
        self.note_progress()
        self.poll()
        # At first every server must answer or fail, so that one that is unfit stops the run before it begins.
        while not self.ready() or self._transferring() or not (self._started or self._all_probed()):
            self.poll(wait=True)
            if not self.ready():
                self.check_deadline()
        self._base = None
        self._started = True

    def poll(self, wait: bool = False) -> None:
        """Runs the queued callbacks, and starts a probe or a transfer for each server that needs one."""
        if self._closed:
            raise RunError("the remote engine is closed")
        self._run_callbacks(_POLL_SECONDS if wait else 0)
        ready = self.ready()
        for server in self.servers:
            if server in ready or server.probing or server.transfer_began or time.monotonic() < server.retry_at:
                continue
            if server.description is None:
                server.probing = True
                self.start(partial(self._describe, server.client), partial(self._probed, server))
            elif self.current:
                server.transfer_began = time.monotonic()
                counts = Counter[str]()
                work = partial(self._transfer, server.client, self.current, self._base, counts)
                self.start(work, partial(self._transferred, server, counts))

    def start(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Runs `work` on a thread. `poll` passes its result, or the exception that it raised, to `then`."""

        def run() -> None:
            try:
                outcome = work()
            except Exception as error:
                outcome = error.with_traceback(None) if isinstance(error, Lost | Refusal | Unfit) else error
            self.call_soon(partial(then, outcome))

        threading.Thread(target=run, daemon=True).start()

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Queues a callback for the next `poll`. Any thread may call this."""
        self._callbacks.put(callback)

    def drop(self, server: Server, error: Exception) -> None:
        """Marks a server as down until it is probed again. One that is unfit from the start stops the run."""
        if not isinstance(error, Lost | Refusal | Unfit):
            raise error
        if isinstance(error, Unfit) and not self._started:
            raise UserError(f"{server.client.url} cannot serve this run: {error}")
        if server.problem is None or (isinstance(error, Unfit) and server.problem != str(error)):
            _log.warning("%s is not ready, and will be asked again: %s", server.client.url, error)
        server.description = None
        server.problem = str(error)
        server.retry_at = time.monotonic() + RETRY_SECONDS

    def note_progress(self) -> None:
        """Restarts the time for which the run waits for a server."""
        self._deadline = time.monotonic() + self._timeout

    def check_deadline(self) -> None:
        """Stops the run if it has waited too long for a server. A transfer that began in time may finish."""
        began = (server.transfer_began for server in self.servers)
        if time.monotonic() > self._deadline and not any(at and at < self._deadline for at in began):
            problems = "; ".join(f"{server.client.url}: {server.problem or 'no answer'}" for server in self.servers)
            raise RunError(
                f"no server was ready for rollout.server_wait={self._timeout:g} seconds ({problems}). "
                "Start `maxqwen serve` there, and run the same command again"
            )

    def metrics(self) -> dict[str, float]:
        """The transfers' counts, bytes and longest time since the last call, and the number of ready servers."""
        metrics: dict[str, float] = {name: self._counts.pop(name, 0) for name in _COUNTS}
        metrics["sync/transfer_seconds"] = self._longest_transfer
        self._longest_transfer = 0.0
        return metrics | {"rollout/servers": len(self.ready())}

    def close(self) -> None:
        """Ends the transfers in progress and closes the clients."""
        self._closed = True
        self.current = None
        self._base = None
        # A thread that is reading from a device must not outlive the interpreter.
        give_up = time.monotonic() + 5
        while self._transferring() and time.monotonic() < give_up:
            with suppress(Exception):
                self._run_callbacks(_POLL_SECONDS)
        for server in self.servers:
            server.client.close()

    def _run_callbacks(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._callbacks.get(timeout=seconds)()
            while True:
                self._callbacks.get_nowait()()

    def _transferring(self) -> bool:
        return any(server.transfer_began for server in self.servers)

    def _all_probed(self) -> bool:
        return all(server.description or server.problem for server in self.servers)

    def _probed(self, server: Server, outcome: Description | Exception) -> None:
        server.probing = False
        self._update(server, outcome)

    def _transferred(self, server: Server, counts: Counter[str], outcome: Description | Exception) -> None:
        assert server.transfer_began
        self._longest_transfer = max(self._longest_transfer, time.monotonic() - server.transfer_began)
        self._counts += counts
        server.transfer_began = None
        if isinstance(outcome, Description):
            self.note_progress()
        self._update(server, outcome)

    def _update(self, server: Server, outcome: Description | Exception) -> None:
        if isinstance(outcome, Exception):
            return None if self._closed else self.drop(server, outcome)
        server.description = outcome
        if server.problem and server in self.ready():
            _log.info("%s is ready, with the weights of step %d", server.client.url, outcome.version)
            server.problem = None

    # The rest runs on other threads.

    def _describe(self, client: Client) -> Description:
        return self._checked(client.describe())

    def _checked(self, description: Description) -> Description:
        theirs = description.traits
        capacity = self._capacity
        faults = [
            f"its {name} is {theirs.get(name)}, not {ours}"
            for name, ours in self._traits.items()
            if theirs.get(name) != ours
        ]
        for option, limit, key, needed in (
            (
                "--max-prompt-tokens",
                description.max_prompt_tokens,
                "data.max_prompt_tokens",
                capacity.max_prompt_tokens,
            ),
            ("--max-new-tokens", description.max_new_tokens, "rollout.max_new_tokens", capacity.max_new_tokens),
        ):
            if limit < needed:
                faults.append(f"its {option} is {limit}, less than {key}={needed}")
        if faults:
            raise Unfit("; ".join(faults[:4]) + (f"; and {len(faults) - 4} more" if len(faults) > 4 else ""))
        return description

    def _transfer(self, client: Client, new: Snapshot, base: Snapshot | None, counts: Counter[str]) -> Description:
        def put(base: Snapshot | None) -> Description:
            description = self._checked(client.put_weights(map(count, transfer.send(new, base))))
            if description.checksum != new.checksum:
                raise Lost("it has other weights than it was just sent; does another trainer use it?")
            counts["sync/delta_transfers" if base else "sync/full_transfers"] += 1
            return description

        def count(frame: bytes) -> bytes:
            if self._closed:
                raise Lost("the run has ended")
            counts["sync/bytes"] += len(frame)
            return frame

        held = self._describe(client)
        if base and base.checksum:
            try:
                if held.checksum != base.checksum:
                    raise Lost(f"it does not have this run's weights of step {base.version}")
                return put(base)
            except (Lost, Refusal) as error:
                _log.warning("%s gets full weights instead of a delta: %s", client.url, error)
                counts["sync/fallbacks"] += 1
        return put(None)
