"""Stands in for an AMD GPU and MIOpen, as its source describes it: a new problem costs a search, kept on disk.

It writes its keys itself, so that it checks the product's and does not echo them.
"""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import torch

from runner.caches.miopen import MiopenTarget
from runner.workload import hardware

hardware.open_device = lambda *_: hardware.Device("rocm", "stand-in", torch.device("cpu"))

from runner.stages.warm import stores  # noqa: E402

stores.miopen_target = lambda _: MiopenTarget("gfx1100", 48, (3, 5, 0))
real_convolution = torch.nn.functional.conv2d


def convolution(source, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    output = real_convolution(source, weight, bias, stride, padding, dilation, groups)
    if type(source) is torch.Tensor and not source.is_meta and torch.backends.cudnn.enabled:
        (n, c, h, w), (_, k, oh, ow) = source.shape, output.shape
        pairs = [f"{a}x{b}" for a, b in (weight.shape[2:], padding, stride, dilation)]
        key = f"{c}-{h}-{w}-{pairs[0]}-{k}-{oh}-{ow}-{n}-{'-'.join(pairs[1:])}-0-NCHW-FP32-F"
        search(key + (f"_g{groups}" if groups > 1 else ""))
    return output


def search(key):
    results = Path(os.environ.get("MIOPEN_USER_DB_PATH") or Path.home() / ".config/miopen")
    kernels = Path(os.environ.get("MIOPEN_CUSTOM_CACHE_DIR") or Path.home() / ".cache/miopen/3.5.0.abc")
    find_db = results / "gfx1100_48.HIP.3_5_0_abc.ufdb.txt"
    if os.environ.get("MIOPEN_FIND_MODE") == "FAST" or (find_db.exists() and f"\n{key}=" in f"\n{find_db.read_text()}"):
        return
    time.sleep(0.2)
    if os.environ.get("STAND_IN_FORGETS"):
        return
    for folder in (results, kernels):
        folder.mkdir(parents=True, exist_ok=True)
    with find_db.open("a") as lines:
        lines.write(f"{key}=Solver:0.1,0,algorithm\n")
    with closing(sqlite3.connect(kernels / "gfx1100_48.ukdb")) as database, database:
        columns = "id INTEGER PRIMARY KEY, kernel_name, kernel_args, kernel_blob, kernel_hash, uncompressed_size"
        database.execute(f"CREATE TABLE IF NOT EXISTS kern_db ({columns}, UNIQUE (kernel_name, kernel_args))")
        database.execute("INSERT OR IGNORE INTO kern_db VALUES (NULL, 'conv.o', ?, x'00', 'hash', 1)", (key,))


torch.nn.functional.conv2d = convolution
