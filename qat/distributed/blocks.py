"""A model's repeated blocks: the units that are sharded, split and recomputed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from qatforge.qat.layers import QuantizedLayer


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of like modules, each with weights of its own."""
    uses = Counter(p for module in model.modules() for p in module.parameters(recurse=False))

    def has_own_weights(block: nn.Module) -> bool:
        own = Counter(p for module in block.modules() for p in module.parameters(recurse=False))
        return bool(own) and all(uses[parameter] == count for parameter, count in own.items())

    def below(module: nn.Module) -> Iterator[nn.Module]:
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        kinds = Counter(type(child) for child in module.children())
        for child in module.children():
            repeats = kinds[type(child)] > 1 or isinstance(module, nn.ModuleList)
            if is_list and repeats and _is_made_of_layers(child) and has_own_weights(child):
                yield child
            else:
                yield from below(child)

    return list(dict.fromkeys(below(model)))


def _is_made_of_layers(module: nn.Module) -> bool:
    is_called = type(module).forward is not nn.Module.forward
    holds_weights = next(module.parameters(recurse=False), None) is not None
    is_layer = isinstance(module, QuantizedLayer) or (holds_weights and len(module._modules) < 2)
    return is_called and not is_layer and not hasattr(module, "input_quantizer")


@contextmanager
def recomputed(model: nn.Module) -> Iterator[None]:
    """Each block keeps only its input for the backward pass. The model must draw no randomness."""
    with ExitStack() as scope:
        for block in find_blocks(model):
            options = {"use_reentrant": False, "preserve_rng_state": False}
            vars(block)["forward"] = partial(checkpoint, block.forward, **options)
            scope.callback(vars(block).pop, "forward")
        yield
