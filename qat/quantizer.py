"""The one quantizer: a format, and a source for its scale."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qatforge.errors import InputError
from qatforge.kernels.anchors import Anchored
from qatforge.kernels.codes import Quantized, quantize
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.integer_linear import Operand
from qatforge.kernels.ranges import update_ranges
from qatforge.kernels.scales import find_range, global_scale_for, round_scale, scale_from_range
from qatforge.qat import paddle
from qatforge.qat.distributed import ranks
from qatforge.qat.exact import ExactModule
from qatforge.schemes import Method

SCALE, ZERO_POINT, LOW, HIGH, COUNT = range(5)  # the entries of a tracked range's state


class Quantizer(ExactModule):
    """Snaps a tensor to the grid of `method.format`, and passes gradients through.

    Give `like` to quantize a weight, whose first scale then comes from its values. An
    activation's first scale comes from calibration, or else from the first training batch.
    """

    state: Tensor
    history: Tensor | None
    base: Tensor
    learned_zero_point: Tensor | None
    global_scale: Tensor | None
    offset: nn.Parameter | None
    adapter: nn.Module | None
    split: tuple[Any, int] | None = None
    """While the tensor is one rank's part of a matrix: the process group, and the axis."""

    def __init__(
        self, method: Method, like: Tensor | None = None, preprocess: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.method, self.format = method, method.format
        self.anchored = Anchored(**vars(self.format)) if method.anchored else None
        self.preprocess = preprocess
        self.adapter = None
        self.enabled = True
        self.tracking = method.tracks_range
        self.scale_gradient = 1.0
        self.learned = method.source in ("learned", "pact")
        relative = self.format.scale_type == "e4m3"
        self.of_weight = like is not None
        self.needs_data = method.source != "current" or relative
        self.started = not self.needs_data
        # Not a buffer, or DDP would overwrite each rank's record with that of rank 0.
        self.seen = torch.full((2,), -torch.inf)
        self.register_buffer("global_scale", torch.ones(()) if relative else None)
        self.register_parameter(
            "offset", nn.Parameter(torch.zeros(1)) if method.learn_offset else None
        )
        if method.tracks_range:
            self.register_buffer("state", torch.zeros(5))
            window = method.source == "window"
            self.register_buffer("history", torch.zeros(method.window, 2) if window else None)
            if method.paddle:
                self.state.copy_(paddle.first_state(method))
                self.started = True
        if self.learned:
            shape = () if like is None else find_range(like.detach(), self.format)[0].shape
            # The scale is base * |gain|: it stays positive, and one rate suits scales of any size.
            self.register_buffer("base", torch.ones(shape))
            # Never a scalar, which FSDP cannot shard.
            self.gain = nn.Parameter(torch.ones(shape or 1), like is None or like.requires_grad)
            offset = torch.zeros(shape) if self.format.zero_point else None
            self.register_buffer("learned_zero_point", offset)
        if like is not None:
            if like.device != self.seen.device:
                self.to(like.device)
            if not self.started:
                self.start(self.preprocessed(like).detach())

    @property
    def scale(self) -> Tensor | None:
        """None where each call takes it from the tensor's own range."""
        if not self.started or self.method.source == "current":
            return None
        if not self.learned:
            return self.state[SCALE]
        return self.base * self.gain.abs().view_as(self.base)

    @property
    def zero_point(self) -> Tensor | None:
        if not self.started or not self.format.zero_point or self.method.source == "current":
            return None
        return self.learned_zero_point if self.learned else self.state[ZERO_POINT]

    @torch.no_grad()
    def start(self, x: Tensor) -> None:
        """Take the first scale from a weight, or from the activations of all ranks."""
        values = x
        if self.of_weight:
            low, high = find_range(x, self.format)
        else:
            extremes = ranks.keep_greatest(_extremes(x))
            if not (torch.compiler.is_compiling() or x.is_meta or extremes.isfinite().all()):
                return  # an overflow: the next batch starts the range
            low, high = -extremes[0], extremes[1]
            values = torch.stack([low, high])
        if self.method.paddle and self.learned:
            step, offset = paddle.first_step(values, self.format, is_weight=self.of_weight)
            parts = self.split[0].size() if self.split else 1
            self.scale_gradient = paddle.scale_gradient(x, self.format) / parts**0.5
            self.set_scale(step)
            if self.offset is not None:
                self.offset.copy_(offset)
        else:
            self.set_range(low, high)

    @torch.no_grad()
    def set_range(self, low: Tensor, high: Tensor, *, settled: bool = False) -> None:
        """Cover `low` to `high`. A settled range weighs as much as a long run of batches."""
        largest = torch.maximum(-low, high)
        if self.global_scale is not None:
            self.global_scale.copy_(global_scale_for(largest.amax()))
        self.started = True
        if self.method.source == "current":
            return
        scale, zero_point = scale_from_range(low, high, self.format, self.global_scale)
        if self.learned:
            self.set_scale(scale, zero_point)
            return
        if zero_point is None:
            low, high, zero_point = -largest, largest, torch.zeros_like(scale)
        averaged = settled and self.method.source == "moving_average"
        count = torch.full_like(scale, 1 / (1 - self.method.rate) if averaged else 1)
        self.state.copy_(torch.stack([scale, zero_point, low, high, count]))
        self.seen.fill_(-torch.inf)
        if self.history is not None:
            self.history.zero_()
            self.history[0] = torch.stack([-low, high])

    @torch.no_grad()
    def set_scale(self, scale: Tensor, zero_point: Tensor | None = None) -> None:
        """Restart a learned scale from this value."""
        if scale.numel() > 1:
            # A block of zeros has no scale of its own, and could never grow under the least one.
            least = round_scale(scale.new_zeros(()), self.format, self.global_scale)
            scale = torch.where(scale.abs() > least, scale, scale.abs().mean())
        # Paddle's parameter is the step itself, so its gradients and rates carry over.
        fixed, trained = (self.gain, self.base) if self.method.paddle else (self.base, self.gain)
        fixed.copy_(scale)
        trained.fill_(1)
        if self.learned_zero_point is not None and zero_point is not None:
            self.learned_zero_point.copy_(zero_point)
        self.started = True

    def preprocessed(self, x: Tensor) -> Tensor:
        x = x if self.adapter is None else self.adapter(x)
        return x if self.preprocess is None else self.preprocess(x)

    def spans(self, axis: int) -> bool:
        """Whether each scale serves the whole of this axis of a matrix."""
        granularity = self.format.granularity
        if granularity == "channel":
            return self.format.axis % 2 != axis
        return granularity == "tensor" or (granularity == "token" and axis == 1)

    @property
    def is_plain(self) -> bool:
        """Whether `operand` says all that this quantizer does, so a fused kernel may do it."""
        special = self.method.observe_only or self.method.learn_offset
        return self.enabled and not special and self.format.scale_type != "e4m3"

    def operand(self, x: Tensor, floor: Tensor | None = None) -> tuple[Tensor, Operand]:
        """The tensor to quantize, and how. No scale falls below `floor`."""
        x = self.preprocessed(x)
        if self.training and not self.started and x.numel():
            self.start(x.detach())
        recording = self.training and self.tracking
        if recording and self.method.paddle:
            self._update_now(x.detach())
            recording = False
        if self.learned and self.gain.dtype != torch.float32:
            raise InputError(
                f"A scale has been cast to {self.gain.dtype}, and is no longer the one that ships. "
                "Leave out FSDP's param_dtype, and use torch.autocast."
            )
        if self.method.source == "learned" and self.started and (floor is None or self.anchored):
            format, scales = self.anchored or self.format, (self.gain, self.zero_point)
            return x, Operand(format, *scales, True, self.scale_gradient, base=self._base(floor))
        scale, zero_point = self._scales(x, floor)
        clips = self.learned or not self.method.paddle
        if self.method.source == "pact" and scale is not None:
            # Only the clipped values move a PACT threshold.
            shift = 0 if zero_point is None else zero_point
            bounds = (self.format.lowest - shift) * scale, (self.format.highest - shift) * scale
            x, scale, clips = torch.clamp(x.float(), *bounds).to(x.dtype), scale.detach(), False
        clips = clips and self.method.source != "current"
        seen = self.seen if recording else None
        return x, Operand(self.format, scale, zero_point, clips, self.scale_gradient, seen)

    def forward(self, x: Tensor, floor: Tensor | None = None, **options: Any) -> Tensor:
        if not self.enabled or not x.is_floating_point():
            return x
        x, operand = self.operand(x, floor)
        if not self.method.observe_only:
            return self.apply_operand(x, operand, **options)
        if operand.seen is not None and x.numel():
            torch.maximum(self.seen, _extremes(x.detach()), out=self.seen)
        return x

    def apply_operand(self, x: Tensor, operand: Operand, **options: Any) -> Tensor:
        return fake_quantize(
            x,
            operand.format,
            operand.scale,
            operand.zero_point,
            base=operand.base,
            global_scale=self.global_scale if self.started else None,
            clip_gradient=operand.clip_gradient,
            scale_gradient=operand.scale_gradient,
            offset=self.offset,
            seen=operand.seen,
            **options,
        )

    @torch.no_grad()
    def quantize(self, x: Tensor, floor: Tensor | None = None) -> Quantized:
        """The codes behind what `forward` gives in eval mode."""
        x = self.preprocessed(x)
        if not self.anchored:
            return quantize(x, self.format, *self._scales(x, floor), global_scale=self.global_scale)
        base = self._base(floor)
        found = quantize(x, self.format, base, self.zero_point, global_scale=self.global_scale)
        scale = round_scale(base * self.gain.abs().view_as(base), self.format, self.global_scale)
        return replace(found, scale=scale.where(~found.scale.isnan(), torch.nan))

    def _base(self, floor: Tensor | None) -> Tensor:
        if floor is None:
            return self.base
        least = floor.amax() if self.base.numel() == 1 else floor.reshape(self.base.shape)
        return torch.maximum(self.base, least / self.gain.detach().abs().view_as(self.base))

    def _scales(self, x: Tensor, floor: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        scale, zero_point = self.scale, self.zero_point
        if scale is None and self.split and self.spans(self.split[1]):
            low, high = find_range(x.detach(), self.format)
            below, high = ranks.keep_greatest(torch.stack([-low, high]), self.split[0])
            scale, zero_point = scale_from_range(-below, high, self.format)
        if floor is None:
            return scale, zero_point
        if scale is None:
            scale, zero_point = scale_from_range(*find_range(x.detach(), self.format), self.format)
        floor = floor.amax() if scale.numel() == 1 else floor.reshape(scale.shape)
        return torch.maximum(scale, floor), zero_point

    def _update_now(self, x: Tensor) -> None:
        if not recomputing():
            history = None if self.history is None else self.history[None]
            method, seen = self.method, ranks.keep_greatest(_extremes(x))[None]
            update_ranges(self.state[None], seen, self.format, method.source, method.rate, history)

    def _follow(
        self, convert: Callable[[Tensor], Tensor], keeping_dtype: Callable[[Tensor], Tensor]
    ) -> None:
        self.seen = keeping_dtype(self.seen)

    def get_extra_state(self) -> Tensor:
        return torch.cat([self.seen, self.seen.new_tensor([self.started, self.scale_gradient])])

    def set_extra_state(self, state: Tensor) -> None:
        self.seen.copy_(state[:2])
        self.started, self.scale_gradient = bool(state[2]), float(state[3])

    def extra_repr(self) -> str:
        return str(self.method)


def recomputing() -> bool:
    """Whether this forward is activation checkpointing's second one, inside a backward."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def _extremes(x: Tensor) -> Tensor:
    low, high = torch.aminmax(x)
    return torch.stack([-low, high]).float()
