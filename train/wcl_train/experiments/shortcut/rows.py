"""The methods that are compared, and the settings that each may choose from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wcl_train.experiments.grids import Cell
from wcl_train.recipe import REDRAWN, Recipe

Setting = dict[str, float]  # recipe keys
SYMBOLS = {"temperature": "t", "tau_plus": "τ⁺", "weight_strength": "k"}

# Every method gets 18 settings. SimCLR, which has no other key, spends them all on the temperature.
TEMPERATURES = (0.05, 0.1, 0.2, 0.3, 0.5, 1.0)
MORE_TEMPERATURES = (0.03, 0.04, 0.07, 0.085, 0.125, 0.15, 0.175, 0.25, 0.4, 0.7, 1.5, 2.0)
PLAIN = [{"temperature": t} for t in sorted(TEMPERATURES + MORE_TEMPERATURES)]
WITH_TAU = [{"temperature": t, "tau_plus": tau} for t in TEMPERATURES for tau in (0.0, 0.01, 0.1)]
WITH_K = [{"temperature": t, "weight_strength": k} for t in TEMPERATURES for k in (1.0, 2.0, 4.0)]


@dataclass(frozen=True)
class Row:
    name: str
    keys: Mapping[str, Any]
    candidates: list[Setting]

    def cell(self, base: Recipe, setting: Setting, column: str = "", **more: Any) -> Cell:
        return Cell(self.name, {**self.keys, **setting, **more}, column=column, redrawn=base.dataset in REDRAWN)


SIMCLR = Row("SimCLR", {"method": "simclr"}, PLAIN)
WCL_VARIANTS = [
    Row("WCL, default", {"method": "wcl", "difficulty": "similarity", "bias_negatives": "sum"}, WITH_TAU),
    Row("WCL, distance", {"method": "wcl", "difficulty": "distance", "bias_negatives": "mean"}, WITH_TAU),
]
ORACLE = Row("Oracle", {"method": "attribute-oracle"}, WITH_K)
ROWS = [
    SIMCLR,
    Row("DCL", {"method": "dcl"}, WITH_TAU),
    *WCL_VARIANTS,
    Row("Reversed weight", {"method": "reversed-weight", "bias_negatives": "sum"}, WITH_K),
    Row("Guide weight", {"method": "guide-weight", "bias_negatives": "sum"}, WITH_K),
    ORACLE,
]


def start_row(base: Recipe) -> Row:
    """The encoder that every other row begins with. It has nothing to choose."""
    return Row("Pretrained start" if base.pretrained else "Untrained", {"method": "simclr", "epochs": 0}, [])


def describe(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{symbol} = {setting[key]:g}" for key, symbol in SYMBOLS.items() if key in setting)
