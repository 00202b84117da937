"""Settles what a job spec leaves open: the device, the scheme, the target and the applier."""

import re
from dataclasses import replace

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from qatforge.errors import InputError
from qatforge.qat.calls import Call, as_call
from qatforge.qat.graph import Graph
from qatforge.qat.models import Loaded
from qatforge.qat.planning import Config, Plan, Rule, make_plan
from qatforge.qat.prepare import lifted
from qatforge.schemes import TARGETS, choose_target
from qatforge.spec import JobSpec

WIDE_ENDS = "the first and last layers keep 8 bits, unless a rule names another scheme"


def choose_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no device {name}: this machine has {torch.cuda.device_count()} CUDA "
            "devices. Leave out --device, or choose cpu."
        )
    return device


def plan_job(
    loaded: Loaded, spec: JobSpec, example_inputs: object, notes: list[str]
) -> tuple[nn.Module, Plan, Config]:
    """The float model in the form that will train, its plan, and the settings behind the plan."""
    language_model = loaded.task == "causal-lm"
    usual = "q4_0" if spec.target == "gguf" else "w4a16" if language_model else "w8a8"
    scheme = spec.scheme or usual
    if spec.asks_for_outcome:  # the widest plan stands in until the layers have been measured
        target = spec.target or choose_target(usual, language_model=language_model)
        scheme = TARGETS[target].ladder[-1][0]
    config = Config(
        scheme,
        spec.target or choose_target(scheme, language_model=language_model),
        spec.group_size,
        spec.weight_method,
        spec.activation_method,
        spec.paddle,
        spec.skip,
        spec.rules,
        spec.record_outputs,
        calibrated=True,
        dtype=loaded.stored_dtype,
    )
    example = None if example_inputs is None else as_call(example_inputs, loaded.model)
    if spec.target is None and config.target != "torch":
        # The default target may not hold this model or these rules, where torch holds all.
        try:
            return _plan(loaded, spec, config, example, notes)
        except InputError as error:
            planned = _plan(loaded, spec, replace(config, target="torch"), example, notes)
            notes.append(f"The target is torch, as {config.target} does not fit. {error}")
            return planned
    return _plan(loaded, spec, config, example, notes)


def uses_graph_mode(loaded: Loaded, spec: JobSpec) -> bool:
    """Whether the job tries to capture the model's graph."""
    if spec.graph or loaded.path.is_file():
        return True
    return spec.graph is None and _is_convolutional(loaded.model)


def _plan(
    loaded: Loaded, spec: JobSpec, config: Config, example: Call | None, notes: list[str]
) -> tuple[nn.Module, Plan, Config]:
    base, as_graph = loaded.model, replace(config, graph=True)
    if uses_graph_mode(loaded, spec):
        try:
            base, config = lifted(base, as_graph, example), as_graph
        except InputError as error:
            if spec.graph or loaded.path.is_file():
                raise
            notes.append(f"Layers are swapped, with no BatchNorm folded. {error}")
    plan = make_plan(base, config)
    if not isinstance(base, Graph) or not plan.is_convolutional:
        return base, plan, config
    return base, *_with_wide_ends(base, plan, config)


def _with_wide_ends(graph: Graph, plan: Plan, config: Config) -> tuple[Plan, Config]:
    """Pixels and logits lose most at low widths, in layers that hold few of a CNN's weights."""
    widths = re.fullmatch(r"w(\d+)a(\d+)", plan.scheme)
    bits = [int(width) for width in widths.groups()] if widths else [8]
    order = graph.layer_order()
    ends = [site for site in plan.sites if site.weight and site.module in (order[0], order[-1])]
    are_small = 2 * sum(site.parameters for site in ends) < sum(s.parameters for s in plan.sites)
    if min(bits) >= 8 or not are_small:
        return plan, config
    scheme = "w{}a{}".format(*(max(width, 8) for width in bits))
    paths = [site.module for site in ends]
    rules = [Rule(module=graph.get_submodule(path), path=path, scheme=scheme) for path in paths]
    config = replace(config, rules=[*rules, *config.rules])  # the user's own rules win
    wide = make_plan(graph, config)
    sites = (
        replace(site, note=WIDE_ENDS) if site.module in paths and site not in ends else site
        for site in wide.sites
    )
    return replace(wide, sites=tuple(sites)), config


def _is_convolutional(model: nn.Module) -> bool:
    """A transformer's one or two convolutions at its input do not make it so."""
    convolutions = sum(isinstance(module, _ConvNd) for module in model.modules())
    has_norms = any(isinstance(module, _BatchNorm) for module in model.modules())
    return convolutions > 2 or (convolutions > 0 and has_norms)
