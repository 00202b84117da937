"""How a float model is built again with no pickle: from a config, or from its graph."""

import copy
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import nn
from torch.nn.utils import parametrize

from qatforge.errors import InputError
from qatforge.intake.configs import checked_settings, read_json
from qatforge.qat.frozen import FROZEN, FrozenActivation, frozen_weight
from qatforge.qat.layers import quantize_inputs, quantize_output
from qatforge.qat.modules import tensor_leaves
from qatforge.qat.planning import Plan, plan_of
from qatforge.qat.targets.contents import Contents, shell
from qatforge.qat.targets.shards import save_tensors

CONFIG, GRAPH = "config.json", "graph.json"
CONSTANTS = "graph.tensors"
"""Safetensors: what a graph holds and the state dict of the model that it came from does not."""


class Architecture(BaseModel):
    kind: Literal["transformers", "timm", "graph", "code", "quantizers"]
    """The last two need the user's own code: for the model's class, or for its quantizers too."""
    name: str
    settings: dict[str, int] = {}
    reason: str = ""
    """Why no graph was saved."""


def save_architecture(contents: Contents, out: Path) -> Architecture:
    model: Any = contents.model
    name = type(model).__name__
    if has_own_modules(model, contents.plan):
        return Architecture(kind="quantizers", name=name)
    if is_stock_transformer(model, contents.plan):
        if not (out / CONFIG).exists():
            config_of(contents).save_pretrained(out)
        if model.can_generate():
            (out / "generation_config.json").write_text(model.generation_config.to_json_string())
        return Architecture(kind="transformers", name=name)
    if described := _as_timm(model, contents.plan):
        return described
    try:
        _save_graph(contents, out / GRAPH)
    except InputError as error:  # it still loads, given the class
        return Architecture(kind="code", name=name, reason=str(error))
    return Architecture(kind="graph", name=name)


def build(architecture: Architecture, folder: Path) -> Any:
    """The float model, whose parameters hold no values yet."""
    if architecture.kind == "graph":
        from qatforge.qat.graph import load_graph

        return load_graph(folder / GRAPH)
    if architecture.kind == "timm":
        return _empty_timm(architecture)
    model_class = _transformers_class(architecture.name)
    if architecture.kind == "code" or model_class is None:
        raise InputError(
            f"{folder} holds a {architecture.name}, which only your own code can build. "
            f"Pass one: qat.load(folder, model=...). {architecture.reason}"
        )
    from transformers import GenerationConfig

    with TemporaryDirectory() as scratch:  # the checks are for a float model's config
        settings = read_json(folder / CONFIG)
        settings.pop("quantization_config", None)
        Path(scratch, CONFIG).write_text(json.dumps(settings), encoding="utf-8")
        settings = checked_settings(Path(scratch, CONFIG))
    model = _empty_transformer(model_class, model_class.config_class.from_dict(settings))
    if (folder / "generation_config.json").exists():
        settings = checked_settings(folder / "generation_config.json")
        model.generation_config = GenerationConfig.from_dict(settings)
    return model


def config_of(contents: Contents) -> Any:
    model: Any = contents.model
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], contents.dtype
    if model.can_generate():
        config.use_cache = True  # training turns it off
    return config


def has_own_modules(model: nn.Module, plan: Plan) -> bool:
    """Whether a module of the user's own is still at work in the frozen model."""
    for site in (site for site in plan.sites if site.custom):
        inputs = getattr(model.get_submodule(site.module), "input_quantizer", None)
        ours = inputs is None or (isinstance(inputs, FrozenActivation) and not inputs.preprocess)
        if site.kind is None or not ours or (site.weight and not frozen_weight(model, site)):
            return True
    return False


def is_stock_transformer(model: Any, plan: Plan) -> bool:
    """Whether transformers builds this very model from its config."""
    if not type(model).__module__.startswith("transformers.") or has_own_modules(model, plan):
        return False
    if _transformers_class(type(model).__name__) is not type(model):
        return False
    return _matches(_empty_transformer(type(model), copy.deepcopy(model.config)), model, plan)


def _transformers_class(name: str) -> Any:
    import transformers

    found = getattr(transformers, name, None)
    return (
        found
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        else None
    )


def _empty_transformer(model_class: Any, config: Any) -> Any:
    from accelerate import init_empty_weights

    with init_empty_weights():
        return model_class(config)


