"""MinerU's networks and plans, as `job=warm_mineru` has them."""

import torch
from jobs import compose

from runner.workload.networks import build_network


def mineru_networks(*overrides, backend="cpu"):
    """Pairs of a network on the CPU and its plan."""
    job = compose("job=warm_mineru", *overrides)
    return [
        (build_network(plan.network, job.model.networks[plan.network], backend, torch.device("cpu"), seed=0), plan)
        for plan in job.plans()
    ]
