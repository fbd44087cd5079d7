"""A warm job's settings, and what can be said of it without torch."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from runner.caches.folders import default_cache_dir
from runner.files import absolute
from runner.stages.job import Job
from runner.stages.warm.plan import Plan, make_plans
from runner.stages.warm.result import WarmResult
from runner.units import count, duration
from runner.workload.device_settings import DeviceSettings
from runner.workload.grid_settings import GridSettings
from runner.workload.model_settings import ModelSettings

# What a MinerU user on a Radeon 7900 XTX reports for each new detector shape.
_ROCM_SEARCH_S = 1.0


@dataclass(frozen=True)
class WarmSettings:
    mode: Literal["auto", "eager", "aot", "coverage"] = "auto"
    # MIOpen's own folders for an eager pass on ROCm if not given, else a folder under $XDG_CACHE_HOME/accel-runner.
    cache_dir: str | None = None
    # Use an empty cache inside the run's directory, for timing.
    fresh: bool = False
    # Build nothing, and fail if anything is missing.
    check: bool = False

    def __post_init__(self) -> None:
        if self.fresh and self.check:
            raise ValueError("check would find nothing in the empty cache of warm.fresh: set one of them")
        if self.cache_dir == "":
            raise ValueError("cache_dir is empty; give a folder, or null for the default")


@dataclass(frozen=True, kw_only=True)
class WarmJob(Job):
    result_type = WarmResult

    device: DeviceSettings = field(default_factory=DeviceSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    shape_grid: GridSettings = field(default_factory=GridSettings)
    warm: WarmSettings = field(default_factory=WarmSettings)

    def plans(self) -> list[Plan]:
        return make_plans(self.model, self.shape_grid)

    def describe(self) -> list[str]:
        plans = self.plans()
        lines = [f"warm.mode={self.warm.mode} on device {self.device.backend}"]
        for plan in plans:
            lines += [plan.describe(), *plan.left_out]
        if self.device.backend == "rocm" and self.warm.mode in ("auto", "eager") and not self.warm.check:
            shapes = sum(len(plan) for plan in plans)
            lines.append(
                f"{count(shapes, 'new shape')} take about {duration(shapes * _ROCM_SEARCH_S)} at a second each"
            )
        return lines

    def input_files(self) -> dict[str, Path]:
        return self.model.input_files()

    def why_unread(self, key: str) -> str | None:
        used = {axis for network in self.model.networks.values() for axis in network.axes}
        axis = re.fullmatch(r"shape_grid\.(?:axes\.(\w+)|(batch))(\..*)?", key)
        if axis and (axis[1] or axis[2]) not in used:
            return f"no network has an axis '{axis[1] or axis[2]}'"
        sides = (used & {"height", "width"}) - set(self.shape_grid.axes)
        if key in ("shape_grid.min_side", "shape_grid.max_side") and not sides:
            return "no network takes its height or width from it"
        if key == "warm.cache_dir" and self.warm.fresh:
            return "warm.fresh uses a cache inside the run's directory"
        if key == "device.arch" and self.warm.mode != "coverage":
            return "only warm.mode=coverage reads it"
        return None

    def environment(self) -> dict[str, str | None]:
        return self.device.env

    def may_write(self, path: Path) -> bool:
        return path.is_relative_to(absolute(self.warm.cache_dir) if self.warm.cache_dir else default_cache_dir())

    def chosen_cache_dir(self, run_dir: Path) -> Path | None:
        if self.warm.fresh:
            return run_dir / "fresh_cache"
        return absolute(self.warm.cache_dir) if self.warm.cache_dir else None
