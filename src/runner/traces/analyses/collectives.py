"""Each collective's kind, size and bus bandwidth."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from runner.traces.analyses.operators import type_bytes
from runner.traces.analyses.steps import Steps
from runner.traces.events import Events, Nesting
from runner.traces.trace import Inputs, Ints, Message, Role

# Below this, a collective's time is mostly latency.
SMALL_BYTES = 2**20
_HOST_RANGE = re.compile(r"^(gloo|nccl|hccl|xccl|mpi):")
_KINDS = ("allreduce", "allgather", "reducescatter", "alltoall", "broadcast", "sendrecv", "send", "recv", "barrier")
_POINT_TO_POINT = ("sendrecv", "send", "recv")


class Collective(NamedTuple):
    collective: str
    group_size: int | None
    message_bytes: int | None
    device_us: float
    step: int | None
    # What the same collective has on the other ranks: its group, kind, step and place in that step. None if unknown.
    match: tuple[Any, ...] | None

    @property
    def bus_gb_s(self) -> float | None:
        """As nccl-tests define it, so that it can be compared with a link's speed."""
        kind, ranks = _kind(self.collective), self.group_size
        if not self.message_bytes or not self.device_us or not kind:
            return None
        factor: float = 1
        if kind in ("allreduce", "allgather", "reducescatter", "alltoall"):
            factor = (2 if kind == "allreduce" else 1) * (ranks - 1) / ranks if ranks else 0
        return self.message_bytes * factor / self.device_us / 1000 or None


@dataclass(frozen=True)
class Collectives:
    # In the order of their starts.
    rows: list[Collective]
    # The events that are a pipeline's sends and receives, and those with small messages.
    point_to_point: Ints
    small: Ints


def measure_collectives(events: Events, steps: Steps) -> Collectives:
    trace = events.trace
    ranges = trace.named(_HOST_RANGE, events.where(Role.HOST_COLLECTIVE))
    if events.on_device:
        positions = np.flatnonzero(events.roles[events.work] == Role.COLLECTIVE)
        chosen = events.work[positions]
        launch = events.launch[positions]
        owners = steps.owner[positions]
        hosts = np.where(launch >= 0, Nesting(events, ranges).innermost(events.start_place(launch)), -1)
    else:
        chosen = hosts = trace.by_start(ranges)
        owners = np.searchsorted(steps.edges[:-1], trace.start[chosen], "right") - 1
    # NCCL runs an all-to-all as sends and receives.
    on_host = {_kind(trace.labels[label][1]) for label in np.unique(trace.label[ranges])}
    plain_send_recv = "alltoall" if "alltoall" in on_host and on_host.isdisjoint(_POINT_TO_POINT) else "sendrecv"
    rows, seen = [], Counter[Any]()
    for event, host, owner, length in np.column_stack([chosen, hosts, owners, events.lengths(chosen)]).tolist():
        name, group_size, size, group = _describe(events, event, host)
        name = plain_send_recv if name == "sendrecv" else name
        step = steps.numbers[owner] if owner >= 0 else None
        seen[group, name, size, step] += 1
        is_matched = step is not None and name and _kind(name) not in _POINT_TO_POINT
        match = (group, name, size, step, seen[group, name, size, step]) if is_matched else None
        rows.append(Collective(name, group_size, size, length / 1000, step, match))
    sends = np.array([_kind(row.collective) in _POINT_TO_POINT for row in rows], bool)
    small = np.array([0 < (row.message_bytes or 0) < SMALL_BYTES for row in rows], bool)
    return Collectives(rows, chosen[sends], chosen[small & ~sends])


def _describe(events: Events, event: int, host: int) -> tuple[str, int | None, int | None, str]:
    """From the kernel's own arguments, else from the host's range around its launch, else from its name."""
    trace = events.trace
    world_size = events.trace.source.distributed.get("world_size")
    described, around = (
        trace.details[trace.detail[at]] if trace.detail is not None and at >= 0 and trace.detail[at] >= 0 else None
        for at in (event, host)
    )
    if isinstance(described, Message):
        size = type_bytes(described.dtype)
        name = _kind(described.collective) if described.collective.startswith("hcom_") else described.collective
        message_bytes = described.elements * size if described.elements is not None and size else None
        return name, described.group_size, message_bytes, described.group
    name = _kind(trace.name_of(host)) if host >= 0 else ""
    name = name or _kind(re.split("[<(]", trace.name_of(event).replace("(anonymous namespace)", ""))[0])
    if not isinstance(around, Inputs):
        return name, None, None, ""
    sizes = [(shape, type_bytes(kind)) for shape, kind in zip(around.shapes, around.types, strict=True)]
    message = sum(math.prod(shape) * size for shape, size in sizes if size and all(type(side) is int for side in shape))
    # An all-gather's input is one rank's part. The range does not name its group, so that is taken to be all ranks.
    return name, world_size, message * (world_size or 1) if name == "allgather" else message or None, ""


def _kind(name: str) -> str:
    letters = re.sub("[^a-z]", "", name.lower())
    return next((kind for kind in _KINDS if kind in letters), "")
