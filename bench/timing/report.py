"""Benchmark records as a table of ratios, and as a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.timing.implementations import NAMES, OURS
from bench.timing.measure import Record, Workload
from wcl_fast.selfcheck.report import markdown

LABELS = {name: f"wcl-fast, {name}" if name in OURS else name for name in NAMES} | {
    "masked_select": "the papers' style"
}


def _workload(record: Record) -> Workload:
    return Workload(*(record[field] for field in Workload._fields))


def _cell(record: Record | None, ours: Record) -> str:
    if record is None or record.get("out_of_memory"):
        return "out of memory" if record else ""
    time = f"{record['seconds'] / ours['seconds']:.2f}×" if "seconds" in ours else f"{record['seconds'] * 1e3:.3g} ms"
    return f"{time} ({record['peak_mib']:.0f})"


def _table(rows: Mapping[Workload, Mapping[str, Record]], base: str, others: Sequence[str]) -> str:
    lines = []
    for workload, found in rows.items():
        ours = found.get(base, {})
        own = f"{ours['seconds'] * 1e3:.2f} ({ours['peak_mib']:.0f})" if "seconds" in ours else ""
        cells = [_cell(found.get(name), ours) for name in others]
        if any(cells) or not others:
            lines.append([workload.case, workload.batch, own, *cells])
    return markdown(["Loss", "B", f"{base}, ms", *others], lines)


def ratio_table(records: Sequence[Record], columns: int = 100) -> str:
    """Markdown tables for each width, dtype and pass, split so that their lines are at most `columns` long."""
    present = [name for name in NAMES if any(record["implementation"] == name for record in records)]
    if not present:
        return "Nothing was timed."
    base, *others = present
    sections: dict[str, dict[Workload, dict[str, Record]]] = {}
    for record in records:
        rows = sections.setdefault(f"D = {record['width']}, {record['dtype']}, {record['passes']}", {})
        rows.setdefault(_workload(record), {})[record["implementation"]] = record

    parts = [f"A ratio is a median time over that of `{base}`. Peak MiB are in brackets."]
    if "masked_select" in present:
        parts.append("`masked_select` is the style of the papers' programs.")
    for title, rows in sections.items():
        groups: list[list[str]] = [[]]
        for name in (name for name in others if any(name in found for found in rows.values())):
            if groups[-1] and _table(rows, base, [*groups[-1], name]).index("\n") > columns:
                groups.append([])
            groups[-1].append(name)
        parts += [f"{title}:", *(_table(rows, base, group) for group in groups)]
    return "\n\n".join(parts)


def plot(records: Sequence[Record], path: Path) -> None:
    """Time and memory against batch size, with one row of panels for each loss, width and dtype."""
    from matplotlib.figure import Figure

    timed = [record for record in records if "seconds" in record]
    timed = [record for record in timed if record["passes"] != "forward"] or timed
    panels: dict[Workload, list[Record]] = {}
    for record in sorted(timed, key=lambda record: record["batch"]):
        panels.setdefault(_workload(record)._replace(batch=0), []).append(record)

    figure = Figure(figsize=(9, 3.2 * max(1, len(panels))), layout="constrained")
    grid = figure.subplots(max(1, len(panels)), 2, squeeze=False)
    for (time, memory), (panel, shown) in zip(grid, panels.items(), strict=False):
        for name, passes in dict.fromkeys((record["implementation"], record["passes"]) for record in shown):
            line = [record for record in shown if (record["implementation"], record["passes"]) == (name, passes)]
            batches, graph = [record["batch"] for record in line], passes == "graph"
            style = {"color": f"C{NAMES.index(name)}", "marker": "o", "linestyle": "--" if graph else "-"}
            label = LABELS[name] + (", in a CUDA graph" if graph else "")
            time.loglog(batches, [record["seconds"] * 1e3 for record in line], label=label, **style)
            memory.loglog(batches, [record["peak_mib"] for record in line], **style)
        batches = sorted({record["batch"] for record in shown})
        for axes, label in ((time, "time, ms"), (memory, "peak memory, MiB")):
            axes.set(xlabel="batch size B", ylabel=label, title=f"{panel.case}, D = {panel.width}, {panel.dtype}")
            axes.set_xticks(batches, map(str, batches), minor=False)
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.grid(alpha=0.3)
        time.legend(fontsize="small")
    figure.savefig(path, dpi=90)
