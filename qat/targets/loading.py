"""Reads any target's folder back into the frozen model that it was written from."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from qatforge.errors import InputError
from qatforge.kernels.blocks import scale_shape
from qatforge.kernels.codes import Quantized
from qatforge.qat.freeze import assemble, freeze
from qatforge.qat.frozen import FrozenActivation
from qatforge.qat.planning import Plan, Site
from qatforge.qat.targets.architecture import CONSTANTS, build, reached
from qatforge.qat.targets.contents import (
    ACTIVATION_PARTS,
    Contents,
    activation_methods,
    narrowed,
    shell,
)
from qatforge.qat.targets.manifest import REMAINDER, Manifest, read_manifest
from qatforge.qat.targets.registry import files_of


def load(
    folder: str | Path, *, model: nn.Module | None = None, device: str | torch.device = "cpu"
) -> nn.Module:
    """The frozen model in an exported folder. No code in the folder is run.

    `model` is a float model of the same architecture, for one that only your code can build.
    Where modules of your own took part in quantizing, give it prepared as the trained one was.
    """
    folder = Path(folder)
    manifest = read_manifest(folder)
    is_prepared = hasattr(model, "quantization_plan")
    if manifest.architecture.kind == "quantizers" and not is_prepared:
        raise InputError(
            f"Modules of your own quantize the model in {folder}. Prepare a model with the same "
            "rules and a batch of calibration, and pass it: qat.load(folder, model=...)."
        )
    tensors = dict(stored_tensors(folder, manifest))
    try:
        if is_prepared:
            assert model is not None
            frozen = _refilled(model, tensors)
        else:
            frozen = _rebuilt(folder, manifest, tensors, model)
    except (KeyError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"The tensors in {folder} do not fit the model ({cause}). Give a model that is built "
            "and prepared as the exported one was, or export it again."
        ) from error
    vars(frozen)["example_inputs"] = manifest.example()
    return frozen.to(device)


def stored_tensors(folder: Path, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
    try:
        yield from files_of(manifest.target).read(folder, manifest.plan)
        if REMAINDER in manifest.files:
            yield from load_file(folder / REMAINDER).items()
    except MemoryError:
        raise
    except Exception as error:  # each format's library has its own
        raise InputError(
            f"The {manifest.target} files in {folder} cannot be read ({str(error)[:200]}). "
            "Copy or export them again."
        ) from error


def _rebuilt(
    folder: Path, manifest: Manifest, tensors: dict[str, Tensor], given: nn.Module | None
) -> nn.Module:
    # A model that was quantized in graph mode has stubs that its class knows nothing of.
    if manifest.architecture.kind == "graph" and (
        given is None or manifest.architecture.name == "Graph"
    ):
        graph = build(manifest.architecture, folder)
        constants = load_file(folder / CONSTANTS) if CONSTANTS in manifest.files else {}
        return _assembled(graph, reached(manifest.plan, graph), manifest, tensors | constants)
    model = build(manifest.architecture, folder) if given is None else shell(given)
    _fold_as_exported(model, manifest, tensors)
    frozen = _assembled(model, manifest.plan, manifest, tensors)
    if unused := tensors.keys() - Contents(frozen).tensors.keys():
        raise KeyError(f"it has no place for {min(unused)}")
    return frozen


def _assembled(
    model: nn.Module, plan: Plan, manifest: Manifest, tensors: Mapping[str, Tensor]
) -> nn.Module:
    dtype = getattr(torch, manifest.dtype)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter
    weights = {
        site.name: _weight(site, tensors) for site in plan.sites if site.weight and not site.tied_to
    }
    frozen = assemble(model, plan, weights, _activations(plan, tensors))
    state = {
        name: _in_type(tensors[manifest.aliases.get(name, name)], dtype)
        for name in Contents(frozen).float_state
    }
    state |= {alias: state[name] for alias, name in manifest.aliases.items() if name in state}
    frozen.load_state_dict(state, strict=False, assign=True)
    for name, buffer in frozen.named_buffers(remove_duplicate=False):
        if buffer.is_meta and not buffer.numel():  # where a parametrized float weight used to be
            owner, _, attribute = name.rpartition(".")
            setattr(frozen.get_submodule(owner), attribute, torch.empty_like(buffer, device="cpu"))
    return frozen


def _in_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A float in the model's type, unless the model kept it in a wider one."""
    if not tensor.is_floating_point():
        return tensor
    return narrowed(tensor.to(torch.promote_types(tensor.dtype, dtype)), dtype)


def _fold_as_exported(model: nn.Module, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
    norms = (name for name, module in model.named_modules() if isinstance(module, _BatchNorm))
    example = manifest.example()
    if example is not None and any(f"{name}.running_mean" not in tensors for name in norms):
        from qatforge.qat.graph import fold_batch_norms

        fold_batch_norms(model.cpu(), example)


def _weight(site: Site, tensors: Mapping[str, Tensor]) -> Quantized:
    assert site.weight is not None
    format = site.weight.format
    shape = scale_shape(site.shape, format)
    return Quantized(
        tensors[f"{site.name}.codes"].reshape(site.shape).contiguous(),
        tensors[f"{site.name}.scale"].float().reshape(shape).contiguous(),
        tensors[f"{site.name}.zero_point"].float().reshape(shape) if format.zero_point else None,
        _number(tensors.get(f"{site.name}.global_scale")),
        format,
    )


def _number(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().reshape(())


def _activations(plan: Plan, tensors: Mapping[str, Tensor]) -> dict[str, FrozenActivation]:
    return {
        path: FrozenActivation(
            method.format,
            *(_number(tensors.get(f"{path}.{part}")) for part in ACTIVATION_PARTS),
            observe_only=method.observe_only,
        )
        for path, method in activation_methods(plan).items()
    }


@torch.no_grad()
def _refilled(prepared: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    frozen = freeze(prepared)
    places = Contents(frozen).tensors
    if differing := places.keys() ^ tensors.keys():
        raise KeyError(f"only one of them has {min(differing)}")
    for name, place in places.items():
        place.copy_(tensors[name].reshape(place.shape))
    return frozen
