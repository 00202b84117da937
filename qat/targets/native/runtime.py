"""The exported folder, loaded again by `qat.load`."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qatforge.qat.targets.contents import first_output
from qatforge.qat.targets.loading import load
from qatforge.qat.targets.registry import Inputs, Runtime, Seen, race


class InTorch(Runtime):
    """A runtime that gives a torch module with the frozen model's layers."""

    model: nn.Module
    is_observation_passive = True

    def predict(self, inputs: Inputs) -> Tensor:
        return first_output(self.model, inputs)

    def observe(self, inputs: Inputs) -> tuple[Tensor, Seen]:
        seen: dict[str, list[Tensor]] = defaultdict(list)

        def record(path: str, _layer: nn.Module, arguments: Any, output: Any) -> None:
            values = tree_leaves(arguments if path.endswith("input_quantizer") else output)
            seen[path] += [x.clone() for x in values if isinstance(x, Tensor)]

        with ExitStack() as hooks:
            for path, activation in self.contents.activations.items():
                if not activation.observe_only:
                    layer = self.model.get_submodule(path.rpartition(".")[0])
                    hooks.enter_context(layer.register_forward_hook(partial(record, path)))
            return self.predict(inputs), seen

    def latencies(self, inputs: Inputs, float_model: nn.Module) -> tuple[float, float]:
        def call(model: nn.Module) -> float:
            return first_output(model, inputs).flatten()[0].item()  # waits for a GPU

        return race(partial(call, float_model), partial(call, self.model))


class Opened(InTorch):
    name = f"qatforge on torch {torch.__version__}"

    def open(self) -> None:
        self.model = load(self.folder, device=self.device)
