"""Sets of time, as sorted intervals that do not touch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]


@dataclass(frozen=True)
class Intervals:
    start: Ints
    end: Ints

    @classmethod
    def union_of(cls, start: Ints, end: Ints) -> "Intervals":
        order = np.flatnonzero(end > start)
        order = order[np.argsort(start[order], kind="stable")]
        start, reach = start[order], np.maximum.accumulate(end[order])
        opens = np.ones(len(start), bool)
        opens[1:] = start[1:] > reach[:-1]
        return cls(start[opens], reach[np.roll(opens, -1)])

    @classmethod
    def between(cls, start: int, end: int) -> "Intervals":
        return cls.union_of(np.array([start]), np.array([end]))

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.union_of(np.concatenate([self.start, other.start]), np.concatenate([self.end, other.end]))

    def __invert__(self) -> "Intervals":
        limits = np.iinfo(np.int64)
        start, end = np.append(limits.min, self.end), np.append(self.start, limits.max)
        return Intervals(start[end > start], end[end > start])

    def __sub__(self, other: "Intervals") -> "Intervals":
        return ~(~self | other)

    def __and__(self, other: "Intervals") -> "Intervals":
        return self - ~other

    def pick(self, chosen: Ints) -> "Intervals":
        return Intervals(self.start[chosen], self.end[chosen])

    def total(self) -> int:
        return int((self.end - self.start).sum())

    def holds(self, times: Ints) -> Ints:
        return np.asarray(np.searchsorted(self.start, times, "right") > np.searchsorted(self.end, times, "right"))

    def totals_between(self, edges: Ints) -> Ints:
        """How much of the set lies between each edge and the next."""
        if not len(self.start):
            return np.zeros(len(edges) - 1, np.int64)
        begun = np.searchsorted(self.start, edges)
        whole = np.append(0, np.cumsum(self.end - self.start))[begun]
        beyond_edge = np.where(begun > 0, np.maximum(self.end[begun - 1] - edges, 0), 0)
        return np.asarray(np.diff(whole - beyond_edge))
