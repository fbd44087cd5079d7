"""Hooks into libraries that compile on first use. They make a moved cache usable, and count its hits and misses."""

import importlib

from ..intercept import after_import
from ..messages import warn_about_fault

# The library's module, and ours that is installed right after it.
_HOOKS = {
    "torch": "records",
    "torch._inductor.compile_fx": "inductor",
    "triton.runtime.cache": "triton",
    "torch.utils.cpp_extension": "cpp_extension",
    "numba.core.dispatcher": "numba",
    "aiter.jit": "aiter",
}


def wait_for_libraries(settings_json: str) -> None:
    for library, ours in _HOOKS.items():

        def install(ours: str = ours) -> None:
            try:
                from . import records

                records.start(settings_json)
                if ours != "records":
                    importlib.import_module(f"{__name__}.{ours}").install()
            except Exception as error:  # noqa: BLE001 - a fault of ours must not break the import
                warn_about_fault(f"the {ours} cache is left to its library", error)

        after_import(library, install)
