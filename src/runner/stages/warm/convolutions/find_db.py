"""What MIOpen's search results hold, against what a plan needs."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.backends.rocm import folders
from runner.backends.rocm.find_db import SLOW_FROM_LINES, read_keys
from runner.errors import Refused
from runner.stages.warm.convolutions.listing import Listing
from runner.stages.warm.shapes.plan import Shape


@dataclass(frozen=True)
class FindDb:
    own: set[str]
    # What AMD ships. MIOpen may never copy these to the user's file, and their kernels still need compiling.
    shipped: set[str]

    def count(self, problems: Iterable[str]) -> int:
        return sum(problem in self.own or problem in self.shipped for problem in problems)

    def holds(self, listing: Listing, shape: Shape, ran: Container[Shape] = ()) -> bool:
        """Whether this shape was run here before, and no problem is missing.

        One whose problems all came with MIOpen, or that has none, leaves no line of its own: only `ran` can tell.
        """
        problems = listing.problems.get(shape)
        if problems is None or not all(problem in self.own or problem in self.shipped for problem in problems):
            return False
        return shape in ran or not self.own.isdisjoint(problems)

    def size_warning(self, planned: set[str]) -> str | None:
        lines = len(self.own | (planned - self.shipped))
        if lines < SLOW_FROM_LINES or lines == len(self.own):
            return None
        return (
            f"Warning: this plan makes the find-db {lines:,} lines long. MIOpen reads the whole file whenever it "
            f"stores a result, so above {SLOW_FROM_LINES:,} lines every miss is slow. Use exec with a smaller grid."
        )


def keys_in(path: Path | None) -> set[str]:
    try:
        return read_keys(path) if path else set()
    except OSError as error:
        raise Refused(f"cannot read the find-db {path}: {error.strerror}") from error


def shipped_for(gpu: str) -> set[str]:
    memory_map = Path("/proc/self/maps").read_text(errors="replace")
    return keys_in(folders.shipped_find_db(gpu, folders.shipped_folders(Path(torch.__file__).parent, memory_map)))
