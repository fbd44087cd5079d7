"""Memory and time of many layouts of one model."""

import functools

import numpy as np

from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.eager_memory import eager_memory, host_bytes
from runner.stages.auto_settings.cost.memory_model import GIB, Footprint, StageMemory, fused_memory
from runner.stages.auto_settings.cost.time_model import step_time
from runner.stages.auto_settings.layouts import FEWEST, MODULES, OFFLOADS, Array, Candidate
from runner.stages.auto_settings.result import Layout
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Architecture

_COPIED = ("seq_len", "dp", "tp", "vpp", "cp", "ep", "expert_tp", "sp", "mbs", "microbatches", "zero")


class Prices:
    """Arrays with an entry for each layout, unless they are named for stages."""

    def __init__(self, held: Footprint, coefficients: Coefficients) -> None:
        self._job = held.job
        self._held = held
        self._stages = held.stages
        self._coefficients = coefficients

    @functools.cached_property
    def _memory(self) -> StageMemory:
        # Calibration files of version 1 scale a fused layer's count in every framework.
        is_eager = self._job.framework.is_eager and not self._coefficients.get("counts_fused_layers")
        return (eager_memory if is_eager else fused_memory)(self._held, self._coefficients)

    @functools.cached_property
    def _counts(self) -> Array:
        """For each stage's chunks: the count that was given, or the fewest that fit in a form that is on offer."""
        stages, memory = self._stages, self._job.memory
        counts = stages.recomputed
        if (counts == FEWEST).any():
            fewest = self._memory.fewest_that_fit(self._job.limit_gib * GIB)
            if "partial" not in memory.recompute:
                fewest = np.where(stages.worst(fewest)[stages.layout] > 0, self._memory.chunk_layers, 0)
            elif memory.recompute_count == "shared":
                fewest = np.ceil(stages.worst(fewest))[stages.layout]
            counts = np.where(counts == FEWEST, fewest, counts)
        return np.asarray(np.minimum(counts, stages.layers / stages.vpp))

    @functools.cached_property
    def stage_reserved_gib(self) -> Array:
        return self._memory.reserved(self._counts) / GIB

    @functools.cached_property
    def allocated_gib(self) -> Array:
        return self._stages.worst(self._memory.allocated(self._counts)) / GIB

    @functools.cached_property
    def reserved_gib(self) -> Array:
        return self._stages.worst(self.stage_reserved_gib)

    @property
    def stage0_reserved_gib(self) -> Array:
        return self.stage_reserved_gib[..., self._stages.first]

    @functools.cached_property
    def fits(self) -> Array:
        return self.reserved_gib <= self._job.limit_gib

    @property
    def recomputes_layers(self) -> Array:
        return self._stages.worst(self._counts) > 0

    @functools.cached_property
    def time(self) -> dict[str, Array]:
        return step_time(self._held, self._counts, self._coefficients)

    @functools.cached_property
    def step_s(self) -> Array:
        return np.asarray(sum(self.time.values()))

    def layouts(self) -> list[Layout]:
        host_gib = self._stages.worst(host_bytes(self._held)) / GIB
        layouts = []
        for index, one in enumerate(self._held.candidates):
            recomputed = [round(count * one.vpp) for count in self._counts[self._stages.of(index)].tolist()]
            layout = layout_of(self._job, one, recomputed, self.allocated_gib[index], self.reserved_gib[index])
            layout.host_gib = float(host_gib[index])
            self.add_speed(index, layout)
            layouts.append(layout)
        return layouts

    def add_speed(self, index: int, layout: Layout) -> None:
        candidate = self._held.candidates[index]
        layout.step_s = float(self.step_s[index])
        layout.tokens_per_s = layout.dp * layout.mbs * layout.microbatches * layout.seq_len / layout.step_s
        layout.mfu_pct = mfu_pct(self._job, self._held.model, candidate, layout.step_s)
        layout.device_tokens_per_s = _device_tokens(candidate) / layout.step_s

    def seconds(self, index: int) -> dict[str, float]:
        return {name: float(seconds[index]) for name, seconds in self.time.items()}

    def stages(self, index: int) -> list[dict[str, float]]:
        of_layout = self._stages.of(index)
        parts = {f"{name}_gib": values[of_layout] / GIB for name, values in self._memory.parts(self._counts).items()}
        parts["allocated_gib"] = np.sum(list(parts.values()), axis=0)
        parts["reserved_gib"] = self.stage_reserved_gib[of_layout]
        return [dict(zip(parts, map(float, values), strict=True)) for values in zip(*parts.values(), strict=True)]


def layout_of(job: AutoSettingsJob, one: Candidate, recomputed: list[int], allocated: float, reserved: float) -> Layout:
    """Without its speed. `recomputed` has each stage's layers, and the memory is in GiB."""
    recompute = "none" if not any(recomputed) else "full" if recomputed == list(one.split) else "partial"
    return Layout(
        **{name: getattr(one, name) for name in _COPIED},
        pp=len(one.split),
        recompute="selective" if one.selective or one.modules else recompute,
        stage_layers=list(one.split),
        recompute_layers=recomputed,
        fits=bool(reserved <= job.limit_gib),
        allocated_gib=float(allocated),
        reserved_gib=float(reserved),
        recomputed_modules=[name for name, bit in MODULES.items() if one.modules & bit],
        offload=OFFLOADS[one.offload],
    )


def mfu_pct(job: AutoSettingsJob, model: Architecture, candidate: Candidate, step_s: float) -> float:
    flops = _device_tokens(candidate) * model.flops_per_token(candidate.seq_len, job.is_frozen)
    return float(100 * flops / (step_s * job.peak_tflops * 1e12))


def _device_tokens(candidate: Candidate) -> float:
    """One device's share of a step's tokens."""
    replica_tokens = candidate.mbs * candidate.microbatches * candidate.seq_len
    return replica_tokens / (candidate.tp * candidate.cp * len(candidate.split))
