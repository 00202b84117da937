"""Quantizes each linear layer and convolution from the passes suspended in front of it."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from qatforge.qat.apply import weight_parts
from qatforge.qat.calls import Call
from qatforge.qat.layers import SWAPS, QuantizedLayer
from qatforge.qat.planning import Site, plan_of
from qatforge.qat.precision import fast_dtype, fastest
from qatforge.qat.ptq.gptq import CANDIDATE_COUNT
from qatforge.qat.ptq.hessian import EPSILON
from qatforge.qat.ptq.rebalancing import (
    can_rebalance,
    compute_channel_scale,
    divide_inputs,
    divide_outputs_,
)
from qatforge.qat.ptq.reconstruction import (
    InputStatistics,
    Sample,
    accumulate_statistics,
    as_matrices,
    reconstruct_weight,
)
from qatforge.qat.ptq.scale_search import find_searchable_weights
from qatforge.qat.ptq.sensitivity import Sensitivity, measure_sensitivities
from qatforge.qat.ptq.sequential import SuspendedForward
from qatforge.qat.ptq.smoothquant import search_smoothing_scale
from qatforge.qat.ptq.tracing import Connections, trace_connections, trace_gated_pairs
from qatforge.qat.quantizer import Quantizer

_MATRIX_KINDS = ("linear", "transposed_linear", "conv", "depthwise_conv")
MAX_TOKEN_DISTANCE = 0.7
"""Of a token's student row from its teacher row, over the usual distance between two tokens."""


class PassPair(NamedTuple):
    """One calibration batch in both models. Where they cannot be compared, both are the student."""

    student: SuspendedForward
    teacher: SuspendedForward


