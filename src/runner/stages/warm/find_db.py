"""What MIOpen's search results hold, against what a plan needs."""

from collections.abc import Container, Iterable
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

    def holds(self, listing: Listing, shape: Shape, ran: Container[Shape] = ()) -> bool:
        """Whether this shape was run here before, and no problem is missing.

        One whose problems all came with MIOpen, or that has none, leaves no line of its own: only `ran` can tell.
        """
        problems = listing.problems.get(shape)
        if problems is None or self.count(problems) < len(problems):
            return False
        return shape in ran or not self.own.isdisjoint(problems)


def shipped_for(gpu: str) -> set[str]:
    return miopen.keys_in(miopen.system_dbs(gpu, miopen.system_db_folders(Path(torch.__file__).parent)))


def read_for(target: miopen.MiopenTarget, folder: Path) -> FindDb:
    return FindDb(miopen.keys_in(target.user_dbs(folder)), shipped_for(target.gpu))
