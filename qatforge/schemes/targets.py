"""What each target's runtime can run, and the constraints that this puts on training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

from qatforge.errors import InputError
from qatforge.schemes.formats import Format
from qatforge.schemes.methods import Method
from qatforge.schemes.presets import Scheme, parse_scheme

LayerKind = Literal[
    "linear",
    "transposed_linear",  # stored [inputs, outputs], as GPT-2's Conv1D
    "conv",
    "depthwise_conv",
    "transposed_conv",
    "embedding",
    "attention",  # nn.MultiheadAttention's packed projections
    "experts",  # a mixture of experts' 3-D parameters
    "activation",  # a marked point with no weight
]
Methods = tuple[Method | None, Method | None]


def _as_given(kind: LayerKind, weight: Method | None, activation: Method | None) -> Methods:
    return weight, activation


def _holds_all(kind: LayerKind, weight: Method | None, activation: Method | None) -> None:
    return None


def _unchanged(scheme: Scheme) -> Scheme:
    return scheme


@dataclass(frozen=True)
class Target:
    name: str
    schemes: Mapping[str, Callable[[Scheme], Scheme]] | None
    """Each scheme that runs, with what fits it to the runtime's arithmetic. None runs all."""
    ladder: tuple[tuple[str, int | None], ...]
    """The schemes and group sizes that one file may mix to reach an outcome, the widest last."""
    only_smaller: tuple[str, ...] = ()
    """The schemes that the runtime computes in float."""
    fit: Callable[[LayerKind, Method | None, Method | None], Methods] = _as_given
    """One layer's weight and input methods, moved to the form that the runtime is fast on."""
    objection: Callable[[LayerKind, Method | None, Method | None], str | None] = _holds_all
    """Why the file cannot hold one layer's weight and input methods exactly, or None."""
    layers: tuple[LayerKind, ...] = get_args(LayerKind)
    group_sizes: tuple[int, ...] | None = None
    fused: tuple[tuple[str, ...], ...] = ()
    """Sibling layers that the runtime joins, so they share a scheme and a global scale."""
    scales_in_model_dtype: bool = False
    integer_bias: bool = False
    """Under a static input scale, a convolution's bias is int32 at input times weight scale."""
    conv_output: bool = False
    """A convolution runs on integers only if its output is quantized too."""
    scales_inputs: bool = False
    """Whether a layer may multiply its input by a gain for each channel."""
    quantizes_head: bool = True
    """Whether a language model's output head is quantized, as its embedding table is."""


def _with_format(method: Method, **changes: object) -> Method:
    return replace(method, format=replace(method.format, **changes))  # type: ignore[arg-type]


def _applied(method: Method | None) -> Method | None:
    return None if method is None or method.observe_only else method


# ONNX

UINT8 = Format(8, span="unsigned", zero_point=True)
ONNX_BLOCKS = (16, 32, 64, 128, 256)
_STATIC_UINT8 = Method(UINT8, "moving_average")
_MATMULS = ("linear", "transposed_linear")


def _onnx_integers(scheme: Scheme) -> Scheme:
    """Per-channel weights meet static uint8. MatMulNBits rounds its input block by block."""
    assert scheme.weight
    # Blocks of 128 run 1.4 times as fast as blocks of 32.
    size = scheme.weight.format.group_size or (128 if scheme.weight.format.bits < 8 else None)
    if size is None:
        return replace(scheme, activation=_STATIC_UINT8)
    return replace(scheme, weight=_with_format(scheme.weight, granularity="group", group_size=size))


def _fit_onnx(kind: LayerKind, weight: Method | None, activation: Method | None) -> Methods:
    if activation and not activation.observe_only and not activation.paddle:
        size = weight and weight.format.group_size
        if kind in _MATMULS and size and activation.format.granularity != "tensor":
            activation = _with_format(activation, granularity="group", group_size=size)
        elif activation.format.granularity != "tensor":
            activation = _STATIC_UINT8
        elif activation.format.bits == 8:
            # Only a matrix product has a fast integer kernel for a range found at run time.
            fixed = activation.source == "current" and kind not in _MATMULS
            activation = _STATIC_UINT8 if fixed else replace(activation, format=UINT8)
        if weight and size and kind not in _MATMULS:
            axis = 1 if kind in ("transposed_conv", "experts") else 0
            weight = _with_format(weight, granularity="channel", group_size=None, axis=axis)
    if weight and weight.format.group_size:
        weight = _with_format(weight, scale_type="fp16")
    return weight, activation


def _onnx_objection(
    kind: LayerKind, weight: Method | None, activation: Method | None
) -> str | None:
    if weight := _applied(weight):
        format = weight.format
        if format.grid != "int" or format.bits > 8 or format.span == "unsigned":
            return f"onnx holds signed integer weights of up to 8 bits, not {format}."
        if format.zero_point or weight.learn_offset:
            return "onnx holds symmetric weights only."
    if not (activation := _applied(activation)):
        return None
    format = activation.format
    if format.grid != "int" or format.bits > 8 or activation.learn_offset:
        return f"onnx holds integer activations of up to 8 bits with no offset, not {activation}."
    if activation.source != "current":
        held = format.granularity == "tensor"
    elif format.group_size:
        held = (
            kind in _MATMULS
            and weight is not None
            and format.group_size in ONNX_BLOCKS
            and format == Format(8, granularity="group", group_size=weight.format.group_size)
        )
    else:
        symmetric = format.span == "narrow" and not format.zero_point
        held = format == UINT8 or (symmetric and format.granularity in ("tensor", "token"))
    return None if held else f"onnxruntime cannot round activations as {activation}."


