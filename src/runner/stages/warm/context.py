"""What each mode of the stage works with."""

from dataclasses import dataclass
from pathlib import Path

from runner.stages.warm.result import WarmResult
from runner.stages.warm.settings import WarmJob
from runner.stages.warm.shapes.plan import Plan
from runner.stages.warm.shapes.shape_table import ShapeTable
from runner.tuning.budget import Budget
from runner.workload.hardware import Device
from runner.workload.networks import Network


@dataclass(frozen=True)
class Context:
    job: WarmJob
    run_dir: Path
    device: Device
    work: list[tuple[Network, Plan]]
    table: ShapeTable
    result: WarmResult
    budget: Budget
    # Failed checks other than failed shapes.
    failures: list[str]
