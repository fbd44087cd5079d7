"""Starts the features that the environment asks for, once the program has imported torch."""

import os
import sys

from . import variables
from .intercept import after_import
from .messages import warn_about_fault, warn_once


def wait_for_torch() -> None:
    # Read now, because a program may clear its environment before it imports torch.
    record_folder = os.environ.get(variables.RECORD_VARIABLE)
    exec_settings = os.environ.get(variables.EXEC_VARIABLE)
    tune_settings = os.environ.get(variables.BUILD_VARIABLE)
    profile_settings = os.environ.get(variables.PROFILE_VARIABLE)

    if bytecode_folder := os.environ.get(variables.BYTECODE_VARIABLE):
        from . import imports

        imports.speed_up(bytecode_folder, may_create=bool(tune_settings))

    if list_file := os.environ.get(variables.USERS_MODULES_VARIABLE):
        import atexit

        from .users_modules import append_users_modules

        atexit.register(append_users_modules, list_file)

    if exec_settings:
        from .compiler_hooks import wait_for_libraries

        wait_for_libraries(exec_settings)

    if tune_settings:
        from .build_at_exit import BuildAtExit

        tuning = BuildAtExit(tune_settings)

    def start() -> None:
        try:
            if tune_settings:
                watch_addresses()
                tuning.start_recording()
            elif record_folder:
                from .build_at_exit import start_recorder

                start_recorder(record_folder, keeps_calls=False)
            if profile_settings:
                from .profiling.program import install_in_descendant

                install_in_descendant(profile_settings)
            if exec_settings:
                _start_exec(exec_settings, with_packages=not record_folder and not tune_settings)
        except Exception as error:  # noqa: BLE001 - a fault of ours must not break `import torch`
            warn_about_fault("the program runs without it", error)

    def hide_wrappers() -> None:
        try:
            from ..packages.forwards import hide_from_dynamo

            hide_from_dynamo()
        except Exception as error:  # noqa: BLE001 - a fault of ours must not break the import
            warn_about_fault("torch.compile may make other graphs than it would", error)

    after_import("torch", start)
    if tune_settings or record_folder or exec_settings:
        after_import("torch._dynamo", hide_wrappers)


def watch_addresses() -> None:
    """Packages need it, under `exec` and through `runner.load`."""
    from ..packages.guards import weight_writes

    weight_writes.watch_addresses()
    after_import("torch._dynamo", weight_writes.hide_from_dynamo)


def _start_exec(settings_json: str, *, with_packages: bool) -> None:
    """A recording must see the modules' own calls, also if the warm job itself runs under `exec`."""
    import json

    from .environment import ExecSettings

    settings = ExecSettings(**json.loads(settings_json))
    if settings.results_folder and (sys.modules["torch"].version.hip or settings.find_db):
        from . import miopen

        miopen.install(settings)
    if settings.changes:
        from .training_changes import registry

        registry.install(settings.changes)
        tuned_with = settings.tuned_with_torch
        if tuned_with not in (None, version := str(sys.modules["torch"].__version__)):
            warn_once("tuning", f"the tuning was measured with torch {tuned_with}, and this is {version}")
    if (settings.packages_folder or settings.timed_classes) and with_packages:
        from .serve import use_packages

        watch_addresses()
        use_packages(settings)
