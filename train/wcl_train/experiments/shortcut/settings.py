"""The file in which a search leaves each method's best setting. Those for the packaged recipes lie beside this one."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from wcl_train.errors import UserError
from wcl_train.experiments.results import Grid
from wcl_train.experiments.shortcut.rows import ROWS, Setting
from wcl_train.recipe import KEYS, Recipe
from wcl_train.support.storage import read_json, write_json
from wcl_train.training.run_folder import FIXED_KEYS

FORMAT = 2
PACKAGED = Path(__file__).parent


@dataclass(frozen=True)
class Settings:
    recipe: dict[str, Any]  # the keys of the searched recipe that differ from their defaults
    seeds: list[int]  # of the search
    test_data: str | None  # the fingerprint of the test split that the search kept clear of; None accepts any
    rows: dict[str, Setting]

    def other_keys(self, base: Recipe) -> list[str]:
        """The keys in which `base` differs from the recipe that these settings were chosen for."""
        now = _defining_keys(base)
        return [name for name in FIXED_KEYS if now.get(name) != self.recipe.get(name)]


def write_settings(path: Path, grid: Grid, rows: dict[str, Setting]) -> None:
    settings = Settings(_defining_keys(grid.base), list(grid.seeds), grid.data.fingerprint(test=True), rows)
    write_json(path, {"format": FORMAT, **asdict(settings)})


def read_settings(base: Recipe, path: Path | None) -> Settings:
    """From `path`, or else the packaged ones for the recipe's data set."""
    packaged = PACKAGED / f"{base.dataset}.json"
    if path is None and not packaged.is_file():
        raise UserError(
            f"no settings are stored for the {base.dataset} data set. "
            "Choose them with wcl experiment shortcut-search, and give its file as --settings"
        )
    path = path or packaged
    if not path.is_file():
        raise UserError(f"--settings {path} is not a file; wcl experiment shortcut-search writes one")
    match read_json(path):
        case {"format": version, "recipe": dict(recipe), "seeds": [*seeds], "test_data": test_data, "rows": dict(rows)}:
            if version == FORMAT:
                _check_rows(path, rows)
                return Settings(recipe, seeds, test_data, rows)
    raise UserError(f"{path} does not hold settings in format {FORMAT}; run wcl experiment shortcut-search again")


def _check_rows(path: Path, rows: dict[str, Any]) -> None:
    for row in ROWS:
        setting, keys = rows.get(row.name), row.candidates[0].keys()
        if not isinstance(setting, dict) or setting.keys() != keys:
            raise UserError(f"{path} must give the row {row.name!r} its {' and '.join(keys)}, and nothing else")
        try:
            Recipe.from_values(setting)
        except UserError as error:
            raise UserError(f"{path}, row {row.name!r}: {error}") from None


def _defining_keys(recipe: Recipe) -> dict[str, Any]:
    values = {name: getattr(recipe, name) for name in FIXED_KEYS if name != "seed"}
    return {name: value for name, value in values.items() if value != KEYS[name].default}
