"""Safetensors files, written a shard at a time so that only one is ever in memory."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 2 * 10**9
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    # safetensors refuses tensors that share memory, as views of one buffer do.
    own = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    save_file(own, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # it is made readable by its owner alone


def write_shards(tensors: Iterable[tuple[str, Tensor]], out: Path) -> None:
    """One `model.safetensors`, or numbered shards and their index, as transformers names them."""
    written: list[tuple[Path, list[str]]] = []
    total = 0
    for shard in _in_shards(tensors):
        written.append((out / f"shard-{len(written)}.tmp", list(shard)))
        save_tensors(shard, written[-1][0])
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(written) == 1:
        written[0][0].replace(out / SINGLE)
        return
    places: dict[str, str] = {}
    for number, (path, names) in enumerate(written, 1):
        path = path.replace(out / f"model-{number:05}-of-{len(written):05}.safetensors")
        places |= dict.fromkeys(names, path.name)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (out / INDEX).write_text(json.dumps(index, indent=1))


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def shard_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / SINGLE]
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    return [folder / Path(name).name for name in sorted(set(places.values()))]


def read_shards(folder: Path) -> dict[str, Tensor]:
    """The tensors are mapped from the files, and take no memory until they are used."""
    tensors: dict[str, Tensor] = {}
    for path in shard_files(folder):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return tensors
