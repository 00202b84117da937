"""Named tensors in a folder, by `torch.distributed.checkpoint`. Any number of ranks can read it."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from qatforge.errors import InputError
from qatforge.qat.distributed import ranks

Parts = Mapping[str, Mapping[str, Tensor]]

MAX_WRITER_THREADS = 8

_DESCRIPTIONS = {
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorProperties",
    "TensorStorageMetadata",
    "_MEM_FORMAT_ENCODING",
    "_StorageInfo",
}


class Checkpoint:
    """All ranks that work together write and read it together."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, model: nn.Module, others: Parts) -> None:
        random = _random_state() if ranks.index() == 0 else {}
        parts = {"model": _state(model), "random": random, **others}
        tensors = {
            key: t for part, named in parts.items() for key, t in _keyed(part, named).items()
        }
        thread_count = min(torch.get_num_threads(), MAX_WRITER_THREADS)
        writer = FileSystemWriter(self.folder, thread_count=thread_count)
        _together(save, tensors, storage_writer=writer)

    def restore(self, model: nn.Module) -> None:
        """Its weights and scales, and the random state."""
        stored = self.contents("model")  # the start's has no adapters
        state = {k: t for k, t in _state(model).items() if k in stored or ".adapter." not in k}
        self.fill("model", state)
        model.load_state_dict(state, strict=False)
        random = {k: t for k, t in _random_state().items() if k in self.contents("random")}
        self.fill("random", random)
        torch.set_rng_state(random["cpu"])
        if "cuda" in random:
            torch.cuda.set_rng_state(random["cuda"])

    def contents(self, part: str) -> dict[str, tuple[torch.Size, torch.dtype]]:
        stored: dict[str, Any] = _Reader(self.folder).read_metadata().state_dict_metadata
        return {
            key.removeprefix(f"{part}/"): (tensor.size, tensor.properties.dtype)
            for key, tensor in stored.items()
            if key.startswith(f"{part}/")
        }

    def fill(self, part: str, tensors: Mapping[str, Tensor]) -> None:
        """Read into these tensors, which may be sharded in any way."""
        _together(load, _keyed(part, tensors), storage_reader=_Reader(self.folder))


def _state(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight stands once, under its first name."""
    first: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(tensor, name)
    return {name: tensor.detach() for tensor, name in first.items()}


def _random_state() -> dict[str, Tensor]:
    on_gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return {"cpu": torch.get_rng_state(), **on_gpu}


def _keyed(part: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{part}/{name}": tensor.detach() for name, tensor in tensors.items()}


def _together(action: Callable[..., Any], tensors: dict[str, Tensor], **storage: Any) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that there is one process
            group = ranks.control_group()
            action(tensors, process_group=group, no_dist=not ranks.together(), **storage)
    except CheckpointException as error:  # no Exception, so a full disk would go unexplained
        raise next(iter(error.failures.values()))[0] from error


class _Reader(FileSystemReader):
    def read_metadata(self, *_args: Any, **_kwargs: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _Description(file).load()


class _Description(pickle.Unpickler):
    """torch stores its description of the tensors as a pickle. A work folder may be anyone's."""

    def find_class(self, module: str, name: str) -> Any:
        is_own = module.startswith("torch.distributed.checkpoint.") and name in _DESCRIPTIONS
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_path = module.partition(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath")
        is_shape = (module, name) in (("torch", "Size"), ("torch.serialization", "_get_layout"))
        if not (is_own or is_dtype or is_path or is_shape):
            raise InputError(
                f"The checkpoint names {module}.{name}, which qatforge never writes. "
                "Choose another folder, and the job starts again."
            )
        return super().find_class(module, name)
