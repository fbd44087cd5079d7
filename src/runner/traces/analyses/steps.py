"""Where each step begins and ends.

The host can run whole steps ahead of the device. So device work belongs to the step that launched it, and a step lasts
from the end of the previous step's device work to the end of its own.
"""

from dataclasses import dataclass

import numpy as np

from runner.traces.events import Events
from runner.traces.trace import STEP_NAME, Ints, Role

# Work that starts this long after its launch, on a device that looks idle, waited behind work that was not recorded.
_QUEUED_NS = 1_000_000
# An opening gap comes before this share of the device's work.
_OPENING_SHARE = 0.02


@dataclass(frozen=True)
class Steps:
    # A trace that marks no steps is one step, numbered None.
    numbers: list[int | None]
    # When each starts, and when the last ends.
    edges: Ints
    # The host's own marks.
    marks: Ints
    # For each piece of device work, its step's index. It is -1 for work from before or after the steps.
    owner: Ints
    # The device's wait behind work that was not recorded. It is in no step.
    opening_gap: tuple[int, int] | None
    # The index of the first step that counts in a mean. On a device the start of step 0 is only an estimate.
    first_counted: int


def find_steps(events: Events) -> Steps:
    first, last = events.span
    trace, marks = events.trace, _marks(events)
    numbers: list[int | None] = [int(STEP_NAME.findall(trace.name_of(mark))[0]) for mark in marks]
    if len(set(numbers)) < len(numbers):
        numbers = list(range(len(numbers)))
    if not len(events.work):
        edges = np.append(trace.start[marks], trace.end[marks[-1]]) if len(marks) else np.array([first, last])
        return Steps(numbers or [None], edges, marks, events.work, None, 0)
    if not len(marks):
        opening = _opening_gap(events, np.arange(len(events.work)), first)
        edges = np.array([opening[1] if opening else first, last])
        return Steps([None], edges, marks, np.zeros(len(events.work), np.int32), opening, 0)

    owner = _owners(events, marks)
    owned = np.flatnonzero(owner >= 0)
    starts = np.full(len(marks), np.iinfo(np.int64).max)
    ends = np.full(len(marks), np.iinfo(np.int64).min)
    np.minimum.at(starts, owner[owned], trace.start[events.work[owned]])
    np.maximum.at(ends, owner[owned], trace.end[events.work[owned]])
    has_work = starts <= ends
    # A single step has no period, so it is not over before the host has finished it.
    ends = np.where(has_work & (len(marks) > 1), ends, np.maximum(ends, trace.end[marks]))
    ends = np.maximum.accumulate(ends)

    begin = int(trace.start[marks[0]])
    if has_work[0]:
        earlier = events.work[(owner < 0) & (trace.start[events.work] < starts[0])]
        begin = min(max(begin, int(trace.end[earlier].max(initial=begin))), int(starts[0]))
    opening = _opening_gap(events, np.flatnonzero(owner == 0), begin)
    if opening:
        begin = opening[1]
    elif has_work[0] and has_work[1:].any():
        # Step 0 waits for its first kernel no longer than the others do.
        waits = (starts[1:][has_work[1:]] - ends[:-1][has_work[1:]]).clip(0)
        begin = max(begin, int(starts[0]) - int(np.median(waits)))
    return Steps(numbers, np.append(min(begin, ends[0]), ends), marks, owner, opening, int(len(marks) > 1))


def _marks(events: Events) -> Ints:
    trace = events.trace
    marks = trace.by_start(events.where(Role.STEP))
    inside = events.where(Role.OPERATOR)
    # A profiler that is stopped just after a step marks one more, with nothing in it.
    if len(marks) > 1 and len(inside) and trace.start[inside].max() < trace.start[marks[-1]]:
        launches = events.launch[events.launch >= 0]
        if trace.start[launches].max(initial=0) < trace.start[marks[-1]]:
            return marks[:-1]
    return marks


def _owners(events: Events, marks: Ints) -> Ints:
    trace, known = events.trace, events.launch >= 0
    if known.mean() < 0.5:
        launched = np.where(known, trace.start[events.launch], trace.start[events.work])
        return np.asarray(np.searchsorted(trace.start[marks], launched, "right") - 1)
    launched = trace.start[events.launch]
    owner = np.searchsorted(trace.start[marks], launched, "right") - 1
    owner[launched > trace.end[marks[-1]]] = -1
    # Work with no launch event goes with the launched work before it. If there is none, it predates the recording.
    previous = np.maximum.accumulate(np.where(known, np.arange(len(known)), -1))
    return np.where(previous >= 0, owner[previous], -1)


def _opening_gap(events: Events, positions: Ints, begin: int) -> tuple[int, int] | None:
    """`positions` are in `events.work`, and `begin` is when the device would else count as idle from."""
    trace = events.trace
    work = events.work[positions]
    launch = events.launch[positions]
    if not len(work):
        return None
    lengths = events.lengths(work)
    is_early = np.cumsum(lengths) - lengths <= _OPENING_SHARE * lengths.sum()
    idle_from = np.maximum.accumulate(np.append(begin, trace.end[work[:-1]]))
    queued = trace.start[work] - np.maximum(idle_from, trace.start[launch])
    queued = np.where(is_early & (launch >= 0), queued, 0)
    longest = int(queued.argmax())
    if queued[longest] < max(_QUEUED_NS, (trace.start[work[longest]] - idle_from[longest]) / 2):
        return None
    return int(idle_from[longest]), int(trace.start[work[longest]])
