"""Making a trace fit to be measured: without impossible times, and one rank at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from runner.traces.intervals import Ints
from runner.traces.roles import ASCEND_PROCESSES, Role, roles_of
from runner.traces.trace import Trace

_DAY_NS = 24 * 3600 * 10**9
# A kernel may begin shortly before the one in front of it ends, but it cannot be over by then.
_OVERRUN_NS = 10_000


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
    trace.source.notes.append(
        f"'{trace.name_of(int(impossible.argmax()))[:60]}' has an impossible time, and is left out"
    )
    return trace.select(~impossible)


def clip_overruns(trace: Trace, kernels: Ints) -> None:
    """A stream runs one kernel at a time, so one that outlasts the next has lost its end."""
    if ASCEND_PROCESSES & {*trace.processes.values()}:
        return
    kernels = kernels[np.lexsort((trace.start[kernels], trace.thread[kernels]))]
    earlier, following = kernels[:-1], kernels[1:]
    overruns = (trace.thread[earlier] == trace.thread[following]) & (
        trace.end[earlier] > trace.end[following] + _OVERRUN_NS
    )
    overruns &= (trace.start[earlier] < trace.start[following]) & (trace.end[following] > trace.start[following])
    if overruns.any():
        trace.end[earlier[overruns]] = trace.start[following[overruns]]
        name = trace.name_of(int(earlier[overruns][0]))[:60]
        trace.source.notes.append(
            f"{int(overruns.sum()):,} of its kernels, such as '{name}', outlast the next on their stream, "
            "and are cut at its start"
        )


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
    return np.array(
        [trace.thread_ranks.get(index, of_process.get(pid, -1)) for index, (pid, _) in enumerate(trace.threads)]
    )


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
