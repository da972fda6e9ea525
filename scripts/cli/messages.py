"""Tells an error that the user can act on from a fault of ours, and words the first kind in one line."""

from triptych.errors import UserError

# What these libraries raise is about the user's files, disk or network.
OUTSIDE_LIBRARIES = ("huggingface_hub", "safetensors", "sqlite3", "yaml")
NETWORK_LIBRARIES = ("httpx", "httpcore")


def explain(error: BaseException) -> str | None:
    """The line to print. It is None for a fault of ours, which keeps its traceback."""
    library = type(error).__module__.partition(".")[0]
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if library.startswith(NETWORK_LIBRARIES):
        return f"the Hub did not answer ({type(error).__name__}: {error}); check the network, and try again"
    if isinstance(error, UserError | OSError) or library in OUTSIDE_LIBRARIES:
        return str(error)
    return None
