"""The failures that the command line reports without a traceback, and its warnings."""

import sys


class UserError(Exception):
    """A problem with the recipe, the data or the run folder. The message names the cause."""


class Stopped(BaseException):
    """A signal ended the command."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.status = 128 + signal  # as shells report it


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host's memory ran out. PyTorch reports that, and a loader process killed for it, as RuntimeError."""
    signs = ("DefaultCPUAllocator", "std::bad_alloc", "Cannot allocate memory", "killed by signal: Killed")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))


def warn(message: str) -> None:
    from tqdm import tqdm  # this module must import without the `train` extra

    tqdm.write(f"wcl: warning: {message}", file=sys.stderr)


def some(items: list[str], most: int = 10) -> str:
    """The first of `items` on indented lines, to end a message with."""
    more = [f"... and {len(items) - most:,} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in items[:most] + more)
