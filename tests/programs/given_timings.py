"""A program whose clock shows the timings that TIMINGS gives, so that no choice of an engine depends on a race.

TIMINGS holds, for each engine, the milliseconds of a `small` and a `large` call, and perhaps those of any call once its
package is `stored`. An eager call takes 10. The arguments are the numbers of rows to call the module with.
"""

import functools
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

EAGER_MS = 10
LARGE_ROWS = 100
# The class and the method through which each vendor's library runs a model.
RUN_METHODS = {"onnxruntime": ("InferenceSession", "run"), "openvino": ("InferRequest", "infer")}


class Clock:
    """From one reading to the next, an eager call's time passes, unless an engine has run."""

    def __init__(self, timings):
        self.timings = timings
        self.unwatched = dict(RUN_METHODS)
        self.now_ms = 0
        self.next_step_ms = EAGER_MS

    def read(self):
        self.watch_imported_engines()
        self.now_ms += self.next_step_ms
        self.next_step_ms = EAGER_MS
        return self.now_ms / 1000

    def watch_imported_engines(self):
        """Importing them here would change how the job starts them."""
        for engine, (class_name, method) in list(self.unwatched.items()):
            if owner := getattr(sys.modules.get(engine), class_name, None):
                setattr(owner, method, self.watched(engine, getattr(owner, method)))
                del self.unwatched[engine]

    def watched(self, engine, run):
        @functools.wraps(run)
        def run_and_count(*args, **kwargs):
            inputs = args[-1]
            (rows,) = inputs.values() if isinstance(inputs, dict) else inputs
            self.next_step_ms = self.cost_ms(self.timings[engine], rows.shape[0])
            return run(*args, **kwargs)

        return run_and_count

    def cost_ms(self, costs, rows):
        if "stored" in costs and any(Path("cache").glob("packages/*/manifest.json")):
            return costs["stored"]
        return costs["large" if rows >= LARGE_ROWS else "small"]


class Scorer(nn.Module):
    """It has no parts, whose recorded calls would read the clock too."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))

    def forward(self, rows):
        return (rows @ self.weight).tanh()


time.perf_counter = Clock(json.loads(os.environ["TIMINGS"])).read
torch.manual_seed(0)
scorer = Scorer().eval()
with torch.no_grad():
    for count in map(int, sys.argv[1:]):
        for _ in range(10):
            scorer(torch.randn(count, 8))
