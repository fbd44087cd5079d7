"""What limits the step, in plain words. A finding is reported only above a minimum share of the step."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

from runner.display.numbers import duration
from runner.stages.profile.findings import advice as advise
from runner.stages.profile.findings.advice import Facts
from runner.stages.profile.findings.stalls import describe_gap, rare_stall
from runner.stages.profile.measuring import Device, Rank
from runner.stages.profile.result import Finding
from runner.traces.analyses.collectives import SMALL_BYTES, Collective
from runner.traces.analyses.gaps import HOST, LOADER, SYNC
from runner.workload.settings import DeviceSettings

STRAGGLER_SHARE_PCT = 15
_MIN_LAG_US = 1000
_MIN_SHARE_PCT = {
    "data_loading": 10,
    "garbage_collection": 10,
    "recompiling": 10,
    "slow_function": 10,
    "synchronising": 10,
    "devices_take_turns": 20,
    "communication": 15,
    "small_collectives": 10,
    "pipeline_bubble": 10,
    "copies": 10,
    "host": 20,
    # On a CPU some time always passes between operators, and the profiler adds to it.
    "python": 40,
    "small_kernels": 20,
    "optimizer": 25,
    "float32": 15,
    "unfused_attention": 10,
}
# The part of a finding's time that its change can save. Waiting can be saved whole.
_SAVED = {"optimizer": 0.5, "float32": 0.5, "unfused_attention": 0.7, "small_kernels": 0.5}
_ABOUT_COMPUTE = ("optimizer", "float32", "unfused_attention", "rare_stall", "padding")
_MIN_SMALL_COLLECTIVES = 10
_MIN_SOFTMAX_SHARE = 0.03
_LOSSES = {
    "data_loading_us": "data loading",
    "host_wait_us": "waiting for the host",
    "kernel_wait_us": "gaps between kernels",
    "exposed_comm_us": "communication",
    "exposed_copy_us": "copies",
    "other_idle_us": "idle time of no recorded cause",
}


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


@dataclass(frozen=True)
class Evidence:
    ranks: Mapping[int, Rank]
    straggler: int | None
    on_device: bool
    # A step's time for each kernel and operator.
    by_name: Mapping[tuple[str, str], float]
    network: Network
    hardware: DeviceSettings | None
    has_tensor_cores: bool
    facts: Facts
    habits: set[str]


@dataclass(frozen=True)
class _Lane:
    """One device of one rank."""

    number: int
    rank: Rank
    device: Device
    mean: dict[str, float]

    def operators(self, name: str) -> float:
        return float(self.rank.operators[name]) / len(self.device.steps) / len(self.rank.devices)

    def in_functions(self, *causes: str) -> Counter[str]:
        """A step's idle time in each Python function."""
        found: Counter[str] = Counter()
        for (cause, function), time_us in self.device.idle_in.items():
            found[function] += time_us / len(self.device.counted) if cause in causes else 0
        return found


@dataclass(frozen=True)
class _Cause:
    kind: str
    time_us: Callable[[_Lane], float]
    happens: Callable[[_Lane], str] | str
    advice: Callable[[_Lane], str] | str
    # Time spent waiting for a late rank is not the network's, so such a cause is judged on the rank that has least.
    pick: Callable[..., _Lane] = max


def find(evidence: Evidence) -> list[Finding]:
    lanes = [
        _Lane(number, rank, device, device.mean)
        for number, rank in evidence.ranks.items()
        for device in rank.devices.values()
    ]
    if not all(lane.mean["step_us"] for lane in lanes):
        return []
    whole = "the step" if lanes[0].device.steps[0][0] is not None else "the trace"
    found = [_straggling(lanes, evidence.straggler, whole)] if evidence.straggler is not None else []
    for cause in (*_waiting(evidence), *_communicating(evidence), *_computing(evidence)):
        shares = {id(lane): 100 * cause.time_us(lane) / lane.mean["step_us"] for lane in lanes}
        lane = cause.pick(lanes, key=lambda lane, shares=shares: shares[id(lane)])
        if (share := shares[id(lane)]) >= _MIN_SHARE_PCT[cause.kind]:
            happens, advice = (text if isinstance(text, str) else text(lane) for text in (cause.happens, cause.advice))
            place = f" on rank {lane.number}" if len(evidence.ranks) > 1 else ""
            place += f" on device {lane.device.name}" if lane.device.name else ""
            times = f"{_us(cause.time_us(lane))} of {_us(lane.mean['step_us'])}{place}"
            main, _, more = happens.partition("; ")
            text = f"{share:.0f}% of {whole} {main} ({times})" + (f"; {more}" if more else "")
            found.append(Finding(cause.kind, share, text, advice, share * _SAVED.get(cause.kind, 1)))
    found += filter(None, [rare_stall([lane.device for lane in lanes])])
    compute_share = median(lane.mean["compute_us"] / lane.mean["step_us"] for lane in lanes)
    found += filter(None, [advise.padding_finding(evidence.facts, compute_share)])
    found.sort(key=lambda finding: -finding.saving_pct)
    return [*found, *_unexplained(lanes, found, evidence.on_device, whole)]


