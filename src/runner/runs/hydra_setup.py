"""What Hydra's settings ask for around a job: its variables, its working directory, and callbacks."""

import functools
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import interpolation
from runner.config.jobs import Setup
from runner.config.reading import trees
from runner.config.request import Work
from runner.config.sweeps import Sweep
from runner.errors import EXIT_FAILED, Failed, Refused, one_line, refusing
from runner.formats import typed
from runner.formats.run_record import Record, read_result
from runner.process.descendants import START_VARIABLE
from runner.runs.child import JobOutcome
from runner.runs.directory import Run


@contextmanager
def applied(setup: Setup, directory: Path) -> Iterator[None]:
    """In this process too, so that inputs are checked and recorded as the job will see them."""
    here = Path.cwd()
    with env_override(setup.env_set), ExitStack() as undo:
        if setup.chdir:
            undo.enter_context(env_override({START_VARIABLE: str(here)}))
            os.chdir(directory)
            undo.callback(os.chdir, here)
        yield


def hydra_config(hydra: dict[str, Any], settings: dict[str, Any]) -> DictConfig:
    """The config as callbacks and plug-ins know it from any Hydra application."""
    interpolation.register_resolvers()
    given: Any = {**hydra, "mode": hydra["mode"] and hydra["mode"].upper()}
    try:
        node = OmegaConf.merge(OmegaConf.structured(HydraConf), given)
    except OmegaConfBaseException as error:
        raise Refused(f"hydra.{error.full_key}: {str(error).splitlines()[0]}") from error
    config = OmegaConf.create({**typed.plain(settings), "hydra": node})
    HydraConfig.instance().set_config(config)
    return config


def load_callbacks(setup: Setup) -> Callbacks:
    return _load_callbacks(json.dumps(setup.callbacks))


@functools.cache
def _load_callbacks(settings: str) -> Callbacks:
    """Cached, because one callback sees the start of a sweep and all its points."""
    escaped = trees.map_text(json.loads(settings), lambda _, text: typed.escape_interpolation(text))
    with refusing("hydra.callbacks", HydraException, OmegaConfBaseException):
        return Callbacks(OmegaConf.create({"hydra": {"callbacks": escaped}}))


def finish_run(run: Run, work: Work, task: Callable[[Run], JobOutcome], levels: tuple[str, ...]) -> Record:
    """`levels` are `run`, `multirun` and `job`, the outermost first. Each has a hook for its start and its end."""
    return run.finish(functools.partial(_with_callbacks, work, task, levels) if work.setup.callbacks else task)


def _with_callbacks(work: Work, task: Callable[[Run], JobOutcome], levels: tuple[str, ...], run: Run) -> JobOutcome:
    first = work.known_points[0].work if isinstance(work, Sweep) else work
    config = hydra_config(work.setup.hydra, first.stored())
    callbacks = load_callbacks(work.setup)
    name = {"config_name": config.hydra.job.config_name}
    with _logged_to(run):
        for level in levels:
            of_level = {"task_function": task} if level == "job" else name
            getattr(callbacks, f"on_{level}_start")(config=config, **of_level)
    outcome = JobOutcome(EXIT_FAILED, "the runner was cut short")
    try:
        outcome = task(run)
    except (Refused, Failed) as error:
        outcome = JobOutcome(EXIT_FAILED, str(error))
        raise
    finally:
        returned = JobReturn(
            overrides=list(config.hydra.overrides.task),
            cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
            hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
            working_dir=str(Path.cwd()),
            task_name=run.record.name,
            status=JobStatus.FAILED if outcome.exit_code else JobStatus.COMPLETED,
            _return_value=Failed(str(outcome.error)) if outcome.exit_code else read_result(run.directory),
        )
        arguments = {"job": {"job_return": returned}, "run": {"job_return": returned, **name}, "multirun": name}
        with _logged_to(run):
            for level in reversed(levels):
                getattr(callbacks, f"on_{level}_end")(config=config, **arguments[level])
    return outcome


@contextmanager
def _logged_to(run: Run) -> Iterator[None]:
    """Hydra turns a callback's exception into a warning, and callbacks report through `logging`."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            error = record.exc_info and record.exc_info[1]
            run.say(record.getMessage() + (f": {one_line(error)}" if error else ""))

    root, handler = logging.getLogger(), Handler()
    level = root.level
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
    for warning in caught:
        run.warn(str(warning.message))
