"""Calibration files, and what a job gets from them: coefficients, ranges, and its device's specifications.

The range around a prediction holds four of five runs. It comes from the errors on runs that a fit did not see.
"""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import Refused
from runner.formats import typed
from runner.formats.files import absolute, read_versioned_json, shipped
from runner.process import events
from runner.stages.auto_settings.cost.coefficients import Coefficients, assumed, priors
from runner.stages.auto_settings.result import bound_names
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.known_devices import recognise
from runner.workload.model.architecture import Architecture
from runner.workload.settings import DeviceSettings

# By figure, then by kind of run: a prediction is divided and multiplied by this factor.
Ranges = dict[str, dict[str, float]]
FIGURES = ("allocated_gib", "reserved_gib", "step_s")
SERVING_FIGURES = ("ttft_ms", "tpot_ms", "output_tok_s", "kv_tokens")
ALL_RUNS = "all"

# Without any measured run. The assumptions alone were about this far off on the published tables.
UNCALIBRATED = {"allocated_gib": 1.25, "reserved_gib": 1.3, "step_s": 1.5}
UNCALIBRATED.update(ttft_ms=2.0, tpot_ms=1.5, output_tok_s=1.5, kv_tokens=1.1)
# With runs on other devices only, or of the other memory figure only.
_WIDENING = {"allocated_gib": 1.05, "reserved_gib": 1.05, "step_s": 1.2}
_WIDENING.update(ttft_ms=1.2, tpot_ms=1.2, output_tok_s=1.2, kv_tokens=1.02)
# With no run of the model's kind, if it has many experts. A published step of Qwen3-30B-A3B took 3.2 times our price.
_UNMEASURED_EXPERTS = {"allocated_gib": 1.25, "reserved_gib": 1.3, "step_s": 3.5}
_OTHER_MEMORY = {"allocated_gib": "reserved_gib", "reserved_gib": "allocated_gib"}
FORMAT = 4
# Up to here, as in Mixtral, each expert is as wide as a dense MLP.
_FEW_EXPERTS = 16
# For each version: with these values, today's formulas are those that the files before it were fitted to.
_BEFORE_VERSION: dict[int, dict[str, Coefficients]] = {
    2: {
        "memory": {"counts_fused_layers": True, "first_step_share": 0.0},
        "time": {
            **dict.fromkeys(("assumes_switch", "host_ignores_exchange"), True),
            "cast_launch_share": 0.0,
            **dict.fromkeys(("expert_efficiency", "tp_exposed_share", "gradient_exposed_share"), 1.0),
            **dict.fromkeys(("expert_half_rows", "routing_passes", "unfused_passes", "sharded_exposed_share"), 0.0),
        },
    },
    3: {"memory": {"ignores_dtensor_copies": True}, "time": {"operand_passes": 0.0, "ignores_expert_groups": True}},
}


def kinds_of(device: str, model: Architecture) -> tuple[str, str, str]:
    """The kinds that a run belongs to, the narrowest first."""
    return f"{device}, {'experts' if model.experts else 'dense'}", device, ALL_RUNS


def factor(ranges: Ranges, figure: str, kinds: tuple[str, ...]) -> float:
    by_kind = ranges.get(figure)
    if not by_kind:
        other = _OTHER_MEMORY.get(figure, "")
        return factor(ranges, other, kinds) * _WIDENING[figure] if ranges.get(other) else UNCALIBRATED[figure]
    kind = next(kind for kind in kinds if kind in by_kind)
    return by_kind[kind] * (_WIDENING[figure] if kind == ALL_RUNS else 1)


@dataclass(frozen=True)
class DeviceFit:
    runs: int
    time: dict[str, float]
    # The highest of the runs, for each `kind_of`.
    top_mfu_pct: dict[str, float] = dataclasses.field(default_factory=dict)
    # Each `family_of` a run's model.
    families: list[int] = dataclasses.field(default_factory=list)


@dataclass(frozen=True)
class Fit:
    # Each group that the runs measure. `time` is what the devices have in common.
    coefficients: dict[str, Coefficients]
    devices: dict[str, DeviceFit]
    # Those with a memory figure, or else those with a status.
    memory_runs: int | None = None

    def of(self, job: AutoSettingsJob) -> Coefficients:
        of_device = self.devices[job.hardware].time if job.hardware in self.devices else {}
        return {**assumed(job), **self.coefficients.get("memory", {}), **self.coefficients.get("time", {}), **of_device}


