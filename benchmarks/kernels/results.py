"""Raw results, as JSON files that carry the version of their layout."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "results"
FORMAT_VERSION = 1


def write(path, results):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, **results}, indent=1) + "\n")
    print(f"Wrote {path}")


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
