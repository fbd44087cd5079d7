"""What `exec` can do with a cache: the share of calls that it serves, their padding, and what it has missed so far."""

import functools
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.backends.rocm import folders
from runner.backends.rocm.adapting import WarmedProblems, arithmetic
from runner.backends.rocm.exec_files import MISSES_FILE, misses_text, read_misses
from runner.backends.rocm.find_db import SLOW_FROM_LINES, read_keys
from runner.backends.rocm.folders import RESULTS_PART, user_db_folder
from runner.errors import Refused
from runner.formats.files import write_text
from runner.stages.warm.miopen.listing import Listing
from runner.stages.warm.networks.context import Context
from runner.stages.warm.networks.plan import Plan, Shape
from runner.stages.warm.result import ExecMisses


def _cost(warmed: WarmedProblems, adaptable_directions: str, key: str) -> tuple[float, float] | None:
    """A problem's own and extra arithmetic under `exec`, or None if it cannot be served without a search."""
    if key in warmed:
        return arithmetic(key), 0.0
    if _direction(key) in adaptable_directions and (adaptation := warmed.adapt(key)):
        unpadded = arithmetic(key)
        return unpadded, unpadded * (adaptation.growth - 1)
    return None


def calls_of(context: Context, plan: Plan) -> Mapping[Shape, int]:
    """The shape file's calls, or else one call of each shape that the network can be sent."""
    return plan.calls if context.job.shape_grid.file else dict.fromkeys(plan.possible_shapes(), 1)


def forecast_exec(context: Context, listings: Mapping[str, Listing], warmed_keys: Iterable[str]) -> None:
    """Sets `exec_covered_pct` and `exec_padding_pct`."""
    directions = _adaptable_directions(context, listings)
    cost_of = functools.cache(functools.partial(_cost, WarmedProblems(warmed_keys), directions))
    covered = 0
    own_arithmetic = extra_arithmetic = 0.0
    for _, plan in context.work:
        problems = listings[plan.network].problems
        for shape, times in calls_of(context, plan).items():
            if shape not in problems:
                continue
            served = [cost for key in problems[shape] if (cost := cost_of(key))]
            if len(served) == len(problems[shape]):
                covered += times
                own_arithmetic += times * sum(unpadded for unpadded, _ in served)
                extra_arithmetic += times * sum(extra for _, extra in served)
    # A shard may have none of a network's shapes, and that network's calls still count.
    total = sum(sum(calls_of(context, plan).values()) + plan.unplaced_calls for plan in context.job.plans())
    if total:
        context.result.exec_covered_pct = 100 * covered / total
        context.result.exec_padding_pct = 100 * extra_arithmetic / own_arithmetic if own_arithmetic else 0.0


def _adaptable_directions(context: Context, listings: Mapping[str, Listing]) -> str:
    """`exec` adapts forward passes only. B is a transposed convolution's forward pass, unless a log is of training."""
    for _, plan in context.work:
        if plan.is_replay:
            keys = (key for problems in listings[plan.network].problems.values() for key in problems)
            if any(_direction(key) == "W" for key in keys):
                return "F"
    return "FB"


def _direction(key: str) -> str:
    return key.rpartition("-")[2][0]


def report_misses_in_cache(context: Context) -> None:
    """For a run that does not know which find-db is in use. A problem in any of them counts as warmed."""
    chosen = context.job.chosen_cache_dir(context.run_dir)
    folder = chosen / RESULTS_PART if chosen else user_db_folder()
    if (folder / MISSES_FILE).exists():
        report_misses(context, folder, {key for path in folder.glob("*.ufdb.txt") for key in keys_in(path)})


def report_misses(context: Context, results_folder: Path, warmed_keys: set[str]) -> None:
    """Copies the misses that are still not warmed into the run's directory. A running program may change the log."""
    try:
        logged = read_misses(results_folder / MISSES_FILE)
    except OSError as error:
        raise Refused(f"cannot read {results_folder / MISSES_FILE}: {error.strerror}") from error
    misses = Counter({key: calls for key, calls in logged.most_common() if key not in warmed_keys})
    if misses:
        copy = context.run_dir / MISSES_FILE
        write_text(copy, misses_text(misses))
        context.result.exec_misses = ExecMisses(len(misses), misses.total(), str(copy))


@dataclass(frozen=True)
class FindDb:
    own: set[str]
    # What AMD ships. MIOpen may never copy these to the user's file, and their kernels still need compiling.
    shipped: set[str]

    def count(self, problems: Iterable[str]) -> int:
        return sum(problem in self.own or problem in self.shipped for problem in problems)

    def holds(self, listing: Listing, shape: Shape, ran: Container[Shape] = ()) -> bool:
        """Whether this shape was run here before, and no problem is missing.

        One whose problems all came with MIOpen, or that has none, leaves no line of its own: only `ran` can tell.
        """
        problems = listing.problems.get(shape)
        if problems is None or not all(problem in self.own or problem in self.shipped for problem in problems):
            return False
        return shape in ran or not self.own.isdisjoint(problems)

    def size_warning(self, planned: set[str]) -> str | None:
        lines = len(self.own | (planned - self.shipped))
        if lines < SLOW_FROM_LINES or lines == len(self.own):
            return None
        return (
            f"Warning: this plan makes the find-db {lines:,} lines long. MIOpen reads the whole file whenever it "
            f"stores a result, so above {SLOW_FROM_LINES:,} lines every miss is slow. Use exec with a smaller grid."
        )


def keys_in(path: Path | None) -> set[str]:
    try:
        return read_keys(path) if path else set()
    except OSError as error:
        raise Refused(f"cannot read the find-db {path}: {error.strerror}") from error


def shipped_for(gpu: str) -> set[str]:
    memory_map = Path("/proc/self/maps").read_text(errors="replace")
    return keys_in(folders.shipped_find_db(gpu, folders.shipped_folders(Path(torch.__file__).parent, memory_map)))
