"""Where nothing fits, or nothing is sure to: overrides that make a layout fit. Each one is checked by a new search."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from runner.stages.auto_settings.settings import AutoSettingsJob, Pin

Fits = Callable[[AutoSettingsJob], bool]
_DOUBLINGS = 10


def remedies(job: AutoSettingsJob, fits: Fits) -> Iterator[str]:
    settings = job.auto_settings

    def helps(**changes: object) -> bool:
        return fits(job.changed("auto_settings", **changes))

    pins = settings.pin.given()
    loose = [[name] for name in pins if helps(pin=dataclasses.replace(settings.pin, **{name: None}))]
    for names in loose or ([list(pins)] if pins and helps(pin=Pin()) else []):
        yield " ".join(f"auto_settings.pin.{name}=null" for name in names)
    yield from _of_fine_tuning(job, fits)
    more = (
        settings.devices << doublings for doublings in range(1, _DOUBLINGS) if settings.devices << doublings <= 2**20
    )
    if devices := next((count for count in more if helps(devices=count)), None):
        yield f"auto_settings.devices={devices}"
    shorter = (settings.seq_len >> halvings for halvings in range(1, _DOUBLINGS) if settings.seq_len >> halvings >= 128)
    if seq_len := next((length for length in shorter if helps(seq_len=length)), None):
        yield f"auto_settings.seq_len={seq_len}"


def _of_fine_tuning(job: AutoSettingsJob, fits: Fits) -> Iterator[str]:
    """Each change alone, or else together with a chunked loss."""
    if not job.framework.has_adapters:
        return

    def helps(overrides: dict[str, Any]) -> bool:
        changed = job
        for key, value in overrides.items():
            section, _, name = key.partition(".")
            changed = changed.changed(section, **{name: value})
        return fits(changed)

    chunked = {"memory.loss": "chunked"}
    is_chunking_enough = job.loss != "chunked" and helps(chunked)
    if is_chunking_enough:
        yield _words(chunked)
    changes: list[dict[str, Any]] = []
    if job.memory.optimizer == "adamw" and not job.is_frozen:
        if job.memory.optimizer_step_bytes:
            changes.append({"memory.optimizer_step_bytes": 0})
        if job.memory.framework == "fsdp" and 0 in job.memory.zero:
            changes.append({"memory.optimizer": "adamw_8bit"})
    if job.memory.master_weights and not job.is_frozen and job.auto_settings.precision == "bf16":
        changes.append({"memory.master_weights": False})
    methods = ["full", "lora", "qlora"]
    changes += [{"auto_settings.method": method} for method in methods[methods.index(job.auto_settings.method) + 1 :]]
    for change in changes:
        if helps(change):
            yield _words(change)
        elif job.loss != "chunked" and not is_chunking_enough and helps(change | chunked):
            yield _words(change | chunked)


def _words(overrides: dict[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in overrides.items())
