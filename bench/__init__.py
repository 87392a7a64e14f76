"""Benchmarks, the compile audit, profiling and GPU qualification. They run from a checkout."""

import sys
from pathlib import Path

# So that a bare checkout needs neither an install nor PYTHONPATH.
sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