@dataclass(frozen=True, kw_only=True)
class StoredCalibration(Fit):
    framework: str
    # The device with the most runs.
    device: str
    runs: int
    ranges: Ranges
    # From `measure_device`: the device's figures, and the `memory.mixed_precision` that they were taken in.
    specifications: DeviceSettings | None = None
    mixed_precision: str | None = None


@dataclass(frozen=True)
class Calibration:
    coefficients: Coefficients
    calibrated: bool
    notes: list[str]
    # By figure.
    range_factors: dict[str, float]
    # The highest of the measured runs of this kind.
    top_mfu_pct: float | None


def kind_of(job: AutoSettingsJob, model: Architecture) -> str:
    """Runs of one kind reach a similar MFU."""
    precision = job.serving.weights or "bf16" if job.is_serving else job.auto_settings.precision
    if not model.experts:
        return f"dense model in {precision}"
    return f"model with {'many' if model.experts > _FEW_EXPERTS else 'few'} experts in {precision}"


def family_of(model: Architecture) -> int:
    """The models of one family share a tokenizer. This is its size in thousands, since vocabularies are padded."""
    return round(model.vocab / 1000)


def as_stored(framework: str, fitted: Fit, found_ranges: Ranges, more: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "framework": framework,
        "device": next(iter(fitted.devices)),
        "runs": sum(device.runs for device in fitted.devices.values()),
        **more,
        **dataclasses.asdict(fitted),
        "ranges": found_ranges,
    }


def shipped_calibration(job: AutoSettingsJob) -> StoredCalibration | None:
    name = job.software if job.is_serving else job.framework.borrows_from or job.software
    path = shipped("conf") / "memory" / "calibration" / f"{name}.json"
    return _read(path, job) if path.exists() else None


def own_calibration(job: AutoSettingsJob) -> StoredCalibration | None:
    return _read(absolute(job.memory.calibration), job) if job.memory.calibration else None


def with_local_device(job: AutoSettingsJob) -> tuple[AutoSettingsJob, str | None]:
    """The job with specifications if any are found, and what messages should call the device."""
    users_file = own_calibration(job)
    measured = users_file.specifications if users_file else None
    if measured and (job.device.backend == "auto" or job.hardware == measured.name) and not job.has_figures:
        return job.with_figures(measured), None
    if job.has_figures or job.device.backend != "auto":
        return job, None
    # It imports torch, which takes seconds.
    from runner.workload.hardware import open_device

    local = open_device(job.device)
    if known := recognise(local.name, local.memory_gib()):
        events.say(f"{local.name} is planned with the figures of device={known.name}")
        return job.with_figures(known), None
    return job.changed("device", backend=local.backend.name), f"the local device ({local.name})"


def _is_for(stored: StoredCalibration, job: AutoSettingsJob) -> bool:
    """What `measure_device` found of a device holds for every framework."""
    return job.hardware in stored.devices and (stored.framework == job.software or bool(stored.specifications))


def check_own_calibration(jobs: list[AutoSettingsJob]) -> None:
    users_file, job = own_calibration(jobs[0]), jobs[0]
    if users_file and not any(_is_for(users_file, one) for one in jobs):
        fitted_to = f"{users_file.framework} on {', '.join(users_file.devices)}"
        raise Refused(f"memory.calibration is for {fitted_to}, not {job.software} on {job.hardware}")


