"""`job=warm_program`: run a program once, keep what it compiles, and build packages for its modules."""

import signal
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

from runner.backends.cache_folder import write_stamp
from runner.building.recording.findings import MIN_SHARE, Findings, RecordedModule
from runner.errors import Failed
from runner.formats.files import scratch_folder
from runner.formats.redaction import redact_command
from runner.process import events
from runner.stages.warm.networks.shapes import Plan
from runner.stages.warm.program.recorded_run import ProgramCaches, RecordedRun
from runner.stages.warm.program.running import Ending
from runner.stages.warm.result import SHAPES_FILE, ShapeTable, WarmResult
from runner.stages.warm.settings import PRECISIONS, WarmJob
from runner.workload.settings import DeviceSettings

_NOTHING_TO_WARM = (
    "no call reached a module with weights, and the program used no compile cache. "
    "A server that was running before the program is not seen"
)
_KILLED = "ended without running Python's exit steps, as after SIGKILL or a crash"


def warm_program(job: WarmJob, run_dir: Path) -> WarmResult:
    settings = job.warm
    command = redact_command(settings.typed_command())
    result = WarmResult("program", job.device.backend, {}, packages=[], command=command)
    folder = job.open_packages_folder(run_dir, result)
    # Ctrl-C reaches this process as SIGTERM, which would otherwise end it before the folder below is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with scratch_folder() as scratch:
        caches = ProgramCaches(settings, job.chosen_cache_dir(run_dir), scratch)
        with closing(RecordedRun(settings, folder, scratch)) as run:
            ending = run.record(caches, job.seed)
            result.caches = caches.finish(result.notes)
            processes = run.build()
        if not result.caches and not run.calls:
            raise Failed(_NOTHING_TO_WARM)
        if not result.caches and not processes:
            raise Failed(f"each process that called a module {_KILLED}. End them with SIGTERM, or give warm.budget_s")
        for process in processes:
            if process.error:
                raise Failed(process.error)
        _add_notes(result, ending, processes, run.lost_processes)
        result.speedup = result.speedup_low = result.speedup_high = 1.0
        result.calls_recorded = run.calls
        if processes:
            _add_modules(result, processes, run_dir)
            _add_speedup(result, processes)
            result.allow = _consent_needed(processes)
            result.calls_covered_pct = min(100 * sum(process.covered_calls for process in processes) / run.calls, 100)
        events.produced(*(path for name in result.packages or () for path in (folder / name).iterdir()))
        if not settings.check:
            events.produced(*(Path(str(cache.folder)) for cache in result.caches.values() if cache.files))
        if result.packages and settings.compare and not settings.check:
            if ending.hit_time_limit or ending.left_a_process:
                result.notes.append("The program does not end by itself, so it was not run again to compare.")
            else:
                run.compare(result, processes)
    # Last, since it opens the GPU, which the program may need whole.
    _add_device(result, processes, writes_stamp=not settings.check)
    return result


def _add_notes(result: WarmResult, ending: Ending, processes: list[Findings], lost_processes: int) -> None:
    if ending.hit_time_limit:
        result.notes.append("The budget ended the program, so only its calls until then were recorded.")
    if ending.leaves_it_running:
        result.notes.append("The program's server is still running. Start it again under exec to use the packages.")
    if lost_processes:
        result.notes.append(f"{lost_processes} of the program's processes {_KILLED}, so their calls are left out.")
    result.notes += dict.fromkeys(note for process in processes for note in process.notes)
    result.budget_used_up = any(process.budget_used_up for process in processes)


