"""An eager pass on ROCm: runs the shapes that MIOpen's caches lack, and measures how best to serve the other shapes."""

import dataclasses
import functools
import json
import os
import random
import shutil
import statistics
import sys
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from subprocess import PIPE, Popen

from runner.backends.kernel_cache import Store
from runner.backends.rocm import exec_files, find_db
from runner.backends.rocm.backend import variable_for_copied_kernels
from runner.backends.rocm.exec_files import Route
from runner.backends.rocm.find_db import FIND_MODE_VARIABLE, KERNELS_VARIABLE, USER_DB_VARIABLE, MiopenTarget
from runner.errors import Failed, Refused
from runner.formats import typed
from runner.formats.files import replacing, scratch_folder, write_text
from runner.formats.merging import copy_consistently, merge_into
from runner.inject.environment import ExecSettings, with_injection
from runner.process import events
from runner.process.descendants import python_command
from runner.stages.warm.miopen.coverage import FindDb, forecast_exec, keys_in, report_misses, shipped_for
from runner.stages.warm.miopen.listing import Listing, list_all
from runner.stages.warm.networks import eager
from runner.stages.warm.networks.context import Context, network_for
from runner.stages.warm.networks.eager import PassOutcome, PendingShape, WarmedShapes
from runner.stages.warm.networks.fresh_process import Way, call_in_fresh_process, probe_miopen
from runner.stages.warm.networks.shapes import Plan, Shape
from runner.stages.warm.result import Alternative
from runner.stages.warm.settings import WarmJob
from runner.workload.hardware import open_device

# Starting a worker takes seconds, which only this many searches repay.
_FEWEST_PROBLEMS_FOR_PIECES = 200
# At this many lines MIOpen needs about 7 ms to store a result, which is little beside the search itself.
PIECE_PROBLEMS = 4000
# It lies inside the results folder, so that the next run finds what a killed run left. Bundles skip `.tmp` folders.
_PIECE_FOLDER = ".piece.tmp"
_FIND_DBS = "*.ufdb.txt"
_TUNED_PARAMETERS = ("*.udb", "*.udb.txt")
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


def warm_miopen(context: Context, store: Store) -> None:
    folder = store.folders[USER_DB_VARIABLE]
    task = events.Task("finding MIOpen's files", 1)
    target = probe_miopen(context.device.handle)
    task.advance()
    try:
        _fill(context, store, target)
        eager.check_in_fresh_process(context, store, context.table.served)
        if not context.job.warm.check and (route := time_alternatives(context, store)):
            exec_files.write_route(folder, target, route)
            context.result.exec_route = route
    finally:
        if os.access(folder, os.W_OK):
            find_db.remove_time_stamps(folder)


def _fill(context: Context, store: Store, target: MiopenTarget) -> None:
    result = context.result
    check = context.job.warm.check
    folder = store.folders[USER_DB_VARIABLE]
    kernels_folder = store.folders[KERNELS_VARIABLE]
    gpu = (target.find_db_name or target.gpu).partition(".")[0]
    if not check:
        _merge_piece(folder)
        find_db.remove_time_stamps(folder)
    listings, planned = list_all(context, beyond_plan=True)
    before = FindDb(keys_in(target.newest_find_db(folder)), shipped_for(gpu))
    if not check and (warning := before.size_warning(planned)):
        events.say(warning)
        result.notes.append(warning)
    kernels_are_there = not before.own or bool(target.kernel_dbs(kernels_folder))
    if not kernels_are_there:
        result.notes.append("MIOpen had its search results but not its compiled kernels, so no shape was skipped.")

    warmed_shapes = {network.name: WarmedShapes(context, network, store) for network, _ in context.work}
    pending = {}
    for _, plan in context.work:
        name = plan.network
        is_cached = functools.partial(before.holds, listings[name], ran=warmed_shapes[name])
        pending[name] = context.table.skip_cached(plan, is_cached) if kernels_are_there else list(plan)
        if check:
            context.table.add(plan, pending[name], "missing", "not in MIOpen's caches")
            pending[name] = []

    queue = eager.in_running_order(context, pending)
    new_problems = len(planned) - before.count(planned)
    if new_problems >= _FEWEST_PROBLEMS_FOR_PIECES and len(before.own) + new_problems > PIECE_PROBLEMS:
        with closing(_call_in_pieces(context.job, queue, listings, folder)) as outcomes:
            eager.run_shapes(context, queue, warmed_shapes, outcomes)
    else:
        eager.run_shapes(context, queue, warmed_shapes)

    newest = target.newest_find_db(folder)
    after = FindDb(keys_in(newest), before.shipped)
    result.conv_problems_cached = after.count(planned)
    events.produced(*filter(None, [newest]), *target.kernel_dbs(kernels_folder))
    for _, plan in context.work:
        name = plan.network
        listing = listings[name]
        context.table.covers[name] = functools.partial(after.holds, listing, ran=warmed_shapes[name])
        if listing.problems and not any(listing.problems.values()):
            result.notes.append(f"{name} has no convolution, so MIOpen has nothing to keep for it.")
        needed = listing.distinct(context.table.served[name].intersection(pending[name]))
        if unrecorded := len(needed) - after.count(needed):
            finding = f"{name}: {unrecorded:,} of the {len(needed):,} problems that ran are not in {folder}"
            (context.failures if after.own.isdisjoint(needed) else result.notes).append(f"{finding} for {gpu}")

    if not check:
        # `exec` cannot afford to read the shipped find-db, and may adapt only to problems whose kernels are compiled.
        served = {key for name, shapes in context.table.served.items() for key in listings[name].distinct(shapes)}
        if shipped := (served & after.shipped) - after.own:
            path = exec_files.shipped_keys_path(folder, target)
            earlier = keys_in(path if path.exists() else None)
            write_text(path, "".join(f"{key}\n" for key in sorted(shipped | earlier)))
        # The route that an earlier run measured stays until this run has measured one.
        try:
            route, _ = exec_files.read_route(folder, target)
        except (OSError, ValueError) as error:
            raise Refused(f"{error}; delete that file to measure the route again") from error
        exec_files.write_route(folder, target, route)
    warmed = exec_files.warmed_keys(folder, target)
    result.exec_covered_pct, result.exec_padding_pct = forecast_exec(context, listings, warmed)
    report_misses(context, folder, warmed)


