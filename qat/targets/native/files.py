"""`model.safetensors`, with each weight's codes packed at their true width."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from qatforge.kernels.blocks import scale_shape
from qatforge.kernels.pack import pack, unpack
from qatforge.qat import graph
from qatforge.qat.planning import Plan
from qatforge.qat.targets.contents import Contents, narrowed, stored_scale
from qatforge.qat.targets.shards import read_shards, shard_files, write_shards

paths = shard_files


def check(model: nn.Module, plan: Plan, contents: Contents) -> None:
    if isinstance(model, graph.Graph):
        graph.check_savable(model)


def write(contents: Contents, out: Path) -> set[str]:
    write_shards(_stored(contents), out)
    return set(contents.tensors)


def _stored(contents: Contents) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in contents.tensors.items():
        owner, _, part = name.rpartition(".")
        weight = contents.weights.get(owner)
        if name in contents.floats:
            yield name, narrowed(tensor, contents.dtype)
        elif weight is None or part == "global_scale":
            yield name, tensor
        elif part == "scale":
            yield name, stored_scale(weight)
        else:
            yield name, pack(tensor.to(weight.codes.dtype), weight.format)


def read(folder: Path, plan: Plan) -> Iterator[tuple[str, Tensor]]:
    stored = read_shards(folder)
    sites = {site.name: site for site in plan.sites}
    for name, tensor in stored.items():
        owner, _, part = name.rpartition(".")
        site = sites.get(owner)
        if site is None or site.weight is None:
            yield name, tensor
            continue
        format = site.weight.format
        if part == "codes":
            tensor = unpack(tensor, format, site.shape)
        elif part == "zero_point":
            tensor = unpack(tensor, format, scale_shape(site.shape, format))
        elif part == "scale" and format.scale_type == "pow2":
            tensor = (tensor.int() << 23).view(torch.float32)
        elif part == "scale" and format.scale_type == "e4m3":
            tensor = tensor.float() / stored[f"{owner}.global_scale"]
        yield name, tensor
