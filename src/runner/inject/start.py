"""Starts the features that the environment asks for, once the program has imported torch."""

import os

from .after_import import after_import
from .messages import warn_about_fault
from .variables import EXEC_VARIABLE, RECORD_VARIABLE


def wait_for_torch() -> None:
    # Read now, because a program may clear its environment before it imports torch.
    record_folder, exec_settings = os.environ.get(RECORD_VARIABLE), os.environ.get(EXEC_VARIABLE)

    def start() -> None:
        try:
            if record_folder:
                from .record_calls import record_calls

                record_calls(record_folder)
            if exec_settings:
                from .convolution_hook import install

                install(exec_settings)
        except Exception as error:  # noqa: BLE001 - a fault of ours must not break `import torch`
            warn_about_fault("the program runs without it", error)

    after_import("torch", start)
