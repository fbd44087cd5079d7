"""`warm.mode=aot`: one checked package for each network, built unless the cache has it."""

import logging
import os
import shutil
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

from runner.backends.cache_folder import default_cache_dir, only_writer
from runner.backends.registry import INDUCTOR, INDUCTOR_VARIABLE
from runner.display.units import duration
from runner.errors import CacheMismatch, Failed, one_line
from runner.formats.files import ensure_writable
from runner.process import events
from runner.serving import packages
from runner.serving.packages import Manifest
from runner.stages.warm.checks.fresh_process import all_gain, call_in_fresh_process
from runner.stages.warm.context import Context
from runner.stages.warm.convolutions.problems import list_all
from runner.stages.warm.modes.aot.export import Export
from runner.stages.warm.modes.aot.package_check import Checked, check_package
from runner.stages.warm.shapes.plan import Plan, Shape
from runner.workload.networks import Network

_log = logging.getLogger(__name__)
# A build's time on two cores, for the estimate alone: a fixed part, and a part for each of the module's tensors.
_BUILD_S, _BUILD_PER_TENSOR_S = 10.0, 0.12


def build_packages(context: Context) -> None:
    result, settings = context.result, context.job.warm
    cache_dir = context.job.chosen_cache_dir(context.run_dir) or default_cache_dir()
    result.cache_dir, result.cache_folders = str(cache_dir), [str(cache_dir)]
    if not settings.check:
        ensure_writable(cache_dir / packages.FOLDER, "the cache; warm.cache_dir chooses another")
        total_s = sum(_expected_build_s(network) for network, _ in context.work)
        events.say(f"building takes about {duration(total_s)}, unless the cache has the packages")
    if settings.fresh:
        os.environ[INDUCTOR_VARIABLE] = str(cache_dir / INDUCTOR.part)
    list_all(context, beyond_plan=False)
    probes = {}
    for network, plan in context.work:
        try:
            if probe := _provide_package(context, network, plan, cache_dir / packages.FOLDER):
                probes[network.name] = probe
        except Exception as error:  # noqa: BLE001 - recorded as the failure of this network, and the next goes on
            _log.exception("no package for %s", network.name)
            cause = str(error) if isinstance(error, Failed | CacheMismatch) else f"the build failed: {one_line(error)}"
            context.table.add(plan, list(plan), "failed", cause)
    if probes:
        for name, calls in call_in_fresh_process(context, probes, "package").items():
            result.networks[name].first_call_s = calls.seconds[0]
        result.persistent = all_gain([result.networks[name] for name in probes])


def _provide_package(context: Context, network: Network, plan: Plan, root: Path) -> list[Shape]:
    """Find or build the package and check it. Returns a shape that it serves, unless the budget left no time."""
    task = events.Task(f"{network.name}: exporting", 1)
    export = Export(network, plan)
    task.advance()
    folder = root / f"{network.name}-{export.key}"
    only_check = context.job.warm.check
    with nullcontext() if only_check else only_writer(root / f".{folder.name}.lock"):
        manifest = _existing(context, folder)
        cached = manifest is not None
        if manifest:
            events.say(f"{network.name}: the cache has its package, so nothing is built")
        elif only_check:
            raise Failed(f"{root.parent} has no package for this network, range and machine")
        elif not context.budget.allows(expected_s := _expected_build_s(network)):
            context.result.notes.append(
                f"{network.name} was not built: that takes about {duration(expected_s)}, and cannot be done in parts."
            )
            return []
        else:
            manifest = _build(export, network, folder)
        try:
            checked = check_package(context, network, plan, folder, manifest)
        except Exception:
            if not cached:
                shutil.rmtree(folder)
            raise
        if not only_check:
            manifest.warmed_at = time.time()
            manifest.write(folder)
    events.produced(*folder.iterdir())
    return [_record(context, plan, manifest, checked, cached)]


def _existing(context: Context, folder: Path) -> Manifest | None:
    if not (folder / packages.MANIFEST).exists():
        return None
    try:
        manifest = Manifest.read(folder)
        manifest.verify_files(folder)
    except CacheMismatch as error:
        if context.job.warm.check:
            raise
        context.result.notes.append(f"{error}, so the package was built again.")
        return None
    return manifest


def _build(export: Export, network: Network, folder: Path) -> Manifest:
    # Whatever is here has no valid manifest, so no reader uses it: an interrupted build, or a damaged one.
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    task = events.Task(f"{network.name}: compiling", 1, _expected_build_s(network))
    try:
        manifest = export.compile(folder)
    except Exception:
        shutil.rmtree(folder)
        raise
    task.advance()
    return manifest


def _record(context: Context, plan: Plan, manifest: Manifest, checked: Checked, cached: bool) -> Shape:
    served: list[Shape] = []
    failed: dict[str, list[Shape]] = defaultdict(list)
    for shape in plan:
        if shape in checked.errors:
            failed[checked.errors[shape]].append(shape)
        elif not manifest.domain.serves(plan.named(shape)):
            failed["the exported graph does not hold for this shape"].append(shape)
        else:
            served.append(shape)
    for error, shapes in failed.items():
        context.table.add(plan, shapes, "failed", error)
    compared = [shape for shape in served if shape in checked.matched]
    for shape in compared:
        context.table.add(plan, [shape], "ok", "", **checked.matched[shape])
    context.table.add(plan, [shape for shape in served if shape not in checked.matched], "in_range")
    counts = context.result.networks[plan.network]
    if cached:
        context.table.mark_cached(plan, served)
    context.table.set_coverage(
        plan, lambda shape: shape not in checked.errors and manifest.domain.serves(plan.named(shape))
    )
    counts.speedup = checked.speedup()
    probe = compared[len(compared) // 2]
    counts.cold_call_s = manifest.build_s + checked.matched[probe]["first_call_s"]
    return probe


def _expected_build_s(network: Network) -> float:
    return _BUILD_S + _BUILD_PER_TENSOR_S * len(network.module.state_dict())
