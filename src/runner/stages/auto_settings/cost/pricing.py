"""Memory and time of many layouts of one model."""

import functools

import numpy as np

from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.eager_memory import eager_memory, host_bytes
from runner.stages.auto_settings.cost.footprint import Footprint
from runner.stages.auto_settings.cost.fused_memory import fused_memory
from runner.stages.auto_settings.cost.memory_model import GIB, StageMemory, recompute_counts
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
        stages = self._stages
        if (stages.recomputed == FEWEST).any():
            return recompute_counts(self._held, self._memory, self._job.limit_gib * GIB)
        return np.asarray(np.minimum(stages.recomputed, stages.layers / stages.vpp))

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

    @functools.cached_property
    def _host_gib(self) -> Array:
        """For one node."""
        on_node = np.minimum(self._stages.dp, self._job.auto_settings.devices_per_node)
        return self._stages.worst(host_bytes(self._held) * on_node) / GIB

    def layout(self, index: int, candidate: Candidate) -> Layout:
        recomputed = [round(count * candidate.vpp) for count in self._counts[self._stages.of(index)].tolist()]
        split, step_s = list(candidate.split), float(self.step_s[index])
        tokens_per_s = candidate.dp * candidate.mbs * candidate.microbatches * candidate.seq_len / step_s
        is_selective = candidate.selective or candidate.modules
        return Layout(
            **{name: getattr(candidate, name) for name in _COPIED},
            pp=len(split),
            recompute="selective" if is_selective else recompute_kind(split, recomputed),
            stage_layers=split,
            recompute_layers=recomputed,
            fits=bool(self.fits[index]),
            allocated_gib=float(self.allocated_gib[index]),
            reserved_gib=float(self.reserved_gib[index]),
            step_s=step_s,
            tokens_per_s=tokens_per_s,
            mfu_pct=mfu_pct(self._job, self._held.model, candidate, step_s),
            device_tokens_per_s=_device_tokens(candidate) / step_s,
            recomputed_modules=[name for name, bit in MODULES.items() if candidate.modules & bit],
            offload=OFFLOADS[candidate.offload],
            host_gib=float(self._host_gib[index]) if candidate.offload else 0.0,
        )

    def stages(self, index: int) -> list[dict[str, float]]:
        of_layout = self._stages.of(index)
        parts = {f"{name}_gib": values[of_layout] / GIB for name, values in self._memory.parts(self._counts).items()}
        parts.update(
            allocated_gib=np.sum(list(parts.values()), axis=0), reserved_gib=self.stage_reserved_gib[of_layout]
        )
        return [dict(zip(parts, map(float, values), strict=True)) for values in zip(*parts.values(), strict=True)]


def mfu_pct(job: AutoSettingsJob, model: Architecture, candidate: Candidate, step_s: float) -> float:
    flops = _device_tokens(candidate) * model.flops_per_token(candidate.seq_len, job.is_frozen)
    return 100 * flops / (step_s * job.peak_tflops * 1e12)


def _device_tokens(candidate: Candidate) -> float:
    """One device's share of a step's tokens."""
    replica_tokens = candidate.mbs * candidate.microbatches * candidate.seq_len
    return replica_tokens / (candidate.tp * candidate.cp * len(candidate.split))


def recompute_kind(stage_layers: list[int], recomputed: list[int]) -> str:
    return "none" if not any(recomputed) else "full" if recomputed == stage_layers else "partial"
