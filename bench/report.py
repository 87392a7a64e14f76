"""Benchmark records as a table of ratios, and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from bench.implementations import NAMES
from bench.measure import Record, Workload


def _workload(record: Record) -> Workload:
    return Workload(*(record[field] for field in Workload._fields))


def ratio_table(records: Sequence[Record]) -> str:
    """One Markdown row for each workload and pass. Ratios are to Triton if it was timed, else to the torch back end."""
    present = [name for name in NAMES if any(record["implementation"] == name for record in records)]
    if not present:
        return "Nothing was timed."
    base, *others = present
    rows: dict[tuple[Workload, str], dict[str, Record]] = {}
    for record in records:
        rows.setdefault((_workload(record), record["passes"]), {})[record["implementation"]] = record

    def cell(record: Record | None, ours: Record) -> str:
        if record is None or record.get("out_of_memory"):
            return "out of memory" if record else ""
        time = (
            f"{record['seconds'] / ours['seconds']:.2f}×" if "seconds" in ours else f"{record['seconds'] * 1e3:.3g} ms"
        )
        return f"{time}, {record['peak_mib']:.0f}"

    header = ["Workload", "Pass", f"{base}: ms", "Gpairs/s", "MiB", *others]
    lines = [header, ["---"] * len(header)]
    for (workload, passes), found in rows.items():
        ours, figures = found.get(base, {}), ["", "", ""]
        if "seconds" in ours:
            figures = [
                f"{ours['seconds'] * 1e3:.2f}",
                f"{ours['pairs_per_second'] / 1e9:.3g}",
                f"{ours['peak_mib']:.0f}",
            ]
        lines.append([str(workload), passes, *figures, *(cell(found.get(name), ours) for name in others)])
    caption = f"Each other column gives its median time over that of `{base}`, then its peak MiB."
    return "\n".join([caption, "", *("| " + " | ".join(line) + " |" for line in lines)])


def plot(records: Sequence[Record], path: Path) -> None:
    """Time and memory against batch size, with one row of panels for each loss, width and dtype."""
    from matplotlib.figure import Figure

    timed = [record for record in records if "seconds" in record]
    timed = [record for record in timed if record["passes"] != "forward"] or timed
    panels = list(dict.fromkeys(_workload(record)._replace(batch=0) for record in timed))
    figure = Figure(figsize=(9, 3 * max(1, len(panels))), layout="constrained")
    for row, panel in zip(figure.subplots(max(1, len(panels)), 2, squeeze=False), panels, strict=False):
        for axes, (field, factor, label) in zip(
            row, (("seconds", 1e3, "ms"), ("peak_mib", 1, "peak MiB")), strict=True
        ):
            for colour, name in enumerate(NAMES):
                line = [r for r in timed if r["implementation"] == name and _workload(r)._replace(batch=0) == panel]
                if points := sorted((record["batch"], record[field] * factor) for record in line):
                    axes.loglog(*zip(*points, strict=True), "o-", color=f"C{colour}", label=name)
            axes.set_xscale("log", base=2)
            axes.set(xlabel="batch size", ylabel=label, title=f"{panel.case}, D = {panel.width}, {panel.dtype}")
        row[0].legend(fontsize="small")
    figure.savefig(path, dpi=90)