def _named(processes: list[Findings], total_s: float) -> dict[str, RecordedModule]:
    """Those worth a line in the summary. Findings on one class that say the same become one."""
    merged: dict[object, RecordedModule] = {}
    for module in (module for process in processes for module in process.modules):
        first = merged.setdefault((module.result.class_name, module.package, module.result.why_eager), module)
        if first is not module:
            first.seconds += module.seconds
            first.shapes += module.shapes
    named: dict[str, RecordedModule] = {}
    seen: Counter[str] = Counter()
    for module in merged.values():
        name = module.result.class_name
        if module.seconds >= MIN_SHARE * total_s or module.is_outermost or module.result.engine:
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = module
    return named


def _add_modules(result: WarmResult, processes: list[Findings], run_dir: Path) -> None:
    total_s = sum(process.seconds for process in processes)
    modules = _named(processes, total_s)
    plans = {}
    for name, module in modules.items():
        if calls := {tuple(shape.sizes): shape.calls for shape in module.shapes}:
            plans[name] = Plan.listing(name, module.axes, calls, steps={})
    table = ShapeTable(run_dir / SHAPES_FILE, list(plans.values()))
    for name, module in modules.items():
        result.networks[name] = module.result
        module.result.time_pct = round(100 * min(module.seconds / total_s, 1.0), 3)
        if name in plans:
            _add_shapes(table, plans[name], module)
        if module.eager_where:
            result.notes.append(f"{name} stays eager where {module.eager_where}: it was faster there.")
    result.add_up()
    result.packages = sorted({str(module.package) for module in modules.values() if module.result.engine})


def _add_shapes(table: ShapeTable, plan: Plan, module: RecordedModule) -> None:
    for sizes, shape in {tuple(shape.sizes): shape for shape in module.shapes}.items():
        outcome = "eager" if not shape.is_served else "ok" if shape.measures else "in_range"
        table.add(plan, [sizes], outcome, "", **shape.measures)
        if shape.is_served and module.was_cached:
            table.cached[plan.network].add(sizes)
    module.result.shapes_planned = module.result.shapes_possible = len(plan)
    table.fill_counters(plan, module.result, only_listed=False)


def _add_speedup(result: WarmResult, processes: list[Findings]) -> None:
    """Over all processes, by the time that each spent in modules."""
    faster = [process for process in processes if process.packaged_modules()]
    total_s = sum(process.seconds for process in processes)

    def overall(part: str) -> float:
        saved_s = sum(process.seconds * (1 - 1 / getattr(process.measured.speedup, part)) for process in faster)
        return round(total_s / (total_s - saved_s), 3)

    result.speedup, result.speedup_low, result.speedup_high = map(overall, ("median", "low", "high"))
    result.persistent = result.speedup_low > 1
    result.threads = max(process.threads for process in processes)
    result.extra_memory_mib = round(max((process.measured.extra_memory_mib for process in faster), default=0.0), 1)
    result.first_call_extra_s = round(max((process.measured.first_call_extra_s for process in faster), default=0.0), 3)
    result.break_even_calls = max((process.measured.break_even_calls for process in faster), default=0) or None


def _consent_needed(processes: list[Findings]) -> list[str]:
    kept = [module for process in processes for module in process.packaged_modules()]
    names = ["no_grad"] if any(module.has_gradients_on for module in kept) else []
    lower = [name for name in PRECISIONS[1:] if any(module.result.precision == name for module in kept)]
    # The lowest allows the others.
    return names + lower[-1:]


def _add_device(result: WarmResult, processes: list[Findings], *, writes_stamp: bool) -> None:
    # Importing torch takes seconds, and the program must not share the processor with that.
    from runner.workload.hardware import open_device

    devices = {process.device for process in processes if process.device}
    if result.caches and writes_stamp:
        # Its kernels may be for the accelerator.
        devices = devices or {"auto"}
    for name in devices:
        kind, _, index = name.partition(":")
        device = open_device(DeviceSettings(backend="cpu" if kind == "cpu" else "auto", index=int(index or 0)))
        result.backend = device.backend.name
        events.record(device=device.facts())
        if writes_stamp and result.cache_dir:
            write_stamp(Path(result.cache_dir), device.fingerprint())
