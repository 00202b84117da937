"""The operators that a stored program may call: arithmetic on tensors, and nothing else.

The list is exact, because other operators under `aten` read files, print, hand out
uninitialised memory or skip their bounds checks.
"""

_PLAIN = """
    _adaptive_avg_pool2d _log_softmax _native_batch_norm_legit_no_training _softmax _to_copy
    _unsafe_view _weight_norm _assert_scalar _assert_tensor_metadata abs acos
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d addcmul addmm affine_grid_generator alias
    alpha_dropout amax amin argmax argmin argsort asin atan atan2 avg_pool1d avg_pool2d
    avg_pool3d baddbmm batch_norm bitwise_not bmm broadcast_tensors broadcast_to cat ceil celu
    channel_shuffle chunk clamp_max clamp_min clip clone col2im concat concatenate
    constant_pad_nd contiguous conv_transpose1d convolution copy_ cos cosh cosine_similarity
    cumprod cumsum detach diagonal diff dropout einsum elu embedding erf exp expand expand_as
    expm1 feature_dropout flip floor floor_divide full full_like gather gelu glu grid_sampler
    group_norm hardsigmoid hardswish hardtanh im2col index_put index_select instance_norm isinf
    isnan layer_norm leaky_relu lift_fresh_copy linalg_norm linalg_vector_norm linear linspace
    log log10 log1p log2 log_sigmoid logical_and logical_not logical_or logsumexp matmul
    max_pool1d max_pool2d max_pool2d_with_indices max_pool3d maximum minimum mish mm narrow
    native_layer_norm neg new_full new_ones new_zeros numpy_T one_hot ones ones_like outer pad
    permute pixel_shuffle pixel_unshuffle prelu reciprocal relu relu6 repeat reshape reshape_as
    rms_norm roll round rsqrt scalar_tensor scaled_dot_product_attention scatter_add
    select_scatter selu sigmoid sign silu sin sinh slice_scatter softplus sort split_with_sizes
    sqrt square stack swapaxes sym_constrain_range_for_size sym_numel t tan tanh threshold tile
    topk tril triu type_as unfold unsqueeze view view_as view_as_complex view_as_real zero_
    zeros zeros_like mT
    abs_ celu_ clamp_ clamp_max_ clamp_min_ detach_ dropout_ elu_ feature_dropout_ gelu_
    hardsigmoid_ hardswish_ hardtanh_ index_put_ leaky_relu_ mish_ relu6_ relu_ selu_ sigmoid_
    silu_ squeeze_ tanh_ triu_ unsqueeze_
"""
_BY_OPERAND = """
    __and__ __or__ add add_ bitwise_and bitwise_or div_ eq fill_ fmod ge gt le lt masked_fill
    masked_fill_ mul mul_ ne remainder rsub sub sub_ true_divide
"""
_RESIZING = "bicubic2d bilinear2d linear1d nearest1d nearest2d nearest3d trilinear3d"
_OVERLOADS = {
    **dict.fromkeys(_PLAIN.split(), "default"),
    **dict.fromkeys(_BY_OPERAND.split(), "Tensor Scalar"),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "default padding"),
    **dict.fromkeys(("conv_transpose2d", "conv_transpose3d"), "input"),
    **dict.fromkeys(("all", "any"), "default dim dims"),
    **dict.fromkeys(("max", "min"), "default dim other"),
    **dict.fromkeys(("std", "var", "var_mean"), "default dim correction"),
    **dict.fromkeys(("index", "slice"), "Tensor"),
    **dict.fromkeys(("log_softmax", "select", "softmax", "sym_size", "transpose"), "int"),
    **dict.fromkeys(("unbind", "unflatten"), "int"),
    **dict.fromkeys((f"upsample_{mode}" for mode in _RESIZING.split()), "vec"),
    **dict.fromkeys((f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)), "vec"),
    "arange": "default start start_step",
    "clamp": "default Tensor",
    "div": "Tensor Scalar Tensor_mode",
    "eye": "default m",
    "flatten": "using_ints",
    "gru": "input",
    "lstm": "input",
    "mean": "default dim",
    "meshgrid": "default indexing",
    "movedim": "int intlist",
    "pow": "Scalar Tensor_Scalar Tensor_Tensor",
    "repeat_interleave": "self_int",
    "scatter": "src value",
    "split": "Tensor sizes",
    "squeeze": "default dim dims",
    "sum": "default dim_IntList",
    "tensor_split": "indices sections",
    "to": "device dtype dtype_layout",
    "where": "self Scalar ScalarOther ScalarSelf",
}
_ON_SIZES = "add and_ eq floordiv ge getitem gt le lt mod mul ne neg or_ sub truediv"

OPERATORS = frozenset(
    [f"torch.ops.aten.{name}.{one}" for name, all in _OVERLOADS.items() for one in all.split()]
    + [f"_operator.{name}" for name in _ON_SIZES.split()]
    + [f"torch.sym_{name}" for name in ("float", "int", "max", "min", "not")]
    + ["math.trunc"]
)
