"""How a layout becomes the files that set up one framework."""

from dataclasses import dataclass, field
from pathlib import Path

from runner.stages.auto_settings.result import Layout
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Architecture, Details


@dataclass(frozen=True)
class Training:
    job: AutoSettingsJob
    model: Architecture
    details: Details
    layout: Layout
    # Where the files will lie, for one that must name another.
    folder: Path

    @property
    def half_type(self) -> str:
        return "float16" if self.job.auto_settings.precision == "fp16" else "bfloat16"


@dataclass(frozen=True)
class Written:
    # Text by file name. The first file is the result's `framework_settings`.
    files: dict[str, str]
    # Each part that those settings cannot express, and whether the model has it. The Trainer loads the model itself.
    left_out: dict[str, bool] = field(default_factory=dict)
    # What the summary must say about those settings.
    caveat: str | None = None
