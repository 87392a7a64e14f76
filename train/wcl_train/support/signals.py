"""Ctrl-C and SIGTERM, held back until training has saved its step."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from wcl_train.errors import Stopped

# A scheduler signals every process, and torchrun then signals its ranks again. That is one request, and not two.
ECHO_SECONDS = 1.0


@dataclass
class Received:
    signal: int = 0  # none so far
    at: float = 0.0


@contextmanager
def deferred_signals() -> Iterator[Received]:
    """Inside, the first signal is only noted. A second one raises `Stopped`."""
    received = Received()

    def note(number: int, frame: object) -> None:
        if not received.signal:
            received.signal, received.at = number, time.monotonic()
        elif time.monotonic() - received.at > ECHO_SECONDS:
            raise Stopped(number, "stopped at once. The same command continues from the last checkpoint.")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def outlast_signals(worker: int) -> None:
    """For a loader's process, which gets the trainer's signals too, and must go on decoding until the step ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        trainer = multiprocessing.parent_process()  # under a fork server, that is not the process above this one
        assert trainer is not None
        threading.Thread(target=_end_when_asked_by, args=(trainer.pid,), daemon=True).start()


def _end_when_asked_by(parent: int) -> None:
    """SIGTERM is also how the trainer ends its loaders when it exits."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
