"""Run the PTX that Triton compiles on the CPU, checking memory accesses and synchronisation."""

from tests.ptx_runner.driver import running
from tests.ptx_runner.report import Fault, Finding, Launch, Log, Unsupported

__all__ = ["Fault", "Finding", "Launch", "Log", "Unsupported", "running"]
