"""The specifications of a device that the job does not describe: from `measure_device`, or by the local GPU's name."""

import dataclasses

from runner.process import events
from runner.stages.auto_settings.calibration.stored import own_calibration
from runner.stages.auto_settings.settings import FIGURES, AutoSettingsJob
from runner.workload.known_devices import recognise
from runner.workload.settings import DeviceSettings


def with_local_device(job: AutoSettingsJob) -> tuple[AutoSettingsJob, str | None]:
    """The job with specifications if any are found, and what messages should call the device."""
    users_file = own_calibration(job)
    measured = users_file.specifications if users_file else None
    if measured and (job.device.backend == "auto" or job.hardware == measured.name) and not job.has_figures:
        return with_figures(job, measured), None
    if job.has_figures or job.device.backend != "auto":
        return job, None
    # It imports torch, which takes seconds.
    from runner.stages.auto_settings.measuring import memory_gib
    from runner.workload.hardware import open_device

    local = open_device(job.device)
    if known := recognise(local.name, memory_gib(local, 1)):
        events.say(f"{local.name} is planned with the figures of device={known.name}")
        return with_figures(job, known), None
    return job.changed("device", backend=local.backend.name), f"the local device ({local.name})"


def with_figures(job: AutoSettingsJob, found: DeviceSettings) -> AutoSettingsJob:
    """A figure that the job gives itself stays."""
    given = {name: getattr(job.device, name) for name in (*FIGURES, "low_precision_tflops")}
    device = dataclasses.replace(found, **{name: value for name, value in given.items() if value})
    return dataclasses.replace(job, device=device)
