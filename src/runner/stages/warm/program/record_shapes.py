"""`job=record_shapes`: running a program as it is, and writing the shapes that reached its networks."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

from runner.display.numbers import count
from runner.errors import Failed
from runner.formats.files import csv_text, read_csv, scratch_folder, write_text
from runner.inject.variables import RECORD_VARIABLE
from runner.process import events
from runner.process.counts import read_counts
from runner.stages.warm.program.running import Follower, run_program
from runner.stages.warm.result import SHAPES_FILE, WarmResult
from runner.stages.warm.settings import WarmJob
from runner.workload.settings import ModelSettings, NetworkSettings

# A module's class, and its tensors: each one's keyword, if it had one, and its shape.
Call = tuple[str, tuple[tuple[str | None, tuple[int, ...]], ...]]
# Without a model to name them, the first tensor's axes go by their number.
_USUAL_AXES = {
    2: ("batch", "sequence"),
    # Whether channels come second or last cannot be told, so these names must match no model by chance.
    3: ("batch", "axis1", "axis2"),
    4: ("batch", "channels", "height", "width"),
    5: ("batch", "channels", "depth", "height", "width"),
}


def record(job: WarmJob, run_dir: Path) -> WarmResult:
    path = run_dir / SHAPES_FILE
    result = WarmResult("record", job.device.backend, {}, shape_file=str(path))
    with scratch_folder() as scratch:
        follower = _Follower(job, scratch, path)
        ending = run_program(job.warm, {RECORD_VARIABLE: str(scratch)}, scratch, follower)
    result.budget_used_up = ending.hit_time_limit
    if ending.leaves_it_running:
        result.notes.append("The program's server is still running, and is no longer recorded.")
    events.produced(path)
    result.calls_recorded = follower.rows.total()
    for name, calls in follower.others.items():
        result.notes.append(f"{count(calls, 'call')} of {name} fit no network, and are left out.")
    if ending.exit_code:
        raise Failed(f"{job.warm.script} ended with exit code {ending.exit_code}; run.log has its output", result)
    if not follower.rows:
        raise Failed("no call reached a network. A server that was running before the program is not seen", result)
    return result


class _Follower(Follower):
    def __init__(self, job: WarmJob, folder: Path, path: Path) -> None:
        self._folder = folder
        self._model = job.model
        self._path = path
        self._earlier = _read(path)
        self._deadline = time.monotonic() + (job.warm.budget_s or float("inf"))

    def catch_up(self) -> int:
        # As it goes, so that Ctrl-C on a server keeps what was seen.
        calls = read_counts(self._folder)
        rows, self.others = _name_axes(calls, self._model)
        self.rows = rows + self._earlier
        _write(self._path, self.rows)
        return calls.total()

    def is_time_up(self) -> bool:
        return time.monotonic() >= self._deadline


def _name_axes(calls: Counter[Call], model: ModelSettings) -> tuple[Counter[Any], Counter[str]]:
    """Calls by network and sizes, and those of other modules by class."""
    rows: Counter[Any] = Counter()
    others: Counter[str] = Counter()
    classes = {name for name, _ in calls}
    for call, times in calls.items():
        # A builder may be a function, whose name says nothing of the class.
        fitting = [
            (len(sizes), name, sizes)
            for name, network in model.networks.items()
            if call[0] in network.class_names or not (network.classes or classes & network.class_names)
            if (sizes := _fit(call, network)) is not None
        ]
        if fitting:
            # The network with the fewest free sizes is the surest match.
            _, name, sizes = min(fitting, key=lambda match: match[0])
            rows[name, frozenset(sizes.items())] += times
        elif not model.networks and call[1] and all(shape := call[1][0][1]) and shape:
            axes = _USUAL_AXES.get(len(shape)) or ("batch", *(f"axis{at}" for at in range(1, len(shape))))
            rows[call[0], frozenset(zip(axes, shape, strict=True))] += times
        else:
            others[call[0]] += times
    return rows, others


def _fit(call: Call, network: NetworkSettings) -> dict[str, int] | None:
    by_name = {name: shape for name, shape in call[1] if name}
    named = {spec.name for spec in network.inputs}
    in_order = iter(shape for name, shape in call[1] if not name or name not in named)
    sizes: dict[str, int] = {}
    for spec in network.inputs:
        shape = by_name[spec.name] if spec.name in by_name else next(in_order, None)
        if shape is None or len(shape) != len(spec.shape) or not all(shape):
            return None
        for wanted, size in zip(spec.shape, shape, strict=True):
            if size != (sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                return None
    return None if any(sizes[axis] % step for axis, step in network.multiple_of.items()) else sizes


def _read(path: Path) -> Counter[Any]:
    """What an attempt that this one resumes has recorded."""
    rows: Counter[Any] = Counter()
    for row in read_csv(path) if path.exists() else ():
        name = row.pop("network")
        calls = int(row.pop("count"))
        rows[name, frozenset((axis, int(size)) for axis, size in row.items() if size)] += calls
    return rows


def _write(path: Path, rows: Counter[Any]) -> None:
    axes = sorted({axis for _, sizes in rows for axis, _ in sizes})
    table = ([name, *map(dict(sizes).get, axes), times] for (name, sizes), times in rows.most_common())
    write_text(path, csv_text([["network", *axes, "count"], *table]))
