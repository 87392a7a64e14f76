"""`pytest bench/`: every loss beside its baselines. It asserts that they agree, and never how fast they are."""

from collections.abc import Callable, Sequence
from typing import Any

import pytest

from bench.timing import measure
from bench.timing.measure import Workload


@pytest.mark.benchmark(timer=measure.clock())
def test_throughput(benchmark: Any, results: Any, workload: Workload, implementation: str, passes: str) -> None:
    def timer(step: Callable[[], object]) -> Sequence[float]:
        if benchmark.disabled:
            return [measure.time_once(step)]
        benchmark.pedantic(step, rounds=measure.rounds_for(step))
        return benchmark.stats.stats.data

    benchmark.group = f"{workload} {passes}"
    record = measure.benchmark(implementation, workload, passes, timer)
    benchmark.extra_info.update(record)
    results.add(record)
    if record.get("out_of_memory"):
        pytest.skip("out of memory, which the table of ratios reports")
