"""A job's networks, built: the same in the warming process and in each fresh one."""

from runner.caches.miopen_logs import read_problems
from runner.files import absolute
from runner.stages.warm.replay import replay_network
from runner.stages.warm.replay_plan import replayable
from runner.stages.warm.settings import WarmJob
from runner.workload.hardware import Device
from runner.workload.networks import Network, build_network


def network_for(job: WarmJob, name: str, device: Device) -> Network:
    if job.shape_grid.file and (found := read_problems(absolute(job.shape_grid.file))):
        return replay_network(replayable(found), device.handle)
    return build_network(name, job.model.networks[name], device.backend, device.handle, job.seed)
