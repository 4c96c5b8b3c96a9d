"""Keeps Ctrl-C, and the traceback that a notebook holds on to, from costing a Python program its run."""

import logging
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from maxqwen.errors import Cancelled

_log = logging.getLogger(__name__)

_HOLD_ARRAYS = ("maxqwen", "jax", "flax", "orbax")


@contextmanager
def ctrl_c_after_block(cancelled: threading.Event) -> Iterator[None]:
    """Raises a first Ctrl-C only once the block has ended, or has heeded `cancelled`.

    An update consumes the old weights, so an interrupt inside a step would leave no step to save. This does nothing
    where Ctrl-C would not raise: off the main thread, or under a handler of the program's own, as the commands have.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = threading.Event()

    def defer(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()
        cancelled.set()
        _log.warning("Saving and stopping. Interrupt again to stop without saving.")

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    except Cancelled:
        if not pressed.is_set():
            raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed.is_set():
        cancelled.clear()
        raise KeyboardInterrupt


def drop_arrays_from_traceback(error: BaseException | None) -> None:
    """Clears the libraries' finished frames, which would keep the device's memory. The user's stay, for a debugger."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").partition(".")[0] in _HOLD_ARRAYS:
                with suppress(RuntimeError):  # The frame is still running.
                    frame.clear()
        error = error.__context__
