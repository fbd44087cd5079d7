"""Collectives across ranks: who waits for whom, and how fast the transfers themselves are."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from runner.stages.profile.ranks import Device
from runner.traces.analyses.collectives import SMALL_BYTES, Collective

STRAGGLER_SHARE_PCT = 15
_MIN_LAG_US = 1000


class Network:
    """A rank's time in a collective includes waiting for the others. The shortest among the ranks is the transfer."""

    def __init__(self) -> None:
        # For each collective, the rank's row that is shortest, and how many ranks have it.
        self._shortest: dict[Any, tuple[Collective, int]] = {}

    def add(self, collectives: list[Collective]) -> None:
        for collective in collectives:
            if collective.match:
                shortest, ranks = self._shortest.get(collective.match, (collective, 0))
                self._shortest[collective.match] = (min(collective, shortest, key=lambda row: row.device_us), ranks + 1)

    def transfer_us(self, collective: Collective) -> float | None:
        """None unless several ranks recorded it."""
        shortest, ranks = self._shortest.get(collective.match, (collective, 0))
        return shortest.device_us if ranks > 1 else None

    def small_in_a_step(self) -> float:
        rows = [row for row, _ in self._shortest.values()]
        return sum(0 < (row.message_bytes or 0) < SMALL_BYTES for row in rows) / max(len({row.step for row in rows}), 1)

    def main_bandwidth(self) -> tuple[str, float, float] | None:
        """The kind of large collective that takes the most time, with its lowest and highest bus bandwidth in GB/s."""
        by_kind: dict[str, list[Collective]] = {}
        for row, _ in self._shortest.values():
            if (row.message_bytes or 0) >= SMALL_BYTES and row.bus_gb_s(row.device_us):
                by_kind.setdefault(row.collective, []).append(row)
        if not by_kind:
            return None
        kind = max(by_kind, key=lambda kind: sum(row.device_us for row in by_kind[kind]))
        rates = [row.bus_gb_s(row.device_us) or 0 for row in by_kind[kind]]
        return kind, min(rates), max(rates)


def find_straggler(ranks: Mapping[int, Device]) -> int | None:
    """The rank that waits least in collectives, since the others wait for it. Step times look equal."""
    talking = {rank: device for rank, device in ranks.items() if device.mean["comm_us"]}
    if len(talking) < 2:
        return None
    suspect = min(talking, key=lambda rank: talking[rank].mean["comm_us"])
    others = [dict(device.steps) for rank, device in talking.items() if rank != suspect]
    lags = [
        (median(waits) - times["comm_us"], times["step_us"])
        for number, times in talking[suspect].steps
        if (waits := [other[number]["comm_us"] for other in others if number in other])
    ]
    # One slow step does not make a rank a straggler.
    late = [lag >= max(_MIN_LAG_US, step_us * STRAGGLER_SHARE_PCT / 100) for lag, step_us in lags]
    return suspect if sum(late) > len(late) / 2 else None
