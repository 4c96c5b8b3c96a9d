"""The two ways in which a command stops with a message instead of a traceback."""


class UserError(ValueError):
    """Bad input. The message names the file, line or key; commands exit 2."""


class RunError(RuntimeError):
    """A safety check stopped a run. The message says what to look at; commands exit 1."""