def _as_timm(model: Any, plan: Plan) -> Architecture | None:
    if not type(model).__module__.startswith("timm.") or not hasattr(model, "pretrained_cfg"):
        return None
    convolutions = (site.shape[1] for site in plan.sites if site.kind == "conv")
    settings = {"num_classes": model.num_classes, "in_chans": next(convolutions, 3)}
    described = Architecture(
        kind="timm", name=model.pretrained_cfg["architecture"], settings=settings
    )
    return described if _matches(_empty_timm(described), model, plan) else None


def _empty_timm(architecture: Architecture) -> Any:
    import timm
    from accelerate import init_empty_weights

    if architecture.name not in timm.list_models():  # any other name is a place to fetch from
        raise InputError(f"timm {timm.__version__} has no {architecture.name!r:.100}. Upgrade it.")
    with init_empty_weights():
        return timm.create_model(architecture.name, **architecture.settings)


def _matches(stock: nn.Module, model: nn.Module, plan: Plan) -> bool:
    """Whether the user has left the model's modules, settings and shapes as they were built."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in stock.named_modules():
        if not isinstance(modules.get(name), type(module)):
            return False
        if any(
            getattr(modules[name], key, None) != getattr(module, key, None) for key in _GEOMETRY
        ):
            return False
    shapes = {name: tuple(tensor.shape) for name, tensor in Contents(model).float_state.items()}
    for site in plan.sites:
        shapes.pop(f"{site.module}.equaliser.gain", None)  # the plan puts it back
    shapes |= {site.name: site.shape for site in plan.sites if site.parameter}
    return shapes == {name: tuple(tensor.shape) for name, tensor in stock.state_dict().items()}


_GEOMETRY = ("stride", "dilation", "padding", "eps", "pool_type")


def _save_graph(contents: Contents, path: Path) -> None:
    from qatforge.qat import graph
    from qatforge.qat.freeze import assemble

    if isinstance(contents.model, graph.Graph):
        graph.save_graph(contents.model, path)
        return
    if contents.example is None:
        raise InputError("Given example_inputs, export saves the model's graph too.")
    lifted = graph.to_graph(_thawed(contents.model), contents.example.as_example(), fold=False)
    # A graph calls no hook of a module that it has taken apart, so the outputs must show that
    # nothing was lost.
    with suppress(AttributeError, KeyError):
        plan = reached(contents.plan, lifted)
        trial = assemble(shell(lifted), plan, contents.weights, contents.activations)
        trial.load_state_dict(contents.float_state, strict=False, assign=True)
        with torch.no_grad():
            outputs = [tensor_leaves(contents.example(each)) for each in (trial, contents.model)]
        if len(outputs[0]) == len(outputs[1]) and all(map(torch.equal, *outputs)):
            graph.save_graph(lifted, path)
            state = Contents(trial).float_state
            if constants := {
                name: state[name] for name in state if name not in contents.float_state
            }:
                save_tensors(constants, path.with_name(CONSTANTS))
            return
    raise InputError("Its graph does not give the same outputs.")


def reached(plan: Plan, graph: nn.Module) -> Plan:
    """The plan without the layers that the graph left out, since no call reaches them."""
    held = dict(graph.named_modules()).keys() | graph.state_dict().keys()
    return replace(plan, sites=tuple(site for site in plan.sites if site.name in held))


def _thawed(frozen: nn.Module) -> nn.Module:
    """A float model with the frozen one's modules and values, and no quantizer."""
    model = shell(frozen)
    float_classes: dict[type, type] = {new: old for old, new in FROZEN.items()}
    for site in plan_of(model).sites:
        layer: Any = model.get_submodule(site.module)
        if type(layer) in float_classes:
            weight = layer.weight
            layer.__class__ = float_classes[type(layer)]
            del layer.weight_quantizer
            layer.weight = nn.Parameter(weight)
        elif parametrize.is_parametrized(layer):
            # The class that parametrize made is shared with the frozen model, so it is left be.
            weights = {name: getattr(layer, name) for name in layer.parametrizations}
            layer.__class__ = type(layer).__base__
            del layer.parametrizations
            for name, weight in weights.items():
                layer.register_parameter(name, nn.Parameter(weight))
        for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
            for key in [
                k for k, hook in hooks.items() if hook in (quantize_inputs, quantize_output)
            ]:
                del hooks[key]
        layer.input_quantizer = layer.output_quantizer = layer.equaliser = None
    del model.quantization_plan
    return model
