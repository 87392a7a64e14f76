"""Metrics as JSON Lines and as TensorBoard events."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from wcl_train.errors import UserError
from wcl_train.support.storage import write_text

Log = Callable[[int, dict[str, float]], None]


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        if record := _parse(line):
            records.append(record)
        elif line.strip() and line.endswith((b"\n", b"\r")):  # a kill can cut the last line short
            raise UserError(f"{path}, line {number} is not a record with a step; repair or delete that line")
    return records


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


@contextmanager
def open_metrics(folder: Path, start: int) -> Iterator[Log]:
    """Continue the logs from step `start`, dropping the later records, whose steps will run again."""
    path = folder / "metrics.jsonl"
    write_text(path, "".join(json.dumps(record) + "\n" for record in read_metrics(folder) if record["step"] <= start))
    with path.open("a") as file, SummaryWriter(str(folder / "tensorboard"), purge_step=start + 1) as board:

        def log(step: int, values: dict[str, float]) -> None:
            print(json.dumps({"step": step, **values}), file=file, flush=True)
            for name, value in values.items():
                board.add_scalar(name, value, step)

        yield log
