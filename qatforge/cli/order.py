"""What the user asked for: the command line and a recipe, merged and checked without torch."""

import hashlib
import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from qatforge.cli.options import flag
from qatforge.client import sources
from qatforge.client.options import make_spec
from qatforge.errors import InputError
from qatforge.spec import MAY_CHANGE, JobSpec

RECIPE_SUFFIXES = (".yaml", ".yml", ".toml")
MAX_RECIPE_BYTES = 1_000_000
_PATHS = ("model", "data", "eval", "out")


@dataclass(frozen=True)
class Order:
    model: Path | str
    """A local path, or a hub name."""
    data: Path | None
    eval: Path | None
    out: Path
    spec: JobSpec

    def identity(self) -> dict[str, Any]:
        """What makes this the same job. Files count by their content, so they may move."""
        found = self.spec.model_dump(mode="json", exclude_defaults=True, exclude=MAY_CHANGE)
        for role, path in (("data", self.data), ("eval", self.eval)):
            if path is not None:
                found[role] = _digest(sources.files_of_data(path))
        if isinstance(self.model, str):
            return found | {"model": self.model}
        return found | {"model": _digest(sources.files_of_model(self.model))}


def read_order(recipe: Path | None, arguments: dict[str, Any]) -> Order:
    given = {name: value for name, value in arguments.items() if value is not None}
    if recipe is None and given.get("model", "").lower().endswith(RECIPE_SUFFIXES):
        recipe = Path(given.pop("model"))
    options = (_read_recipe(recipe) if recipe else {}) | given
    model, data, eval, out = (options.pop(name, None) for name in _PATHS)
    if model is None:
        raise InputError("Name a model: a folder, a hub name or a .pt2 file. See --help.")
    model = sources.find_model(model)
    spec = make_spec(
        {"name": sources.name_of(model), **options},
        spell=lambda name: flag(name) if name in given else f"In {recipe}, {name}",
    )
    stem = sources.name_of(model).rpartition("/")[2].removesuffix(".pt2")
    default_out = Path("out", re.sub(r"[^\w.-]+", "-", f"{stem[:60]}-{spec.scheme or 'qat'}"))
    return Order(
        model,
        None if data is None else sources.find_data(data),
        None if eval is None else sources.find_data(eval),
        Path(out or default_out).expanduser(),
        spec,
    )


def _read_recipe(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in RECIPE_SUFFIXES or not path.is_file():
        raise InputError(f'There is no recipe "{path}". Name a .yaml or .toml file.')
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over 1 MB, which no recipe needs. Check the path.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        # BaseLoader leaves every value as text, so a column named "no" or "1" stays itself.
        is_toml = path.suffix.lower() == ".toml"
        content = tomllib.loads(text) if is_toml else yaml.load(text, yaml.BaseLoader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a recipe. Write one option a line, such as scheme: w8a8.")
    options = {
        name.lower().replace("-", "_"): value
        for name, value in content.items()
        if value not in ("", "null", "~")
    }
    for name in options.keys() & set(_PATHS):
        if not isinstance(options[name], str):
            raise InputError(f"In {path}, {name} must be one path.")
        beside = path.parent / Path(options[name]).expanduser()
        if name != "model" or beside.exists():
            options[name] = beside
    return options


def _digest(files: dict[str, Path]) -> str:
    content = {name: sources.sha256_of(path) for name, path in files.items()}
    if len(content) == 1:
        return content.popitem()[1]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
