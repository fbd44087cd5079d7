"""Puts the router in place of `aten::convolution`.

That operator is the one place that sees every convolution: on all threads, after autocast, and below autograd. So
gradients are computed for the program's own sizes, and `torch.compile` and export trace the program's own graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...backends.rocm.adapting import Piece
from ...backends.rocm.keys import ConvProblem, spatial
from ...backends.rocm.problems import CHANNELS_LAST, ConvCall, has_channels_last_strides
from ..environment import ExecSettings
from ..intercept import after_import
from ..messages import warn_about_fault

_EVERY_DEVICE = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
# A library's kernels are removed when it is garbage collected.
_libraries: list[Any] = []
_C: Any = torch._C
low_level_convolution: Callable[..., torch.Tensor] = torch._convolution
# From torch 2.9 on, the older getter raises in a program that uses the newer precision settings.
_HAS_PRECISION_SETTINGS = hasattr(_C, "_get_fp32_precision_getter")


def install(settings: ExecSettings) -> None:
    if not settings.results_folder or not (torch.version.hip or settings.find_db):
        return

    from .router import ConvolutionRouter

    # The router's fallback needs these. If this torch lacks them, it is better to fail now and change nothing.
    program_flags()
    router = ConvolutionRouter(settings)

    def hide_from_dynamo() -> None:
        try:
            router.hide_from_dynamo()
        except Exception as error:  # noqa: BLE001 - a fault of ours must not break the import
            warn_about_fault("torch.compile may trace it", error)

    after_import("torch._dynamo", hide_from_dynamo)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    # ROCm's torch calls its devices CUDA.
    for dispatch_key in _EVERY_DEVICE if settings.find_db else ("CUDA",):
        library.impl("convolution", router.run, dispatch_key)
    # Or torch would refuse the program's own kernel for this operator.
    torch.library._impls.difference_update(library._op_impls)


# Runs one convolution: as it is, without the vendor's library, or as larger problems whose output is cropped.


def program_flags(use_library: bool = True) -> tuple[bool, bool, bool, bool]:
    """The last arguments of `aten::_convolution`: benchmark, deterministic, cudnn_enabled and allow_tf32."""
    if _HAS_PRECISION_SETTINGS:
        allow_tf32 = _C._get_fp32_precision_getter("cuda", "conv") == "tf32"
    else:
        allow_tf32 = _C._get_cudnn_allow_tf32()
    deterministic = _C._get_cudnn_deterministic() or _C._get_deterministic_algorithms()
    return _C._get_cudnn_benchmark(), deterministic, use_library and _C._get_cudnn_enabled(), allow_tf32


def convolve(arguments: Sequence[Any], use_library: bool = True) -> torch.Tensor:
    """What torch's own `aten::convolution` does."""
    return low_level_convolution(*arguments, *program_flags(use_library))


def output_format(call: ConvCall) -> torch.memory_format:
    """The memory format in which torch would return this call's output. Raises if the call is not valid."""
    call = call.as_2d()
    backend = _C._select_conv_backend(*call)
    chosen: torch.memory_format = _C._conv_determine_backend_memory_format(call.source, call.weight, backend)
    return chosen


def convolve_without_library(call: ConvCall, memory_format: torch.memory_format) -> torch.Tensor:
    """torch's own kernels need no search. They may choose other strides than the library would."""
    full = call.as_2d()
    output = _as_one_product(full) if _has_separate_patches(full) else convolve(full, use_library=False)
    wanted = torch.empty_like(output, memory_format=memory_format)
    if output.stride() != wanted.stride():
        output = wanted.copy_(output)
    return _as_called(output, call)


def _has_separate_patches(call: ConvCall) -> bool:
    """As in a video's patch embedding. torch's own 3-D kernel would loop over its samples, often thousands."""
    kernel = call.weight.shape[2:]
    is_plain = not call.transposed and call.groups == 1 and set(call.padding) == {0} and set(call.dilation) == {1}
    return is_plain and len(kernel) == 3 and spatial(call.stride, len(kernel)) == tuple(kernel)


def _as_one_product(call: ConvCall) -> torch.Tensor:
    patches = call.source
    dimensions = call.weight.dim() - 2
    for dimension, size in enumerate(call.weight.shape[2:], start=2):
        patches = patches.unfold(dimension, size, size)
    # [samples, *places, channels, *kernel]
    rows = patches.movedim(1, 1 + dimensions).flatten(1 + dimensions)
    return torch.nn.functional.linear(rows, call.weight.flatten(1), call.bias).movedim(-1, 1)


def convolve_adapted(
    call: ConvCall, problem: ConvProblem, pieces: Sequence[Piece], memory_format: torch.memory_format
) -> torch.Tensor:
    """Zeros after the input's end change no output that is kept, because a convolution pads with zeros anyway."""
    full = call.as_2d()
    own_area = [slice(0, length) for length in problem.out_size]
    output = None
    start = 0
    for piece in pieces:
        samples = min(piece.batch, problem.batch - start)
        source = _padded(full.source, start, samples, piece)
        larger = convolve(full._replace(source=source, output_padding=_output_padding(problem, piece)))
        if output is None:
            shape = (problem.batch, problem.out_channels, *problem.out_size)
            output = torch.empty(shape, dtype=larger.dtype, device=larger.device, memory_format=memory_format)
        output[start : start + samples].copy_(larger[(slice(0, samples), slice(None), *own_area)])
        start += samples
    assert output is not None
    return _as_called(output, call)


def _padded(source: torch.Tensor, start: int, samples: int, piece: Piece) -> torch.Tensor:
    part = source[start : start + samples]
    shape = (piece.batch, source.shape[1], *piece.in_size)
    if part.shape == shape:
        return part
    # The layout is part of the problem, so the copy keeps the input's.
    layout = CHANNELS_LAST[len(piece.in_size)] if has_channels_last_strides(source) else torch.contiguous_format
    padded = torch.empty(shape, dtype=part.dtype, device=part.device, memory_format=layout).zero_()
    padded[tuple(slice(0, length) for length in part.shape)].copy_(part)
    return padded


def _output_padding(problem: ConvProblem, piece: Piece) -> tuple[int, ...]:
    """What makes a transposed convolution's output as large as the warmed one's."""
    none = spatial([0], len(piece.in_size))
    if problem.direction == "F":
        return none
    unpadded = problem._replace(in_size=piece.in_size).with_out_size(none).out_size
    return tuple(wanted - length for wanted, length in zip(piece.out_size, unpadded, strict=True))


def _as_called(output: torch.Tensor, call: ConvCall) -> torch.Tensor:
    return output.squeeze(2) if call.source.dim() == 3 else output
