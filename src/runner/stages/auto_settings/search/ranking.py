"""Pricing and sorting every layout, and the result: the best with its ranges, days and cost, or that nothing fits."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from runner.errors import Failed
from runner.formats.files import csv_text, write_text
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.footprint import Footprint
from runner.stages.auto_settings.cost.pricing import Prices
from runner.stages.auto_settings.layouts import Candidate
from runner.stages.auto_settings.result import LAYOUTS_FILE, AutoSettingsResult, Layout, bound_names
from runner.stages.auto_settings.search.candidates import candidates, with_recomputed_modules
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Architecture

MAX_ROWS = 5000
# Pricing takes about 1 kB for each stage of a layout, and is fastest while its arrays stay in the processor's cache.
_STAGES_AT_ONCE = 12_000
# No measured run offloads, and hosts differ widely.
_OFFLOAD_TIME_FACTOR = 2.0


class Search:
    def __init__(self, job: AutoSettingsJob, model: Architecture, coefficients: Coefficients) -> None:
        self._job, self._model, self._coefficients = job, model, coefficients
        self.candidates: list[Candidate] = []
        self._step_s: list[float] = []
        self._reserved_gib: list[float] = []
        self.fitting = 0

    def run(self) -> "Search":
        short_of_memory = self.add(candidates(self._job, self._model))
        self.add(with_recomputed_modules(self._job, self._model, short_of_memory))
        if not self.fitting and self._job.framework.offloads:
            # Only ZeRO-3 can offload the weights too.
            found = self.candidates
            self.add([one._replace(offload=kind) for one in found for kind in ((1, 2) if one.zero == 3 else (1,))])
        return self

    def add(self, found: Sequence[Candidate]) -> list[Candidate]:
        """Returns those that fit only by recomputing layers."""
        short_of_memory: list[Candidate] = []
        ends = np.cumsum([len(one.split) for one in found])
        cuts = np.searchsorted(ends, np.arange(_STAGES_AT_ONCE, ends.max(initial=0), _STAGES_AT_ONCE)).tolist()
        for start, end in zip([0, *cuts], [*cuts, len(found)], strict=True):
            if part := found[start:end]:
                prices = self.prices(part)
                self._step_s += np.where(prices.fits, prices.step_s, math.inf).tolist()
                self._reserved_gib += prices.reserved_gib.tolist()
                self.fitting += int(prices.fits.sum())
                short_of_memory += itertools.compress(part, prices.fits & prices.recomputes_layers)
        self.candidates += found
        return short_of_memory

    def best(self, rows: int = MAX_ROWS) -> list[Candidate]:
        """The layouts that fit, sorted by speed, and then the others, sorted by memory."""
        order = np.lexsort((self._reserved_gib, self._step_s))[:rows]
        return [self.candidates[index] for index in order.tolist()]

    def prices(self, part: Sequence[Candidate]) -> Prices:
        return Prices(Footprint(self._job, self._model, part), self._coefficients)


def add_ranges_and_cost(job: AutoSettingsJob, layouts: Iterable[Layout], factors: dict[str, float]) -> None:
    settings = job.auto_settings
    for layout in layouts:
        for figure, factor in factors.items():
            if (value := getattr(layout, figure)) is None:
                continue
            if figure == "step_s" and layout.offload != "none":
                factor = max(factor, _OFFLOAD_TIME_FACTOR)
            low, high = bound_names(figure)
            setattr(layout, low, value / factor)
            setattr(layout, high, value * factor)
        if settings.tokens and layout.tokens_per_s:
            hours = settings.tokens / layout.tokens_per_s / 3600
            layout.days = hours / 24
            if settings.price_per_device_hour is not None:
                layout.cost = hours * settings.devices * settings.price_per_device_hour


def conclude(
    job: AutoSettingsJob, layouts: list[Layout], remedies: Iterable[str], result: AutoSettingsResult, run_dir: Path
) -> Layout:
    """Fill in the result and return the best layout. `remedies` is read only if nothing fits."""
    if job.cap_gib > (job.device.memory_gib or math.inf):
        result.notes.append(f"memory.cap_gib is more than the {job.device.memory_gib:g} GiB that the device has.")
    rows = [
        [" ".join(map(str, cell)) if isinstance(cell, list) else cell for cell in vars(layout).values()]
        for layout in layouts
    ]
    write_text(run_dir / LAYOUTS_FILE, csv_text([list(vars(layouts[0])), *rows]))
    first = layouts[0]
    if first.fits:
        result.best = first
        if first.step_high_s:
            result.layouts_tied = sum(one.fits and (one.step_s or 0) <= first.step_high_s for one in layouts)
        return first
    result.nearest_miss = first
    enough = math.ceil(first.reserved_gib / (1 - job.memory.margin) * 100 + 1e-6) / 100
    result.remedies = [*remedies, f"memory.cap_gib={enough:g}"]
    needs = f"the nearest miss needs {enough:.3g} GiB with the margin"
    raise Failed(f"nothing fits: {needs}, and the cap is {job.cap_gib:.3g} GiB", result)
