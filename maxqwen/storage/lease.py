"""Keeps a second run from writing to a folder in a bucket, where there are no file locks.

The holder rewrites `.lock` every few seconds, each time on condition that nobody else has. A newcomer that sees the
object change is refused, and one that sees it stand still takes it over. No two clocks are ever compared.
"""

import contextlib
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from maxqwen.errors import RunError, UserError
from maxqwen.storage import bucket

_log = logging.getLogger(__name__)

RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 60.0

_held: list["_Lease"] = []


@contextlib.contextmanager
def hold(folder: epath.Path) -> Iterator[None]:
    """Holds the folder's lease for the length of the block, and renews it from a thread."""
    lease = _Lease(folder)
    released = threading.Event()
    try:
        with bucket.errors():
            lease.acquire()
    except OSError as error:
        raise UserError(f"output_dir={folder} cannot be written: {error}") from None

    def keep_alive() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError, RunError):  # The next `confirm` meets the same fault, and reports it.
                lease.renew()

    thread = threading.Thread(target=keep_alive, name="lease", daemon=True)
    thread.start()
    _held.append(lease)
    try:
        yield
    finally:
        _held.remove(lease)
        released.set()
        thread.join()
        lease.release()


def confirm(path: epath.PathLike) -> None:
    """Checks before a write that the lease is still ours, since another run may take it during a long pause."""
    for lease in _held:
        if f"{path}/".startswith(f"{lease.folder}/") and time.time() - lease.renewed > 2 * RENEW_SECONDS:
            lease.renew()


class _Lease:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self.renewed = 0.0  # By the wall clock, which goes on while a laptop sleeps.
        self._object = bucket.split(folder / ".lock")
        self._mark = {"holder": f"process {os.getpid()} on {socket.gethostname()}", "id": uuid.uuid4().hex}
        self._generation = 0  # To the store, 0 means that there is no object.
        self._renewing = threading.Lock()

    def acquire(self) -> None:
        while not self._write(self._generation):
            generation, mark = self._read()
            if generation and not self._generation:
                _log.info(
                    "%s is locked by %s. Waiting up to %d seconds to see whether that run is alive",
                    *(self.folder, mark.get("holder"), EXPIRY_SECONDS),
                )
            deadline = time.monotonic() + EXPIRY_SECONDS
            now = generation
            while now and now == generation and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 5)
                now, mark = self._read()
            if now not in (0, generation):
                raise UserError(
                    f"another run is writing to {self.folder} ({mark.get('holder')}); "
                    "wait for it, or set another output_dir"
                )
            self._generation = now

    def renew(self) -> None:
        with self._renewing, bucket.errors():
            if not self._write(self._generation):
                raise RunError(f"this run has lost its lock on {self.folder}, and stops: another may be writing there")

    def release(self) -> None:
        with contextlib.suppress(OSError), bucket.errors():  # A lock that stays behind expires.
            bucket.client().call("DELETE", "b/{}/o/{}", *self._object, ifGenerationMatch=self._generation)

    def _write(self, generation: int) -> bool:
        from gcsfs.retry import GenerationMismatchError

        started = time.time()
        try:
            written = bucket.client().pipe_file(
                "/".join(self._object), b"", metadata=self._mark, if_generation_match=generation
            )
            self._generation = int(written["generation"])
        except (FileExistsError, GenerationMismatchError):
            generation, mark = self._read()
            # If the mark is ours, an earlier write went through and its answer was lost.
            return mark == self._mark and self._write(generation)
        self.renewed = started
        return True

    def _read(self) -> tuple[int, dict[str, str]]:
        try:
            lock = bucket.client().call("GET", "b/{}/o/{}", *self._object, json_out=True)
        except FileNotFoundError:
            return 0, {}
        return int(lock["generation"]), lock.get("metadata", {})
