"""The `profiler` group: which training steps to record, and how much of them."""

from dataclasses import dataclass

from runner.formats.typed import require_at_least


@dataclass(frozen=True)
class ProfilerSettings:
    # Steps to skip, to record and discard, and to keep; all three `repeat` times.
    wait: int = 12
    warmup: int = 5
    active: int = 3
    repeat: int = 1
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    # The ranks to record; all if not given.
    ranks: list[int] | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 0, "wait", "warmup")
        require_at_least(self, 1, "active", "repeat")
        if self.ranks is not None and (not self.ranks or min(self.ranks) < 0):
            raise ValueError("ranks must list at least one rank, counted from 0")

    @property
    def updates_needed(self) -> int:
        """The schedule starts after the first optimizer step."""
        return 1 + (self.wait + self.warmup + self.active) * self.repeat
