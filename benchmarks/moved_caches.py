"""The time to a program's first result after its cache and its source have moved, against a cold start.

python benchmarks/moved_caches.py [PROGRAM ...]

The peer is what users do by hand: the library's own cache, copied along. `make test-slow` installs the libraries.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import RUNNER, best_seconds

LIBRARIES = Path(sys.prefix, "frameworks")
TIMED = """
import time
start = time.perf_counter()
result = first_result()
print(result, time.perf_counter() - start)
"""
PROGRAMS = {
    "inductor": """
import torch, torch._dynamo
from torch import nn
torch.manual_seed(0)
model, rows = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0), torch.randn(8, 2, 64)

def first_result():
    with torch.no_grad():
        return f"{torch.compile(model)(rows).abs().sum():.2f}"
""",
    "cpp_extension": """
import pathlib, torch
from torch.utils.cpp_extension import load

def first_result():
    return load("scaled", [str(pathlib.Path(__file__).with_name("scaled.cpp"))]).scaled(torch.ones(3)).sum().item()
""",
    "numba": """
import numba, numpy

@numba.njit(cache=True)
def distances(points):
    total = 0.0
    for first in points:
        for second in points:
            total += numpy.sqrt(((first - second) ** 2).sum()) * 2
    return total

def first_result():
    return distances(numpy.arange(30.0).reshape(10, 3))
""",
    "triton": """
import hashlib, triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def softmax(rows, BLOCK: tl.constexpr):
    places = rows + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.exp(tl.load(places) * 2)
    tl.store(places, values / tl.sum(values, 0))

def first_result():
    source = triton.compiler.ASTSource(softmax, {"rows": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 1024})
    return len(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ttgir"].splitlines())
""",
}
EXTENSION = """
#include <torch/extension.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("scaled", [](torch::Tensor x) { return x * 2; }); }
"""
VARIABLES = {
    "inductor": "TORCHINDUCTOR_CACHE_DIR",
    "cpp_extension": "TORCH_EXTENSIONS_DIR",
    "numba": "NUMBA_CACHE_DIR",
    "triton": "TRITON_CACHE_DIR",
}


def run(name, command, **variables):
    """Each run has a new temp folder, as a new container does."""
    with tempfile.TemporaryDirectory() as temp:
        environment = {**os.environ, "TMPDIR": temp, "PATH": f"{os.environ['PATH']}:{LIBRARIES / 'bin'}", **variables}
        if name in ("numba", "triton"):
            environment["PYTHONPATH"] = str(LIBRARIES)
        return subprocess.check_output(command, env=environment, text=True, stdin=subprocess.DEVNULL).split()


def under_exec(name, cache):
    command = [*RUNNER, "exec", "--cache-dir", cache, "--report", "report.json", "--", sys.executable, "moved/main.py"]
    result, seconds = run(name, command)
    return result, float(seconds), json.loads(Path("report.json").read_text())["caches"][name]["misses"]


def measure(name):
    Path("app").mkdir()
    Path("app/main.py").write_text(PROGRAMS[name] + TIMED)
    Path("app/scaled.cpp").write_text(EXTENSION)
    expected, cold_s = run(name, [sys.executable, "app/main.py"], **{VARIABLES[name]: str(Path("own").absolute())})
    run(name, [*RUNNER, "job=warm_program", "warm.script=app/main.py", "warm.cache_dir=cache"])
    run(name, [*RUNNER, "job=bundle_cache", "embed.inputs=cache", "embed.output=bundle.tar.gz"])
    run(name, [*RUNNER, "job=restore_cache", "embed.inputs=bundle.tar.gz", "embed.output=restored"])
    for old, new in (("app", "moved"), ("own", "copied")):
        shutil.copytree(old, new, copy_function=shutil.copy)
        shutil.rmtree(old)
    shutil.rmtree("cache")
    _, by_hand_s = run(name, [sys.executable, "moved/main.py"], **{VARIABLES[name]: str(Path("copied").absolute())})
    runs = [under_exec(name, "restored") for _ in range(3)]
    if any(result != expected or misses for result, _, misses in runs):
        sys.exit(f"{name}: expected {expected} and no miss, and got {runs}")
    warm_s, cold_s = statistics.median(seconds for _, seconds, _ in runs), float(cold_s)
    print(f"{name}: cold {cold_s:.2f} s, under exec {warm_s:.3f} s ({cold_s / warm_s:.1f}x), no miss;", end=" ")
    print(f"copied by hand {cold_s / float(by_hand_s):.1f}x")
    plain_s = best_seconds([sys.executable, "-c", ""], 20)
    for options in ([], ["--report", "report.json"]):
        exec_s = best_seconds(
            [*RUNNER, "exec", "--cache-dir", "restored", *options, "--", sys.executable, "-c", ""], 20
        )
        print(f"  {' '.join(['exec', *options[:1]])} adds {1000 * (exec_s - plain_s):.0f} ms to a start")
    emptied = under_exec(name, "empty")[2]
    old, new = ("dropout=0.0", "0.0, 'gelu'") if name == "inductor" else ("* 2", "* 3")
    for source in Path("moved").glob("*.*"):
        source.write_text(source.read_text().replace(old, new))
    print(f"  misses with an empty cache: {emptied}; with an edited source: {under_exec(name, 'restored')[2]}")


if __name__ == "__main__":
    for program in sys.argv[1:] or PROGRAMS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            measure(program)
