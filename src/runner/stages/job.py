"""What every job has, and what the runner may ask of one without running it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from runner.formats.typed import Range

# Starts a line of `describe` about an input that only the running job can check.
NOT_READ_YET = "not read yet: "
# Starts a line of `describe` that a dry run prints, and a real run only logs.
DETAIL = "  "


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """A stage's job adds a field for each section of the config that the stage reads."""

    result_type: ClassVar[type]
    # The files and folders that the stage may write in its run's directory. None may be there before.
    run_files: ClassVar[tuple[str, ...]]

    # warm, profile, auto_settings or embed.
    stage: str
    # Part of the run's directory; the job file's name if not given.
    name: str = "job"
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    # The job fails at this time limit.
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        if self.timeout_s is not None and self.timeout_s <= 0:
            raise ValueError(f"timeout_s must be above 0, not {self.timeout_s:g}")

    @classmethod
    def implied_groups(cls, read: Callable[[str], Any]) -> dict[str, str]:
        """The options that follow from the other settings, for groups that the user has not chosen."""
        return {}

    @classmethod
    def implied_settings(cls, read: Callable[[str], Any]) -> dict[str, Any]:
        """Likewise for single settings. `read` gives a setting as text, or None if it cannot be known yet."""
        return {}

    @abstractmethod
    def describe(self) -> list[str]:
        """The plan in a few lines. Raises `Refused` if there can be none."""

    def input_files(self) -> dict[str, Path]:
        return {}

    @property
    def passes_on_input(self) -> bool:
        return False

    def own_files(self) -> tuple[str, ...]:
        """Those of `run_files` that this job writes."""
        return self.run_files

    def output_file(self) -> Path | None:
        return None

    def may_write(self, path: Path) -> bool:
        """Whether a later step's input, absent now, could come from this job."""
        return False

    def why_unread(self, key: str) -> str | None:
        return None

    def environment(self) -> dict[str, str | None]:
        """Variables to set, or with None to remove, before the child starts."""
        return {}
