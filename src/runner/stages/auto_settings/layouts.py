"""How many layers each pipeline stage holds, and many layouts as arrays with an entry for each stage."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.workload.model.architecture import Architecture

Split = tuple[int, ...]
Array = NDArray[Any]
# In place of a count of layers to recompute: the fewest that fit.
FEWEST = -1
# Megatron's names of the modules that it can recompute, as the bits of `Candidate.modules`.
MODULES = {"layernorm": 1, "moe_act": 2, "mla_up_proj": 4, "mlp": 8, "moe": 16}
# By `Candidate.offload`.
OFFLOADS = ("none", "optimizer", "weights")


def default_split(model: Architecture, pp: int, vpp: int, rule: str) -> Split | None:
    """What the framework does when it is told only the number of stages, or else the nearest that it takes."""
    if rule == "cost":
        return by_cumulative_cost(model, pp)
    if model.layers % (pp * vpp) == 0:
        return (model.layers // pp,) * pp
    return balanced(model, pp, vpp) or with_short_chunks(model.layers, pp, vpp)


@functools.lru_cache(maxsize=4096)
def with_short_chunks(layers: int, pp: int, vpp: int) -> Split | None:
    """Some chunks get one layer fewer: first the one with the loss, then the one with the embedding, then inwards."""
    chunks = pp * vpp
    sizes = [math.ceil(layers / chunks)] * chunks
    for turn in range(sum(sizes) - layers):
        sizes[turn // 2 if turn % 2 else chunks - 1 - turn // 2] -= 1
    split = tuple(sum(sizes[stage::pp]) for stage in range(pp))
    return split if all(split) else None


def chunk_sizes(split: Sequence[int], vpp: int) -> list[int]:
    """The layers of each chunk in the model's order. A stage's short chunks lie towards its end of the model."""
    by_stage = []
    for stage, layers in enumerate(split):
        size, longer = divmod(layers, vpp)
        sizes = [size] * (vpp - longer) + [size + 1] * longer
        by_stage.append(sizes if stage < len(split) / 2 else sizes[::-1])
    return [size for round_of_chunks in zip(*by_stage, strict=True) for size in round_of_chunks]


@functools.lru_cache(maxsize=4096)
def balanced(model: Architecture, pp: int, vpp: int) -> Split | None:
    """Equal stages between a first and a last one, chosen to minimise the slowest stage, with the head included."""
    units, remainder = divmod(model.layers, vpp)
    if remainder or units < pp:
        return None
    if pp == 1:
        return (model.layers,)
    head = model.outputs * model.hidden / model.active_weights(bool(model.experts)) / vpp
    options = []
    for middle in range(max(units // pp - 1, 1), units // pp + 2):
        ends = units - middle * (pp - 2)
        options += [(ends - last, *[middle] * (pp - 2), last) for last in range(1, ends)]
    # On a tie, prefer the smaller first stage, because it holds the most micro-batches.
    best = min(options, key=lambda split: (max(*split[:-1], split[-1] + head), split[0]))
    return tuple(count * vpp for count in best)


@functools.lru_cache(maxsize=4096)
def by_cumulative_cost(model: Architecture, pp: int) -> Split:
    """nanotron's rule: a stage ends with the block that takes the running cost to its share. Late ones may be empty."""
    layer = model.hidden * (4 * model.hidden + 3 * model.ffn)
    total = model.layers * layer + model.vocab * model.hidden
    counts, stage = [0] * pp, 0
    for done in range(1, model.layers + 1):
        counts[stage] += 1
        if done * layer * pp >= total * (stage + 1):
            stage += 1
    return tuple(counts)


class Candidate(NamedTuple):
    seq_len: int
    split: Split
    mbs: int
    microbatches: int = 1
    dp: int = 1
    tp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    sp: bool = False
    zero: int = 0
    selective: bool = False
    # Layers that each chunk recomputes, at most all of its own; or FEWEST.
    recomputed: int = 0
    expert_tp: int = 1
    modules: int = 0
    offload: int = 0


def module_bits(names: Iterable[str]) -> int:
    return sum(MODULES[name] for name in set(names))


class Stages:
    """A layout's settings are repeated for each of its stages, so that one formula prices them all."""

    def __init__(self, model: Architecture, candidates: Sequence[Candidate]) -> None:
        columns = dict(zip(Candidate._fields, zip(*candidates, strict=True), strict=True))
        splits = columns["split"]
        counts = np.array([len(split) for split in splits])
        # Each layout's first entry, and each entry's layout.
        self.first = np.cumsum(counts) - counts
        self.layout = np.repeat(np.arange(len(counts)), counts)

        def per_stage(name: str) -> Array:
            return np.array(columns[name], np.float64)[self.layout]

        self.seq_len = per_stage("seq_len")
        self.dp = per_stage("dp")
        self.tp = per_stage("tp")
        self.vpp = per_stage("vpp")
        self.cp = per_stage("cp")
        self.ep = per_stage("ep")
        self.expert_tp = per_stage("expert_tp")
        self.mbs = per_stage("mbs")
        self.microbatches = per_stage("microbatches")
        self.zero = per_stage("zero")
        self.recomputed = per_stage("recomputed")
        self.offload = per_stage("offload")
        self.sp = per_stage("sp") > 0
        self.selective = per_stage("selective") > 0
        self.modules = per_stage("modules").astype(np.int8)
        self.pp = counts[self.layout]
        self.index = np.arange(len(self.layout)) - self.first[self.layout]
        self.is_first = self.index == 0
        self.is_last = self.index == self.pp - 1
        self.layers = np.fromiter(itertools.chain.from_iterable(splits), np.float64, len(self.layout))
        self.dense_layers = self._dense_layers(model)
        self.expert_layers = self.layers - self.dense_layers
        # Of one micro-batch on one device.
        self.tokens = self.mbs * self.seq_len / self.cp

    def _dense_layers(self, model: Architecture) -> Array:
        if not model.experts or model.interleaved:
            return self.layers * (model.layers_without_experts / model.layers)
        # The first stage's first chunk, the second's, and so on, hold the model's first layers.
        chunk = self.layers / self.vpp
        before = np.cumsum(chunk) - chunk
        rounds, rest = np.divmod(model.layers_without_experts, model.layers / self.vpp)
        in_last_round = (rest - (before - before[self.first][self.layout])).clip(0, chunk)
        return np.asarray(np.minimum(rounds * chunk + in_last_round, self.layers))

    def worst(self, values: Array) -> Array:
        """Stages are along the last axis. A fit adds a first axis, for the sets of coefficients that it tries."""
        return np.maximum.reduceat(values, self.first, axis=-1)

    def total(self, values: Array) -> Array:
        return np.add.reduceat(values, self.first, axis=-1)

    def of(self, layout: int) -> slice:
        return slice(self.first[layout], self.first[layout] + self.pp[self.first[layout]])

    @functools.cached_property
    def chunks_in_flight(self) -> Array:
        """How many forward passes of a chunk wait for their backward pass, at most."""
        later = self.pp - self.index - 1
        warm_up = np.where(self.vpp > 1, 2 * later + (self.vpp - 1) * self.pp, later)
        return np.asarray(np.minimum(warm_up + 1, self.microbatches * self.vpp))
