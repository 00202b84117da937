"""Safetensors shards in the layouts of compressed-tensors, and the config that names them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import __version__
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import Tensor, nn

from qatforge.errors import InputError
from qatforge.kernels.codes import Quantized
from qatforge.kernels.grids import to_codes
from qatforge.kernels.pack import pack
from qatforge.qat.planning import Plan, Site
from qatforge.qat.targets.architecture import config_of, is_stock_transformer
from qatforge.qat.targets.contents import Contents, narrowed, stored_scale
from qatforge.qat.targets.shards import read_shards, shard_files, write_shards
from qatforge.schemes import TARGETS, Format, Method

paths = shard_files


def check(model: nn.Module, plan: Plan, contents: Contents) -> None:
    if not is_stock_transformer(model, plan):
        raise InputError(
            "compressed-tensors holds transformers models as their config describes them: no "
            "program, graph mode, folded BatchNorm or module of your own. Choose onnx or torch."
        )
    fused = defaultdict(set)
    for site in plan.sites:
        if site.weight and site.tied_to:
            raise InputError(f"compressed-tensors cannot quantize the tied weight {site.name}.")
        if site.weight and _layout(site) == "pack-quantized" and site.shape[1] % 8:
            raise InputError(f"compressed-tensors cannot pack {site.name}. Skip it with --skip.")
        parent, _, name = site.module.rpartition(".")
        for names in TARGETS["compressed-tensors"].fused:
            if name in names:
                fused[parent, names].add((site.weight and site.weight.format, site.input))
    for (parent, names), schemes in fused.items():
        if len(schemes) > 1:
            raise InputError(
                f"vLLM runs {', '.join(names)} of {parent} as one layer, but their schemes differ. "
                "Prepare the model for the target compressed-tensors."
            )


def _input(site: Site) -> Method | None:
    return None if site.input is None or site.input.observe_only else site.input


def _layout(site: Site) -> str:
    assert site.weight is not None
    format = site.weight.format
    if format.grid == "e2m1":
        return f"{'nv' if format.scale_type == 'e4m3' else 'mx'}fp4-pack-quantized"
    if format.grid == "e4m3":
        return "float-quantized"
    return "int-quantized" if format.bits == 8 and _input(site) else "pack-quantized"


def _arguments(format: Format, *, dynamic: bool = False) -> Any:
    relative = format.scale_type == "e4m3"
    scale_dtype = {"e4m3": torch.float8_e4m3fn, "pow2": torch.uint8}.get(format.scale_type)
    return QuantizationArgs(
        num_bits=format.bits,
        type="int" if format.grid == "int" else "float",
        symmetric=True,
        strategy="tensor_group" if relative else format.granularity,
        group_size=format.group_size,
        dynamic="local" if dynamic and relative else dynamic,
        scale_dtype=scale_dtype,
    )


def quantization_config(plan: Plan) -> dict[str, Any]:
    members = defaultdict(list)
    for site in plan.sites:
        if site.weight:
            members[site.weight.format, _input(site), _layout(site)].append(site.module)
    groups = {
        f"group_{index}": QuantizationScheme(
            targets=modules if len(members) > 1 else ["Linear"],
            weights=_arguments(weight),
            input_activations=input and _arguments(input.format, dynamic=input.source == "current"),
            format=layout,
        )
        for index, ((weight, input, layout), modules) in enumerate(members.items())
    }
    layouts = {layout for *_, layout in members}
    config = QuantizationConfig(
        config_groups=groups,
        format=layouts.pop() if len(layouts) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=[site.module for site in plan.sites if site.kind == "linear" and not site.weight],
    )
    return {**config.model_dump(), "version": __version__}


def write(contents: Contents, out: Path) -> set[str]:
    _require_exact_scales(contents)
    config = config_of(contents)
    config.quantization_config = quantization_config(contents.plan)
    config.save_pretrained(out)
    write_shards(_stored(contents), out)
    recorded = tuple(f"{path}." for path, a in contents.activations.items() if a.observe_only)
    return {name for name in contents.tensors if not name.startswith(recorded)}


def _require_exact_scales(contents: Contents) -> None:
    plain = [
        (name, owner.scale)
        for name, owner in (contents.weights | contents.activations).items()
        if owner.scale is not None
        and owner.format.grid != "e2m1"
        and not getattr(owner, "observe_only", False)
    ]
    for name, scale in plain:
        if not torch.equal(scale.to(contents.dtype).float(), scale):
            raise InputError(
                f"compressed-tensors loads scales as {contents.dtype}, which would round those of "
                f"{name}. Prepare the model for the target compressed-tensors."
            )
    for names in _fused_global_scales(contents):
        if len({contents.tensors[name].item() for name in names}) > 1:
            raise InputError(
                f"vLLM keeps one of {', '.join(names)}, and they differ. "
                "Prepare the model for the target compressed-tensors."
            )


def _fused_global_scales(contents: Contents) -> list[list[str]]:
    sets = defaultdict(list)
    for name in contents.tensors:
        if name.endswith(".global_scale") and name.count(".") > 2:
            parent, layer, role, _ = name.rsplit(".", 3)
            for names in TARGETS["compressed-tensors"].fused:
                if layer in names:
                    sets[parent, names, role].append(name)
    return list(sets.values())


def _stored(contents: Contents) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in contents.floats.items():
        yield name, narrowed(tensor, contents.dtype)
    for name, weight in contents.weights.items():
        site = contents.sites[name]
        parts = _weight_parts(weight, _layout(site), contents.dtype)
        if _input(site):
            inputs = contents.activations[f"{site.module}.input_quantizer"]
            if inputs.scale is not None:
                parts["input_scale"] = inputs.scale.to(contents.dtype).reshape(1)
            if inputs.global_scale is not None:
                parts["input_global_scale"] = inputs.global_scale.reshape(1)
        yield from ((f"{site.module}.{part}", tensor) for part, tensor in parts.items())


def _weight_parts(weight: Quantized, layout: str, dtype: torch.dtype) -> dict[str, Tensor]:
    fp4 = weight.format.grid == "e2m1"
    parts = {"weight_scale": stored_scale(weight) if fp4 else weight.scale.to(dtype)}
    if weight.global_scale is not None:
        parts["weight_global_scale"] = weight.global_scale.reshape(1)
    if "pack" not in layout:
        return parts | {"weight": weight.codes}
    packed = pack(weight.codes, weight.format).reshape(len(weight.codes), -1)
    if fp4:
        return parts | {"weight_packed": packed}
    shape = torch.tensor(weight.codes.shape)
    return parts | {"weight_packed": packed.view(torch.int32), "weight_shape": shape}


def read(folder: Path, plan: Plan) -> Iterator[tuple[str, Tensor]]:
    stored = read_shards(folder)
    for site in plan.sites:
        if site.weight is None:
            continue
        format, layer = site.weight.format, site.module
        scale = stored.pop(f"{layer}.weight_scale")
        if "pack" not in _layout(site):
            codes = stored.pop(f"{layer}.weight")
        elif format.grid == "int":
            shape = stored.pop(f"{layer}.weight_shape")
            codes = unpack_from_int32(stored.pop(f"{layer}.weight_packed"), format.bits, shape)
        else:
            points = unpack_fp4_from_uint8(stored.pop(f"{layer}.weight_packed"), *site.shape)
            codes = to_codes(points.float(), format)
        if format.scale_type == "pow2":
            scale = decompress_mx_scale(scale)
        elif format.scale_type == "e4m3":
            global_scale = stored.pop(f"{layer}.weight_global_scale")
            scale = scale.float() / global_scale
            yield f"{site.name}.global_scale", global_scale
        yield f"{site.name}.codes", codes
        yield f"{site.name}.scale", scale
        for part in ("scale", "global_scale"):
            if f"{layer}.input_{part}" in stored:
                yield f"{layer}.input_quantizer.{part}", stored.pop(f"{layer}.input_{part}")
    yield from stored.items()
