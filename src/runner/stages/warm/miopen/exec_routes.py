"""On a GPU: measures which route serves the shapes that were not warmed best."""

import os
import random
import shutil
import statistics
from pathlib import Path

from runner.backends.kernel_cache import Store
from runner.backends.rocm.backend import variable_for_copied_kernels
from runner.backends.rocm.exec_files import Route
from runner.backends.rocm.find_db import FIND_MODE_VARIABLE, KERNELS_VARIABLE, USER_DB_VARIABLE
from runner.errors import Failed
from runner.formats.scratch import scratch_folder
from runner.inject.environment import ExecSettings, with_injection
from runner.stages.warm.networks.context import Context
from runner.stages.warm.networks.fresh_process import Way, call_in_fresh_process
from runner.stages.warm.networks.plan import Plan, Shape
from runner.stages.warm.result import Alternative

_SHAPES_PER_NETWORK = 6
# A route is judged by the time of a shape's first call and this many more.
_REPEATS = 3
# Few shapes are timed, so another route replaces adapting only if it is this many times as fast.
_CLEARLY_FASTER = 1.3
# Each route's name in the results.
_SETTINGS: dict[Route, str] = {
    "as_is": "as it is",
    "adapted": "adapted by exec",
    "library_off": "torch.backends.cudnn.enabled = False",
    "fast_find": f"{FIND_MODE_VARIABLE}=FAST",
}


def time_alternatives(context: Context, store: Store | None) -> Route | None:
    """Fills in `alternatives`. Returns the best route, or None if adapting was not timed."""
    shapes = {}
    for _, plan in context.work:
        served = context.table.served[plan.network]
        if plan.axes and served and not plan.is_replay:
            # A warmed shape pays for starting the library, and then each other shape is called twice.
            unwarmed = _unwarmed_shapes(plan, served, context.job.seed)
            shapes[plan.network] = [min(served), *(shape for shape in unwarmed for _ in range(2))]
    if not shapes:
        return None
    can_adapt = context.device.backend.keeps_find_db and store is not None
    costs: dict[Route, float] = {}
    for route in _SETTINGS:
        if route in ("adapted", "fast_find") and not can_adapt:
            continue
        try:
            timing = _run_trial(context, store, route, shapes)
        except Failed as failure:
            context.result.notes.append(f"Not compared: {failure}.")
            continue
        context.result.alternatives.append(timing)
        costs[route] = timing.first_call_s + _REPEATS * timing.repeat_call_s
    if "adapted" not in costs:
        return None
    best = min(costs, key=costs.__getitem__)
    return best if costs[best] * _CLEARLY_FASTER < costs["adapted"] else "adapted"


def _run_trial(context: Context, store: Store | None, route: Route, shapes: dict[str, list[Shape]]) -> Alternative:
    with scratch_folder() as scratch:
        # On a copy of the cache, so that no trial finds what an earlier one searched.
        folders = store.folders if store else {}
        copies = {name: str(shutil.copytree(folder, Path(scratch, name))) for name, folder in folders.items()}
        if KERNELS_VARIABLE in copies:
            copies[KERNELS_VARIABLE] = str(variable_for_copied_kernels(Path(copies[KERNELS_VARIABLE])))
        environment = {**os.environ, **copies}
        if route == "fast_find":
            environment[FIND_MODE_VARIABLE] = "FAST"
        if route == "adapted":
            settings = ExecSettings(results_folder=copies[USER_DB_VARIABLE], logs_misses=False, route="adapted")
            environment = with_injection(environment, settings.variables())
        label = f"trial of unwarmed shapes, {_SETTINGS[route]}"
        way: Way = "without_library" if route == "library_off" else "eager"
        calls = call_in_fresh_process(context, shapes, way, environment, label).values()
    first = [seconds for network in calls for seconds in network.seconds[1::2]]
    repeat = [seconds for network in calls for seconds in network.seconds[2::2]]
    return Alternative(_SETTINGS[route], statistics.fmean(first), statistics.fmean(repeat))


def _unwarmed_shapes(plan: Plan, served: set[Shape], seed: int) -> list[Shape]:
    """Recorded shapes if some are not warmed, else a sample of all that the network can be sent, else new sizes."""
    chance = random.Random(seed)
    for candidates in (plan.calls, plan.possible_shapes()):
        if unwarmed := [shape for shape in candidates if shape not in served]:
            return chance.sample(unwarmed, min(_SHAPES_PER_NETWORK, len(unwarmed)))
    lowest, highest, multiple = list(plan.ranges.values())[-1]
    # Sizes between the warmed ones come first, because only those can be padded.
    sizes = [size for size in range(lowest, highest, multiple) if size not in list(plan.axes.values())[-1]]
    sizes = chance.sample(sizes, min(_SHAPES_PER_NETWORK, len(sizes)))
    beyond = [highest + multiple * step for step in range(1, 4)]
    return [(*plan.typical()[:-1], size) for size in sizes or beyond]