def calibration_for(job: AutoSettingsJob, model: Architecture | None = None) -> Calibration:
    """How a framework spends memory carries over to other devices. Of its speed, only what several devices share."""
    framework, device = job.software, job.hardware
    coefficients, found_ranges = assumed(job), Ranges()
    sources = dict.fromkeys(priors(job), "assumptions alone")
    users_file, calibrated = own_calibration(job), False
    measured = DeviceFit(0, {})
    for stored in (shipped_calibration(job), users_file if users_file and _is_for(users_file, job) else None):
        # Of what `measure_device` found, serving takes only the specifications.
        if stored is None or job.is_serving != (stored.framework == "serving"):
            continue
        calibrated = _is_for(stored, job)
        whose = "" if calibrated or stored.framework == framework else f" of {stored.framework}"
        memory = stored.coefficients.get("memory", {})
        # Version 1 knew no adapters, so its memory coefficients say nothing of them.
        if memory and not (job.is_frozen and memory.get("counts_fused_layers")):
            coefficients.update(memory)
            sources["memory"] = f"{stored.memory_runs or stored.runs:,} runs{whose}"
            if device not in stored.devices:
                sources["memory"] += " on other devices"
            found_ranges.update({name: stored.ranges[name] for name in stored.ranges.keys() & _OTHER_MEMORY})
        if device in stored.devices and stored.devices[device].time:
            coefficients.update(stored.devices[device].time)
            # `measure_device` times cut-down models, which say nothing of what a real run reaches.
            measured = DeviceFit(0, {}) if stored.specifications else stored.devices[device]
            sources["time"] = f"{stored.devices[device].runs:,} runs{whose} on {device}"
            if stored.mixed_precision == "no":
                sources["time"] += ", in float32"
        elif len(stored.devices) > 1 and "time" in stored.coefficients:
            coefficients.update(stored.coefficients["time"])
            sources["time"] = f"{stored.runs:,} runs{whose} on other devices"
        else:
            continue
        for figure in UNCALIBRATED.keys() - _OTHER_MEMORY:
            found_ranges[figure] = stored.ranges.get(figure, {})
    if not job.auto_settings.reads_table:
        # A plan is for every step, and its settings keep accelerate from upcasting.
        coefficients.update(upcast_share=0.0, first_step_share=0.0)
    basis = "; ".join(f"{group} rests on {source}" for group, source in sources.items())
    kind = kind_of(job, model) if model else "model"
    # The two 16-bit types are equally fast.
    same_kinds = {kind.replace("fp16", "bf16"), kind.replace("bf16", "fp16")}
    # Files before version 3 do not say what was measured.
    if model and measured.top_mfu_pct and not same_kinds & measured.top_mfu_pct.keys():
        calibrated = False
    kinds = kinds_of(device, model) if model and calibrated else (ALL_RUNS,)
    figures = SERVING_FIGURES if job.is_serving else FIGURES
    factors = {figure: factor(found_ranges, figure, kinds) for figure in figures}
    least = {}
    if model and not calibrated and model.experts > _FEW_EXPERTS and not job.is_serving:
        least = _UNMEASURED_EXPERTS
        basis += f". Such a model's step can take {least['step_s']:g} times as long, so time a few steps first"
    elif model and calibrated and measured.families and family_of(model) not in measured.families:
        least = {figure: found_ranges.get(figure, {}).get(ALL_RUNS, 1) for figure in factors}
        basis += ". None was of this model's family, so the ranges are at least those of all runs"
    factors = {figure: max(value, least.get(figure, 1)) for figure, value in factors.items()}
    verdict = "Calibrated" if calibrated else f"Uncalibrated, with no measured runs of a {kind}"
    note = f"{verdict} for {framework} on {device}: {basis}."
    return Calibration(coefficients, calibrated, [note], factors, measured.top_mfu_pct.get(kind))


def bounds(value: Any, factor: Any) -> tuple[Any, Any]:
    """Unknown software can be far slower than its price, but the hardware does not let it be far faster."""
    return value / np.minimum(factor, 2), value * factor


def add_ranges(choice: object, factors: dict[str, float]) -> None:
    for figure, of_figure in factors.items():
        if (value := getattr(choice, figure)) is not None:
            for name, bound in zip(bound_names(figure), bounds(value, of_figure), strict=True):
                setattr(choice, name, float(bound))


def _read(path: Path, job: AutoSettingsJob) -> StoredCalibration:
    data = read_versioned_json(path, FORMAT)
    its_job = job.changed("auto_settings", workload="serving" if data.get("framework") == "serving" else "training")
    known = {(group, name) for group, of_group in priors(its_job).items() for name in of_group}
    try:
        if data["format"] == 1:
            data["devices"] = {data["device"]: {"runs": data["runs"], "time": data["coefficients"].get("time", {})}}
            data["ranges"] = {}
        names = {field.name for field in dataclasses.fields(StoredCalibration)}
        stored = typed.build(StoredCalibration, {name: data[name] for name in names & data.keys()})
        groups = [*stored.coefficients.items(), *(("time", fit.time) for fit in stored.devices.values())]
        sound = all(
            0 < value < math.inf and (group, name) in known
            for group, values in groups
            for name, value in values.items()
        )
        factors = [by_kind for by_kind in stored.ranges.values() if by_kind]
        sound = sound and all(ALL_RUNS in by_kind and min(by_kind.values()) >= 1 for by_kind in factors)
    except (KeyError, TypeError, AttributeError, Refused):
        sound = False
    if not sound:
        raise Refused(f"{path} is not a calibration file as `calibrate` writes them")
    for version, old_formulas in _BEFORE_VERSION.items():
        for group, values in groups:
            if values and data["format"] < version:
                values.update(old_formulas[group])
    return stored
