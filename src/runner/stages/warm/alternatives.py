"""On a GPU: what serves the shapes outside the plan best."""

import os
import shutil
import statistics
import tempfile
from pathlib import Path

from runner.errors import Failed
from runner.stages.warm.context import Context
from runner.stages.warm.fresh_process import Way, call_in_fresh_process
from runner.stages.warm.plan import Plan, Shape
from runner.stages.warm.result import Alternative
from runner.stages.warm.stores import Store

_SHAPES = 3


def time_alternatives(context: Context, store: Store | None) -> None:
    plans = [
        plan for _, plan in context.work if plan.axes and context.table.served[plan.network] and not plan.is_replay
    ]
    # Each shape is called twice, after a warmed one that pays for starting the library.
    shapes = {
        plan.network: [
            min(context.table.served[plan.network]),
            *(one for one in _unwarmed(context, plan) for _ in range(2)),
        ]
        for plan in plans
    }
    ways: dict[str, tuple[Way, dict[str, str]]] = {"as it is": ("eager", {})}
    ways["torch.backends.cudnn.enabled = False"] = ("without_library", {})
    if context.device.backend == "rocm":
        ways["MIOPEN_FIND_MODE=FAST"] = ("eager", {"MIOPEN_FIND_MODE": "FAST"})
    for setting, (way, variables) in ways.items() if shapes else ():
        with tempfile.TemporaryDirectory() as scratch:
            # On a copy of the cache, so that no way finds what the one before it searched.
            copies = {
                name: str(shutil.copytree(folder, Path(scratch, name)))
                for name, folder in (store.folders if store else {}).items()
            }
            try:
                calls = call_in_fresh_process(
                    context, shapes, way, {**os.environ, **copies, **variables}, f"trial of unwarmed shapes, {setting}"
                )
            except Failed as failure:
                context.result.notes.append(f"Not compared: {failure}.")
                continue
        first, repeat = ([seconds for one in calls.values() for seconds in one.seconds[start::2]] for start in (1, 2))
        context.result.alternatives.append(Alternative(setting, statistics.fmean(first), statistics.fmean(repeat)))


def _unwarmed(context: Context, plan: Plan) -> list[Shape]:
    """The smallest that the network can be sent and the plan lacks, or else some just past the plan's end."""
    planned, (_, highest, multiple) = set(plan), list(plan.ranges.values())[-1]
    others = (shape for shape in plan.possible_shapes() if shape not in planned)
    beyond = [(*plan.typical()[:-1], highest + multiple * step) for step in range(1, _SHAPES + 1)]
    return [next(others, fallback) for fallback in beyond]
