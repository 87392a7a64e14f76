"""A run's folder: its recipe, its checkpoint, and the rules for continuing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from wcl_train.data import IN_FILES, Data, History
from wcl_train.data.entries import folder_note, image_folder, write_folder_note
from wcl_train.data.tables import read_table
from wcl_train.errors import UserError
from wcl_train.recipe import KEYS, Recipe
from wcl_train.support.storage import PARTIAL, read_json, read_tensors, write_json, write_tensors
from wcl_train.support.tables import write_csv
from wcl_train.support.text import guarded
from wcl_train.training.models import Network, build_networks, restore

FORMAT = 1  # of run.json, checkpoint.pt, images.pt and results.json
LOCK_SECONDS = 15  # a killed run's loader processes hold its lock until they notice
FIXED_KEYS = [name for name, key in KEYS.items() if not key.metadata["free"]]
SHARE_KEYS = ("test_share", "val_share", "split_seed")  # with other values, a table is split anew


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
                about = {"data": fingerprint, "labelled": data.labelled, "earlier_release": self.is_earlier_release()}
                write_json(self.manifest, {"format": FORMAT, "recipe": asdict(recipe), **about})
                self.store_split(data)
            if not self.encoder.exists() or not self.digests.exists():
                self._store_digests(recipe, data)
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
        if self.had_labels():
            self.check_data(data)

    def is_earlier_release(self) -> bool:
        """Whether one of the first three releases began the run. They stacked the views, and knew fewer names."""
        return self._started() and self.manifest.exists() and self.read(self.manifest).get("earlier_release", True)

    def kept_keys(self) -> dict[str, Any]:
        """What an earlier release's run goes on with, although the command that began it now means otherwise."""
        if not self.is_earlier_release():
            return {}
        recipe = self.recipe()
        names = ["stack_views", "split_seed"] if recipe.dataset == "digits" else ["stack_views"]
        return {name: getattr(recipe, name) for name in names}

    def history(self, recipe: Recipe, *, scoring: bool = False, own_data: bool = True) -> History:
        """For loading `recipe`'s data. That is the run's own, unless it had no labels and is now given others."""
        started, inherited = self._started() and self.manifest.exists(), _digests_behind_weights(recipe)
        if inherited is None and (scoring or not started) and not recipe.score_trained_images:
            raise UserError(
                f"the run behind {recipe.weights} has no record of its images, so it may have been trained on the test "
                "images. Repeat its training command without --no-check-images, which writes the record. "
                "--score-trained-images goes on anyway, with scores that can be too high"
            )
        if not started:
            return History(scoring=scoring, trained_on=inherited)
        begun, split_of, trained_on = self.recipe(), {}, self._trained_on()
        # An earlier release's run may name its subjects late, to have those that it trained on left out of its scores.
        keys = SHARE_KEYS if self.is_earlier_release() else (*SHARE_KEYS, "split_by")
        same_split = all(getattr(begun, name) == getattr(recipe, name) for name in keys)
        if same_split and self.had_labels() and self.split.exists():
            split_of = {row.text("file"): row.text("split") for row in read_table(self.split, ("file", "split"))}
        return History(
            started=True,
            scoring=scoring,
            trained_on=None if trained_on is None or inherited is None else trained_on | inherited,
            split_of=split_of,
            earlier_release=own_data and self.is_earlier_release(),
        )

    def store_split(self, data: Data) -> None:
        """Keep the split that was made for a table without one."""
        if data.table and data.table.resolve() == self.split.resolve():
            return  # it was given back as the table
        if data.table and data.made_split:
            write_csv(self.split, [list(data.made_split[0]), *(list(row.values()) for row in data.made_split)])
            write_folder_note(self.split, image_folder(data.table))
        elif not (self._started() and self.had_labels()):  # it was made for other data
            self.split.unlink(missing_ok=True)
            folder_note(self.split).unlink(missing_ok=True)

    def _store_digests(self, recipe: Recipe, data: Data) -> None:
        """The fingerprint samples the files, so a resumed run may have others beside those that it began with."""
        if not self._started():
            self.digests.unlink(missing_ok=True)
        earlier = self._stored_digests().union(_digests_behind_weights(recipe) or ())
        if data.train.digests and (data.train.files or earlier):
            digests = torch.tensor(sorted(earlier.union(data.train.digests)))
            write_tensors(self.digests, {"format": FORMAT, "digests": digests})

    def _stored_digests(self) -> frozenset[int]:
        return frozenset(self.read(self.digests, "digests")["digests"].tolist() if self.digests.exists() else ())

    def _trained_on(self) -> frozenset[int] | None:
        """A run with labels needs no record, because it accepts only its own training split."""
        return self._stored_digests() if self.digests.exists() or self.had_labels() else None

    def had_labels(self) -> bool:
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
        """A key that is younger than the file takes its default, unless `_migrated` knows better."""
        if not isinstance(content["recipe"], dict):
            raise UserError(f"{path} is damaged: its recipe is not a table of keys")
        try:
            return Recipe.from_values(_migrated(content["recipe"]))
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


def _migrated(values: dict[str, Any]) -> dict[str, Any]:
    """The first three releases always stacked the views, and drew the test digits with `data_seed`."""
    if "stack_views" in values:
        return values
    digits = {"split_seed": values.get("data_seed", 0)} if values.get("dataset") == "digits" else {}
    return values | {"stack_views": True} | digits


def _digests_behind_weights(recipe: Recipe) -> frozenset[int] | None:
    """Of the images that the starting weights were trained on, if they are another run's encoder.

    None if that run read image files, and kept no record of them.
    """
    source = RunFolder(Path(recipe.weights).parent)
    if source.encoder != Path(recipe.weights) or not source.manifest.is_file():
        return frozenset()
    return None if source.recipe().dataset in IN_FILES and not source.digests.exists() else source._stored_digests()


def _with_guarded_names(data: Data) -> Data:
    """The data as the second release read it from a split.csv, whose apostrophes it took as part of the names."""
    groups = [" / ".join(map(guarded, name.split(" / "))) for name in data.group_names]
    return replace(data, class_names=[guarded(name) for name in data.class_names], group_names=groups)


def _changes(before: Recipe, now: Recipe) -> str:
    """How two recipes differ in the keys that define a run."""
    values = {name: (getattr(before, name), getattr(now, name)) for name in FIXED_KEYS}
    return "; ".join(f"{name} was {old!r}, now {new!r}" for name, (old, new) in values.items() if old != new)
