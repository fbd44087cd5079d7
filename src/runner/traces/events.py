"""A trace's events by their role, with what the analyses share: who launched what, and what lies inside what.

Before that, a trace loses its impossible times and is split by rank.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from runner.traces.trace import ASCEND_PROCESSES, Ints, NotATrace, Role, Trace, roles_of

DEVICE_WORK = (Role.KERNEL, Role.COLLECTIVE, Role.COPY)
_DAY_NS = 24 * 3600 * 10**9
# A kernel may begin shortly before the one in front of it ends, but it cannot be over by then.
_OVERRUN_NS = 10_000
_KERNEL_LAUNCH = re.compile(r"Launch\w*Kernel|GraphLaunch")
_GRAPH_LAUNCH = re.compile("GraphLaunch")


@dataclasses.dataclass(frozen=True)
class Intervals:
    """A set of times, as sorted intervals that do not touch."""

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


class Events:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.roles = trace, roles_of(trace)
        _clip_overruns(trace, self.where(Role.KERNEL))
        self.work = trace.by_start(self.where(*DEVICE_WORK))
        self.on_device = bool(len(self.work) or len(self.where(Role.VENDOR_COMPUTE)))
        self._origin = int(trace.start.min())
        self._length = int(trace.end.max()) - self._origin + 1

    def where(self, *roles: Role) -> Ints:
        return np.flatnonzero(np.isin(np.arange(len(Role)), roles)[self.roles]).astype(np.int32)

    def time_of(self, *roles: Role) -> Intervals:
        return self.union(self.where(*roles))

    def union(self, events: Ints) -> Intervals:
        return Intervals.union_of(self.trace.start[events], self.trace.end[events])

    def lengths(self, events: Ints) -> Ints:
        return np.asarray(self.trace.end[events] - self.trace.start[events])

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """When the work begins and ends: the device's, or else the host's."""
        vendor = self.where(Role.VENDOR_COMPUTE, Role.VENDOR_COMMUNICATION)
        if self.on_device:
            work = np.append(vendor, self.where(Role.COPY)) if len(vendor) else self.work
        else:
            work = self.where(Role.OPERATOR, Role.HOST_COLLECTIVE, Role.LOADER)
        if not len(work):
            path = self.trace.source.path
            raise NotATrace(f"{path} is not a PyTorch or Ascend trace: it has no kernel and no operator")
        return int(self.trace.start[work].min()), int(self.trace.end[work].max())

    @functools.cached_property
    def launch(self) -> Ints:
        """For each of `work`, the event that launched it, or -1."""
        trace, launches = self.trace, self.where(Role.LAUNCH)
        launches = launches[trace.link[launches] >= 0]
        if not len(launches):
            return np.full(len(self.work), -1, np.int32)
        launches = launches[np.argsort(trace.link[launches], kind="stable")]
        found = launches[np.searchsorted(trace.link[launches], trace.link[self.work]).clip(max=len(launches) - 1)]
        return np.where(trace.link[found] == trace.link[self.work], found, -1)

    def shares_without_kernel(self) -> dict[str, float]:
        """One launch of a graph may be most of a step, so graphs are also counted by themselves."""
        trace = self.trace
        launches = trace.named(_KERNEL_LAUNCH, self.where(Role.LAUNCH))
        if len(self.work):
            launches = launches[trace.link[launches] >= 0]
            # The host runs ahead, so the last launches were still queued when the recording stopped.
            last_run = trace.start[self.launch[self.launch >= 0]].max(initial=np.iinfo(np.int64).min)
            started = trace.start[launches]
            launches = launches[(started <= last_run) | (started > trace.end[self.work].max()) | (last_run < 0)]
        # The recording may have stopped during the very last one.
        graphs = trace.named(_GRAPH_LAUNCH, trace.by_start(launches)[:-1])
        return {
            kind: float(np.mean(~np.isin(trace.link[chosen], trace.link[self.work])))
            for kind, chosen in (("launches", launches), ("graph replays", graphs))
            if len(chosen)
        }

    def place(self, threads: Ints, times: Ints) -> Ints:
        """One number that orders by thread and then by time, so that one search serves all threads."""
        return np.asarray(threads.astype(np.int64) * self._length + (times - self._origin).clip(0, self._length - 1))

    def start_place(self, events: Ints) -> Ints:
        return self.place(self.trace.thread[events], self.trace.start[events])

    def end_place(self, events: Ints) -> Ints:
        return self.place(self.trace.thread[events], self.trace.end[events])

    @functools.cached_property
    def operators(self) -> "Nesting":
        return Nesting(self, self.where(Role.OPERATOR, Role.HOST_COLLECTIVE))

    @functools.cached_property
    def _by_launch(self) -> tuple[Ints, Ints]:
        known = np.flatnonzero(self.launch >= 0)
        places = self.start_place(self.launch[known])
        order = np.argsort(places, kind="stable")
        return places[order], self.work[known[order]]

    def device_time_inside(self, ranges: Ints) -> Ints:
        """For each host event, the union of the device work that was launched inside it. On a CPU, its own length."""
        if not self.on_device:
            return self.lengths(ranges)
        places, work = self._by_launch
        first = np.searchsorted(places, self.start_place(ranges))
        stop = np.searchsorted(places, self.end_place(ranges))
        start, end = self.trace.start[work], self.trace.end[work]
        sums = np.append(0, np.cumsum(end - start))
        times = sums[stop] - sums[first]
        # A sum is the union unless some work begins before the previous one has ended.
        overlaps = np.append([0, 0], np.cumsum(start[1:] < end[:-1]))
        tangled = np.flatnonzero((stop > first + 1) & (overlaps[stop] > overlaps[np.minimum(first + 1, stop)]))
        for part in np.array_split(tangled, int((stop - first)[tangled].sum()) // 500_000 + 1):
            if len(part):
                times[part] = _union_lengths(start, end, first[part], stop[part])
        return np.asarray(times)


def _union_lengths(start: Ints, end: Ints, first: Ints, stop: Ints) -> Ints:
    """For each slice of the intervals. The slices are laid one after another in time, and merged at once."""
    counts = stop - first
    offsets = np.cumsum(counts) - counts
    members = np.arange(counts.sum()) + np.repeat(first - offsets, counts)
    earliest = np.minimum.reduceat(start[members], offsets)
    latest = np.maximum.reduceat(end[members], offsets)
    edges = np.append(0, np.cumsum(latest - earliest))
    shift = np.repeat(edges[:-1] - earliest, counts)
    return Intervals.union_of(start[members] + shift, end[members] + shift).totals_between(edges)


class Nesting:
    def __init__(self, events: Events, members: Ints) -> None:
        members = members[events.lengths(members) > 0]
        start, end = events.start_place(members), events.end_place(members)
        order = np.lexsort((-end, start))
        self.members, self._start, self._end = members[order], start[order], end[order]
        del start, end, order
        position = np.arange(len(members))
        depth = position - np.searchsorted(np.sort(self._end), self._start, "right")
        # An event's parent is the last one before it that lies one level up.
        keys = np.sort(depth * len(members) + position)
        parent = keys[np.searchsorted(keys, (depth - 1) * len(members) + position) - 1] % max(len(members), 1)
        self._parent = np.where((depth > 0) & (parent < position), parent, -1).astype(np.int32)

    def without_children(self, times: Ints) -> Ints:
        """`times` has a number for each of `members`."""
        child = self._parent >= 0
        return np.asarray((times - np.bincount(self._parent[child], times[child], len(times))).clip(0))

    def is_outermost_of(self, kinds: Ints) -> Ints:
        """For each of `members`, whether it lies inside none of its own kind."""
        found, above = np.ones(len(kinds), bool), self._parent
        while (above >= 0).any():
            found &= (above < 0) | (kinds[above] != kinds)
            above = np.where(above >= 0, self._parent[above], -1)
        return found

    def self_times(self) -> Ints:
        """For each of `members`, its length without its children's."""
        child = np.flatnonzero(self._parent >= 0)
        parent = self._parent[child]
        inside = (np.minimum(self._end[child], self._end[parent]) - self._start[child]).clip(0)
        return np.asarray((self._end - self._start - np.bincount(parent, inside, len(self.members))).clip(0))

    def innermost(self, places: Ints) -> Ints:
        return self._events_at(self._innermost(places))

    def outermost(self, places: Ints, among: Ints | None = None) -> Ints:
        """`among` says for each of `members` whether it counts."""
        position = self._innermost(places)
        found = np.full(len(places), -1)
        while len(going := np.flatnonzero(position >= 0)):
            counted = going if among is None else going[among[position[going]]]
            found[counted] = position[counted]
            position[going] = self._parent[position[going]]
        return self._events_at(found)

    def _innermost(self, places: Ints) -> Ints:
        position = np.searchsorted(self._start, places, "right") - 1
        going = np.flatnonzero(position >= 0)
        while len(going := going[self._end[position[going]] <= places[going]]):
            position[going] = self._parent[position[going]]
            going = going[position[going] >= 0]
        return np.asarray(position)

    def _events_at(self, positions: Ints) -> Ints:
        return np.asarray(np.append(self.members, -1)[positions])


