"""Choosing the cut-down models, and turning their times into a calibration file."""

import dataclasses
from pathlib import Path
from typing import Any

from runner.process import events
from runner.stages.auto_settings.calibration.runs_table import MeasuredRun, Runs
from runner.stages.auto_settings.calibration.tables import calibrate_on
from runner.stages.auto_settings.layouts import Candidate
from runner.stages.auto_settings.measuring.timing import CutDownRun, time_on_ranks
from runner.stages.auto_settings.result import AutoSettingsResult
from runner.stages.auto_settings.settings import FIGURES, AutoSettingsJob
from runner.workload.hardware import Device, open_device
from runner.workload.known_devices import recognise
from runner.workload.model.reading import architecture_of
from runner.workload.settings import DeviceSettings
from runner.workload.transformer_config import read_config

_DEPTHS = (1, 3)
# By whether the device is an accelerator: the built-in Llamas' hidden and vocabulary sizes, and a batch's tokens.
_SIZES = {False: ((256, 2048), (384, 4096)), True: ((1024, 32000), (2048, 32000))}
_TOKENS = {False: (256, 512, 1024), True: (1024, 4096, 16384)}
# For links that one machine, or one rank, cannot measure: PCIe 4.0 and a 100 Gb/s network.
_ASSUMED = {"node_link_gb_s": 32.0, "network_gb_s": 12.5}


def measure(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    ranks = job.auto_settings.devices
    # The last rank's device must be there too.
    open_device(dataclasses.replace(job.device, index=job.device.index + ranks - 1))
    device = open_device(job.device)
    events.record(device=device.facts())
    autocast = device.backend.is_accelerator or job.memory.mixed_precision == "bf16"
    trials = _trials(job, device.backend.is_accelerator)
    models = [architecture_of(of_model[0].config)[0] for of_model in trials]
    figures = time_on_ranks(job.device, ranks, trials, autocast)

    specifications, notes = _specifications(job, device, figures)
    measured = dataclasses.replace(job, device=specifications).changed("memory", runtime_gib=0)
    times, rows = iter(figures["step_s"]), []
    for model, of_model in zip(models, trials, strict=True):
        for trial in of_model:
            candidate = Candidate(trial.seq_len, 1, 1, 1, 1, 1, False, trial.mbs, 1, 0, False, 0, (model.layers,))
            rows.append(MeasuredRun(measured, model, candidate, None, {"step_s": next(times)}))
    stored = {"specifications": dataclasses.asdict(specifications), "mixed_precision": "bf16" if autocast else "no"}
    known = {}
    if ranks > 1:
        known["node_link_efficiency"] = figures["node_link_gb_s"] / (specifications.node_link_gb_s or 1)
    return calibrate_on(measured, _as_table(rows, notes), stored, run_dir, known)


def _trials(job: AutoSettingsJob, is_accelerator: bool) -> list[list[CutDownRun]]:
    configs = [read_config(job.model)] if job.model.is_transformer else [_llama(*one) for one in _SIZES[is_accelerator]]
    seq_len = job.auto_settings.seq_len
    sizes = sorted({1 if tokens < seq_len else tokens // seq_len for tokens in _TOKENS[is_accelerator]} | {1, 2})[-3:]
    return [[CutDownRun(_cut(config, depth), mbs, seq_len) for mbs in sizes] for config in configs for depth in _DEPTHS]


def _llama(hidden: int, vocab: int) -> dict[str, Any]:
    heads = {"num_attention_heads": 8 if hidden < 1024 else hidden // 128, "num_key_value_heads": 4}
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": hidden * 11 // 4,
        "vocab_size": vocab,
        **heads,
    }


def _cut(config: dict[str, Any], depth: int) -> dict[str, Any]:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    short = {name: value for name, value in text.items() if name not in ("n_layer", "layer_types")}
    return {"model_type": config["model_type"], **short, "num_hidden_layers": depth}


def _specifications(job: AutoSettingsJob, device: Device, figures: dict[str, Any]) -> tuple[DeviceSettings, list[str]]:
    """A device that is described already keeps its figures, since a job may name it and use this file."""
    links = f", and its ranks exchange {figures['node_link_gb_s']:,.3g} GB/s" if "node_link_gb_s" in figures else ""
    notes = [
        f"{device.name} reaches {figures['peak_tflops']:,.3g} TFLOP/s and {figures['memory_gb_s']:,.0f} GB/s{links}."
    ]
    if job.has_figures:
        return dataclasses.replace(job.device, env={}), notes
    if known := recognise(device.name, figures["memory_gib"]):
        return known, notes
    found = {name: float(f"{figures[name]:.4g}") for name in FIGURES if name in figures}
    given = {name: value for name in FIGURES if (value := getattr(job.device, name))}
    values: dict[str, Any] = {**_ASSUMED, **found, **given}
    if assumed := sorted(values.keys() - found.keys() - given.keys()):
        notes.append(f"Not measured, and assumed: {', '.join(f'device.{name}={values[name]:g}' for name in assumed)}.")
    return DeviceSettings(backend=device.backend.name, name=job.device.name or device.backend.name, **values), notes


def _as_table(rows: list[MeasuredRun], notes: list[str]) -> Runs:
    sizes = ("layers", "hidden", "ffn", "heads", "kv_heads", "vocab")
    cells = [
        [
            *(getattr(row.model, name) for name in sizes),
            row.candidate.seq_len,
            row.candidate.mbs,
            row.measured["step_s"],
        ]
        for row in rows
    ]
    return Runs([*sizes, "seq", "mbs", "step_s"], [(list(map(str, row)), None) for row in cells], rows, notes)
