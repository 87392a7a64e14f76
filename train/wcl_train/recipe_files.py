"""Finding and reading recipes: the packaged ones and the user's TOML files."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.support.text import read_text

PACKAGED = Path(__file__).parent / "recipes"


def packaged_recipes() -> list[str]:
    return sorted(path.stem for path in PACKAGED.glob("*.toml"))


def load_recipe(name: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a packaged recipe or a TOML file, then apply `overrides`. Paths in the result are absolute."""
    values = _read(name, Path(), ()) | with_absolute_paths(overrides or {}, Path())
    try:
        return Recipe.from_values(values)
    except UserError as error:
        raise UserError(f"recipe {name}: {error}") from None


def _read(name: str, folder: Path, parents: tuple[Path, ...]) -> dict[str, Any]:
    path = PACKAGED / f"{name}.toml" if name in packaged_recipes() else (folder / Path(name).expanduser()).resolve()
    if not path.is_file():
        raise UserError(f"{name!r} is neither a file nor a packaged recipe ({', '.join(packaged_recipes())})")
    if path in parents:
        raise UserError(f"{path} extends itself")
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    base = _read(str(values.pop("extends")), path.parent, (*parents, path)) if "extends" in values else {}
    return base | with_absolute_paths(values, path.parent)


def with_absolute_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    result = dict(values)
    for name in ("data", "classes", "weights"):
        value = result.get(name)
        if not isinstance(value, str) or not value:
            continue
        if name != "weights" or not (value == "torchvision" or value.startswith("hf:")):
            path = folder / Path(value).expanduser()
            is_table = name == "data" and path.is_file()  # if it is a link, its images lie beside the link
            result[name] = str(path.parent.resolve() / path.name if is_table else path.resolve())
    return result
