"""`convolve.py BATCHxHEIGHTxWIDTH...` runs one layer at those sizes, and prints what reached torch's kernels."""

import json
import sys

import torch

LAYER = torch.nn.Conv2d(3, 2, 3, padding=1).requires_grad_(False)


def sizes_below(function):
    """The input's sizes and the library switch of each `aten::_convolution` that the function causes."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    events = (event for event in profile.events() if event.name == "aten::_convolution")
    return [[*event.input_shapes[0], event.concrete_inputs[11]] for event in events]


def run(shapes):
    sources = [torch.randn(batch, 3, height, width) for batch, height, width in shapes]
    return sizes_below(lambda: [LAYER(source) for source in sources])


if __name__ == "__main__":
    print(json.dumps(run([tuple(map(int, word.split("x"))) for word in sys.argv[1:]])))
