"""What each experiment trains, and the published figures that stand beside it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from wcl_train.recipe import Recipe


@dataclass(frozen=True)
class Cell:
    """One setting, to be trained once for each seed."""

    name: str
    changes: Mapping[str, Any]
    published: Mapping[str, float] = field(default_factory=dict)  # percent, by key of results.json
    column: str = ""
    redrawn: bool = False  # each seed also draws its own data

    def keys(self, seed: int) -> dict[str, Any]:
        return {**self.changes, "data_seed": seed} if self.redrawn else dict(self.changes)

    def recipe(self, base: Recipe, seed: int) -> Recipe:
        return replace(base, **self.keys(seed), seed=seed)

    def folder(self, base: Recipe, seed: int) -> str:
        """Named after what differs from `base`, so that experiments share the runs they have in common."""
        changed = [f"{k}-{v}" for k, v in self.keys(seed).items() if k != "method" and v != getattr(base, k)]
        return "-".join([self.changes["method"], *changed, f"seed{seed}"])


RANDOM_START = {"pretrained": False, "weights": "torchvision", "frozen_stages": 0}
UNTRAINED = Cell("Untrained", {"method": "simclr", "epochs": 0} | RANDOM_START)
PRETRAINED = Cell("Pretrained start", {"method": "simclr", "epochs": 0})
DCL = Cell("DCL", {"method": "dcl"}, {"accuracy": 70.22, "worst_group_accuracy": 8.16})
HCL = Cell("HCL", {"method": "hcl"}, {"accuracy": 66.08, "worst_group_accuracy": 20.41})
WCL = Cell("WCL", {"method": "wcl"}, {"accuracy": 69.01, "worst_group_accuracy": 42.77})
SIMCLR = Cell("SimCLR", {"method": "simclr"})
NT_XENT = Cell("NT-Xent", {"method": "simclr"}, {"accuracy": 63.9})
CONSTANT = Cell("Constant weight", {"method": "constant-weight"})
ORACLE = Cell("Oracle weight", {"method": "oracle-weight"})
AUTHORS_DCL = Cell("DCL, authors' optimiser", {"method": "dcl", "dcl_optimizer": "authors"})


def controls(base: Recipe) -> list[Cell]:
    baseline = Cell(DCL.name, {"method": "dcl", "dcl_optimizer": "shared"})
    return [baseline, WCL, CONSTANT, ORACLE, AUTHORS_DCL, PRETRAINED if base.pretrained else UNTRAINED]


def methods(base: Recipe) -> list[Cell]:
    start = [PRETRAINED] if base.pretrained else []
    return [SIMCLR, DCL, HCL, WCL, CONSTANT, *start, UNTRAINED]


def weights(base: Recipe) -> list[Cell]:
    return [WCL]


def cosines(base: Recipe) -> list[Cell]:
    return [SIMCLR, DCL, HCL, WCL]


def color_distortion(base: Recipe) -> list[Cell]:
    def colour(strength: float, blur: float = 0.0) -> dict[str, Any]:
        return {"color_strength": strength, "grey": 0.2, "blur": blur, "auto_augment": "none"}

    policy = "cifar10" if base.image_size <= 32 else "imagenet"
    columns = [  # name, augmentation, published top-1 of SimCLR and of supervised training
        ("1/8", colour(0.125), 59.6, 77.0),
        ("1/4", colour(0.25), 61.0, 76.7),
        ("1/2", colour(0.5), 62.6, 76.5),
        ("1", colour(1.0), 63.2, 75.7),
        ("1 (+Blur)", colour(1.0, blur=0.5), 64.5, 75.4),
        ("AutoAug", colour(0.0) | {"grey": 0.0, "auto_augment": policy}, 61.1, 77.1),
    ]
    supervised = {"method": "supervised", "epochs": round(0.9 * base.epochs)}  # the paper's 90 against 100
    return [
        *(Cell("SimCLR", {"method": "simclr"} | keys, {"accuracy": top1}, name) for name, keys, top1, _ in columns),
        *(Cell("Supervised", supervised | keys, {"accuracy": top1}, name) for name, keys, _, top1 in columns),
        UNTRAINED,
    ]


def losses(base: Recipe) -> list[Cell]:
    return [
        Cell("Margin triplet", {"method": "margin-triplet", "mining": "all"}, {"accuracy": 50.9}),
        Cell("NT-Logistic", {"method": "nt-logistic", "mining": "all"}, {"accuracy": 51.6}),
        Cell("Margin triplet, semi-hard", {"method": "margin-triplet", "mining": "semi_hard"}, {"accuracy": 57.5}),
        Cell("NT-Logistic, semi-hard", {"method": "nt-logistic", "mining": "semi_hard"}, {"accuracy": 57.9}),
        NT_XENT,
        UNTRAINED,
    ]
