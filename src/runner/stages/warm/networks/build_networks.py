"""A job's networks, built: the same in the warming process and in each fresh one."""

from runner.stages.warm.miopen.replay import replay_network
from runner.stages.warm.networks.shapes import listed_problems, replayable
from runner.stages.warm.settings import WarmJob
from runner.workload.hardware import Device
from runner.workload.networks import Network, build_network


def network_for(job: WarmJob, name: str, device: Device) -> Network:
    if found := listed_problems(job.shape_grid):
        return replay_network(replayable(found), device.handle)
    return build_network(name, job.model.networks[name], device.backend.name, device.handle, job.seed)
