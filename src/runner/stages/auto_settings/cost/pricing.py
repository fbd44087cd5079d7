"""Memory and time of many layouts of one model."""

import functools
from collections.abc import Sequence

import numpy as np

from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.footprint import Footprint
from runner.stages.auto_settings.cost.memory_model import GIB, recompute_counts, stage_memory
from runner.stages.auto_settings.cost.time_model import step_time
from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.result import Layout
from runner.stages.auto_settings.search.layouts import Array, Candidate, Stages
from runner.stages.auto_settings.settings import AutoSettingsJob


def footprint(job: AutoSettingsJob, model: Architecture, candidates: Sequence[Candidate]) -> Footprint:
    return Footprint(model, Stages(model, candidates), job.memory)


class Prices:
    """Arrays with an entry for each layout, unless they are named for stages."""

    def __init__(self, job: AutoSettingsJob, held: Footprint, coefficients: Coefficients) -> None:
        self._job, self._held, self._coefficients = job, held, coefficients
        self._memory = stage_memory(held, coefficients)
        self._counts = recompute_counts(held, self._memory, job.limit_gib * GIB)
        self.stage_reserved_gib = self._memory.reserved(self._counts) / GIB
        self.allocated_gib = held.stages.worst(self._memory.allocated(self._counts)) / GIB
        self.reserved_gib = held.stages.worst(self.stage_reserved_gib)
        self.stage0_reserved_gib = self.stage_reserved_gib[held.stages.first]
        self.fits = self.reserved_gib <= job.limit_gib

    @functools.cached_property
    def time(self) -> dict[str, Array]:
        per_node = self._job.auto_settings.devices_per_node
        return step_time(self._held, self._counts, self._job.device, per_node, self._coefficients)

    @functools.cached_property
    def step_s(self) -> Array:
        return np.asarray(sum(self.time.values()))

    def layout(self, index: int, candidate: Candidate) -> Layout:
        recomputed = [int(count) * candidate.vpp for count in self._counts[self._held.stages.of(index)].tolist()]
        split, step_s = list(candidate.split), float(self.step_s[index])
        tokens_per_s = candidate.dp * candidate.mbs * candidate.microbatches * candidate.seq_len / step_s
        peak = (self._job.device.peak_tflops or 0) * 1e12 * candidate.dp * candidate.tp * candidate.cp * len(split)
        return Layout(
            **{
                name: getattr(candidate, name)
                for name in ("seq_len", "dp", "tp", "vpp", "cp", "ep", "sp", "mbs", "microbatches", "zero")
            },
            pp=len(split),
            recompute="selective" if candidate.selective else recompute_kind(split, recomputed),
            stage_layers=split,
            recompute_layers=recomputed,
            fits=bool(self.fits[index]),
            allocated_gib=float(self.allocated_gib[index]),
            reserved_gib=float(self.reserved_gib[index]),
            step_s=step_s,
            tokens_per_s=tokens_per_s,
            mfu_pct=100 * tokens_per_s * self._held.model.flops_per_token(candidate.seq_len) / peak,
        )

    def stages(self, index: int) -> list[dict[str, float]]:
        own = self._held.stages.of(index)
        parts = {f"{name}_gib": values[own] / GIB for name, values in self._memory.parts(self._counts).items()}
        parts.update(allocated_gib=np.sum(list(parts.values()), axis=0), reserved_gib=self.stage_reserved_gib[own])
        return [dict(zip(parts, map(float, values), strict=True)) for values in zip(*parts.values(), strict=True)]


def recompute_kind(stage_layers: list[int], recomputed: list[int]) -> str:
    return "none" if not any(recomputed) else "full" if recomputed == stage_layers else "partial"