def without_impossible_times(trace: Trace) -> Trace:
    """A profiler that misses an event's start or end writes 0, or a time from another clock."""
    sample = trace.start[:: len(trace.start) // 10_000 + 1]
    middle = np.sort(sample)[len(sample) // 2]
    impossible = (trace.start < middle - _DAY_NS) | (trace.end > middle + _DAY_NS)
    if middle > 0 and (trace.start <= 0).any():
        sound = ~impossible & (trace.start > 0)
        if sound.any():
            first, last = trace.start[sound].min(), trace.end[sound].max()
            # A clock may really start at 0. Then the events at 0 end shortly before the others begin.
            lead = np.where(trace.end < first, first - trace.end, first)
            impossible |= (trace.start <= 0) & (lead > 3 * (last - first))
    if not impossible.any():
        return trace
    trace.source.lost += int(impossible.sum())
    name = trace.name_of(int(impossible.argmax()))[:60]
    trace.source.notes.append(f"'{name}' has an impossible time, and is left out")
    return trace.select(~impossible)


def _clip_overruns(trace: Trace, kernels: Ints) -> None:
    """A stream runs one kernel at a time, so one that outlasts the next has lost its end."""
    if ASCEND_PROCESSES & {*trace.processes.values()}:
        return
    kernels = kernels[np.lexsort((trace.start[kernels], trace.thread[kernels]))]
    earlier, following = kernels[:-1], kernels[1:]
    overruns = trace.thread[earlier] == trace.thread[following]
    overruns &= trace.end[earlier] > trace.end[following] + _OVERRUN_NS
    overruns &= (trace.start[earlier] < trace.start[following]) & (trace.end[following] > trace.start[following])
    if overruns.any():
        trace.end[earlier[overruns]] = trace.start[following[overruns]]
        name = trace.name_of(int(earlier[overruns][0]))[:60]
        which = f"{overruns.sum():,} of its kernels, such as '{name}'"
        trace.source.notes.append(f"{which}, outlast the next on their stream, and are cut at its start")


def by_rank(trace: Trace) -> Iterator[tuple[int | None, Trace]]:
    """A merged file's ranks, each with its number if it states one. Any other trace is given whole."""
    stated = len(set(trace.thread_ranks.values())) > 1
    owners = _stated_owners(trace) if stated else _owners_by_process(trace)
    if owners is None:
        yield None, trace
        return
    for owner in np.unique(owners[owners >= 0]):
        records = slice(0) if trace.allocations is None else owners[trace.allocations[:, 2]] == owner
        part = trace.select(owners[trace.thread] == owner, records)
        yield int(owner) if stated else None, dataclasses.replace(part, thread_ranks={})


def _stated_owners(trace: Trace) -> Ints:
    """An event that states no rank has that of its process."""
    of_process = {trace.threads[thread][0]: rank for thread, rank in trace.thread_ranks.items()}
    ranks = [trace.thread_ranks.get(index, of_process.get(pid, -1)) for index, (pid, _) in enumerate(trace.threads)]
    return np.array(ranks)


def _owners_by_process(trace: Trace) -> Ints | None:
    """Each process that marks steps or launches kernels is a rank. A device belongs to the one that launched on it."""
    if ASCEND_PROCESSES & {*trace.processes.values()} or len({pid for pid, _ in trace.threads}) < 2:
        return None
    roles = roles_of(trace)

    def processes(*wanted: Role) -> list[Any]:
        threads = np.flatnonzero(np.bincount(trace.thread[np.isin(roles, wanted)]))
        return list(dict.fromkeys(trace.threads[thread][0] for thread in threads))

    hosts = processes(Role.STEP) or processes(Role.LAUNCH)
    if len(hosts) < 2:
        return None
    devices = [pid for pid in processes(Role.KERNEL, Role.COLLECTIVE, Role.COPY) if pid not in hosts]
    links = {}
    for pid in (*hosts, *devices):
        in_process = np.array([process == pid for process, _ in trace.threads])[trace.thread]
        links[pid] = np.unique(trace.link[in_process & (trace.link >= 0)])
    owner = {pid: index for index, pid in enumerate(hosts)}
    for place, device in enumerate(devices):
        shared = [len(np.intersect1d(links[device], links[host])) for host in hosts]
        # Ranks that run the same code use the same ids. Then the order in the file decides.
        expected = place * len(hosts) // len(devices)
        owner[device] = expected if shared[expected] == max(shared) else shared.index(max(shared))
    return np.array([owner.get(pid, -1) for pid, _ in trace.threads])
