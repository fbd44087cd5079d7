"""What each mode of the stage works with, and building a job's networks."""

from dataclasses import dataclass
from pathlib import Path

from runner.building.target import Budget
from runner.stages.warm.miopen.replay import replay_network
from runner.stages.warm.networks.plan import Plan, ShapeTable
from runner.stages.warm.networks.shapes import listed_problems, replayable
from runner.stages.warm.result import WarmResult
from runner.stages.warm.settings import WarmJob
from runner.workload.hardware import Device
from runner.workload.networks import Network, build_network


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


def network_for(job: WarmJob, name: str, device: Device) -> Network:
    """The same in the warming process and in each fresh one."""
    if found := listed_problems(job.shape_grid):
        return replay_network(replayable(found), device.handle)
    return build_network(name, job.model.networks[name], device.backend.name, device.handle, job.seed)