def _call_in_pieces(
    job: WarmJob, queue: list[PendingShape], listings: Mapping[str, Listing], results_folder: Path
) -> Generator[PassOutcome, None, None]:
    """Warms a large plan in pieces, each in its own process with a small find-db, and merges them. Must be closed.

    MIOpen reads its whole find-db whenever it stores a result, so filling one large file takes quadratic time. It also
    reads its paths only once in a process.
    """
    start = 0
    while start < len(queue):
        problems: set[str] = set()
        end = start
        while end < len(queue) and len(problems) < PIECE_PROBLEMS:
            problems |= listings[queue[end].plan.network].distinct([queue[end].shape])
            end += 1
        environment = {**os.environ, USER_DB_VARIABLE: str(_start_piece(results_folder, problems))}
        worker = Popen(python_command(__name__), env=environment, stdin=PIPE, stdout=PIPE, text=True)
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps(dataclasses.asdict(job)), file=worker.stdin)
            for _, plan, shape in queue[start:end]:
                start += 1
                # If the worker has died, the missing answer below reports it.
                with suppress(BrokenPipeError):
                    print(json.dumps([plan.network, plan.named(shape)]), file=worker.stdin, flush=True)
                answer = worker.stdout.readline()
                if not answer:
                    yield PassOutcome("failed", f"the warming process ended with exit code {worker.wait()}")
                    break
                yield PassOutcome(**json.loads(answer))
        finally:
            # This closes the worker's input, which ends it.
            worker.communicate()
            _merge_piece(results_folder)


def _start_piece(results_folder: Path, problems: set[str]) -> Path:
    """Its folder gets the results that are known: shapes share problems, and none should be searched twice."""
    piece = results_folder / _PIECE_FOLDER
    piece.mkdir()
    wanted = {key.encode() for key in problems}
    for source in results_folder.glob(_FIND_DBS):
        lines = [line for line in source.read_bytes().splitlines() if line.partition(b"=")[0] in wanted]
        with replacing(piece / source.name) as scratch:
            scratch.write_bytes(b"".join(line + b"\n" for line in lines))
    for source in (path for pattern in _TUNED_PARAMETERS for path in results_folder.glob(pattern)):
        with replacing(piece / source.name) as scratch:
            copy_consistently(source, scratch)
    return piece


def _merge_piece(results_folder: Path) -> None:
    """Moves the results of the last piece, if there is one, into the results folder."""
    piece = results_folder / _PIECE_FOLDER
    for source in (path for pattern in (_FIND_DBS, *_TUNED_PARAMETERS) for path in piece.glob(pattern)):
        target = results_folder / source.name
        if not target.exists() or merge_into(target, source, new_wins=True) is None:
            with replacing(target) as scratch:
                copy_consistently(source, scratch)
    if piece.exists():
        shutil.rmtree(piece)


def main() -> None:
    """The worker reads the job, and then answers each line that names a shape with that shape's outcome."""
    # The networks may print, so the answers get the real standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    job = typed.build(WarmJob, json.loads(sys.stdin.readline()))
    device = open_device(job.device)
    network = functools.cache(lambda name: network_for(job, name, device))
    calls = ((network(name), sizes) for name, sizes in map(json.loads, sys.stdin))
    for outcome in eager.call_each(calls, device, job.seed):
        print(json.dumps(dataclasses.asdict(outcome)), file=answers, flush=True)


def time_alternatives(context: Context, store: Store | None) -> Route | None:
    """Fills in `alternatives`. Returns the best route, or None if adapting was not timed. `store` is MIOpen's."""
    shapes = {}
    for _, plan in context.work:
        served = context.table.served[plan.network]
        if plan.axes and served and not plan.is_replay:
            # A warmed shape pays for starting the library, and then each other shape is called twice.
            unwarmed = _unwarmed_shapes(plan, served, context.job.seed)
            shapes[plan.network] = [min(served), *(shape for shape in unwarmed for _ in range(2))]
    if not shapes:
        return None
    costs: dict[Route, float] = {}
    for route in _SETTINGS:
        if route in ("adapted", "fast_find") and store is None:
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
