"""From trace files to a result, one file at a time. Only small summaries outlive a file."""

import pickle
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from runner.display.numbers import count, duration_us
from runner.errors import Refused
from runner.process.events import Task
from runner.stages.profile.result import ProfileResult, RankResult
from runner.traces.analyses.collectives import SMALL_BYTES, Collective, measure_collectives
from runner.traces.analyses.modules import LiveRow, avoidable_times, live_at_peak, measure_modules
from runner.traces.analyses.operators import Operator, measure_operators, share_without_flops
from runner.traces.analyses.registry import TABLE_ANALYSES
from runner.traces.analyses.steps import Steps, find_steps
from runner.traces.analyses.timeline import StepTimeline, typical_step
from runner.traces.analyses.window import HOST, OPENING, SYNC, Gap, Times, Window, measure, time_by_name
from runner.traces.events import Events, by_rank, without_impossible_times
from runner.traces.read.chrome import CHROME
from runner.traces.read.registry import find_traces
from runner.traces.trace import Ints, NotATrace, Role, Source, Trace, TraceReader, within_memory
from runner.workload.known_devices import has_tensor_cores, recognise
from runner.workload.settings import DeviceSettings

NumberedSteps = list[tuple[int | None, Times]]
# Above these shares, the trace cannot be believed about idle time, or about FLOPs.
_MAX_MISSING_SHARE = 0.25
_MAX_UNCOUNTED_SHARE = 0.2
# Of each kind, for each rank. The mean over all ranks keeps every name.
_NAMES_KEPT = 30
_GAPS_KEPT = 20
# In a shorter gap, any function is caught by chance.
_MIN_FUNCTION_GAP_US = 2000
# What the names of a trace's events show that the script does.
_HABITS = {
    "compiles": r"Torch-Compiled Region|CompiledFunction|^triton_(poi|per|red|tem)",
    "fuses_optimizer": r"_fused_(adam|sgd|adagrad)|FusedAdam|FusedSgd",
    "uses_sdpa": r"_scaled_dot_product_attention_math|^aten::scaled_dot_product_attention",
    "loads_in_process": r"_SingleProcessDataLoaderIter",
    "replays_graphs": r"GraphLaunch",
}


@dataclass
class Details:
    """The long tables of one rank's window. They wait on disk, so that memory does not grow with the ranks."""

    operators: dict[Operator, Ints]
    collectives: list[Collective]
    modules: dict[tuple[str, str], Ints]
    live_at_peak: list[LiveRow]
    timeline: StepTimeline
    tables: dict[str, Sequence[Sequence[object]]]


@dataclass
class Device:
    """One device of a rank. Nearly every rank has one."""

    rank: "Rank"
    name: str | None
    totals: Any = field(default_factory=Counter)
    steps: NumberedSteps = field(default_factory=list)
    # Those that count in a mean.
    counted: NumberedSteps = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # The idle microseconds of the counted steps, by the gap's cause and the Python function that ran meanwhile.
    idle_in: Any = field(default_factory=Counter)
    main_sync: str | None = None

    @cached_property
    def mean(self) -> Times:
        """For use after the last window has been added."""
        return {name: fmean(times[name] for _, times in self.counted) for name in self.counted[0][1]}

    def operators(self, name: str) -> float:
        return float(self.rank.operators[name]) / len(self.steps) / len(self.rank.devices)

    def in_functions(self, *causes: str) -> Counter[str]:
        found: Counter[str] = Counter()
        for (cause, function), time_us in self.idle_in.items():
            found[function] += time_us / len(self.counted) if cause in causes else 0
        return found

    def add(self, window: Window, first_counted: int) -> None:
        self.totals.update(window.totals)
        self.steps += window.steps.items()
        counted = list(window.steps)[first_counted:]
        self.counted += [(number, window.steps[number]) for number in counted]
        self.gaps = sorted([*self.gaps, *window.gaps], key=lambda gap: -gap.length_us)[:_GAPS_KEPT]
        for gap in window.gaps:
            is_telling = gap.function and gap.length_us >= _MIN_FUNCTION_GAP_US
            if is_telling and gap.cause in (HOST, SYNC) and gap.step in counted:
                self.idle_in[gap.cause, gap.function] += gap.length_us
        self.main_sync = self.main_sync or window.main_sync


