"""The range around a prediction that holds four of five runs, from the errors on runs that a fit did not see."""

import math
from collections.abc import Sequence

import numpy as np

from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.search.layouts import Array

# By figure, then by kind of run: a prediction is divided and multiplied by this factor.
Ranges = dict[str, dict[str, float]]
FIGURES = ("allocated_gib", "reserved_gib", "step_s")
ALL_RUNS = "all"

_COVERED = 0.8
_FEWEST_RUNS = 5
# Without any measured run. The assumptions alone were about this far off on the published tables.
_UNCALIBRATED = {"allocated_gib": 1.25, "reserved_gib": 1.3, "step_s": 1.5}
# With runs on other devices only, or of the other memory figure only.
_WIDENING = {"allocated_gib": 1.05, "reserved_gib": 1.05, "step_s": 1.2}
_OTHER_MEMORY = {"allocated_gib": "reserved_gib", "reserved_gib": "allocated_gib"}


def kinds_of(device: str, model: Architecture) -> tuple[str, str, str]:
    """The kinds that a run belongs to, the narrowest first."""
    return f"{device}, {'experts' if model.experts else 'dense'}", device, ALL_RUNS


def from_errors(ratios: Array, kinds: Sequence[tuple[str, ...]]) -> dict[str, float]:
    """`ratios` has each run's predicted over measured figure, or NaN."""
    factors = {}
    for kind in sorted({kind for of_run in kinds for kind in of_run}):
        off = np.abs(np.log(ratios[[kind in of_run for of_run in kinds]]))
        off = np.sort(off[~np.isnan(off)])
        if len(off) >= _FEWEST_RUNS:
            # A new run is as likely to fall in any of the n + 1 gaps between n errors.
            factors[kind] = round(math.exp(off[round(_COVERED * (len(off) + 1)) - 1]), 4)
    return factors


def factor(ranges: Ranges, figure: str, kinds: tuple[str, ...]) -> float:
    by_kind = ranges.get(figure)
    if not by_kind:
        other = _OTHER_MEMORY.get(figure, "")
        return factor(ranges, other, kinds) * _WIDENING[figure] if ranges.get(other) else _UNCALIBRATED[figure]
    kind = next(kind for kind in kinds if kind in by_kind)
    return by_kind[kind] * (_WIDENING[figure] if kind == ALL_RUNS else 1)
