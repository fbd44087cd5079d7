"""Steady calls through `runner.load` against eager and the engines by hand, on a seeded sample of both networks' grids.

python -m runner job=warm_mineru warm.cache_dir=CACHE && python benchmarks/warm_steady.py CACHE
"""

import statistics
import sys
import tempfile
import time

import direct_engines
import torch
from mineru_networks import mineru_networks

import runner

SHAPES = 12
ROUNDS = 5
# Long enough for the threads of the previous way to stop spinning.
PAUSE_S = 0.02


def seconds(module, tensor):
    time.sleep(PAUSE_S)
    start = time.perf_counter()
    module(tensor)
    return time.perf_counter() - start


@torch.inference_mode()
def speedups(eager, ways, tensor):
    # All take turns, so that a change in the machine's load hits all. The first round warms up.
    rounds = [[seconds(way, tensor) for way in (eager, *ways.values())] for _ in range(ROUNDS + 1)][1:]
    eager_s, *others_s = map(statistics.median, zip(*rounds, strict=True))
    return {name: eager_s / own_s for name, own_s in zip(ways, others_s, strict=True)}


def by_hand(network, plan, folder):
    (example,) = network.inputs.random(plan.named(plan.typical()), network.device, 0)
    varies = [isinstance(size, str) and len(plan.axes[size]) > 1 for size in network.inputs.tensors[0].shape]
    dynamic = {position: torch.export.Dim.AUTO for position, is_free in enumerate(varies) if is_free}
    path = f"{folder}/{network.name}.onnx"
    direct_engines.export(network.module, {"pixel_values": example}, {"pixel_values": dynamic}, path)
    runs = {engine: direct_engines.load(engine, path) for engine in direct_engines.ENGINES}
    return {engine: lambda tensor, run=run: run([tensor]) for engine, run in runs.items()}


def main(cache_dir):
    ours, best_by_hand = [], []
    for network, plan in mineru_networks():
        fast = runner.load(cache_dir, network.module, network.name)
        with tempfile.TemporaryDirectory() as folder:
            ways = {"load": fast, **by_hand(network, plan, folder)}
        inputs = (network.inputs.random(plan.named(shape), network.device, 0)[0] for shape in plan.sample(SHAPES, 0))
        measured = [speedups(network.module, ways, tensor) for tensor in inputs]
        if fast.eager_calls:
            sys.exit(f"{network.name} did not run on its package")
        ratios = {name: [shape[name] for shape in measured] for name in ways}
        of_load = ratios.pop("load")
        peers = ", ".join(f"{name} by hand {statistics.geometric_mean(peer):.2f}x" for name, peer in ratios.items())
        spread = f"{min(of_load):.2f} to {max(of_load):.2f}"
        print(f"{network.name}: {statistics.geometric_mean(of_load):.2f}x ({spread}); {peers}")
        ours += of_load
        best_by_hand += max(ratios.values(), key=statistics.geometric_mean)
    speedup, peer_speedup = statistics.geometric_mean(ours), statistics.geometric_mean(best_by_hand)
    print(f"both: {speedup:.2f}x eager (target 2.2)")
    print(
        f"the better engine by hand: {peer_speedup:.2f}x, of which that is {speedup / peer_speedup:.2f} (target 0.95)"
    )


if __name__ == "__main__":
    main(sys.argv[1])
