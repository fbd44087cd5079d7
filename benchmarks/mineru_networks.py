"""MinerU's networks and plans, as `job=warm_mineru` has them."""

import torch

from runner.config.catalog import Catalog
from runner.config.jobs import draft_job
from runner.config.overrides import parse_override
from runner.workload.networks import build_network


def mineru_networks(*overrides, backend="cpu"):
    """Pairs of a network on the CPU and its plan."""
    job = draft_job([parse_override(word) for word in ("job=warm_mineru", *overrides)], Catalog()).finish({}).job
    return [
        (build_network(plan.network, job.model.networks[plan.network], backend, torch.device("cpu"), seed=0), plan)
        for plan in job.plans()
    ]