def _straggling(lanes: list[_Lane], straggler: int, whole: str) -> Finding:
    its_step = next(lane.mean for lane in lanes if lane.number == straggler)
    others = median(lane.mean["comm_us"] for lane in lanes if lane.number != straggler)
    share = 100 * (others - its_step["comm_us"]) / its_step["step_us"]
    evidence = (
        f"{share:.0f}% of {whole} waits for rank {straggler}, the straggler "
        f"(it spends {_us(its_step['comm_us'])} in collectives, the others {_us(others)})"
    )
    advice = "look at that rank's data, its device's clocks and what else runs there"
    if its_step["bubble_us"] > its_step["comm_us"] / 2:
        advice = "it is the slowest stage of the pipeline, so give it fewer layers"
    return Finding("straggler", share, evidence, advice, share)


def _slow_function(lane: _Lane) -> tuple[str, float]:
    function, time_us = next(iter(lane.in_functions(HOST, SYNC).most_common(1)), ("", 0.0))
    is_enough = 100 * time_us >= _MIN_SHARE_PCT["slow_function"] * lane.mean["step_us"]
    return (function, time_us) if is_enough else ("", 0.0)


def _waiting(evidence: Evidence) -> Iterator[_Cause]:
    def after_syncs(lane: _Lane) -> float:
        return lane.mean["sync_us"] - lane.in_functions(SYNC)[_slow_function(lane)[0]]

    def for_the_host(lane: _Lane) -> float:
        named = lane.mean["gc_us"] + lane.mean["compile_us"] + _slow_function(lane)[1]
        is_reported = 100 * after_syncs(lane) >= _MIN_SHARE_PCT["synchronising"] * lane.mean["step_us"]
        return lane.mean["host_wait_us"] - named - (after_syncs(lane) if is_reported else 0)

    def in_function(lane: _Lane) -> str:
        function = _slow_function(lane)[0]
        longest = next((gap for gap in lane.device.gaps if gap.function == function), None)
        waits = "leaves the device waiting for" if evidence.on_device else "passes outside any operator, in"
        return f"{waits} {function}" + (f"; the longest gap is {describe_gap(longest, function)}" if longest else "")

    def for_data(lane: _Lane) -> str:
        loader, function = evidence.facts.loader, evidence.facts.loader_function
        if loader and (loader.workers or not function):
            return f"waits for data from {loader.dataset}"
        function = function or next((gap.function for gap in lane.device.gaps if gap.cause == LOADER), None)
        return "waits for data" + (f"; most of that passes in {function}" if function else "")

    def more_workers(lane: _Lane) -> str:
        return advise.for_loading(evidence.facts, evidence.habits, lane.mean["data_loading_us"] / lane.mean["step_us"])

    yield _Cause("data_loading", _part("data_loading_us"), for_data, more_workers)
    advice = "call gc.freeze() after set-up, and collect only every few hundred steps, on all ranks at once"
    yield _Cause("garbage_collection", _part("gc_us"), "is Python's garbage collection", advice)
    advice = "run with TORCH_LOGS=recompiles to see what changes, and make it a tensor or mark it dynamic"
    yield _Cause("recompiling", _part("compile_us"), "is torch.compile recompiling", advice)
    advice = "do that work ahead of time, in a DataLoader's workers or another thread, or less often"
    yield _Cause("slow_function", lambda lane: _slow_function(lane)[1], in_function, advice)
    if not evidence.on_device:
        advice = "look for sleeps, logging and Python loops in the step; profiler=detailed records the stacks"
        yield _Cause("python", for_the_host, "passes outside any operator", advice)
        return
    yield _Cause(
        "synchronising",
        after_syncs,
        lambda lane: (
            f"leaves the device idle after the host has synchronised with it, mostly in {lane.device.main_sync}"
        ),
        "call .item(), .cpu() and print less often, keep running sums on the device, and copy with non_blocking=True",
    )
    advice = advise.for_launches(evidence.habits)
    yield _Cause("host", for_the_host, "leaves the device waiting for the host to launch work", advice)
    yield _Cause("small_kernels", _part("kernel_wait_us"), "is gaps between queued kernels", advice)
    advice = "run a process for each device, or split the batch into micro-batches"
    yield _Cause("devices_take_turns", _part("other_device_us"), "leaves a device idle while another works", advice)
    copies = {
        name: time for (kind, name), time in evidence.by_name.items() if kind == "kernel" and "memcpy" in name.lower()
    }
    advice = advise.for_copies(evidence.facts, max(copies, key=lambda name: copies[name], default=""))
    yield _Cause("copies", _part("exposed_copy_us"), "is copying that nothing hides", advice)