@dataclass
class Rank:
    # Its key in `Analysis.ranks`.
    number: Any
    # Where its `Details` wait.
    spool: Path
    files: list[Path] = field(default_factory=list)
    devices: dict[str | None, Device] = field(default_factory=dict)
    time_us: Any = field(default_factory=Counter)
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Totals over all steps, as `measure_operators` and `avoidable_times` give them.
    operators: Any = field(default_factory=Counter)

    @property
    def first(self) -> Device:
        return next(iter(self.devices.values()))

    def add_window(self, events: Events, steps: Steps) -> Details:
        self.files.append(events.trace.source.path)
        collectives = measure_collectives(events, steps)
        for window in measure(events, steps, collectives):
            self.devices.setdefault(window.device, Device(self, window.device)).add(window, steps.first_counted)
        operators, in_steps = measure_operators(events, steps)
        details = Details(
            operators=operators,
            collectives=collectives.rows,
            modules=measure_modules(events),
            live_at_peak=live_at_peak(events),
            timeline=typical_step(events, steps),
            tables={file: analysis.rows(events.trace) for file, analysis in TABLE_ANALYSES.items()},
        )
        self.operators.update(in_steps)
        self.operators.update(avoidable_times(events, details.modules) if details.modules else {})
        with self.spool.open("ab") as spool:
            pickle.dump(details, spool)
        return details

    def add_names(self, time_us: Counter[tuple[str, str]], calls: Counter[tuple[str, str]]) -> None:
        for kind in ("kernel", "operator"):
            for name in [name for name, _ in time_us.most_common() if name[0] == kind][:_NAMES_KEPT]:
                self.time_us[name] += time_us[name]
                self.calls[name] += calls[name]

    def details(self) -> Iterator[Details]:
        with self.spool.open("rb") as spool:
            for _ in self.files:
                yield pickle.load(spool)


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

    def about_bandwidth(self, hardware: DeviceSettings | None) -> str:
        """A clause on the kind of large collective that takes the most time, with its range of bus bandwidth."""
        by_kind: dict[str, list[Collective]] = {}
        for row, _ in self._shortest.values():
            if (row.message_bytes or 0) >= SMALL_BYTES and row.bus_gb_s:
                by_kind.setdefault(row.collective, []).append(row)
        if not by_kind:
            return ""
        kind = max(by_kind, key=lambda kind: sum(row.device_us for row in by_kind[kind]))
        rates = [row.bus_gb_s or 0 for row in by_kind[kind]]
        lowest, highest = min(rates), max(rates)
        reached = f"{lowest:.2g}" if highest < 1.05 * lowest else f"{lowest:.2g} to {highest:.2g}"
        reached = reached if highest < 100 else f"{lowest:.0f} to {highest:.0f}"
        link = hardware and hardware.node_link_gb_s
        return f"; {kind} reaches {reached} GB/s" + (f", where a node's links give {link:g}" if link else "")


