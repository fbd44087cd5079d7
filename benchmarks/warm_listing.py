"""Listing the convolution problems of `shape_grid=mineru_full`, against tracing each shape on the meta device.

python benchmarks/warm_listing.py
"""

import sys
import time

import torch
from mineru_networks import mineru_networks

from runner.stages.warm.miopen.listing import ConvRecorder, list_problems

SAMPLE = 40


@torch.no_grad()
def trace(network, plan, shape):
    with ConvRecorder() as recorder:
        network.module(*network.inputs.empty(plan.named(shape), torch.device("meta")))
    return tuple(problem.key() for problem in recorder.problems)


def main():
    listed_s = traced_s = 0.0
    for network, plan in mineru_networks("shape_grid=mineru_full", backend="rocm"):
        start = time.perf_counter()
        listing = list_problems(network, plan, list(plan))
        problems = set().union(*listing.problems.values())
        listed_s += time.perf_counter() - start

        network.module.to("meta")
        sample = plan.sample(SAMPLE, seed=0)
        trace(network, plan, plan.typical())
        start = time.perf_counter()
        traced = [trace(network, plan, shape) for shape in sample]
        traced_s += (time.perf_counter() - start) / SAMPLE * len(plan)
        if traced != [listing.problems[shape] for shape in sample]:
            sys.exit(f"{network.name}: the listing differs from the traces")
        print(f"{network.name}: {len(plan):,} shapes, {len(problems):,} problems")
    print(f"listed in {listed_s:.1f} s, traced in {traced_s:.0f} s: {traced_s / listed_s:.0f}x (target 50)")


if __name__ == "__main__":
    main()
