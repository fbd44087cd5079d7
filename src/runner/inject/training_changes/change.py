"""What a change provides. The job reads these modules too, so `install` is given torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# A trial turns changes off for some steps, and learns which of them the script gives anything to do.
switched_off: set[str] = set()
reached: set[str] = set()


def is_on(name: str) -> bool:
    """A switchable change asks this at each use, once its own checks have passed."""
    reached.add(name)
    return name not in switched_off


@dataclass(frozen=True)
class Seen:
    # Shares of a step, by the names of a profile's `mean_step` without `_us`.
    shares: dict[str, float]
    # The share of the step in which the script waits for its loader, without the profiler.
    loading: float
    device: str
    world_size: int
    threads: int
    # Those that each rank can have.
    cores: int
    has_convolutions: bool
    is_16_bit: bool
    has_fast_bfloat16: bool
    is_compiled: bool
    # The `fused` and `foreach` that the optimizer has, if it has them.
    optimizer: dict[str, bool | None]
    # Of the loader that the training reads: see `loaders.describe`. Empty if there is none.
    loader: dict[str, Any] = field(default_factory=dict)
    has_ddp: bool = False
    # The changes of `registry.PROBED` that had something to do.
    reached: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Proposal:
    # A guess at the share of the step that it saves.
    saving: float
    # What `install` gets. It is stored as JSON.
    value: Any
    # The same change in the user's own source.
    source: str


@dataclass(frozen=True)
class Change:
    """It needs consent if `formats/consent.py` has its name. Otherwise it must give the plain run's result always."""

    name: str
    # A text says why it is not tried.
    propose: Callable[[Seen], Proposal | str]
    # Gets torch and the proposal's value, right after the program has imported torch.
    install: Callable[[Any, Any], None]
    # Patterns for the line of the user's source to edit, the best first.
    places: tuple[str, ...]
    # Whether it asks `is_on`, so that one process can time steps with and without it.
    is_switchable: bool = False
    # Whether it changes the numbers beyond rounding, so that its trial gets wider limits.
    lowers_precision: bool = False
    # What a trial may take besides its steps.
    start_up_s: float = 0.0