class LayerReconstructor:
    """Holds what is known of a model's layers, and solves them one at a time."""

    def __init__(self, model: nn.Module, excluded: Collection[nn.Module]) -> None:
        """Solve every plain matrix product of the prepared `model` that is not `excluded`."""
        tied = {site.tied_to for site in plan_of(model).sites}
        self.sites = {
            layer: site
            for site, _, quantizer in find_searchable_weights(model)
            if _is_plain_product(layer := model.get_submodule(site.module), site)
            and layer not in excluded
            and site.name not in tied
            and quantizer.preprocess is None
        }
        self.solved: set[Site] = set()
        self.weight_multipliers: dict[str, Tensor] = {}
        """By parameter name, what rebalancing has multiplied the float weight by."""
        self.candidate_count = CANDIDATE_COUNT
        self._model = model
        self._connections = Connections({}, {})
        self._gated_pairs: dict[nn.Module, nn.Module] = {}
        self._sensitivities: dict[nn.Module, Sensitivity] = {}
        # Query, key and value take one input. So the runtime smooths and quantizes it once, and
        # its Hessian is summed and factored once.
        self._last_input: Tensor | None = None
        self._smoothing_scale: Tensor | None = None
        self._statistics: dict[object, InputStatistics] = {}

    def probe(self, calls: Sequence[Call]) -> None:
        """Trace the float model and backpropagate through it. Its quantizers must be disabled."""
        linears = [layer for layer in self.sites if not isinstance(layer, _ConvNd)]
        self._connections = trace_connections(self._model, linears, calls[0])
        if any(can_rebalance(*sites) for sites in pairwise(self.sites.values())):
            self._gated_pairs = trace_gated_pairs(self._model, set(linears), calls[0])
        # At 8 bits a weight's rounding is too small a part of the error to repay an output Hessian.
        output_sizes = {
            layer: site.shape[site.kind == "transposed_linear"]
            for layer, site in self.sites.items()
            if site.weight and site.weight.format.bits < 8
        }
        # Without those, one batch shows which positions matter.
        calls, device = calls if output_sizes else calls[:1], calls[0].device
        with fastest(device, fast_dtype(device)):
            self._sensitivities = measure_sensitivities(
                self._model, self.sites, output_sizes, calls
            )

    def pair_passes(
        self, layer: nn.Module, students: list[SuspendedForward], teachers: list[SuspendedForward]
    ) -> list[PassPair]:
        """Pair the passes that bring an unsolved `layer` its inputs, and smooth those inputs."""
        if layer not in self.sites or self.sites[layer] in self.solved:
            return []
        by_index = {forward.index: forward for forward in teachers}
        pairs = [PassPair(forward, by_index.get(forward.index, forward)) for forward in students]
        if not all(_have_same_tokens(pair.student.input, pair.teacher.input) for pair in pairs):
            pairs = [PassPair(forward, forward) for forward in students]
        pairs = [pair for pair in pairs if pair.student.input.numel()]
        if pairs and pairs[0].student.input is not self._last_input:
            self._last_input, self._smoothing_scale = pairs[0].student.input, None
            self._statistics.clear()
        if pairs and self.sites[layer].equalised:
            self._smooth_inputs(layer, [pair.student for pair in pairs])
        return pairs

    def _smooth_inputs(self, layer: Any, passes: Sequence[SuspendedForward]) -> None:
        """This changes no float output, so the teacher's passes may run the layer afterwards."""
        if self._smoothing_scale is None:
            inputs = [forward.drop_padding(forward.input) for forward in passes]
            formats = layer.input_quantizer.format, layer.weight_quantizer.format
            self._smoothing_scale = search_smoothing_scale(inputs, layer.weight, *formats)
        layer.equaliser.gain.copy_(self._smoothing_scale)
        layer.weight.data = layer.weight / self._smoothing_scale

    def solve(self, layer: nn.Module, pairs: Sequence[PassPair]) -> Callable[[], None]:
        """Return a function that stores the result, to call once the teacher has run `layer`.

        It gives the weight new memory, since a job's student shares the old with its teacher.
        """
        site = self.sites[layer]
        self.solved.add(site)
        quantizer: Any
        parameter, quantizer = weight_parts(self._model, site)
        is_transposed = site.kind == "transposed_linear"
        weight = as_matrices(layer, parameter.T if is_transposed else parameter)
        statistics = self._get_statistics(layer, weight, quantizer.format.group_size, pairs)
        up, channel_scale = self._gated_pairs.get(layer), None
        if up is not None and self.sites[up] in self.solved and can_rebalance(self.sites[up], site):
            channel_scale = compute_channel_scale(weight, statistics.factor)
            weight, statistics = weight * channel_scale, divide_inputs(statistics, channel_scale)
        sensitivity = self._sensitivities.get(layer, Sensitivity())
        output_hessian, sensitivity.output_hessian = sensitivity.output_hessian, None
        result, mean_error = reconstruct_weight(
            weight, quantizer, statistics, output_hessian, self.candidate_count
        )

        def to_stored_shape(scale: Tensor) -> Tensor:
            flat = (scale.T if is_transposed else scale).flatten()
            return flat[: quantizer.base.numel()].view_as(quantizer.base)

        def store_result() -> None:
            values = result.values[0].T if is_transposed else result.values.view(parameter.shape)
            parameter.data = torch.empty_like(parameter).copy_(values)
            zero_point = None if result.zero_point is None else to_stored_shape(result.zero_point)
            quantizer.set_scale(to_stored_shape(result.scale), zero_point)
            if isinstance(bias := getattr(layer, "bias", None), Tensor):
                bias += mean_error
            if up is not None and channel_scale is not None:
                divide_outputs_(up, channel_scale)
                for pair in pairs:  # these have passed `up` already
                    pair.student.input /= channel_scale
                self.weight_multipliers[site.name] = channel_scale.cpu()
                self.weight_multipliers[self.sites[up].name] = 1 / channel_scale.cpu()[:, None]

        return store_result

    def _get_statistics(
        self, layer: nn.Module, weight: Tensor, group_size: int | None, pairs: Sequence[PassPair]
    ) -> InputStatistics:
        site, connections = self.sites[layer], self._connections
        siblings = connections.shared_inputs.get(layer, [layer])
        quantizer = getattr(layer, "input_quantizer", None)
        is_standard = quantizer is None or (
            isinstance(quantizer, Quantizer) and quantizer.preprocess is None
        )
        has_residual = layer in connections.residual
        can_share = len(siblings) > 1 and is_standard and not has_residual
        key = site.input, site.equalised, site.swapped, group_size
        if can_share and key in self._statistics:
            return self._statistics[key]

        weights = self._get_token_weights(siblings, pairs)
        samples = (
            self._get_sample(layer, weight.shape[1], pair, weights.get(pair.student.index))
            for pair in pairs
        )
        is_cheaper = not has_residual and weight.shape[2] < 2 * weight.shape[1]
        statistics = accumulate_statistics(
            layer, weight, samples, group_size, shareable=can_share or is_cheaper
        )
        if can_share:
            self._statistics[key] = statistics
        return statistics

    def _get_token_weights(
        self, layers: Sequence[nn.Module], pairs: Sequence[PassPair]
    ) -> dict[int, Tensor]:
        """By the call's index, the layers' gradient norms, each scaled to a mean of 1 and added.

        A call that was not probed gets the probed calls' mean at each position. That holds what
        matters most: a language model's first token has huge activations and tiny gradients.
        """
        weights: dict[int, Tensor] = {}
        for layer in layers:
            norms = self._sensitivities.get(layer, Sensitivity()).token_weights
            if norms:
                mean = torch.cat([each.flatten() for each in norms.values()]).mean() + EPSILON
                for index, each in norms.items():
                    weights[index] = each / (mean * len(layers)) + weights.get(index, 0.0)
        shapes = {pair.student.index: pair.student.input.shape[:-1] for pair in pairs}
        if weights and len({shape[1:] for shape in shapes.values()}) == 1:
            probed = [each for index, each in weights.items() if each.shape == shapes.get(index)]
            if probed and probed[0].ndim == 2:
                by_position = torch.cat(probed).mean(0)
                return {i: weights.get(i, by_position.expand(shape)) for i, shape in shapes.items()}
        return weights

    def _get_sample(
        self, layer: nn.Module, output_size: int, pair: PassPair, weights: Tensor | None
    ) -> Sample:
        student, teacher = pair
        x, y = student.input, teacher.input
        if isinstance(layer, QuantizedLayer):
            x, y = layer.quantized_input(x), layer.equalised(y)
        if isinstance(layer, _ConvNd):
            return Sample(y, x)
        tokens, residual_error = x.shape[:-1], None
        if (side := self._connections.residual.get(layer)) is not None:
            key = (*tokens, output_size)
            residual_error = teacher.norms[key][side] - student.norms[key][side]
        is_usable = teacher is not student and weights is not None and weights.shape == tokens
        weights = weights[..., None] if is_usable and weights is not None else None
        optional = (
            None if t is None else student.drop_padding(t) for t in (residual_error, weights)
        )
        return Sample(student.drop_padding(y), student.drop_padding(x), *optional)


def _is_plain_product(layer: nn.Module, site: Site) -> bool:
    """A subclass's own `forward` may pad, scale or return anything."""
    stock = (plain.forward for plain in SWAPS)
    is_plain = site.swapped or site.kind == "transposed_linear" or type(layer).forward in stock
    return is_plain and site.kind in _MATRIX_KINDS


def _have_same_tokens(student: Tensor, teacher: Tensor) -> bool:
    """False where a router has sent an expert other tokens in the two models, even as many."""
    if student.shape != teacher.shape or student.ndim != 2 or len(student) < 2:
        return student.shape == teacher.shape
    distances, spacing = ((teacher - x).norm(dim=1) for x in (student, teacher.roll(1, 0)))
    return bool(distances.max() <= MAX_TOKEN_DISTANCE * spacing.median())
