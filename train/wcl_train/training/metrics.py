"""Metrics as JSON Lines and as TensorBoard events."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from wcl_train.support.storage import write_text

Log = Callable[[int, dict[str, float]], None]


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a kill can cut the last line short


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
