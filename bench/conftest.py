"""Options, the grid of workloads and the closing report of `pytest bench/`."""

import itertools
import json
import shutil
import time
from pathlib import Path
from typing import Any

import pytest

from bench.retrieval import WITH_COMPOSED
from bench.timing import implementations, measure, report
from bench.timing.measure import DEVICE, Record, Workload

ON_GPU = DEVICE == "cuda"
CHOICES = {
    "losses": list(WITH_COMPOSED),
    "implementations": list(implementations.NAMES),
    "passes": [name for name in measure.PASSES if ON_GPU or name != "graph"],
    "dtypes": ["float16", "bfloat16", "float32"],
}
PLAIN_GRID: dict[str, list[Any]] = {
    "losses": ["wcl", "nt-xent", "clip", "siglip", "logsumexp", "gist"],
    "implementations": ["triton" if ON_GPU else "torch", "dense", "compiled"],
    "passes": [name for name in CHOICES["passes"] if name != "forward"],
    "dtypes": ["bfloat16" if ON_GPU else "float32"],
    "batches": [256, 4096, 32768] if ON_GPU else [256, 1024, 4096],
    "widths": [128],
}
FULL_GRID = PLAIN_GRID | CHOICES | {"dtypes": ["float32"]}
if ON_GPU:
    FULL_GRID |= {"batches": [256, 1024, 4096, 8192, 16384, 32768, 65536, 131072], "widths": [128, 256, 768]}
    FULL_GRID |= {"dtypes": ["bfloat16", "float32"]}


class Results:
    """The records so far. The file is rewritten after each, so that a run that is stopped loses none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: list[Record] = []
        self.ceilings: dict[str, float] = {}

    def add(self, record: Record) -> None:
        self.records.append(record)
        self.save()

    def save(self) -> None:
        content = {"environment": measure.environment(), "matmul_tflops": self.ceilings, "records": self.records}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f"{self.path.name}.draft")
        draft.write_text(json.dumps(content, indent=1))
        draft.replace(self.path)


_RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("wcl-fast")
    group.addoption("--full", action="store_true", help="every loss, baseline and pass, which takes hours on a GPU")
    for name in PLAIN_GRID:
        group.addoption(f"--{name}", help=f"comma-separated {', '.join(CHOICES.get(name, ['integers']))}")
    group.addoption("--report-json", type=Path, help="the file for the measurements (default: a new one in runs/)")
    group.addoption("--report-plot", type=Path, help="the file for the plot (default: beside the measurements)")


def _chosen(config: pytest.Config, name: str) -> list[Any]:
    given = config.getoption(name, None)
    if not given:
        return (FULL_GRID if config.getoption("full", False) else PLAIN_GRID)[name]
    values = [value.strip() for value in given.split(",")]
    for value in values:
        if not (value in CHOICES[name] if name in CHOICES else value.isdigit() and int(value) > 1):
            allowed = ", ".join(CHOICES.get(name, ["integers above 1"]))
            raise pytest.UsageError(f"--{name} takes {allowed}, got {value!r}")
    return values if name in CHOICES else list(map(int, values))


def pytest_configure(config: pytest.Config) -> None:
    for name in PLAIN_GRID:
        _chosen(config, name)
    new_file = config.rootpath / "runs" / time.strftime("bench-%Y%m%d-%H%M%S.json")
    config.stash[_RESULTS] = Results(config.getoption("report_json", None) or new_file)
    if not any(str(argument).startswith("--benchmark-") for argument in config.invocation_params.args):
        config.option.benchmark_quiet = True  # pytest-benchmark's own tables are wider than a terminal


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config, grid = metafunc.config, []
    axes = [_chosen(config, name) for name in ("losses", "batches", "widths", "dtypes")]
    for workload in itertools.starmap(Workload, itertools.product(*axes)):
        names = implementations.available(WITH_COMPOSED[workload.case], DEVICE)
        wanted = _chosen(config, "implementations")
        if "dense" in wanted and "dense" not in names:
            wanted = [*wanted, "reference"]
        for name, passes in itertools.product(names, _chosen(config, "passes")):
            if name in wanted and (passes != "graph" or name in implementations.CAPTURED):
                grid.append(pytest.param(workload, name, passes, id=f"{workload} {passes} {name}".replace(" ", "-")))
    metafunc.parametrize(("workload", "implementation", "passes"), grid)


@pytest.fixture
def results(pytestconfig: pytest.Config) -> Results:
    return pytestconfig.stash[_RESULTS]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    results = config.stash[_RESULTS]
    if not results.records:
        return
    results.ceilings = {dtype: measure.matmul_ceiling(dtype) for dtype in {each["dtype"] for each in results.records}}
    results.save()
    plot = config.getoption("report_plot", None) or results.path.with_suffix(".png")
    plot.parent.mkdir(parents=True, exist_ok=True)
    report.plot(results.records, plot)

    terminalreporter.section("ratios")
    for name, value in measure.environment().items():
        terminalreporter.line(f"{name}: {value}")
    for dtype, ceiling in results.ceilings.items():
        terminalreporter.line(f"matmul ceiling: {ceiling:.3g} TFLOP/s in {dtype}")
    terminalreporter.line(f"\n{report.ratio_table(results.records, shutil.get_terminal_size().columns)}\n")
    terminalreporter.line(f"Measurements: {results.path}\nPlot: {plot}")
