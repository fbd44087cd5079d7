"""The coefficients that `calibrate` fits, and what is assumed of them without measurements."""

import functools
import math
from typing import Any, NamedTuple, get_args

import yaml

from runner.formats.files import shipped
from runner.stages.auto_settings.settings import AutoSettingsJob, Engine

# Numbers, or in a fit columns of numbers that are tried at once.
Coefficients = dict[str, Any]


class Prior(NamedTuple):
    """What is assumed without measurements, and its uncertainty as a factor."""

    value: float
    spread: float
    most: float = math.inf


@functools.cache
def _shipped(group: str) -> dict[str, Prior]:
    text = (shipped("conf") / "memory" / "calibration" / "priors.yml").read_text()
    return {name: Prior(*numbers) for name, numbers in yaml.safe_load(text)[group].items()}


def priors(job: AutoSettingsJob) -> dict[str, dict[str, Prior]]:
    if job.is_serving:
        each = {f"{engine}_{name}": prior for engine in get_args(Engine) for name, prior in _shipped("engine").items()}
        return {"time": {**_shipped("serving"), **each}}
    # An eager layer's tensors are counted one by one. For transformers' layers the counts match real peaks on the CPU.
    counted = None
    if job.framework.is_eager:
        counted = 1.003 if job.framework.has_adapters else 1.03
    memory = {
        "activation_scale": Prior(1.0, counted or 1.3),
        "logit_bytes": Prior(job.memory.logit_bytes, counted or 1.3),
        "working_scale": Prior(1.0, counted or 2.0),
        # Of a table's allocated peaks: the share that are the first step's, before the optimizer had its moments.
        "first_step_share": Prior(0.6, 3.0, 1.0) if job.framework.logs_first_step else Prior(1e-6, 1.001),
    }
    return {"memory": {**memory, **_shipped("memory")}, "time": dict(_shipped("time"))}


def assumed(job: AutoSettingsJob) -> Coefficients:
    return {name: prior.value for group in priors(job).values() for name, prior in group.items()}
