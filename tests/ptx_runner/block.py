"""The state of one block while it runs. A register holds an array with an element for each thread."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tests.ptx_runner.formats import Array
from tests.ptx_runner.memory import Global, Shared


@dataclass(frozen=True)
class Settings:
    arch: int
    rough: bool = False
    backwards: bool = False
    limit: int = 50_000_000


class Groups:
    """Asynchronous work, each piece of which takes effect only when it is waited for."""

    def __init__(self) -> None:
        self.open: list[Callable[[], None]] = []
        self._committed: deque[list[Callable[[], None]]] = deque()

    def commit(self) -> None:
        self._committed.append(self.open)
        self.open = []

    def wait(self, allowed: int) -> None:
        while len(self._committed) > allowed:
            for finish in self._committed.popleft():
                finish()


class Block:
    def __init__(self, registers: list[Any], threads: int, memory: Global, shared: Shared, settings: Settings) -> None:
        self.registers = registers  # arrays are never changed in place, so registers may share them
        self.memory, self.shared, self.settings = memory, shared, settings
        self.clocks, self.reporter = shared.clocks, shared.reporter
        self.threads = np.arange(threads)
        self.warps = self.threads // 32
        self.active: Array | slice = slice(None)  # the threads that run this instruction
        self.copies, self.products = Groups(), Groups()

    def space(self, name: str) -> Global | Shared:
        return self.shared if name == "shared" else self.memory
