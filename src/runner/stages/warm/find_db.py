"""What MIOpen's search results hold, against what a plan needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.caches import miopen
from runner.stages.warm.listing import Listing
from runner.stages.warm.plan import Shape


@dataclass(frozen=True)
class FindDb:
    own: set[str]
    # What AMD ships. MIOpen may never copy these to the user's file, and their kernels still need compiling.
    shipped: set[str]

    def count(self, problems: Iterable[str]) -> int:
        return sum(problem in self.own or problem in self.shipped for problem in problems)

    def holds(self, listing: Listing, shape: Shape) -> bool:
        """Whether this shape was run here before: no problem is missing, and not all of them came with MIOpen."""
        problems = listing.problems.get(shape, frozenset())
        return not self.own.isdisjoint(problems) and self.count(problems) == len(problems)


def system_db_folders() -> list[Path]:
    return miopen.system_db_folders(Path(torch.__file__).parent)


def read_for(target: miopen.MiopenTarget, folder: Path) -> FindDb:
    return FindDb(miopen.keys_in(target.user_dbs(folder)), miopen.keys_in(target.system_dbs(system_db_folders())))
