"""A `torch.compile` program's first result: cold, with torch's own saved artifacts, and after `warm.mode=compile`.

python benchmarks/compile_cache.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import RUNNER

PROGRAM = """
import pathlib, sys, time, torch
from runner.workload.mineru import detector
module, image, artifacts = detector(), torch.randn(1, 3, 544, 672), pathlib.Path(sys.argv[2])
start = time.perf_counter()
torch._dynamo.config.specialize_float = sys.argv[3] == "True"
if sys.argv[1] == "artifacts":
    torch.compiler.load_cache_artifacts(artifacts.read_bytes())
with torch.no_grad():
    torch.compile(module, dynamic=sys.argv[4] == "True" or None)(image)
print(time.perf_counter() - start)
if sys.argv[1] == "cold":
    artifacts.write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


def compare(dynamic, specialize_float):
    """All three ways run the same program."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "shapes.csv").write_text("height,width\n544,672\n640,480\n")
        words = ["job=warm_mineru", "warm.mode=compile", "shape_grid.file=shapes.csv", "warm.cache_dir=warmed"]
        words += [f"warm.compile.dynamic={dynamic or 'null'}", f"warm.compile.{specialize_float=}"]
        subprocess.run([*RUNNER, *words], cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        times = {}
        for way in ("cold", "artifacts", "warmed"):
            environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/{way}/inductor"}
            command = [sys.executable, "-c", PROGRAM, way, f"{scratch}/saved", str(specialize_float), str(dynamic)]
            times[way] = float(subprocess.check_output(command, env=environment).split()[-1])
    print(f"{dynamic=}, {specialize_float=}:", ", ".join(f"{way} {seconds:.1f} s" for way, seconds in times.items()))
    cold, artifacts = (times[way] / times["warmed"] for way in ("cold", "artifacts"))
    print(f"  {cold:.1f}x sooner than cold (target 4), {artifacts:.1f}x than with load_cache_artifacts (target 1)")


if __name__ == "__main__":
    compare(dynamic=None, specialize_float=False)
    compare(dynamic=True, specialize_float=True)
    compare(dynamic=True, specialize_float=False)
