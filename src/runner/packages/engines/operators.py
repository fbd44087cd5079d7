"""The operators that the engines are tested to get right, on edge values and sizes, and what each needs for that.

Comparing a model on sample inputs cannot find an operator that is wrong only on a NaN, a bad index or a fully masked
row. So `tests/building/test_operators.py` tries each operator here on each engine. `building/graphs/safe_graph.py` adds
the checks and rewrites that the lists below ask for, and an operator that is not listed rules an engine out.
Names are ATen's, without the underscore of an in-place variant.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Why a call falls back to eager. Each is one check in the graph.
BAD_INDEX = "an index out of range, a division by zero or a failed assertion"
NOT_FINITE = "a NaN, an infinity or a huge number, on which the engine may differ"
LARGE_INTEGER = "an integer that is too large for the engine"
TIE = "equal values to sort, which the engine may order otherwise"
CHECKS = (BAD_INDEX, NOT_FINITE, LARGE_INTEGER, TIE)

# These move values or make them, and compute nothing.
MOVING = _names("""
    alias arange cat chunk clone contiguous copy detach expand expand_as fill flatten flip full full_like
    lift_fresh_copy masked_fill movedim narrow new_full new_ones new_zeros ones ones_like pad permute pixel_shuffle
    repeat reshape roll scalar_tensor select select_scatter slice slice_scatter split split_with_sizes squeeze stack t
    transpose tril triu unbind unflatten unsqueeze view view_as where zero zeros zeros_like dropout constant_pad_nd
    _unsafe_view numpy_T repeat_interleave new_empty empty empty_like
""")
# Each index is checked and clamped, so a bad one gets eager's error instead of an abort or another row.
INDEXING = _names("embedding gather index index_put index_select scatter")
# A divisor of whole numbers is checked in the same way.
DIVIDING = _names("div floor_divide fmod remainder")
# Right on NaN and infinities too.
ARITHMETIC = _names("""
    abs add neg mul rsub sub square sum mean cumsum linear matmul mm bmm addmm baddbmm einsum
    eq ne lt le isnan isinf logical_and logical_not logical_or bitwise_and bitwise_not bitwise_or
    __and__ __or__ __iand__ __ior__ all any
""")
# These can make a NaN or an infinity from ordinary numbers.
MAY_GIVE_NAN = _names("div exp expm1 floor_divide fmod log log1p pow reciprocal remainder rsqrt sqrt std var")
# ONNX Runtime and OpenVINO get these right only on finite numbers, which a check before each ensures.
LOSING_NAN = _names("""
    adaptive_avg_pool1d adaptive_avg_pool2d amax amin argmax argmin avg_pool1d avg_pool2d batch_norm ceil clamp
    clamp_max clamp_min conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cos elu erf floor gelu
    glu group_norm hardsigmoid hardswish hardtanh instance_norm layer_norm leaky_relu linalg_vector_norm log_sigmoid
    log_softmax max max_pool1d max_pool2d maximum min minimum mish prelu relu relu6 round scaled_dot_product_attention
    sigmoid sign silu sin softmax softplus sort tanh to _to_copy topk type_as upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d exp expm1 floor_divide fmod ge gt pow remainder std var
""")
# Inductor keeps a NaN, but in these it may give an infinity for a NaN or the reverse.
INDUCTOR_NEEDS_FINITE = _names("""
    floor_divide gelu group_norm instance_norm layer_norm std upsample_bilinear2d upsample_linear1d var
""")
REWRITTEN_FOR_INDUCTOR = _names("expm1 upsample_nearest1d upsample_nearest2d")
# The ONNX exporter's own translations of these differ from eager on ordinary values.
WRONG_UNLESS_REWRITTEN = _names("expm1 log1p log_sigmoid softplus sort topk")
# For a mixture of experts: counting each expert's rows, and multiplying them by its weights. Inductor calls eager's.
REWRITTEN_FOR_ONNX = _names("histc _grouped_mm transformers.grouped_mm_fallback")
# Whole numbers from these may be far larger than their inputs.
GROWING = _names("add cumsum mul pow rsub square sub sum")

TESTED = MOVING | INDEXING | DIVIDING | ARITHMETIC | MAY_GIVE_NAN | LOSING_NAN
