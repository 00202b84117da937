"""Take a language model apart at its head, so that the loss needs no full table of logits."""

from typing import Any

import torch
from torch import Tensor, nn

from qatforge.qat.calls import Call
from qatforge.qat.layers import QuantizedLinear
from qatforge.qat.modules import tensor_leaves


@torch.no_grad()
def logit_scale(model: Any) -> float | None:
    """The c for which the logits are c * head(body(ids)). None if there is none, as with a cap."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or model.base_model is model:
        return None
    call = Call((), {"input_ids": torch.arange(2, device=head.weight.device)[None]})
    seen: list[Tensor] = []

    def substitute(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        # A cap is nearly linear on small logits, so it is shown large ones.
        large = torch.linspace(-500, 1000, output.numel(), device=output.device).view_as(output)
        seen.extend((arguments[0], large))
        return large.clone()

    with head.register_forward_hook(substitute):
        logits = tensor_leaves(call(model))[0]
    hidden = tensor_leaves(call(model.base_model))[0]
    if len(seen) != 2 or (hidden.shape, logits.shape) != (seen[0].shape, seen[1].shape):
        return None
    scale = float(logits.flatten()[-1] / seen[1].flatten()[-1])
    is_linear = torch.allclose(logits, scale * seen[1], rtol=1e-4, atol=1e-4)
    return scale if is_linear and torch.allclose(hidden, seen[0], atol=1e-5) else None


def can_split(model: nn.Module) -> bool:
    """False for a model inside a wrapper or a graph, and for a head that does more than project."""
    head = model.get_output_embeddings() if hasattr(type(model), "base_model") else None  # type: ignore[operator]
    if type(head) is QuantizedLinear:
        return head.output_quantizer is None
    return type(head) is nn.Linear and not (head._forward_hooks or head._forward_pre_hooks)


def split(model: Any, ids: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor | None]:
    """The head's input for each token, its weight and its bias, which together give the logits."""
    head = model.get_output_embeddings()
    hidden = tensor_leaves(Call((), {"input_ids": ids})(model.base_model))[0]
    weight, bias = head.weight, head.bias
    if isinstance(head, QuantizedLinear):
        hidden, (weight, bias) = head.quantized_input(hidden), head.weight_and_bias()
    if scale != 1:
        hidden, bias = hidden * scale, None if bias is None else bias * scale
    return hidden.flatten(0, 1), weight, bias
