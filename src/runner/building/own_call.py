"""The package for a module that cannot be exported. It has no code: CUDA graphs capture the module's own call."""

import dataclasses
from pathlib import Path

import torch

from ..errors import Failed
from ..packages.accuracy import KEEP
from ..packages.appending import Appending
from ..packages.engines.engine import Engine
from ..packages.manifest import CAPTURED, Manifest
from . import decoders
from .graphs.gpu_graph import why_sizes_cannot_be_captured
from .target import Target
from .trial_calls import Behaviour


@dataclasses.dataclass(frozen=True)
class OwnCall:
    """It takes the place of an `Export`."""

    target: Target
    behaviour: Behaviour
    why_not_exported: str
    can_speculate = False
    why_not_capturable = None

    def build(self, engine: Engine, folder: Path, precision: str = KEEP) -> Manifest:
        target = self.target
        if engine.captured != "always":
            raise Failed(self.why_not_exported)
        if problem := why_sizes_cannot_be_captured(target):
            raise Failed(f"{self.why_not_exported}, and {problem}")
        grown: dict[int, int] = {}
        if target.inputs.appends_in_place:
            with target.autocasting(), target.checking_indices():
                appending = Appending(target.inputs, decoders.example_for_code(target))
                *_, grown = appending.call(target.eager, target.arguments)
        reads = enumerate(self.behaviour.log.values)
        return dataclasses.replace(
            self.behaviour.manifest(),
            engine=engine.name,
            strategy=CAPTURED,
            captures_module=True,
            bindings={str(position): position for position, value in reads if isinstance(value, torch.Tensor)},
            passed_through=sorted(grown.items()),
        )
