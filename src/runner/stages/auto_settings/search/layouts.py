"""Many layouts of one model as arrays, with an entry for each pipeline stage of each layout."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.search.splits import Split

Array = NDArray[Any]
# In place of a count of layers to recompute: the fewest that fit.
FEWEST = -1


class Candidate(NamedTuple):
    seq_len: int
    dp: int
    tp: int
    vpp: int
    cp: int
    ep: int
    sp: bool
    mbs: int
    microbatches: int
    zero: int
    selective: bool
    # Layers that each chunk recomputes, at most all of its own; or FEWEST.
    recomputed: int
    split: Split


class Stages:
    """A layout's settings are repeated for each of its stages, so that one formula prices them all."""

    def __init__(self, model: Architecture, candidates: Sequence[Candidate]) -> None:
        *settings, splits = zip(*candidates, strict=True)
        counts = np.array([len(split) for split in splits])
        # Each layout's first entry, and each entry's layout.
        self.first, self.layout = np.cumsum(counts) - counts, np.repeat(np.arange(len(counts)), counts)
        columns = [np.array(column, np.float64)[self.layout] for column in settings]
        self.seq_len, self.dp, self.tp, self.vpp, self.cp, self.ep, sp, self.mbs, self.microbatches = columns[:9]
        self.zero, selective, self.recomputed = columns[9:]
        self.sp, self.selective = sp > 0, selective > 0
        self.pp = counts[self.layout]
        self.index = np.arange(len(self.layout)) - self.first[self.layout]
        self.is_first, self.is_last = self.index == 0, self.index == self.pp - 1
        self.layers = np.fromiter(itertools.chain.from_iterable(splits), np.float64, len(self.layout))
        # The first stage's first chunk, the second's, and so on, hold the model's first layers.
        chunk = self.layers / self.vpp
        before = np.cumsum(chunk) - chunk
        rounds, rest = np.divmod(model.first_expert_layer, model.layers / self.vpp)
        self.dense_layers = np.minimum(
            rounds * chunk + (rest - (before - before[self.first][self.layout])).clip(0, chunk), self.layers
        )
        self.expert_layers = self.layers - self.dense_layers
        # Of one micro-batch on one device.
        self.tokens = self.mbs * self.seq_len / self.cp

    def worst(self, values: Array) -> Array:
        return np.maximum.reduceat(values, self.first)

    def total(self, values: Array) -> Array:
        return np.add.reduceat(values, self.first)

    def of(self, layout: int) -> slice:
        return slice(self.first[layout], self.first[layout] + self.pp[self.first[layout]])

    @property
    def chunks_in_flight(self) -> Array:
        """How many forward passes of a chunk wait for their backward pass, at most."""
        later = self.pp - self.index - 1
        warm_up = np.where(self.vpp > 1, 2 * later + (self.vpp - 1) * self.pp, later)
        return np.asarray(np.minimum(warm_up + 1, self.microbatches * self.vpp))
