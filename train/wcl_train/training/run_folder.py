"""A run's folder: its recipe, its checkpoint, and the rules for continuing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from wcl_train.data import Data
from wcl_train.errors import UserError
from wcl_train.recipe import KEYS, Recipe
from wcl_train.support.storage import PARTIAL, read_json, read_tensors, write_json, write_tensors
from wcl_train.training.models import Network, build_networks

FORMAT = 1  # of run.json, checkpoint.pt and results.json
LOCK_SECONDS = 15  # a killed run's loader processes hold its lock until they notice


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.checkpoint = path / "checkpoint.pt"
        self.encoder = path / "encoder.pt"  # written last, so it marks a finished run
        self.results = path / "results.json"

    @contextmanager
    def claim(self, recipe: Recipe, data: Data) -> Iterator[None]:
        """Start the run or take over an earlier attempt at it, and keep other writers out."""
        self.check(recipe)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise UserError(f"another process is training in {self.path}") from None
        with lock:
            self.check(recipe)
            if self._started():
                self.check_data(data)
            if not self.encoder.exists():
                write_json(self.manifest, {"format": FORMAT, "recipe": asdict(recipe), "data": data.fingerprint()})
            yield

    def check(self, recipe: Recipe) -> None:
        """Refuse a folder that holds anything but an attempt at `recipe`."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file; --out needs a folder")
        if not self.manifest.exists():
            others = [path for path in self.path.glob("*") if path.name[0] != "." and path.suffix != PARTIAL]
            if others:
                raise UserError(f"{self.path} is not empty and is not a run; choose another --out")
        elif self._started():
            before, now = asdict(self.recipe()), asdict(recipe)
            fixed = [name for name, key in KEYS.items() if not key.metadata["free"]]
            if changes := [f"{k} was {before[k]!r}, now {now[k]!r}" for k in fixed if before[k] != now[k]]:
                raise UserError(
                    f"{self.path} holds a run with other settings ({'; '.join(changes)}). "
                    "Choose another --out, or repeat its settings to continue it"
                )

    def check_data(self, data: Data) -> None:
        if self.read(self.manifest, "data")["data"] != data.fingerprint():
            raise UserError(f"{self.path} was trained on other data: the classes, labels or training images differ")

    def _started(self) -> bool:
        """An attempt that died before its first checkpoint leaves nothing to protect."""
        return self.checkpoint.exists() or self.encoder.exists() or self.results.exists()

    def recipe(self) -> Recipe:
        if not self.manifest.is_file():
            raise UserError(f"{self.path} is not a run: it has no {self.manifest.name}")
        return Recipe.from_values(self.read(self.manifest, "recipe")["recipe"])

    def save(self, step: int, state: dict[str, Any]) -> None:
        write_tensors(self.checkpoint, {"format": FORMAT, "step": step, **state})

    def load(self) -> dict[str, Any]:
        return self.read(self.checkpoint, "step", "networks", "optimizer", "scaler")

    def export(self, network: Network) -> None:
        weights = network.encoder.state_dict()
        write_tensors(self.encoder, {name: value.cpu().contiguous() for name, value in weights.items()})

    def networks(self, data: Data, device: torch.device) -> tuple[dict[str, Network], int]:
        """The frozen networks of the last checkpoint, and its step."""
        self.check_data(data)
        state = self.load()
        networks = build_networks(self.recipe(), len(data.class_names), device, fresh=False)
        for name, network in networks.items():
            network.load_state_dict(state["networks"][name])
            network.eval().requires_grad_(False)
        return networks, state["step"]

    @staticmethod
    def read(path: Path, *entries: str) -> dict[str, Any]:
        content = read_json(path) if path.suffix == ".json" else read_tensors(path)
        if not isinstance(content, dict) or "format" not in content:
            raise UserError(f"{path} was not written by wcl: it has no format version")
        if content["format"] != FORMAT:
            raise UserError(f"{path} has format {content['format']}, but this version of wcl reads format {FORMAT}")
        if absent := [entry for entry in entries if entry not in content]:
            raise UserError(f"{path} is damaged: it has no {absent[0]!r}")
        return content
