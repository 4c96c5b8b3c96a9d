"""The ways in which a command stops with a message instead of a traceback."""

# xpk restarts a job only on exit codes 42 and 127-255. This is the one that an unhandled SIGTERM gives.
RESTART_CODE = 143

_OUT_OF_MEMORY = (
    "the device ran out of memory. Use more devices, or lower trainer.rows_per_device or rollout.slots (in serve and "
    "chat, --slots or the limits on tokens). The same training command then continues from the last checkpoint"
)


class UserError(ValueError):
    """Bad input. The message names the file, line or key; commands exit 2."""


class RunError(RuntimeError):
    """A safety check stopped a run. The message says what to look at; commands exit 1."""


class Stopped(RunError):
    """A signal asked for the run to stop, and it has saved."""


def exit_status(error: BaseException) -> tuple[int, str] | None:
    """The exit code and message, or None for a fault of ours, which deserves its traceback."""
    if isinstance(error, UserError):
        return 2, str(error)
    if isinstance(error, RunError | OSError):
        return 1, str(error)
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted"
    if isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error):
        return 1, f"{_OUT_OF_MEMORY}\n{str(error).splitlines()[0]}"
    return None
