"""Python runs this file at the start of every process that has this folder on its PYTHONPATH.

It runs the user's own `sitecustomize`, which it hides, and then waits until the program imports torch.
"""

import importlib
import importlib.machinery
import os
import sys

# The package is loaded under a private name, because the program may have a module of its own called `runner`.
_PACKAGE = "_accel_runner"
_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _run_users_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    search_path = list(sys.path)
    hidden = [(index, entry) for index, entry in enumerate(search_path) if os.path.abspath(entry) == _FOLDER]
    sys.path[:] = [entry for entry in search_path if os.path.abspath(entry) != _FOLDER]
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        # Some libraries build their workers' PYTHONPATH from sys.path.
        for index, entry in hidden:
            sys.path.insert(index, entry)


def _wait_for_torch() -> None:
    if _PACKAGE in sys.modules:
        return
    package = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(os.path.dirname(_FOLDER))]
    package.__spec__ = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    sys.modules[_PACKAGE] = package
    importlib.import_module(_PACKAGE + ".inject.start").wait_for_torch()


try:
    _run_users_sitecustomize()
finally:
    _wait_for_torch()
