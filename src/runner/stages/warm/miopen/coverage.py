"""What a find-db covers: of the plan, of the calls under `exec`, and of the problems that `exec` has missed so far."""

import functools
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.backends.rocm.adapting import WarmedProblems, arithmetic
from runner.backends.rocm.backend import RESULTS_PART, shipped_find_db, shipped_folders, user_db_folder
from runner.backends.rocm.exec_files import MISSES_FILE, SHIPPED_KEYS_SUFFIX, misses_text, read_misses
from runner.backends.rocm.find_db import SLOW_FROM_LINES, parse_gpu_name, read_keys
from runner.errors import Refused, refusing
from runner.formats.files import write_text
from runner.stages.warm.miopen.listing import Listing, list_all
from runner.stages.warm.networks.context import Context
from runner.stages.warm.networks.shapes import Plan, Shape
from runner.stages.warm.result import ExecMisses

# The share of calls that `exec` serves, and their padding, in percent.
_Forecast = tuple[float | None, float | None]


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
        if problems is None or self.count(problems) < len(problems):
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
    with refusing(f"cannot read the find-db {path}", OSError):
        return read_keys(path) if path else set()


def shipped_for(gpu: str) -> set[str]:
    memory_map = Path("/proc/self/maps").read_text(errors="replace")
    return keys_in(shipped_find_db(gpu, shipped_folders(Path(torch.__file__).parent, memory_map)))


def report_coverage(context: Context) -> None:
    """`warm.mode=coverage`, which needs no accelerator."""
    result = context.result
    folder = context.job.chosen_cache_dir(context.run_dir) or user_db_folder()
    if context.job.warm.cache_dir and not context.job.warm.fresh and not folder.exists():
        raise Refused(f"warm.cache_dir: {folder} does not exist")
    candidates = _read_find_dbs(folder, context.job.device.arch)
    listings, planned = list_all(context, beyond_plan=True)
    # Results for another GPU or release are never used, so files are not added up.
    path = max(candidates, key=lambda path: candidates[path].count(planned), default=None)
    find_db = candidates[path] if path else FindDb(set(), set())
    result.cache_dir = str(folder)
    result.conv_problems_cached = find_db.count(planned)
    for_arch = f" for {arch}" if (arch := context.job.device.arch) else ""
    others = f", the best of {len(candidates)} files" if len(candidates) > 1 else ""
    source = f"Counted against {path}{others}." if path else f"There is no MIOpen find-db{for_arch} in {folder}."
    result.notes.append(source)
    if not context.device.backend.keeps_find_db:
        result.notes.append(f"These are the problems in the types used on {result.backend}; MIOpen's need device=rocm.")
    elif warning := find_db.size_warning(planned):
        result.notes.append(warning)
    warmed = find_db.own | _warmed_shipped_keys(path)
    result.exec_covered_pct, result.exec_padding_pct = forecast_exec(context, listings, warmed)
    result.planned_covered_pct, result.planned_padding_pct = forecast_exec(context, listings, warmed | planned)
    results_folder = folder / RESULTS_PART if (folder / RESULTS_PART).is_dir() else folder
    report_misses(context, results_folder, warmed)
    for network, plan in context.work:
        listing = listings[network.name]
        for shape in plan:
            if shape in listing.errors:
                context.table.add(plan, [shape], "failed", listing.errors[shape])
        uncached = context.table.skip_cached(plan, functools.partial(find_db.holds, listing))
        missing = [shape for shape in uncached if shape not in listing.errors]
        context.table.add(plan, missing, "missing")
        if context.job.warm.check and missing:
            context.failures.append(f"{len(missing):,} shapes of {network.name} are not in the find-db")


def _read_find_dbs(folder: Path, arch: str | None) -> dict[Path, FindDb]:
    paths = [folder] if folder.is_file() else sorted(folder.rglob("*fdb.txt"))
    # rocminfo and torch add features to the name, as in `gfx90a:sramecc+:xnack-`.
    wanted = (arch or "").partition(":")[0].lower()
    found = {}
    for path in paths:
        if path.name.startswith(wanted) or (path == folder and not parse_gpu_name(path.name)):
            found[path] = FindDb(keys_in(path), shipped_for(path.name.partition(".")[0]))
    return found


def _warmed_shipped_keys(find_db: Path | None) -> set[str]:
    """The shipped problems that warm runs listed beside this find-db. `exec` reads them too."""
    if find_db is None or not (gpu := parse_gpu_name(find_db.name)):
        return set()
    version = "_".join(find_db.name.removesuffix(".ufdb.txt").partition(".HIP.")[2].split("_")[:3])
    lists = find_db.parent.glob(f"{gpu[0]}*.HIP.{version}{SHIPPED_KEYS_SUFFIX}")
    return {key for path in lists for key in keys_in(path)}


def forecast_exec(context: Context, listings: Mapping[str, Listing], warmed_keys: Iterable[str]) -> _Forecast:
    warmed = WarmedProblems(warmed_keys)
    # `exec` adapts forward passes only. B is a transposed convolution's forward pass, unless a log is of training.
    logs = [listings[plan.network] for _, plan in context.work if plan.is_replay]
    is_training = any(_direction(key) == "W" for log in logs for key in log.distinct(log.problems))
    adaptable_directions = "F" if is_training else "FB"

    @functools.cache
    def cost_of(key: str) -> tuple[float, float] | None:
        """A problem's own and extra arithmetic under `exec`, or None if it cannot be served without a search."""
        if key in warmed:
            return arithmetic(key), 0.0
        if _direction(key) in adaptable_directions and (adaptation := warmed.adapt(key)):
            return arithmetic(key), arithmetic(key) * (adaptation.growth - 1)
        return None

    def calls_of(plan: Plan) -> Mapping[Shape, int]:
        """The shape file's calls, or else one call of each shape that the network can be sent."""
        return plan.calls if context.job.shape_grid.file else dict.fromkeys(plan.possible_shapes(), 1)

    covered = 0
    own_arithmetic = extra_arithmetic = 0.0
    for _, plan in context.work:
        problems = listings[plan.network].problems
        for shape, times in calls_of(plan).items():
            if shape not in problems:
                continue
            served = [cost for key in problems[shape] if (cost := cost_of(key))]
            if len(served) == len(problems[shape]):
                covered += times
                own_arithmetic += times * sum(unpadded for unpadded, _ in served)
                extra_arithmetic += times * sum(extra for _, extra in served)
    # A shard may have none of a network's shapes, and that network's calls still count.
    total = sum(sum(calls_of(plan).values()) + plan.unplaced_calls for plan in context.job.plans())
    if not total:
        return None, None
    return 100 * covered / total, 100 * extra_arithmetic / own_arithmetic if own_arithmetic else 0.0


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
    with refusing(f"cannot read {results_folder / MISSES_FILE}", OSError):
        logged = read_misses(results_folder / MISSES_FILE)
    misses = Counter({key: calls for key, calls in logged.most_common() if key not in warmed_keys})
    if misses:
        copy = context.run_dir / MISSES_FILE
        write_text(copy, misses_text(misses))
        context.result.exec_misses = ExecMisses(len(misses), misses.total(), str(copy))
