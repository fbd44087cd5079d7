"""`replay_mineru.py SHAPES.csv` runs the convolutions of MinerU's networks on the GPU, for each recorded shape.

All other layers run on the meta device, because their arithmetic would take many minutes on a CPU.
"""

import csv
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from runner.workload import mineru


class ConvolveOnTheGpu(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.convolution.default:
            return func(*args, **(kwargs or {}))
        real = tree_map_only(torch.Tensor, lambda meta: torch.empty(meta.shape, dtype=meta.dtype, device="cuda"), args)
        return func(*real).to("meta")


# Building runs each network once on the CPU, which the stand-in cannot tell from its GPU.
torch.backends.cudnn.enabled = False
networks = {"detector": mineru.detector().to("meta"), "recognizer": mineru.recognizer().half().to("meta")}
torch.backends.cudnn.enabled = True
with Path(sys.argv[1]).open() as table, torch.no_grad(), ConvolveOnTheGpu():
    for row in csv.DictReader(table):
        if row["network"] == "detector":
            source = torch.empty(int(row["batch"]), 3, int(row["height"]), int(row["width"]), device="meta")
        else:
            source = torch.empty(int(row["lines"]), 3, 48, int(row["line_width"]), dtype=torch.float16, device="meta")
        networks[row["network"]](source)