class Analysis:
    def __init__(self, source: Path, scratch: Path, chosen: DeviceSettings | None = None) -> None:
        """`scratch` is an empty folder that must last as long as this is used.

        `chosen` is the job's device. Its specifications, if any, replace those of the device in the trace.
        """
        self.source, self._scratch = source, scratch
        self.notes: list[str] = []
        self.sources: list[Source] = []
        self.time_us: Any = Counter()
        self.calls: Counter[tuple[str, str]] = Counter()
        self.network = Network()
        self.habits: set[str] = set()
        self.on_device = False
        self._has_all_flops = True
        self._lacks_kernels = False
        self._peak_bytes = 0
        # By the rank's number, or by its process while it has no number.
        self.ranks: dict[Any, Rank] = {}
        self.damaged: list[Source] = []
        self._read_all()
        self._number_ranks()
        self.devices = [device for rank in self.ranks.values() for device in rank.devices.values()]
        named = next((source for source in self.sources if source.device_name), self.sources[0])
        self._device_name = named.device_name if self.on_device else None
        self.hardware = chosen if chosen and chosen.peak_tflops else None
        if self.hardware is None and self.on_device:
            self.hardware = recognise(named.device_name)
        self.has_tensor_cores = bool(self.hardware) or has_tensor_cores(named.device_name, named.capability)

    def _read_all(self) -> None:
        found = find_traces(self.source, self._scratch / "unpacked")
        self.notes += [f"Left out: {problem}." for problem in found.unreadable[:10]]
        damaged: list[str] = []
        skipped: list[str] = []
        task = Task("reading traces", len(found.ranks))
        for reader, paths in found.by_format(damaged).items():
            if self.ranks:
                self.notes.append(f"Left out: {paths[0].name} is in another format; name it alone to read it.")
                continue
            # A vendor's file that cannot be read matters more than a JSON file that is no trace.
            problems = skipped if reader is CHROME else damaged
            for path in paths:
                try:
                    with within_memory(path, reader.max_gib, self._as_named(str(path))):
                        self._add_file(reader, path, found.ranks[path])
                except NotATrace as refusal:
                    problems.append(str(refusal))
                task.advance()
        damaged, skipped = ([self._as_named(text) for text in texts] for texts in (damaged, skipped))
        if not self.ranks:
            raise Refused(damaged[0]) if damaged else found.refusal(self.source, skipped[0])
        self.notes += [f"Left out: {problem}." for problem in damaged[:10]]
        if skipped:
            self.notes.append(f"{count(len(skipped), 'file')} left out, such as: {skipped[0]}.")

    def _add_file(self, reader: TraceReader, path: Path, rank_in_path: int | None) -> None:
        """In a function of its own, so that a trace's arrays are freed before the next is read."""
        trace = without_impossible_times(reader.read(path))
        source = trace.source
        for number, part in by_rank(trace):
            # The header and the name of a merged file hold for at most one of its ranks.
            self._add_window(part, source.distributed.get("rank", rank_in_path) if part is trace else number)
        self.sources.append(source)
        self.notes += [f"{path.name}: {note}." for note in source.notes]
        if source.repaired or source.lost or source.cut_off:
            self.damaged.append(source)
            cut = " It is cut off, so all that followed is missing too." if source.cut_off else ""
            self.notes.append(f"{path.name}: {count(source.repaired, 'event')} repaired, {source.lost:,} lost.{cut}")

    def _add_window(self, trace: Trace, number: int | None) -> None:
        path = trace.source.path
        events = Events(trace)
        steps = find_steps(events)
        # Without a rank, the process that ran the operators tells one rank's windows from others'.
        hosts = events.where(Role.STEP, Role.OPERATOR, Role.LAUNCH)
        process = trace.threads[trace.thread[hosts[0]]][0] if len(hosts) else None
        key = (process,) if number is None else number
        rank = self.ranks.setdefault(key, Rank(key, self._scratch / f"rank{len(self.ranks)}"))
        if rank.devices and {step for step, _ in rank.first.steps} & set(steps.numbers) - {None}:
            self.notes.append(self._as_named(f"{path} repeats steps of {rank.files[0]}: are they from different runs?"))
        details = rank.add_window(events, steps)
        self.network.add(details.collectives)
        time_us, calls = time_by_name(events, steps)
        rank.add_names(time_us, calls)
        self.time_us.update(time_us)
        self.calls.update(calls)
        names = "\n".join(name for _, name in trace.labels)
        self.habits |= {habit for habit, pattern in _HABITS.items() if re.search(pattern, names, re.MULTILINE)}
        self.on_device |= events.on_device
        self._has_all_flops &= share_without_flops(events, steps, details.operators) <= _MAX_UNCOUNTED_SHARE
        self._peak_bytes = max(self._peak_bytes, int(trace.memory[trace.memory[:, 2] != 0, 1].max(initial=0)))
        for kind, missing in events.shares_without_kernel().items():
            if missing > _MAX_MISSING_SHARE and not trace.source.cut_off and not self._lacks_kernels:
                self._lacks_kernels = True
                self.notes.append(
                    f"Kernels are missing from {path.name}: {missing:.0%} of its {kind} have none. The profiler "
                    "could not trace the device (CUPTI, roctracer or their permissions), or ran out of room."
                )

    def _as_named(self, text: str) -> str:
        """A file from an archive is named by that archive, not by where it was unpacked."""
        return text.replace(str(self._scratch / "unpacked"), str(self.source.parent))

    def _number_ranks(self) -> None:
        for key in [key for key in self.ranks if not isinstance(key, int)]:
            number = min(set(range(len(self.ranks))) - self.ranks.keys())
            rank = self.ranks.pop(key)
            rank.number = number
            self.ranks[number] = rank
            if len(self.ranks) > 1:
                self.notes.append(f"A process in {rank.files[0].name} names no rank, and is counted as rank {number}.")
        self.ranks = dict(sorted(self.ranks.items()))

    @property
    def total_steps(self) -> int:
        return sum(len(rank.first.steps) for rank in self.ranks.values())

    def result(self) -> ProfileResult:
        hardware = self.hardware
        means = [device.mean for device in self.devices]
        cut_off = any(source.cut_off for source in self.sources)
        is_whole = not cut_off and not self._lacks_kernels
        notes = list(self.notes)
        if openings := [gap.length_us for device in self.devices for gap in device.gaps if gap.cause == OPENING]:
            cause = f"the device was still busy with {OPENING}, which is no fault of the program"
            notes.append(f"A gap of {duration_us(max(openings))} at the start is set apart, in no step: {cause}.")
        return ProfileResult(
            traces=str(self.source),
            world_size=max(max(self.ranks) + 1, *(source.distributed.get("world_size", 1) for source in self.sources)),
            ranks=[_rank_result(device) for device in self.devices],
            on_device=self.on_device,
            mean_step={name: fmean(mean[name] for mean in means) for name in means[0]},
            peak_memory_gib=self._peak_bytes / 2**30 or None,
            cut_off=cut_off,
            kernels_missing=self._lacks_kernels,
            events_mended=sum(source.repaired for source in self.sources),
            events_lost=sum(source.lost for source in self.sources),
            device_name=self._device_name,
            peak_tflops=hardware.peak_tflops if hardware else None,
            memory_gb_s=hardware.memory_gb_s if hardware else None,
            mfu_pct=self._mfu_pct(hardware.peak_tflops) if hardware and hardware.peak_tflops and is_whole else None,
            notes=notes,
        )

    def _mfu_pct(self, peak_tflops: float) -> float | None:
        rates = [
            rank.first.operators("flops") / rank.first.mean["step_us"] / 1e6
            for rank in self.ranks.values()
            if rank.operators["flops"] and rank.first.mean["step_us"]
        ]
        return 100 * fmean(rates) / peak_tflops if rates and self._has_all_flops else None


def _rank_result(device: Device) -> RankResult:
    totals, mean = device.totals, device.mean
    marked = sum(step is not None for step, _ in device.steps)
    split = ("span_us", "compute_us", "exposed_comm_us", "exposed_copy_us", "idle_us", "comm_us")
    return RankResult(
        rank=device.rank.number,
        steps=marked,
        step_us=mean["step_us"] if marked else None,
        **{name: round(totals[name], 3) for name in split},
        overlap_pct=100 * (1 - totals["exposed_comm_us"] / totals["comm_us"]) if totals["comm_us"] else None,
        data_loading_pct=100 * mean["data_loading_us"] / (mean["step_us"] or 1),
        device=device.name,
    )
