"""The coefficients that `calibrate` fits, and where a job gets them from."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import Refused
from runner.formats.files import absolute, read_versioned_json, shipped
from runner.stages.auto_settings.memory_settings import MemorySettings
from runner.stages.auto_settings.settings import AutoSettingsJob

FORMAT = 1
Coefficients = dict[str, float]


class Prior(NamedTuple):
    """What is assumed without measurements, and its uncertainty as a factor."""

    value: float
    spread: float
    most: float = math.inf


def priors(memory: MemorySettings) -> dict[str, dict[str, Prior]]:
    return {
        "memory": {
            "activation_scale": Prior(1.0, 1.3),
            "expert_activation_scale": Prior(1.0, 1.3),
            "logit_bytes": Prior(memory.logit_bytes, 1.3),
            "working_scale": Prior(1.0, 2.0),
            "weight_buffer_scale": Prior(1.0, 2.0),
            "activation_slack": Prior(0.1, 2.0),
            "collective_slack": Prior(0.03, 3.0),
            "state_slack": Prior(0.02, 2.0),
            "fixed_slack_gib": Prior(0.5, 2.0),
        },
        "time": {
            # For what slows everything alike, such as a power limit.
            "step_scale": Prior(1.0, 1.5),
            "matmul_efficiency": Prior(0.75, 1.2, 1.0),
            "attention_efficiency": Prior(0.5, 1.3, 1.0),
            "activation_passes": Prior(4.0, 1.5),
            "layer_launch_s": Prior(2e-3, 2.0),
            "tp_launch_s": Prior(1e-3, 2.0),
            "contended_latency_s": Prior(2e-6, 10.0),
            "expert_launch_scale": Prior(2.0, 2.0),
            "node_link_efficiency": Prior(0.7, 1.3, 1.0),
            "network_efficiency": Prior(0.7, 1.5, 1.0),
            "collective_latency_s": Prior(1e-5, 3.0),
            "hand_over_s": Prior(2e-4, 3.0),
            "gradient_sync_scale": Prior(1.0, 1.5),
            "optimizer_scale": Prior(1.5, 1.5),
            "ring_overhead": Prior(0.2, 1.5),
        },
    }


def assumed(memory: MemorySettings) -> Coefficients:
    return {name: prior.value for group in priors(memory).values() for name, prior in group.items()}


@dataclass(frozen=True)
class Calibration:
    coefficients: Coefficients
    calibrated: bool
    notes: list[str]


def calibration_for(job: AutoSettingsJob) -> Calibration:
    """How a framework spends memory carries over to other devices. How fast it runs does not."""
    framework, device = job.memory.framework, job.hardware
    stored = [_read(path, job.memory) for path in sorted((shipped("conf") / "memory" / "calibration").glob("*.json"))]
    stored = sorted(
        (calibration for calibration in stored if calibration["framework"] == framework),
        key=lambda calibration: calibration["device"] == device,
    )
    if job.memory.calibration:
        stored.append(own := _read(absolute(job.memory.calibration), job.memory))
        if (own["framework"], own["device"]) != (framework, device):
            raise Refused(
                f"memory.calibration is for {own['framework']} on {own['device']}, not {framework} on {device}"
            )
    coefficients, sources = assumed(job.memory), {}
    for calibration in stored:
        for group, values in calibration["coefficients"].items():
            if group == "memory" or calibration["device"] == device:
                coefficients.update(values)
                sources[group] = f"{calibration['runs']:,} runs on {calibration['device']}"
    calibrated = any(calibration["device"] == device for calibration in stored)
    basis = "; ".join(f"{group} rests on {sources.get(group, 'assumptions alone')}" for group in ("memory", "time"))
    verdict = "Calibrated" if calibrated else "Uncalibrated, with no measured runs"
    return Calibration(coefficients, calibrated, [f"{verdict} for {framework} on {device}: {basis}."])


def _read(path: Path, memory: MemorySettings) -> dict[str, Any]:
    stored, known = read_versioned_json(path, FORMAT), priors(memory)
    try:
        sound = all(isinstance(stored[key], kind) for key, kind in (("framework", str), ("device", str), ("runs", int)))
        values = [(group, *entry) for group, own in stored["coefficients"].items() for entry in own.items()]
        sound = sound and all(0 < value < math.inf and name in known[group] for group, name, value in values)
    except (KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise Refused(f"{path} is not a calibration file as `calibrate` writes them")
    return stored
