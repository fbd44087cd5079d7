"""Handing a sweep's points to one of Hydra's launcher plugins."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext

from runner.config.catalog import Catalog
from runner.config.groups import hydra_session, quoted
from runner.config.reading import trees
from runner.formats.typed import escape_interpolation


def launch_points(settings: dict[str, Any], directory: Path, count: int, task: Callable[[Any], None]) -> None:
    """Have the launcher call `task` for each point, with a config whose `point` is the point's number.

    The points are composed and stored already, so all that travels is that number.
    """
    words = [f"hydra.sweep.dir={quoted(escape_interpolation(str(directory)))}", "hydra.output_subdir=null"]
    words += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    with hydra_session(words, Catalog()) as config:
        config.hydra.launcher = trees.map_text(settings, lambda _, text: escape_interpolation(text))
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
    for returned in launcher.launch([[f"+point={index}"] for index in range(count)], initial_job_idx=0):
        # Reading the value raises what the task raised.
        _ = returned.return_value
