"""`warm.mode=coverage`: the plan's convolution problems against a find-db, with no accelerator."""

import functools
from pathlib import Path

from runner.backends.rocm import folders as miopen
from runner.backends.rocm.exec_files import SHIPPED_KEYS_SUFFIX
from runner.backends.rocm.names import parse_gpu_name
from runner.errors import Refused
from runner.stages.warm.miopen.exec_forecast import FindDb, forecast_exec, keys_in, report_misses, shipped_for
from runner.stages.warm.miopen.listing import list_all
from runner.stages.warm.networks.context import Context
from runner.stages.warm.networks.plan import Shape


def report_coverage(context: Context) -> None:
    result = context.result
    folder = context.job.chosen_cache_dir(context.run_dir) or miopen.user_db_folder()
    if context.job.warm.cache_dir and not context.job.warm.fresh and not folder.exists():
        raise Refused(f"warm.cache_dir: {folder} does not exist")
    candidates = _read_find_dbs(folder, context.job.device.arch)
    listings, planned = list_all(context, beyond_plan=bool(candidates))
    # Results for another GPU or release are never used, so files are not added up.
    path, find_db = max(candidates.items(), key=lambda entry: entry[1].count(planned), default=(None, None))
    find_db = find_db or FindDb(set(), set())
    result.cache_dir = str(folder)
    result.conv_problems_cached = find_db.count(planned)
    for_arch = f" for {arch}" if (arch := context.job.device.arch) else ""
    others = f", the best of {len(candidates)} files" if len(candidates) > 1 else ""
    result.notes.append(
        f"Counted against {path}{others}." if path else f"There is no MIOpen find-db{for_arch} in {folder}."
    )
    if not context.device.backend.keeps_find_db:
        result.notes.append(f"These are the problems in the types used on {result.backend}; MIOpen's need device=rocm.")
    elif warning := find_db.size_warning(planned):
        result.notes.append(warning)
    warmed = find_db.own | _warmed_shipped_keys(path)
    forecast_exec(context, listings, warmed)
    results_folder = folder / miopen.RESULTS_PART if (folder / miopen.RESULTS_PART).is_dir() else folder
    report_misses(context, results_folder, warmed)
    for network, plan in context.work:
        listing = listings[network.name]
        cached: list[Shape] = []
        missing: list[Shape] = []
        for shape in plan:
            if shape in listing.errors:
                context.table.add(plan, [shape], "failed", listing.errors[shape])
            else:
                (cached if find_db.holds(listing, shape) else missing).append(shape)
        context.table.add(plan, cached, "cached")
        context.table.add(plan, missing, "missing")
        context.table.set_coverage(plan, functools.partial(find_db.holds, listing))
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
