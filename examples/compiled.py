"""An ordinary program that uses torch.compile. It knows nothing of accel-runner."""

import time

import torch


@torch.compile
def normalise(scores):
    return (scores - scores.mean()).tanh().softmax(dim=-1)


started = time.perf_counter()
normalise(torch.randn(8, 128))
print(f"first result after {time.perf_counter() - started:.1f} s")
