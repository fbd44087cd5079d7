"""What an engine provides: it builds a package's code from an exported program, and loads that code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from runner.backends.backend import Backend


class LoadedCode(Protocol):
    """Code that holds no weights. It takes and returns flat lists of tensors, and checks nothing."""

    def constant_names(self) -> list[str]: ...

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None: ...

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]: ...


@dataclass(frozen=True)
class Engine:
    name: str
    # A package is built again when these change.
    settings: Mapping[str, Any]
    # Why this machine cannot build for a back end, or None if it can.
    why_unavailable: Callable[[Backend], str | None]
    build: Callable[["torch.export.ExportedProgram", Path], None]
    # Gets the code's file and the device's index.
    load: Callable[[Path, int | None], LoadedCode]
