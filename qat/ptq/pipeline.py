"""Passes the calibration data through a prepared model once, and sets its ranges and weights."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from qatforge.qat.calls import Call
from qatforge.qat.heap import trim_heap
from qatforge.qat.layers import QuantizedLayer
from qatforge.qat.modules import evaluating
from qatforge.qat.planning import plan_of
from qatforge.qat.precision import fastest, low_precision
from qatforge.qat.ptq.activation_calibration import ActivationCalibrator
from qatforge.qat.ptq.deadline import DeadlineTracker
from qatforge.qat.ptq.gptq import FAST_CANDIDATE_COUNT
from qatforge.qat.ptq.layer_reconstructor import LayerReconstructor
from qatforge.qat.ptq.scale_search import search_weight_scales
from qatforge.qat.ptq.sequential import SuspendedForward, is_norm, suspend_at
from qatforge.qat.ptq.tracing import ModuleCalls, trace_module_calls
from qatforge.qat.quantizer import Quantizer

Progress = Callable[[int, int], None]


@torch.no_grad()
def calibrate_ranges(model: nn.Module, calls: Sequence[Call]) -> None:
    """Set each activation range of `model` to cover all of `calls`, as round-to-nearest does."""
    if not any(map(_get_static_quantizer, model.modules())):
        return
    with evaluating(model):
        with _disable(_find_quantizers(model)):
            trace = trace_module_calls(model, calls[0])
        no_layers = LayerReconstructor(model, excluded=set(model.modules()))
        tracker = DeadlineTracker(0, math.inf)
        _run_layers(model, calls, trace, ActivationCalibrator(0), no_layers, tracker, None)


@torch.no_grad()
def run_ptq(
    model: nn.Module,
    calls: Sequence[Call],
    progress: Progress | None = None,
    deadline: float = math.inf,
    probe_count: int | None = None,
) -> dict[str, Tensor]:
    """Search the activation ranges, and solve each layer's weight against the float outputs.

    Args:
        model: A prepared model that still has its float weights.
        calls: The calibration batches.
        progress: Called after each layer, with the layers done and their total.
        deadline: On the monotonic clock. To meet it PTQ drops batches, and layers that come after
            it get only searched scales.
        probe_count: How many of the first `calls` get a backward pass. None means all.

    Returns:
        By parameter name, what rebalancing has multiplied a float weight by, where it has.
    """
    plan = plan_of(model)
    with evaluating(model):
        with _disable(_find_quantizers(model)):
            trace = trace_module_calls(model, calls[0])
            # A repeated layer's later inputs depend on its own solution.
            reconstructor = LayerReconstructor(model, excluded=trace.repeated)
            sites = set(reconstructor.sites.values())
            tracker = DeadlineTracker(sum(site.parameters for site in sites), deadline)
            if sites and not tracker.has_expired:
                reconstructor.probe(calls[:probe_count])
        search_weight_scales(model, set(plan.sites) - sites)
        # A transformer's outliers carry meaning: at 8 bits, clipping them loses more than it gains.
        calibrator = ActivationCalibrator(max_clipped_bits=8 if plan.is_convolutional else 7)
        _run_layers(model, calls, trace, calibrator, reconstructor, tracker, progress)
        search_weight_scales(model, sites - reconstructor.solved)
    return reconstructor.weight_multipliers


def _run_layers(
    model: nn.Module,
    calls: Sequence[Call],
    trace: ModuleCalls,
    calibrator: ActivationCalibrator,
    reconstructor: LayerReconstructor,
    tracker: DeadlineTracker,
    progress: Progress | None,
) -> None:
    """Advance the student's passes, and beside them the float model's, from module to module."""
    of_layers = {m.input_quantizer for m in model.modules() if isinstance(m, QuantizedLayer)}
    modules = [
        module
        for module in model.modules()
        if module in reconstructor.sites
        or (_get_static_quantizer(module) and module not in of_layers)
    ]
    if not modules:
        return
    students = [SuspendedForward(model, c, i, trace.attributes) for i, c in enumerate(calls)]
    teachers = [SuspendedForward(model, c, i, trace.attributes) for i, c in enumerate(calls)]
    teachers = teachers if reconstructor.sites else []
    quantizers, device = _find_quantizers(model), calls[0].device
    dtype = low_precision(plan_of(model), device)
    order, remaining = {module: index for index, module in enumerate(modules)}, set(modules)
    on_grid: list[Quantizer] = []  # their weights are solved, so quantizing them changes nothing

    def resume(passes: list[SuspendedForward], disabled: Collection[Quantizer]) -> None:
        with _disable(disabled), fastest(device, dtype):
            for forward in passes:
                forward.resume()
        trim_heap()

    with suspend_at(modules, students + teachers, filter(is_norm, model.modules())):
        resume(teachers, quantizers)
        resume(students, on_grid)
        while waiting := {f.next_module for f in students + teachers if f.next_module is not None}:
            module = min(waiting, key=order.__getitem__)
            site = reconstructor.sites.get(module)
            if site and module in remaining and (fraction := tracker.advance(site.parameters)) < 1:
                reconstructor.candidate_count = FAST_CANDIDATE_COUNT
                _drop_passes(fraction, students, teachers)
            arrived = [forward for forward in students if forward.next_module is module]
            references = [forward for forward in teachers if forward.next_module is module]
            pairs = []
            if not tracker.has_expired:
                pairs = reconstructor.pair_passes(module, arrived, references)
            if quantizer := _get_static_quantizer(module):
                calibrator.calibrate(quantizer, [_get_input(quantizer, f) for f in arrived])
            store_result = reconstructor.solve(module, pairs) if pairs else None
            remaining.discard(module)
            if progress:
                progress(len(modules) - len(remaining), len(modules))
            # After the last layer there may be a vocabulary's worth of logits for every pass.
            is_finished = not remaining and trace.repeated.isdisjoint(modules)
            if not is_finished:
                resume(references, quantizers)  # while the layer still has its float weight
            if store_result:
                store_result()
                if site and site.swapped and not (site.input or site.input_from):
                    on_grid += _find_quantizers(module.get_submodule("weight_quantizer"))
            if is_finished:
                break
            resume(arrived, on_grid)
    trim_heap()


def _drop_passes(
    fraction: float, students: list[SuspendedForward], teachers: list[SuspendedForward]
) -> None:
    count = max(1, round(fraction * len(students)))
    for passes in (students, teachers):
        for forward in passes[count:]:
            forward.cancel()
        del passes[count:]


def _get_input(quantizer: Quantizer, forward: SuspendedForward) -> Tensor:
    module, x = forward.next_module, forward.input
    x = module.equalised(x) if isinstance(module, QuantizedLayer) else x
    return forward.drop_padding(quantizer.preprocessed(x))


def _get_static_quantizer(module: nn.Module) -> Quantizer | None:
    """The activation quantizer whose range is set when the passes reach this module."""
    quantizer = module.input_quantizer if isinstance(module, QuantizedLayer) else module
    if isinstance(quantizer, Quantizer) and quantizer.needs_data and not quantizer.of_weight:
        return quantizer
    return None


def _find_quantizers(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer)]


@contextmanager
def _disable(quantizers: Collection[Quantizer]) -> Iterator[None]:
    try:
        for quantizer in quantizers:
            vars(quantizer)["enabled"] = False  # nn.Module's __setattr__ is ten times slower
        yield
    finally:
        for quantizer in quantizers:
            vars(quantizer)["enabled"] = True
