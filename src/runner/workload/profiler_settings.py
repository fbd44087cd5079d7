"""The `profiler` group: which training steps to record, and how much of them."""

from dataclasses import dataclass

from runner.typed import require_at_least


@dataclass(frozen=True)
class ProfilerSettings:
    wait: int = 12
    warmup: int = 5
    active: int = 3
    repeat: int = 1
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False

    def __post_init__(self) -> None:
        require_at_least(self, 0, "wait", "warmup")
        require_at_least(self, 1, "active", "repeat")