def _communicating(evidence: Evidence) -> Iterator[_Cause]:
    number = evidence.network.small_in_a_step()

    def small(lane: _Lane) -> float:
        return lane.mean["small_collectives_us"] if number >= _MIN_SMALL_COLLECTIVES else 0.0

    happens = "is communication that no compute hides"
    advice = "use larger batches or gradient accumulation with no_sync, and check the links between the devices"
    if bandwidth := evidence.network.main_bandwidth():
        kind, lowest, highest = bandwidth
        link = evidence.hardware and evidence.hardware.node_link_gb_s
        rates = f"{lowest:.2g}" if highest < 1.05 * lowest else f"{lowest:.2g} to {highest:.2g}"
        rates = rates if highest < 100 else f"{lowest:.0f} to {highest:.0f}"
        happens += f"; {kind} reaches {rates} GB/s" + (f", where a node's links give {link:g}" if link else "")
    yield _Cause(
        "communication",
        lambda lane: lane.mean["exposed_comm_us"] - lane.mean["bubble_us"] - small(lane),
        happens,
        advice,
        min,
    )
    advice = (
        "send fewer and larger messages: raise bucket_cap_mb, wrap larger FSDP units, or reduce metrics in one tensor"
    )
    yield _Cause(
        "small_collectives", small, f"is small collectives, {number:.0f} of under 1 MiB in a step", advice, min
    )
    advice = "use more micro-batches in a step, or an interleaved schedule"
    yield _Cause(
        "pipeline_bubble", _part("bubble_us"), "is a pipeline bubble, spent in sends and receives", advice, min
    )


def _computing(evidence: Evidence) -> Iterator[_Cause]:
    def attention(lane: _Lane) -> float:
        # With dropout, torch has no fused attention for a CPU.
        if "uses_sdpa" in evidence.habits and not evidence.on_device:
            return 0.0
        softmax, products = lane.operators("softmax"), lane.operators("bmm")
        return softmax + products if products and softmax >= _MIN_SOFTMAX_SHARE * lane.mean["compute_us"] else 0.0

    def to_16_bits(lane: _Lane) -> str:
        if lane.operators("tf32") > lane.operators("float32") / 2:
            return "they use TF32 already, so go on to torch.autocast in bfloat16"
        return 'use torch.autocast in 16 bits, or at least torch.set_float32_matmul_precision("high")'

    advice = advise.for_optimizer(evidence.facts, evidence.habits)
    yield _Cause("optimizer", _part("optimizer_us"), "is the optimizer", advice)
    yield _Cause(
        "unfused_attention",
        attention,
        lambda lane: (
            f"is unfused attention; softmax alone is {_us(lane.operators('softmax'))} "
            f"of the {_us(lane.mean['compute_us'])} of compute"
        ),
        advise.for_attention(evidence.habits),
    )
    if evidence.has_tensor_cores and evidence.on_device:
        happens = "is float32 matrix products, on a device with tensor cores"
        yield _Cause("float32", lambda lane: lane.operators("float32"), happens, to_16_bits)


def _unexplained(lanes: list[_Lane], found: list[Finding], on_device: bool, whole: str) -> Iterator[Finding]:
    """Many losses, each too small for a finding, can add up to most of the step."""
    shares = {name: median(100 * lane.mean[name] / lane.mean["step_us"] for lane in lanes) for name in _LOSSES}
    lost = sum(shares.values())
    explained = min(sum(finding.share_pct for finding in found if finding.kind not in _ABOUT_COMPUTE), lost)
    if lost - explained < (25 if on_device else _MIN_SHARE_PCT["python"]) or explained > lost / 2:
        return
    parts = ", ".join(
        f"{shares[name]:.0f}% {_LOSSES[name]}"
        for name in sorted(shares, key=lambda name: -shares[name])
        if shares[name] >= 1
    )
    known = f"the findings explain only {explained:.0f}% of {whole}" if explained else "no one cause stands out"
    evidence = f"Only {100 - lost:.0f}% of {whole} is compute, and {known}; the rest is {parts}"
    advice = "larger batches shrink all of these at once; the report's timeline shows where each lies"
    yield Finding("many_small_losses", lost - explained, evidence, advice, lost - explained)


def _part(category: str) -> Callable[[_Lane], float]:
    return lambda lane: lane.mean[category]


def _us(microseconds: float) -> str:
    return duration(microseconds / 1e6)
