"""Two of torch's settings for a GPU. They have not run on one."""

from typing import Any

from .change import Change, Proposal, Seen


def _propose_benchmark(seen: Seen) -> Proposal | None:
    if seen.device != "cuda" or not seen.has_convolutions:
        return None
    return Proposal(0.1 * seen.shares["compute"], True, "torch.backends.cudnn.benchmark = True")


def _install_benchmark(_: Any) -> None:
    import torch

    torch.backends.cudnn.benchmark = True


def _propose_tf32(seen: Seen) -> Proposal | None:
    if seen.device != "cuda" or seen.is_16_bit or not seen.has_fast_bfloat16:
        return None
    return Proposal(0.3 * seen.shares["compute"], "high", 'torch.set_float32_matmul_precision("high")')


def _install_tf32(precision: str) -> None:
    import torch

    torch.set_float32_matmul_precision(precision)


CUDNN_BENCHMARK = Change("cudnn_benchmark", _propose_benchmark, _install_benchmark)
TF32 = Change("tf32", _propose_tf32, _install_tf32, lowers_precision=True)
