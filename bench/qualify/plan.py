"""What the GPU qualification runs, most valuable first, and for how long at most."""

from typing import Any, NamedTuple

from bench.timing import implementations
from bench.timing.measure import DEVICE, Workload
from wcl_fast.selfcheck.cases import CASES, LOSSES, PLAIN
from wcl_fast.selfcheck.tuner import ROUNDS
from wcl_kernels import tiles

Task = tuple[str, dict[str, Any]]  # a function of `steps`, and its arguments


class Stage(NamedTuple):
    """Each group of tasks runs in order in one process. Groups run side by side only if nothing is timed."""

    name: str
    file: str | None  # None for a rehearsal, which only fills the compilers' caches
    share: float  # of the time that is left when it starts, at most
    groups: list[list[Task]]
    parallel: bool = True


def _parity(case: str, tiny: bool) -> list[Task]:
    # t = 0.07 needs no running maximum and 0.01 does. 1031 is ragged, and enough for "fast" to be fast.
    grid = [(128, 0.07, "fast"), (768, 0.01, "fast"), (128, 0.01, "exact"), (256, 0.07, "fast")]
    grid += [(100, 0.01, "fast"), (768, 0.07, "exact"), (24, 0.5, "exact")]
    batch = 5 if tiny else 1031
    tasks: list[Task] = [
        ("accuracy", {"case": case, "batch": batch, "width": width, "t": t, "precision": precision})
        for width, t, precision in grid[: 1 if tiny else None if case in PLAIN else 3]
    ]
    tasks.insert(1, ("graph_capture", {"case": case, "batch": batch, "width": 128}))
    if case in ("wcl", "nt-xent", "hcl", "clip"):
        tasks.insert(1, ("accuracy", tasks[0][1] | {"triangle": True}))
    if case in ("wcl", "siglip"):
        tasks.append(("scalar_gradients", {"case": case, "batch": batch}))
        tasks += [("accuracy", tasks[0][1] | {"dtype": dtype}) for dtype in ("float16", "bfloat16")[: 1 if tiny else 2]]
    if case in ("info-nce-queue", "info-nce-dot", "clip"):
        tasks.append(("kept_cosines", {"case": case, "batch": batch}))
    if case in ("wcl", "info-nce", "clip") and not tiny:
        tasks.append(("graph_capture", {"case": case, "batch": batch, "width": 768}))
    return tasks


def _races(workloads: list[Workload], timed: bool, tiny: bool) -> list[list[Task]]:
    def names(work: Workload) -> list[str]:
        found = ["triton", "dense"] if tiny else implementations.available(CASES[work.case], DEVICE)
        return [name for name in found if name not in ("torch", "reference")]

    def task(name: str, work: Workload, passes: str = "forward+backward") -> Task:
        return "benchmark", {"implementation": name, "workload": work, "passes": passes, "timed": timed}

    def in_a_graph(work: Workload) -> list[Task]:
        """Where the host could set the time."""
        return [task(name, work, "graph") for name in implementations.CAPTURED if work.batch <= 4096 and not tiny]

    return [[*(task(name, work) for name in names(work)), *in_a_graph(work)] for work in workloads]


def _trials(tiny: bool, rounds: int) -> list[list[Task]]:
    """One group for each sweep of each workload. The workloads differ in the table keys that they use."""
    grid = [("wcl", 128, True, 3), ("wcl", 128, False, 2), ("siglip", 768, False, 1), ("nt-xent", 128, True, 2)]
    grid += [("info-nce", 768, False, 1), ("clip", 768, False, 3), ("wcl", 256, True, 3)]
    batch, effort = 5 if tiny else 16384, {"most": 1 if tiny else 4, "rounds": rounds}
    return [
        [("tile_trials", {"workload": work, "triangle": triangle, "sweep": sweep, **effort})]
        for case, width, triangle, sweeps in grid[: 1 if tiny else None]
        for work in [Workload(case, batch, width, "float16")]
        for sweep in range(sweeps)
    ]


def _joined(groups: list[list[Task]]) -> list[list[Task]]:
    return [[task for group in groups for task in group]]


def stages(tiny: bool) -> list[Stage]:
    """WCL comes first, and gets the most. Time that a stage does not use goes to the later ones."""
    headline = [Workload("wcl", batch, 128, "bfloat16") for batch in (32768, 4096, 256)]
    headline += [Workload("siglip", 65536, 768, "bfloat16"), Workload("nt-xent", 8192, 128, "bfloat16")]
    headline += [Workload("clip", 32768, 512, "bfloat16"), Workload("info-nce", 32768, 768, "bfloat16")]
    headline += [Workload("wcl", 8192, 128, "float32"), Workload("wcl", 131072, 128, "bfloat16")]
    large: list[Task] = [  # just past 2³¹ pairs
        ("large_batch", {"case": case, "batch": 5 if tiny else batch, "width": width})
        for case, batch, width in (("wcl", 23201, 128), ("siglip", 46403, 768))
    ]
    large.append(("longest_chain", {"columns": 16 if tiny else tiles.tuning.chain}))
    wcl_parity = [[task] for task in (*_parity("wcl", tiny), large[0])]  # apart, so that they compile side by side
    parity = [*([task] for task in large[1:]), *(_parity(case, tiny) for case in LOSSES if case != "wcl")]
    parity.append([("ranks", {"case": case, "batch": 5 if tiny else 1031}) for case in CASES if case not in LOSSES])
    surroundings: Task = ("environment", {"size": 32 if tiny else None})
    if tiny:
        races = _races([work._replace(batch=5) for work in headline[:1] + headline[3:4]], False, True)
        return [
            Stage("parity", "parity", 1, _joined(wcl_parity + parity)),
            Stage("benchmarks", "benchmarks", 1, _joined([[surroundings], *races]), False),
            Stage("tile sweep", "sweep", 1, _joined(_trials(tiny, 1)), False),
        ]
    timings = [task for group in _races(headline, True, False) for task in group]

    def first_timings(name: str) -> list[Task]:
        wanted = [{"implementation": name, "workload": work, "passes": "forward+backward"} for work in headline[:3]]
        return [task for task in timings if any(each.items() <= task[1].items() for each in wanted)]

    # Ours go first, so that a baseline which hangs or crashes cannot cost the headline figures.
    wcl_timings = [*first_timings("triton"), *first_timings("dense"), *first_timings("compiled")]
    ours = [task for task in timings if task not in wcl_timings and task[1]["implementation"] == "triton"]
    others = [task for task in timings if task not in wcl_timings + ours]
    return [
        Stage("WCL's parity", "parity", 0.5, wcl_parity),
        Stage("WCL's benchmarks", "benchmarks", 0.8, [[surroundings, *wcl_timings]], False),
        Stage("the other parity checks", "parity", 0.6, parity),
        Stage("our other benchmarks", "benchmarks", 0.4, [ours], False),
        Stage("the other baselines", "benchmarks", 0.6, [others], False),
        Stage("compiling the candidate tiles", None, 0.5, _trials(tiny, 0)),
        Stage("tile sweep", "sweep", 1, _joined(_trials(tiny, ROUNDS)), False),
    ]
