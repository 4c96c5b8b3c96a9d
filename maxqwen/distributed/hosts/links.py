"""Sockets from every host to the coordinator's. They leave the devices alone, and show at once when a host is gone."""

import contextlib
import os
import secrets
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, wait
from typing import Any, NoReturn

from kernels_pallas.private_jax import distributed
from maxqwen.config.redaction import printable
from maxqwen.distributed.hosts.addresses import bind_address
from maxqwen.distributed.hosts.codec import decode, encode
from maxqwen.errors import RESTART_CODE, exit_status

_CONNECT_MILLISECONDS = 300_000


@dataclass(frozen=True)
class HostGroup:
    """One set of connections between host 0 and every other host. All messages pass through host 0."""

    index: int
    size: int
    peers: list[Connection]  # host 0 has all the others in order, and they have host 0

    def gather(self, value: Any) -> list[Any]:
        """Returns every host's value, in order of host."""
        if self.index:
            self.peers[0].send_bytes(encode(value))
            everything = self.peers[0].recv_bytes()
        else:
            everything = encode([encode(value), *(peer.recv_bytes() for peer in self.peers)])
            for peer in self.peers:
                peer.send_bytes(everything)
        return [decode(part) for part in decode(everything)]

    def scatter(self, parts: list[Any]) -> Any:
        """One host gives a part for each, and the others give none. Each gets only its own."""
        offer = encode([encode(part) for part in parts])
        if self.index:
            self.peers[0].send_bytes(offer)
            return decode(self.peers[0].recv_bytes())
        mine, *others = max(map(decode, [offer, *(peer.recv_bytes() for peer in self.peers)]), key=len)
        for peer, part in zip(self.peers, others, strict=True):
            peer.send_bytes(part)
        return decode(mine)


def connect(name: str) -> HostGroup:
    """Opens a new group of connections.

    Every host calls it with the same name. The first listens only until the others have connected.
    """
    global_state = distributed.global_state
    store: Any = global_state.client
    index = global_state.process_id
    size = global_state.num_processes
    key = f"maxqwen/{name}"
    coordinator = str(global_state.coordinator_address)
    if index:
        port, secret = decode(store.blocking_key_value_get_bytes(key, _CONNECT_MILLISECONDS))
        first = Client((coordinator.rpartition(":")[0], port), authkey=secret)
        first.send_bytes(encode(index))
        return HostGroup(index, size, [first])
    secret = secrets.token_bytes(32)
    peers: dict[int, Connection] = {}
    with Listener((bind_address(coordinator)[0], 0), backlog=size, authkey=secret) as listener:
        store.key_value_set_bytes(key, encode([listener.address[1], secret]))
        while len(peers) < size - 1:
            with contextlib.suppress(AuthenticationError):
                peer = listener.accept()
                peers[decode(peer.recv_bytes())] = peer
    return HostGroup(0, size, [peers[number] for number in range(1, size)])


class FailureMonitor:
    """Ends this process when another ends. A thread does it, since the main one may be stuck in a collective.

    A machine that vanishes closes no socket; jax's own heartbeat then ends the others, within 100 seconds.
    """

    def __init__(self, group: HostGroup) -> None:
        self._group = group
        self._finishing = False
        self._ending = threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    def begin(self) -> None:
        """Tells the monitor that a run begins, from which no host may leave."""
        self._finishing = False

    def finish(self, group: HostGroup) -> None:
        """Tells the monitor that all hosts are finishing. No host returns from it until every host has called it."""
        self._finishing = True
        group.gather(None)

    def fail(self, error: BaseException) -> NoReturn:
        """Reports this host's error to the others, and ends the process."""
        if not (status := exit_status(error)) or isinstance(error, ConnectionError):
            time.sleep(2)  # The cause may be a lost host, which the monitor's thread is about to name.
        code, message = status or (1, "".join(traceback.format_exception(error)))
        self._end(code, message, f"host {self._group.index} stopped: {message}")

    def _watch(self) -> None:
        peer: Any = wait(self._group.peers)[0]
        try:
            code, message = decode(peer.recv_bytes())
        except (EOFError, OSError):
            if self._finishing:
                return
            lost = 0 if self._group.index else self._group.peers.index(peer) + 1
            code = RESTART_CODE
            message = f"host {lost} was lost. The same command on all hosts continues from the last checkpoint"
        self._end(code, message, message)

    def _end(self, code: int, message: str, to_others: str) -> NoReturn:
        self._ending.acquire()
        with contextlib.suppress(OSError):
            print(f"error: {printable(message)}", file=sys.stderr, flush=True)
        for peer in self._group.peers:
            with contextlib.suppress(OSError):
                peer.send_bytes(encode([code, to_others]))
        if not self._group.index:
            time.sleep(1)  # Once the coordinator is gone jax aborts the others, who should say why first.
        # A normal exit would wait for the other hosts.
        os._exit(code)