# compressed-tensors


def _linears_only(scheme: Scheme) -> Scheme:
    activation = scheme.activation
    if activation and activation.format.grid == "int":
        activation = _with_format(activation, span="full")  # the library's scale: abs-max / 127.5
    return replace(scheme, activation=activation, embedding=None)


def _compressed_tensors_objection(
    kind: LayerKind, weight: Method | None, activation: Method | None
) -> str | None:
    """What transformers loads and vLLM's `_get_scheme_from_parts` has a kernel for."""
    weight, activation = _applied(weight), _applied(activation)
    if weight is None and activation is None:
        return None
    if kind != "linear" or weight is None:
        return "compressed-tensors quantizes linear layers only."
    format, taken = weight.format, activation.format if activation else None
    if format.grid == "e2m1":
        named = (parse_scheme(name).weight for name in ("nvfp4", "mxfp4"))
        held = any(each and each.format == replace(format, axis=-1) for each in named)
        held = held and taken is not None and replace(format, axis=taken.axis) == taken
    elif format.zero_point or format.span == "unsigned" or format.bits not in (4, 8):
        held = False
    elif activation is None or taken is None:
        held = format.grid == "int" and format.granularity != "tensor"
    else:
        rounding = Format(8, format.grid, "full" if format.grid == "int" else "narrow")
        static = activation.source != "current"
        rounding = replace(rounding, granularity="tensor" if static else "token")
        held = (
            replace(taken, axis=-1, scale_type="fp32") == rounding
            and not activation.learn_offset
            and format.granularity in (("channel",) if format.bits == 8 else ("channel", "group"))
            and (format.bits == 8 or not static)
        )
    if held:
        return None
    inputs = f"inputs of {activation}" if activation else "float inputs"
    return f"compressed-tensors has no kernel for weights of {format} with {inputs}."


# GGUF


def _gguf_objection(
    kind: LayerKind, weight: Method | None, activation: Method | None
) -> str | None:
    if _applied(activation):
        return "gguf stores no activation formats: llama.cpp chooses its own."
    if not (weight := _applied(weight)):
        return None
    format = weight.format
    blocks = format.group_size == 32 and format.scale_type == "fp16" and format.bits in (4, 8)
    if blocks and format.grid == "int" and format.span != "unsigned" and not format.zero_point:
        return None
    return f"gguf holds int4 and int8 in groups of 32 with fp16 scales, not {format}."


TARGETS = {
    target.name: target
    for target in (
        Target(
            "gguf",
            dict.fromkeys(("q4_0", "q8_0"), _unchanged),
            (("q4_0", None), ("q8_0", None)),
            objection=_gguf_objection,
            layers=("linear", "embedding"),
            group_sizes=(32,),
        ),
        Target(
            "compressed-tensors",
            dict.fromkeys(
                ("w4a16", "w8a16", "w8a8", "w4a8", "fp8", "nvfp4", "mxfp4"), _linears_only
            ),
            (("w4a16", 128), ("w4a16", 32), ("w8a16", None)),
            objection=_compressed_tensors_objection,
            layers=("linear",),
            group_sizes=(32, 64, 128),
            fused=(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")),
            scales_in_model_dtype=True,
            quantizes_head=False,
        ),
        Target(
            "onnx",
            dict.fromkeys(("w8a8", "w4a8"), _onnx_integers)
            | dict.fromkeys(("w8a16", "w4a16", "w2a16"), _unchanged),
            (("w2a16", 128), ("w2a16", 64), ("w4a8", None), ("w8a8", None)),
            only_smaller=("w8a16", "w4a16", "w2a16"),
            fit=_fit_onnx,
            objection=_onnx_objection,
            group_sizes=ONNX_BLOCKS,
            integer_bias=True,
            conv_output=True,
            scales_inputs=True,
        ),
        Target(
            "torch",
            None,
            (*((f"w{bits}a16", 128) for bits in range(2, 7)), ("w8a16", None)),
            scales_inputs=True,
        ),
    )
}
_LANGUAGE_FIRST = ("gguf", "compressed-tensors")


def _runs(target: Target, scheme: str) -> bool:
    return target.schemes is None or scheme in target.schemes


def choose_target(scheme: str, *, language_model: bool) -> str:
    """The default target: the first that runs the scheme."""
    name = parse_scheme(scheme).name
    return next(
        target.name
        for target in TARGETS.values()
        if _runs(target, name) and (language_model or target.name not in _LANGUAGE_FIRST)
    )


def resolve_scheme(name: str, target: str = "torch", group_size: int | None = None) -> Scheme:
    """The scheme as this target's runtime computes it. Refuses a pair that cannot run."""
    scheme = parse_scheme(name, group_size)
    if target not in TARGETS:
        raise InputError(f'There is no target "{target}". Choose from {", ".join(TARGETS)}.')
    row = TARGETS[target]
    if row.schemes is None:
        return scheme
    if scheme.name not in row.schemes:
        others = ", ".join(other.name for other in TARGETS.values() if _runs(other, scheme.name))
        raise InputError(
            f"{target} cannot run {scheme.name}. It runs {', '.join(row.schemes)}; "
            f"{scheme.name} runs on {others}."
        )
    chosen = scheme.name.startswith("w")  # a named scheme fixes its own group size
    if chosen and group_size and row.group_sizes and group_size not in row.group_sizes:
        sizes = ", ".join(map(str, row.group_sizes))
        raise InputError(f"{target} cannot run groups of {group_size}. Choose from {sizes}.")
    return row.schemes[scheme.name](scheme)
