"""What each mode of the stage works with."""

from dataclasses import dataclass
from pathlib import Path

from runner.building.target import Budget
from runner.stages.warm.networks.plan import Plan, ShapeTable
from runner.stages.warm.result import WarmResult
from runner.stages.warm.settings import WarmJob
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
