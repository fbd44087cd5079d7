"""An eager pass on ROCm: runs the shapes whose problems MIOpen's caches lack, and counts what arrived there."""

import functools
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from runner.backends.kernel_cache import Store
from runner.backends.rocm import routes
from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE, remove_time_stamps
from runner.backends.rocm.probe import MiopenFiles
from runner.errors import Refused
from runner.formats.files import write_text
from runner.process import events
from runner.stages.warm.context import Context
from runner.stages.warm.convolutions.exec_forecast import forecast_exec, report_misses
from runner.stages.warm.convolutions.find_db import FindDb, keys_in, shipped_for
from runner.stages.warm.convolutions.listing import Listing
from runner.stages.warm.convolutions.pieces import PIECE_PROBLEMS, PieceCaller, merge_piece
from runner.stages.warm.convolutions.problems import list_all
from runner.stages.warm.modes.shape_runs import ShapeCaller, in_running_order, run_shapes, skip_cached
from runner.stages.warm.modes.warmed_shapes import WarmedShapes
from runner.stages.warm.shapes.plan import Shape

# Starting a worker takes seconds, which only this many searches repay.
_FEWEST_PROBLEMS_FOR_PIECES = 200


def fill_miopen(context: Context, store: Store, files: MiopenFiles) -> dict[str, set[Shape]]:
    """Returns the planned shapes that the cache now serves, by network."""
    result, check = context.result, context.job.warm.check
    folder, kernels_folder = store.folders[USER_DB_VARIABLE], store.folders[KERNELS_VARIABLE]
    if not check:
        merge_piece(folder)
        remove_time_stamps(folder)
    listings, planned = list_all(context, beyond_plan=True)
    before = FindDb(keys_in(files.find_db(folder)), shipped_for(files.gpu))
    if not check and (warning := before.size_warning(planned)):
        events.say(warning)
        result.notes.append(warning)
    kernels_are_there = not before.own or bool(files.kernel_dbs(kernels_folder))
    if not kernels_are_there:
        result.notes.append(
            "MIOpen's search results were there but its compiled kernels were not, so none was skipped."
        )

    warmed_shapes = {network.name: WarmedShapes(context, network, folder) for network, _ in context.work}
    usable = before if kernels_are_there else FindDb(set(), set())
    pending = {}
    for _, plan in context.work:
        name = plan.network
        ran_before = warmed_shapes[name].read() if kernels_are_there else set()
        pending[name] = skip_cached(context, plan, functools.partial(usable.holds, listings[name], ran=ran_before))
        if check:
            context.table.add(plan, pending[name], "missing", "not in MIOpen's caches")
            pending[name] = []

    queue = in_running_order(context, pending)
    new_problems = len(planned) - before.count(planned)
    if new_problems >= _FEWEST_PROBLEMS_FOR_PIECES and len(before.own) + new_problems > PIECE_PROBLEMS:
        with closing(PieceCaller(context.job, queue, listings, folder)) as caller:
            ran = run_shapes(context, queue, caller, warmed_shapes)
    else:
        ran = run_shapes(context, queue, ShapeCaller(context.device, context.job.seed), warmed_shapes)

    find_db = files.find_db(folder)
    after = FindDb(keys_in(find_db), before.shipped)
    result.conv_problems_cached = after.count(planned)
    events.produced(*filter(None, [find_db]), *files.kernel_dbs(kernels_folder))
    for _, plan in context.work:
        name, listing = plan.network, listings[plan.network]
        context.table.set_coverage(plan, functools.partial(after.holds, listing, ran=warmed_shapes[name].read()))
        if listing.problems and not any(listing.problems.values()):
            result.notes.append(f"{name} has no convolution, so MIOpen has nothing to keep for it.")
        needed = _problems_of(listing, ran[name])
        if unrecorded := len(needed) - after.count(needed):
            finding = f"{name}: {unrecorded:,} of the {len(needed):,} problems that ran are not in {folder}"
            (context.failures if after.own.isdisjoint(needed) else result.notes).append(f"{finding} for {files.gpu}")

    if not check:
        _list_shipped_problems(context, listings, after, routes.shipped_keys_path(folder, files.target))
        store_route(folder, files, None)
    warmed = routes.warmed_keys(folder, files.target, files.find_db_name)
    forecast_exec(context, listings, warmed)
    report_misses(context, folder, warmed)
    return context.table.served


def store_route(folder: Path, files: MiopenFiles, route: routes.Route | None) -> None:
    """None keeps the route that an earlier run measured."""
    try:
        route = route or routes.read_route(folder, files.target).route
    except (OSError, ValueError) as error:
        raise Refused(f"{error}; delete that file to measure the route again") from error
    write_text(routes.route_path(folder, files.target), routes.RouteFile(files.find_db_name, route).text())


def _problems_of(listing: Listing, shapes: set[Shape]) -> set[str]:
    return {key for shape in shapes for key in listing.problems.get(shape, ())}


def _list_shipped_problems(context: Context, listings: Mapping[str, Listing], find_db: FindDb, path: Path) -> None:
    """`exec` cannot afford to read the shipped find-db, and may adapt only to problems whose kernels are compiled."""
    served = {key for name, shapes in context.table.served.items() for key in _problems_of(listings[name], shapes)}
    if shipped := (served & find_db.shipped) - find_db.own:
        earlier = keys_in(path if path.exists() else None)
        write_text(path, "".join(f"{key}\n" for key in sorted(shipped | earlier)))
