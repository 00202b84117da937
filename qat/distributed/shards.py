"""From a model whose tensors are spread over ranks back to a whole one.

Every layer imports this module, so DTensor and FSDP, which take a second, are not imported here.
"""

import copy
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_MARKS = ("__composable_api", "_is_fsdp_managed_module", "_fsdp_")


def _is_dtensor(tensor: Tensor) -> "TypeGuard[DTensor]":
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's part. It shares its memory, and passes gradients back."""
    return tensor.to_local() if _is_dtensor(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All ranks must ask for it together."""
    return tensor.full_tensor() if _is_dtensor(tensor) else tensor


def reshard(model: nn.Module) -> None:
    """After a forward with no backward, FSDP may still hold gathered weights."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def is_spread(model: nn.Module) -> bool:
    """Whether an engine has sharded the model, or has put wrappers inside it."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
    from torch.distributed.fsdp import FSDPModule

    changed = any(isinstance(m, FSDPModule | ActivationWrapper) for m in model.modules())
    return changed or any(_is_dtensor(parameter) for parameter in model.parameters())


def gathered(model: nn.Module, left: Collection[Tensor]) -> nn.Module:
    """A plain copy with whole tensors, but for those `left`, which it shares as they are."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
    from torch.distributed.fsdp import FSDPModule

    copies: dict[int, Any] = {id(tensor): tensor for tensor in left}
    for tensor in (*model.parameters(), *model.buffers()):
        if _is_dtensor(tensor) and id(tensor) not in copies:
            values = whole(tensor.detach())
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[id(tensor)] = nn.Parameter(values, False) if is_parameter else values
    modules = [m for m in model.modules() if not isinstance(m, ActivationWrapper)]
    for module in modules:
        plain = next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule))
        copies[id(module)] = object.__new__(plain)
    for wrapper in reversed(list(model.modules())):
        if isinstance(wrapper, ActivationWrapper):
            copies[id(wrapper)] = copies[id(wrapper._checkpoint_wrapped_module)]
    for module in modules:
        vars(copies[id(module)]).update(copy.deepcopy(_own_attributes(module), copies))
    result: nn.Module = copies[id(model)]
    return result


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    """Without the engines' state and hooks."""
    attributes = {}
    for name, value in vars(module).items():
        if name.endswith("_hooks") and isinstance(value, dict):
            value = type(value)((key, h) for key, h in value.items() if not _is_an_engines(h))
        elif isinstance(value, Tensor) and not value.is_leaf:
            value = value.detach()
        if not (name.startswith(_MARKS) or (name == "forward" and _is_an_engines(value))):
            attributes[name] = value
    return attributes


def _is_an_engines(function: Any) -> bool:
    home = getattr(function, "__module__", None) or ""
    return home.startswith(("torch.distributed.", f"{__package__}."))
