"""What a run tells its caller: the launches it made, and what it found wrong with them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from tests.ptx_runner.parse import Statement


class Unsupported(NotImplementedError):
    """The kernel does something that the runner does not model. This says nothing against the kernel."""


class Fault(RuntimeError):
    """The kernel does something that a GPU does not allow, or whose result depends on timing."""


@dataclass(frozen=True)
class Finding:
    kind: str
    kernel: str
    message: str
    benign: bool

    def __str__(self) -> str:
        return f"{self.kind}{' (benign)' if self.benign else ''} in {self.kernel}: {self.message}"


@dataclass
class Launch:
    kernel: str
    grid: tuple[int, int, int]
    ptx: str = field(repr=False)
    instructions: int = 0  # each counted once for a whole block
    seconds: float = 0.0
    findings: list[Finding] = field(default_factory=list)


@dataclass
class Log:
    launches: list[Launch] = field(default_factory=list)

    @property
    def faults(self) -> list[Finding]:
        return [finding for launch in self.launches for finding in launch.findings if not finding.benign]

    @property
    def benign(self) -> list[Finding]:
        return [finding for launch in self.launches for finding in launch.findings if finding.benign]


class Reporter:
    """Knows where a launch has got to, and records each finding once for each pair of instructions."""

    def __init__(self, launch: Launch, statements: Sequence[Statement]) -> None:
        self.launch, self.statements = launch, statements
        self.block, self.site = (0, 0, 0), 0
        self._seen: set[tuple[str, int, int | None, bool]] = set()

    def add(self, kind: str, message: str, earlier: int | None = None, benign: bool = False) -> None:
        if (key := (kind, self.site, earlier, benign)) in self._seen:
            return
        self._seen.add(key)
        message += f"\n  in block {self.block} at {self.statements[self.site]}"
        if earlier is not None:
            message += f"\n  after {self.statements[earlier]}"
        self.launch.findings.append(Finding(kind, self.launch.kernel, message, benign))

    def stop(self, kind: str, message: str) -> NoReturn:
        self.add(kind, message)
        raise Fault(str(self.launch.findings[-1]))

    def refuse(self, what: str) -> NoReturn:
        raise Unsupported(f"{self.launch.kernel}: {what} is not supported, at {self.statements[self.site]}")
