"""`warm.mode=compile`: filling the cache folder of a program that calls `torch.compile` itself."""

import importlib
import logging
import os
import shutil
from collections import defaultdict
from pathlib import Path

from runner.backends import cache_folder
from runner.backends.compile_caches import INDUCTOR
from runner.building.target import timed
from runner.display.numbers import count
from runner.errors import Failed, one_line
from runner.formats.files import ensure_writable, only_writer, read_versioned_json, scratch_folder, write_json
from runner.process import events
from runner.stages.warm.networks import fresh_process
from runner.stages.warm.networks.context import Context, network_key
from runner.stages.warm.networks.fresh_process import Calls, call_in_fresh_process, record_first_calls
from runner.stages.warm.networks.shapes import Plan, Shape
from runner.workload.networks import Network

_log = logging.getLogger(__name__)
_MAX_ROUNDS = 3
# A back end that fails takes long to do so, and does it again for every shape.
_MAX_FAILURES_IN_A_ROW = 3
_TIMING_FORMAT = 1


def fill_compile_cache(context: Context) -> None:
    result = context.result
    settings = context.job.warm
    root = context.job.chosen_cache_dir(context.run_dir) or cache_folder.default_cache_dir()
    folder = root / INDUCTOR.part
    result.cache_dir = str(root)
    result.cache_folders = [str(folder)]
    result.cache_variables = {INDUCTOR.variable: str(folder)}
    if not settings.compile.dynamic:
        result.notes.append("Unless dynamic=True, another order of the shapes may compile other graphs.")
    if settings.check:
        calls = _check(context, folder)
    else:
        ensure_writable(folder, "the cache; warm.cache_dir chooses another")
        os.environ[INDUCTOR.variable] = str(folder)
        with only_writer(root / cache_folder.LOCK, events.say):
            for network, plan in context.work:
                _walk(context, network, plan, folder)
            calls = _until_nothing_is_new(context, folder)
        events.produced(folder)
        # Dynamo first takes floats for variables, and starts again once it finds that they are constants.
        compiled = importlib.import_module("torch._dynamo.utils").get_compilation_metrics()
        if any(getattr(metrics, "tensorify_float_failure", None) is not None for metrics in compiled):
            result.notes.append(
                "Dynamo traced twice to find that floats are constants, and every start will: no cache saves tracing. "
                "warm.compile.specialize_float=true spares that, with one more line in the program."
            )
    for network, _ in context.work:
        if its_calls := calls.get(network.name):
            counts = result.networks[network.name]
            counts.graphs = its_calls.graphs
            counts.cold_call_s = _cold_call_s(_timing_file(context, network, folder)) or its_calls.seconds[0]
    record_first_calls(result, calls)


def _starts(network: Network, plan: Plan, dynamic: bool | None) -> list[list[Shape]]:
    """Groups of shapes, each to be walked as if the program began with it.

    Dynamo takes sizes that are equal in the first call for one symbol, and fixes a size of 1. So a program that begins
    with a square image asks the cache for another graph than one that meets it later.
    """
    groups = defaultdict(list)
    for shape in plan:
        named = plan.named(shape)
        sizes = [1, *(named.get(str(size), size) for spec in network.inputs.tensors for size in spec.shape)]
        groups[tuple(map(sizes.index, sizes)) if dynamic else ()].append(shape)
    return list(groups.values())


def _walk(context: Context, network: Network, plan: Plan, folder: Path) -> None:
    settings = context.job.warm.compile
    device = context.device
    task = events.Task(f"{network.name}: compiling", len(plan))
    failures = 0
    # Hit counters would not do: they count a hit where the C++ is compiled again.
    seen = INDUCTOR.list_compiled(folder)
    for shapes in _starts(network, plan, settings.dynamic):
        compiled = fresh_process.compile_anew(network.module, settings)
        graphs = 0
        is_new = False
        for shape in shapes:
            if not context.budget.allows(0):
                return
            try:
                if failures >= _MAX_FAILURES_IN_A_ROW:
                    raise Failed("not tried, since the shapes before it failed")
                with fresh_process.grad_mode(settings):
                    tensors = network.inputs.random(plan.named(shape), device.handle, context.job.seed)
                    _, last_s = timed(device.handle, lambda: network.inputs.call(compiled, tensors))  # noqa: B023
            except Exception as error:  # noqa: BLE001 - recorded as the failure of this shape
                _log.warning("%s failed at %s", network.name, plan.named(shape), exc_info=not failures)
                context.table.add(plan, [shape], "failed", _cause(error, settings.recompile_limit))
                if type(error).__module__.startswith("torch._") or isinstance(error, Failed):
                    failures += 1
            else:
                if fresh_process.graphs_so_far() > graphs:
                    graphs = fresh_process.graphs_so_far()
                    before = seen
                    seen = INDUCTOR.list_compiled(folder)
                    is_new = is_new or seen != before or not seen
                if is_new and not context.table.served[network.name]:
                    timing_file = _timing_file(context, network, folder)
                    if not _cold_call_s(timing_file):
                        write_json(timing_file, {"format": _TIMING_FORMAT, "cold_call_s": last_s})
                context.table.add(plan, [shape], "ok" if is_new else "cached", first_call_s=last_s)
                if not is_new:
                    context.budget.refund()
                failures = 0
            task.advance()


def _cause(error: Exception, limit: int) -> str:
    if "limit" in type(error).__name__.lower():
        return f"it needs more than Dynamo's {limit} graphs; raise warm.compile.recompile_limit, and the program's"
    return one_line(getattr(error, "inner_exception", error))


def _until_nothing_is_new(context: Context, folder: Path) -> dict[str, Calls]:
    """One process walks all shapes in the plan's order, as the program would. What it compiles is kept too."""
    shapes = {}
    for _, plan in context.work:
        if served := context.table.served[plan.network]:
            shapes[plan.network] = [shape for shape in plan if shape in served]
    if not shapes:
        return {}
    for _ in range(_MAX_ROUNDS):
        before = INDUCTOR.list_compiled(folder)
        calls = call_in_fresh_process(context, shapes, "compile", label="walk in a fresh process")
        if INDUCTOR.list_compiled(folder) == before:
            return calls
    raise Failed(f"{_MAX_ROUNDS} fresh processes in a row compiled again, so this model's graphs are not cached")


def _check(context: Context, folder: Path) -> dict[str, Calls]:
    """On a copy, since what is missing gets compiled."""
    if not INDUCTOR.list_compiled(folder):
        raise Failed(f"{folder} holds nothing compiled")
    with scratch_folder() as scratch:
        copy = shutil.copytree(folder, Path(scratch, INDUCTOR.part))
        before = INDUCTOR.list_compiled(copy)
        shapes = {plan.network: list(plan) for _, plan in context.work}
        environment = {**os.environ, INDUCTOR.variable: str(copy)}
        calls = call_in_fresh_process(context, shapes, "compile", environment, "walk in a fresh process")
        if new := INDUCTOR.list_compiled(copy) - before:
            raise Failed(f"a fresh process had to compile {count(len(new), 'file')} that {folder} lacks")
    for _, plan in context.work:
        context.table.add(plan, list(plan), "cached")
    return calls


def _timing_file(context: Context, network: Network, folder: Path) -> Path:
    return folder / f"cold-{network.name}-{network_key(context, network, vars(context.job.warm.compile))}.json"


def _cold_call_s(path: Path) -> float:
    """Kept in the cache, since a later run could learn it only by compiling everything again."""
    return float(read_versioned_json(path, _TIMING_FORMAT).get("cold_call_s", 0)) if path.exists() else 0.0
