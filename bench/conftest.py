"""Options, the grid of workloads and the closing report of `pytest bench/`."""

import itertools
import json
from pathlib import Path
from typing import Any

import pytest

from bench import implementations, measure, report
from bench.cases import CASES
from bench.measure import DEVICE, Record, Workload

GPU_GRID = {"batches": "256,1024,4096,8192,16384,32768,65536,131072", "widths": "128,256,768"}
GPU_GRID |= {"dtypes": "bfloat16,float32"}
CPU_GRID = {"batches": "1024", "widths": "128", "dtypes": "float32"}
CPU_HEADLINE = Workload("wcl", 4096)
CHOICES = {"losses": list(CASES), "implementations": implementations.NAMES, "passes": measure.PASSES}
CHOICES |= {"dtypes": ("float16", "bfloat16", "float32")}

_RECORDS = pytest.StashKey[list[Record]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("wcl-fast")
    for name in ("batches", "widths", *CHOICES):
        group.addoption(f"--{name}", help=f"comma-separated {', '.join(CHOICES.get(name, ['integers']))}")
    group.addoption("--report-json", type=Path, help="write every measurement here")
    group.addoption("--report-plot", type=Path, help="write a plot of time and memory here")


def _chosen(config: pytest.Config, name: str) -> list[Any]:
    given = config.getoption(name, None) or (GPU_GRID if DEVICE == "cuda" else CPU_GRID).get(name)
    if given is None:
        return list(CHOICES[name])
    values = [value.strip() for value in given.split(",")]
    for value in values:
        if not (value in CHOICES[name] if name in CHOICES else value.isdigit() and int(value) > 1):
            raise pytest.UsageError(
                f"--{name} takes {', '.join(CHOICES.get(name, ['integers above 1']))}, got {value!r}"
            )
    return values if name in CHOICES else list(map(int, values))


def pytest_configure(config: pytest.Config) -> None:
    for name in ("batches", "widths", *CHOICES):
        _chosen(config, name)
    for name in ("report_json", "report_plot"):
        if path := config.getoption(name, None):
            path.parent.mkdir(parents=True, exist_ok=True)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config = metafunc.config
    axes = [_chosen(config, name) for name in ("losses", "batches", "widths", "dtypes")]
    workloads = [Workload(*each) for each in itertools.product(*axes)]
    if DEVICE == "cpu" and "wcl" in axes[0] and not any(config.getoption(name, None) for name in CPU_GRID):
        workloads.insert(0, CPU_HEADLINE)
    grid = [
        pytest.param(workload, name, passes, id=f"{workload} {passes} {name}".replace(" ", "-"))
        for workload in workloads
        for name in implementations.available(CASES[workload.case], DEVICE)
        if name in _chosen(config, "implementations")
        for passes in _chosen(config, "passes")
    ]
    metafunc.parametrize(("workload", "implementation", "passes"), grid)


@pytest.fixture
def records(pytestconfig: pytest.Config) -> list[Record]:
    return pytestconfig.stash.setdefault(_RECORDS, [])


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    records = config.stash.get(_RECORDS, [])
    if not records:
        return
    ceilings = {dtype: measure.matmul_ceiling(dtype) for dtype in sorted({record["dtype"] for record in records})}
    environment = measure.environment()
    terminalreporter.section("ratios")
    terminalreporter.line(", ".join(f"{name}: {value}" for name, value in environment.items()))
    terminalreporter.line("matmul ceiling: " + ", ".join(f"{v:.3g} TFLOP/s in {k}" for k, v in ceilings.items()))
    terminalreporter.line(report.ratio_table(records))
    if path := config.getoption("report_json", None):
        path.write_text(
            json.dumps({"environment": environment, "matmul_tflops": ceilings, "records": records}, indent=1)
        )
    if path := config.getoption("report_plot", None):
        report.plot(records, path)
