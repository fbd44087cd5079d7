"""From a ranking to the result: the best layout with its ranges, days and cost, or the failure that nothing fits."""

import math
from collections.abc import Iterable
from pathlib import Path

from runner.errors import Failed, Refused
from runner.formats.files import csv_text, write_text
from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.result import LAYOUTS_FILE, AutoSettingsResult, Layout, bound_names
from runner.stages.auto_settings.search.candidates import why_no_layout
from runner.stages.auto_settings.search.ranking import Ranking
from runner.stages.auto_settings.settings import AutoSettingsJob

# No measured run offloads, and hosts differ widely.
_OFFLOAD_TIME_FACTOR = 2.0


def no_layout(job: AutoSettingsJob, model: Architecture | None) -> Refused:
    pins = "".join(f" {name}={value}" for name, value in job.auto_settings.pin.given().items())
    layout = f"layout with{pins}" if pins else "layout"
    return Refused(f"there is no {layout}: {why_no_layout(job, model)}")


def add_ranges_and_cost(job: AutoSettingsJob, layouts: Iterable[Layout], factors: dict[str, float]) -> None:
    settings = job.auto_settings
    names = {figure: bound_names(figure) for figure in factors}
    for layout in layouts:
        for figure, factor in factors.items():
            if (value := getattr(layout, figure)) is None:
                continue
            if figure == "step_s" and layout.offload != "none":
                factor = max(factor, _OFFLOAD_TIME_FACTOR)
            setattr(layout, names[figure][0], value / factor)
            setattr(layout, names[figure][1], value * factor)
        if settings.tokens and layout.tokens_per_s:
            hours = settings.tokens / layout.tokens_per_s / 3600
            layout.days = hours / 24
            if settings.price_per_device_hour is not None:
                layout.cost = hours * settings.devices * settings.price_per_device_hour


def conclude(
    job: AutoSettingsJob, ranking: Ranking, remedies: Iterable[str], result: AutoSettingsResult, run_dir: Path
) -> Layout:
    """Fill in the result and return the best layout. `remedies` is read only if nothing fits."""
    if job.cap_gib > (job.device.memory_gib or math.inf):
        result.notes.append(f"memory.cap_gib is more than the {job.device.memory_gib:g} GiB that the device has.")
    rows = [
        [" ".join(map(str, cell)) if isinstance(cell, list) else cell for cell in vars(layout).values()]
        for layout in ranking.layouts
    ]
    write_text(run_dir / LAYOUTS_FILE, csv_text([list(vars(ranking.layouts[0])), *rows]))
    result.layouts_priced, result.layouts_fitting = ranking.priced, ranking.fitting
    result.stages, result.time = ranking.stages, ranking.time
    first = ranking.layouts[0]
    if first.fits:
        result.best = first
        if first.step_high_s:
            result.layouts_tied = sum(one.fits and (one.step_s or 0) <= first.step_high_s for one in ranking.layouts)
        return first
    result.nearest_miss = first
    enough = math.ceil(first.reserved_gib / (1 - job.memory.margin) * 100 + 1e-6) / 100
    result.remedies = [*remedies, f"memory.cap_gib={enough:g}"]
    needs = f"the nearest miss needs {enough:.3g} GiB with the margin"
    raise Failed(f"nothing fits: {needs}, and the cap is {job.cap_gib:.3g} GiB", result)
