"""From a float model to one that trains on quantized values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from qatforge import schemes
from qatforge.errors import InputError
from qatforge.qat.apply import apply_plan
from qatforge.qat.calls import Call, as_call
from qatforge.qat.graph import default_points, fold_batch_norms, to_graph
from qatforge.qat.modules import copied, evaluating, unwrapped
from qatforge.qat.planning import Config, Plan, Rule, make_plan
from qatforge.qat.planning.fitting import scheme_for
from qatforge.qat.planning.resolve import rules_by_module
from qatforge.qat.ptq import run_ptq, search_weight_scales
from qatforge.qat.ptq.hessian import require_finite

MOST_CALIBRATION_BATCHES = 64
"""All are in flight at once, and a data loader may never end."""


def prepare(
    model: nn.Module,
    scheme: str,
    *,
    target: str = "torch",
    calibration: Iterable[Any] | None = None,
    inplace: bool = False,
    group_size: int | None = None,
    weight_method: str | None = None,
    activation_method: str | None = None,
    paddle: bool = False,
    skip: Sequence[str] = (),
    rules: Sequence[schemes.Rule] = (),
    record_outputs: bool = False,
    fold_batch_norm: bool = False,
    graph: bool = False,
    points: str | Sequence[str] | None = None,
    example_inputs: Any = None,
) -> nn.Module:
    """Insert quantizers into a copy of `model`, or into the model itself.

    With `calibration`, a few batches of inputs, training starts from post-training
    quantization and not from plain rounding. docs/library.md describes each option.
    """
    model = unwrapped(model)
    if hasattr(model, "quantization_plan"):
        raise InputError("This model is prepared already. Prepare the float model instead.")
    if graph and inplace:
        raise InputError("Graph mode builds a new module. Leave out inplace=True.")
    config = Config(
        scheme,
        target,
        group_size,
        weight_method,
        activation_method,
        paddle,
        (skip,) if isinstance(skip, str) else skip,
        rules,
        record_outputs,
        graph,
        points,
        calibrated=calibration is not None,
        dtype=next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32),
    )
    scheme_for(config.default_rule, config)  # a typo is refused at once
    calls = [] if calibration is None else _calls(calibration, model)
    example = as_call(example_inputs, model) if example_inputs is not None else None
    example = example or next(iter(calls), None)

    config = replace(config, rules=[_by_name(rule, model) for rule in config.rules])
    model = lifted(model, config, example) if graph else model
    model = model if inplace else copied(model)
    if fold_batch_norm and not graph:
        if example is None:
            raise InputError("Folding follows the data. Give example_inputs= or calibration=.")
        fold_batch_norms(model, example.as_example())
    carry_out(model, make_plan(model, config), config)
    vars(model)["example_inputs"] = example and example.as_example()
    if calls:
        run_ptq(model, calls)
    else:
        search_weight_scales(model)
    return model


def _calls(calibration: Iterable[Any], model: nn.Module) -> list[Call]:
    """The batches as calls. One is tried now, before the model has been changed."""
    batches = [calibration] if isinstance(calibration, Tensor | Mapping) else calibration
    calls = [as_call(batch, model) for batch in islice(batches, MOST_CALIBRATION_BATCHES)]
    if not calls:
        raise InputError("The calibration holds no batch. Give it at least one, or leave it out.")
    try:
        with evaluating(model), torch.no_grad():
            output = calls[0](model)
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(
            f"The model cannot run on the first calibration batch: {error} "
            "Give tensors, tuples of the required arguments, or dicts of keyword arguments."
        ) from error
    if isinstance(output, Tensor):
        require_finite(output.nan_to_num(torch.nan))  # an infinite logit may be meant
    return calls


def carry_out(model: nn.Module, plan: Plan, config: Config) -> None:
    """Swap in the user's own layers, then insert the plan's quantizers."""
    rules = rules_by_module(model, config)
    for site in plan.sites:
        rule = rules[site.module]
        if rule.layer and site.custom:
            scheme = scheme_for(rule, config)
            model.set_submodule(site.module, rule.layer(model.get_submodule(site.module), scheme))
    apply_plan(model, plan, rules)


def _by_name(rule: schemes.Rule, model: nn.Module) -> schemes.Rule:
    """A rule for an instance, as one that finds it in a copy or a graph too."""
    if not isinstance(rule, Rule) or rule.module is None:
        return rule
    paths = (path for path, module in model.named_modules() if module is rule.module)
    return replace(rule, path=next(paths, None) or rule.path)


def lifted(model: nn.Module, config: Config, example: Call | None) -> nn.Module:
    """The model's graph, with stubs where the target wants them. It shares the parameters."""
    usual = default_points(config.target, scheme_for(config.default_rule, config))
    return to_graph(
        model,
        example and example.as_example(),
        points=usual if config.points is None else config.points,
        record_outputs=config.record_outputs,
    )
