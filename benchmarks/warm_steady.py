"""Steady calls through `runner.load` against eager, on a seeded sample of both networks' grids.

python -m runner job=warm_mineru warm.cache_dir=CACHE && python benchmarks/warm_steady.py CACHE
"""

import statistics
import sys
import time

import torch
from mineru_networks import mineru_networks

import runner

SHAPES = 12
ROUNDS = 5


def seconds(module, tensor):
    start = time.perf_counter()
    module(tensor)
    return time.perf_counter() - start


@torch.inference_mode()
def speedup(eager, fast, tensor):
    # The two take turns, so that a change in the machine's load hits both. The first round warms up.
    rounds = [(seconds(eager, tensor), seconds(fast, tensor)) for _ in range(ROUNDS + 1)][1:]
    eager_s, fast_s = map(statistics.median, zip(*rounds, strict=True))
    return eager_s / fast_s


def main(cache_dir):
    everything = []
    for network, plan in mineru_networks():
        fast = runner.load(cache_dir, network.module, network.name)
        inputs = (network.inputs.random(plan.named(shape), network.device, 0)[0] for shape in plan.sample(SHAPES, 0))
        ratios = [speedup(network.module, fast, tensor) for tensor in inputs]
        if fast.eager_calls:
            sys.exit(f"{network.name} did not run on its package")
        print(f"{network.name}: {statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
        everything += ratios
    print(f"both: {statistics.geometric_mean(everything):.2f}x eager (target 1.5)")


if __name__ == "__main__":
    main(sys.argv[1])
