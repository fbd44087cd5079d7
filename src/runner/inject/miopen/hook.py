"""Puts the router in place of `aten::convolution`.

That operator is the one place that sees every convolution: on all threads, after autocast, and below autograd. So
gradients are computed for the program's own sizes, and `torch.compile` and export trace the program's own graph.
"""

from typing import Any

import torch

from ..environment import ExecSettings
from ..intercept import after_import

_EVERY_DEVICE = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
# A library's kernels are removed when it is garbage collected.
_libraries: list[Any] = []


def install(settings: ExecSettings) -> None:
    if not settings.results_folder or not (torch.version.hip or settings.find_db):
        return

    from .router import ConvolutionRouter, program_flags

    # The router's fallback needs these. If this torch lacks them, it is better to fail now and change nothing.
    program_flags()
    router = ConvolutionRouter(settings)
    after_import("torch._dynamo", router.hide_from_dynamo)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    # ROCm's torch calls its devices CUDA.
    for dispatch_key in _EVERY_DEVICE if settings.find_db else ("CUDA",):
        library.impl("convolution", router.run, dispatch_key)
    # Or torch would refuse the program's own kernel for this operator.
    torch.library._impls.difference_update(library._op_impls)
