"""Each stage's peak memory, and the fewest layers to recompute so that it fits."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.footprint import BYTES, Footprint
from runner.stages.auto_settings.search.layouts import FEWEST, Array

GIB = 2**30
# How far the host can run ahead of the device: a queue of about a thousand launches, at some thirty a layer.
_MAX_QUEUED_LAYERS = 32


@dataclass(frozen=True)
class StageMemory:
    """Bytes for each stage. Counts of recomputed layers are for one chunk, as the frameworks take them."""

    weights: Array
    gradients: Array
    optimizer: Array
    buffers: Array
    # What the optimizer's step, the loss and one layer's backward pass each take for a moment.
    optimizer_step: Array
    logits: Array
    working: Array
    # What a layer keeps of one micro-batch: a dense one, one with experts, and one that is recomputed.
    dense_saved: Array
    expert_saved: Array
    input_saved: Array
    layers: Array
    dense_layers: Array
    chunks: Array
    chunks_in_flight: Array
    # The allocator's overhead: a share of the transient memory, a share of the persistent memory, and a constant.
    transient_slack: float
    persistent_slack: float
    fixed_slack: Array

    @functools.cached_property
    def chunk_layers(self) -> Array:
        return np.asarray(self.layers / self.chunks)

    @functools.cached_property
    def persistent(self) -> Array:
        return np.asarray(self.weights + self.gradients + self.optimizer + self.buffers)

    def activations(self, count: Array) -> Array:
        """The first layers are the recomputed ones, and dense layers come first."""
        recomputed = count * self.chunks
        dense_kept = np.maximum(self.dense_layers - recomputed, 0)
        experts_kept = self.layers - recomputed - dense_kept
        one_pass = dense_kept * self.dense_saved + experts_kept * self.expert_saved + recomputed * self.input_saved
        return np.asarray(one_pass * self.chunks_in_flight / self.chunks)

    def backward_extra(self, count: Array) -> Array:
        """A layer is recomputed in the memory that a kept layer has just freed, if any layer is kept."""
        largest = np.where(self.dense_layers < self.layers, self.expert_saved, self.dense_saved)
        return np.asarray(self.working + ((count > 0) & (count == self.chunk_layers)) * (largest - self.input_saved))

    def transient(self, count: Array) -> Array:
        """The highest peak of the loss, the backward pass and the optimizer. The forward pass stays below them."""
        with_activations = self.activations(count) + np.maximum(self.logits, self.backward_extra(count))
        return np.asarray(np.maximum(with_activations, self.optimizer_step))

    def allocated(self, count: Array) -> Array:
        return np.asarray(self.persistent + self.transient(count))

    def reserved(self, count: Array) -> Array:
        transient = self.transient(count) * (1 + self.transient_slack)
        return np.asarray(self.persistent * (1 + self.persistent_slack) + transient + self.fixed_slack)

    def fewest_that_fit(self, limit: float) -> Array:
        """By bisection, since the peak never grows with the count. All layers where nothing fits."""
        fewest = np.zeros_like(self.layers)
        # Most stages of most layouts fit as they are, and drop out here.
        short = np.flatnonzero(self.reserved(fewest) > limit)
        own = self._only(short)
        low, high = fewest[short], own.chunk_layers
        while (low < high).any():
            middle = np.floor((low + high) / 2)
            fits = own.reserved(middle) <= limit
            low, high = np.where(fits, low, np.minimum(middle + 1, high)), np.where(fits, middle, high)
        fewest[short] = high
        return fewest

    def _only(self, stages: Array) -> "StageMemory":
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return StageMemory(**{name: value[stages] if np.ndim(value) else value for name, value in values.items()})

    def parts(self, count: Array) -> dict[str, Array]:
        """What each stage holds at its peak."""
        activations, extra = self.activations(count), self.backward_extra(count)
        in_optimizer = self.optimizer_step > activations + np.maximum(self.logits, extra)
        in_loss = ~in_optimizer & (self.logits >= extra)
        return {
            "weights": self.weights,
            "gradients": self.gradients,
            "optimizer": self.optimizer + in_optimizer * self.optimizer_step,
            "activations": ~in_optimizer * (activations + ~in_loss * extra),
            "logits": in_loss * self.logits,
            "buffers": self.buffers,
        }


def stage_memory(held: Footprint, coefficients: Coefficients) -> StageMemory:
    stages, memory, c = held.stages, held.memory, coefficients
    everything = held.shared + held.experts
    dense, routed = c["activation_scale"] * held.saved(False), c["expert_activation_scale"] * held.saved(True)
    mlp = held.mlp_bytes(bool(held.model.experts))
    # ZeRO-3 gathers the running layer and the next. From stage 2 on, a layer's gradient is whole until it is scattered.
    gathered = np.where(stages.zero == 3, np.minimum(2 * held.largest_layer + held.tables, everything), everything)
    unscattered = np.where(stages.zero >= 2, memory.gradient_bytes, 0) * np.maximum(held.largest_layer, held.embedding)
    # Fused gradient accumulation keeps a dummy gradient for each shape of weight.
    dummies = BYTES * (held.model.weights(False).split / stages.tp + stages.is_last * held.embedding)
    return StageMemory(
        weights=memory.weight_bytes * gathered,
        gradients=memory.gradient_bytes * np.where(stages.zero >= 2, held.sharded, everything),
        optimizer=memory.optimizer_bytes * held.updated,
        buffers=unscattered + c["weight_buffer_scale"] * dummies,
        optimizer_step=memory.optimizer_step_bytes * held.updated,
        logits=c["logit_bytes"] * held.logits + np.where(stages.is_last, 2 * held.layer_input, 0),
        working=np.where(stages.layers > 0, c["working_scale"] * (mlp + held.scores), 0),
        dense_saved=np.maximum(dense, held.layer_input),
        expert_saved=np.maximum(routed, held.layer_input),
        input_saved=held.layer_input,
        layers=stages.layers,
        dense_layers=stages.dense_layers,
        chunks=stages.vpp,
        chunks_in_flight=stages.chunks_in_flight,
        transient_slack=c["activation_slack"],
        persistent_slack=c["state_slack"],
        fixed_slack=c["fixed_slack_gib"] * GIB + c["collective_slack"] * _awaiting_collectives(held),
    )


def _awaiting_collectives(held: Footprint) -> Array:
    """A tensor that a collective used is freed only when the device has finished it, even with recomputing.

    The host is furthest ahead after the pipeline's warm-up, whose forward passes wait for no other stage.
    """
    stages = held.stages
    queued = np.minimum(stages.layers / stages.vpp * np.maximum(stages.chunks_in_flight - 1, 1), _MAX_QUEUED_LAYERS)
    return np.asarray((1 - 1 / stages.tp) * queued * held.saved(bool(held.model.experts)))


def recompute_counts(held: Footprint, memory: StageMemory, limit: float) -> Array:
    """For each stage's chunks: the count that was given, or the fewest that fit in a form that the framework takes."""
    stages, offered = held.stages, held.memory.recompute
    counts = stages.recomputed
    if (counts == FEWEST).any():
        fewest = memory.fewest_that_fit(limit)
        if held.memory.recompute_count == "shared" or "partial" not in offered:
            fewest = stages.worst(fewest)[stages.layout]
        if "partial" not in offered:
            fewest = np.where(fewest > 0, memory.chunk_layers, 0)
        counts = np.where(counts == FEWEST, fewest, counts)
    return np.asarray(np.minimum(counts, memory.chunk_layers))
