"""A run's folder: its recipe, its checkpoint, and the rules for continuing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from wcl_train.data import Data
from wcl_train.data.duplicates import warn_of_earlier_training
from wcl_train.data.entries import folder_note, image_folder, write_folder_note
from wcl_train.errors import UserError, warn
from wcl_train.recipe import KEYS, Recipe
from wcl_train.support.storage import PARTIAL, read_json, read_tensors, write_json, write_tensors
from wcl_train.support.tables import write_csv
from wcl_train.support.text import guarded
from wcl_train.training.models import Network, build_networks, restore

FORMAT = 1  # of run.json, checkpoint.pt, images.pt and results.json
LOCK_SECONDS = 15  # a killed run's loader processes hold its lock until they notice
FIXED_KEYS = [name for name, key in KEYS.items() if not key.metadata["free"]]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.checkpoint = path / "checkpoint.pt"
        self.encoder = path / "encoder.pt"  # written last, so it marks a finished run
        self.results = path / "results.json"
        self.split = path / "split.csv"
        self.digests = path / "images.pt"  # of the image files that the run trained on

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
            fingerprint = self.check_data(data) if self._started() else data.fingerprint()
            if not self.encoder.exists():
                about_data = {"data": fingerprint, "labelled": data.labelled}
                write_json(self.manifest, {"format": FORMAT, "recipe": asdict(recipe), **about_data})
                self.store_split(data)
                self._store_digests(data)
            yield

    def check(self, recipe: Recipe) -> None:
        """Refuse a folder that holds anything but an attempt at `recipe`."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file; --out needs a folder")
        if not self.manifest.exists():
            others = [path for path in self.path.glob("*") if path.name[0] != "." and path.suffix != PARTIAL]
            if others:
                raise UserError(f"{self.path} is not empty and is not a run; choose another --out")
        elif self._started() and (changes := _changes(self.recipe(), recipe)):
            raise UserError(
                f"{self.path} holds a run with other settings ({changes}). "
                "Choose another --out, or repeat its settings to continue it"
            )

    def holds(self, recipe: Recipe) -> bool:
        """Whether the folder has a run of `recipe` that got as far as a checkpoint."""
        return self.manifest.is_file() and self._started() and not _changes(self.recipe(), recipe)

    def check_data(self, data: Data) -> str:
        """Refuse data that the run was not trained on. Returns the fingerprint that the run knows it by."""
        fingerprint = self.read(self.manifest, "data")["data"]
        if fingerprint not in (data.fingerprint(), _with_guarded_names(data).fingerprint()):
            raise UserError(
                f"{self.path} was trained on other data: "
                "the classes, the labels, the split, the training images or their white_level differ"
            )
        return fingerprint

    def check_data_for_analysis(self, data: Data) -> None:
        """A run that had labels is analysed on its own data only. One that had none takes any."""
        if self._had_labels():
            self.check_data(data)

    def check_held_out(self, data: Data) -> None:
        """Warn if the run trained on the scored images, as one without labels easily has."""
        if self.digests.exists() and data.test.digests:
            warn_of_earlier_training(data, self._stored_digests())
        elif not self._had_labels():
            cause = "check_images is off" if self.digests.exists() else f"{self.path} has no record of its images"
            warn(f"the encoder may have been trained on the scored images; that cannot be checked, because {cause}")

    def store_split(self, data: Data) -> None:
        """Keep the split that was made for a table without one."""
        if data.table and data.table.resolve() == self.split.resolve():
            return  # it was given back as the table
        if data.table and data.made_split:
            write_csv(self.split, [list(data.made_split[0]), *(list(row.values()) for row in data.made_split)])
            write_folder_note(self.split, image_folder(data.table))
        elif not (self._started() and self._had_labels()):  # it was made for other data
            self.split.unlink(missing_ok=True)
            folder_note(self.split).unlink(missing_ok=True)

    def _store_digests(self, data: Data) -> None:
        """The fingerprint samples the files, so a resumed run may have others beside those that it began with."""
        if not self._started():
            self.digests.unlink(missing_ok=True)
        if data.train.files and data.train.digests:
            earlier = self._stored_digests() if self.digests.exists() else set()
            digests = torch.tensor(sorted(earlier.union(data.train.digests)))
            write_tensors(self.digests, {"format": FORMAT, "digests": digests})

    def _stored_digests(self) -> set[int]:
        return set(self.read(self.digests, "digests")["digests"].tolist())

    def _had_labels(self) -> bool:
        return self.read(self.manifest).get("labelled", True)  # the first release needed labels, and has no such entry

    def is_finished(self) -> bool:
        if not self.encoder.exists():
            return False
        try:
            read_tensors(self.encoder)
        except UserError as error:
            remedy = "Delete it and repeat the training command, which writes it again from the checkpoint"
            raise UserError(f"{error}. {remedy}" if self.checkpoint.exists() else str(error)) from error
        return True

    def _started(self) -> bool:
        """An attempt that died before its first checkpoint leaves nothing to protect."""
        return self.checkpoint.exists() or self.encoder.exists() or self.results.exists()

    def recipe(self) -> Recipe:
        if not self.manifest.is_file():
            raise UserError(f"{self.path} is not a run: it has no {self.manifest.name}")
        return self._recipe_in(self.manifest, self.read(self.manifest, "recipe"))

    @staticmethod
    def _recipe_in(path: Path, content: dict[str, Any]) -> Recipe:
        """A key that is younger than the file takes its default, which is how the run behaved."""
        if not isinstance(content["recipe"], dict):
            raise UserError(f"{path} is damaged: its recipe is not a table of keys")
        try:
            return Recipe.from_values(content["recipe"])
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

    def save(self, step: int, state: dict[str, Any]) -> None:
        manifest = self.read(self.manifest, "recipe", "data")
        owner = {"recipe": manifest["recipe"], "data": manifest["data"]}
        write_tensors(self.checkpoint, {"format": FORMAT, "step": step, **owner, **state})

    def load(self) -> dict[str, Any]:
        state = self.read(self.checkpoint, "step", "networks", "optimizer", "scaler")
        if "recipe" in state:  # the first release did not say which run a checkpoint belongs to
            changes = _changes(self._recipe_in(self.checkpoint, state), self.recipe())
            if changes or state.get("data") != self.read(self.manifest, "data")["data"]:
                raise UserError(f"{self.checkpoint} belongs to another run ({changes or 'its data differ'})")
        return state

    def export(self, network: Network) -> None:
        weights = network.encoder.state_dict()
        write_tensors(self.encoder, {name: value.cpu().contiguous() for name, value in weights.items()})

    def networks(self, device: torch.device) -> tuple[dict[str, Network], int]:
        """The frozen networks of the last checkpoint, and its step."""
        state = self.load()
        classes = len(state["networks"].get("main", {}).get("head.bias", [0]))  # only a classifier has this entry
        networks = build_networks(self.recipe(), classes, device, fresh=False)
        restore(networks, state["networks"])
        for network in networks.values():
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


def _with_guarded_names(data: Data) -> Data:
    """The data as the second release read it from a split.csv, whose apostrophes it took as part of the names."""
    groups = [" / ".join(map(guarded, name.split(" / "))) for name in data.group_names]
    return replace(data, class_names=[guarded(name) for name in data.class_names], group_names=groups)


def _changes(before: Recipe, now: Recipe) -> str:
    """How two recipes differ in the keys that define a run."""
    values = {name: (getattr(before, name), getattr(now, name)) for name in FIXED_KEYS}
    return "; ".join(f"{name} was {old!r}, now {new!r}" for name, (old, new) in values.items() if old != new)
