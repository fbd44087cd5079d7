"""What `dispatch.py` needs of a strategy. The guards, the validation and the fall-back are the same for all."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn


class FallBack(Exception):
    """This call must run eagerly, and nothing was changed. The message completes "a call with"."""


class OtherWeights(FallBack):
    """The package is of a lower precision, and its error was measured with other weights."""


class Strategy(Protocol):
    """A package's loaded code. It is made from the package's folder, its manifest and the device."""

    def prepare(self, eager: Callable[[], Any]) -> Any:
        """Returns the output of the first eager call, from which it may take what the package does not store."""

    def follow(self, values: list[Any]) -> None:
        """Gets the values of the manifest's reads before each call."""

    def run(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The module's outputs, flat."""

    def release(self) -> None:
        """Lets go of the module's weights."""
