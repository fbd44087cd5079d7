"""From a built module to its first result, each in a fresh process: `runner.load` against `torch.compile`.

python -m runner job=warm_mineru warm.cache_dir=CACHE && python benchmarks/warm_first_call.py CACHE
"""

import os
import subprocess
import sys
import tempfile
import time

NETWORKS = {"detector": (1, 3, 544, 672), "recognizer": (1, 3, 48, 320)}


def measure(cache_dir, name, way):
    import torch
    from mineru_networks import mineru_networks

    import runner

    module = next(network.module for network, _ in mineru_networks() if network.name == name)
    tensor = torch.randn(NETWORKS[name])
    start = time.perf_counter()
    fast = runner.load(cache_dir, module, name) if way == "load" else torch.compile(module, dynamic=True)
    with torch.no_grad():
        fast(tensor)
    print(time.perf_counter() - start)


def in_fresh_process(cache_dir, name, way, inductor_dir):
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": inductor_dir}
    output = subprocess.check_output([sys.executable, __file__, cache_dir, name, way], env=environment, text=True)
    return float(output.split()[-1])


def main(cache_dir):
    for name in NETWORKS:
        with tempfile.TemporaryDirectory() as inductor_dir:
            load, cold, warm = (
                in_fresh_process(cache_dir, name, way, inductor_dir) for way in ("load", "cold", "warm")
            )
        print(
            f"{name}: runner.load {load:.2f} s; cold torch.compile {cold:.1f} s, {cold / load:.0f}x (target 100); "
            f"with a warm cache {warm:.1f} s, {warm / load:.0f}x (target 20)"
        )


if __name__ == "__main__":
    (main if len(sys.argv) == 2 else measure)(*sys.argv[1:])
