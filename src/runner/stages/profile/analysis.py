"""From trace files to a result, one file at a time. Only small summaries outlive a file."""

from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from runner.display.numbers import count, duration_us
from runner.errors import Refused
from runner.process.events import Task
from runner.stages.profile.findings.advice import Facts, habits_in
from runner.stages.profile.findings.findings import Evidence, Network, find, find_straggler
from runner.stages.profile.measuring import Device, Rank
from runner.stages.profile.result import ProfileResult, RankResult
from runner.traces.analyses.gaps import OPENING
from runner.traces.analyses.operators import share_without_flops
from runner.traces.analyses.steps import find_steps
from runner.traces.analyses.window import time_by_name
from runner.traces.events import Events, by_rank, without_impossible_times
from runner.traces.read.chrome import CHROME
from runner.traces.read.registry import read_trace
from runner.traces.read.trace_files import find_traces
from runner.traces.trace import NotATrace, Role, Source, Trace, within_memory
from runner.workload.known_devices import has_tensor_cores, recognise
from runner.workload.settings import DeviceSettings

Names = dict[tuple[str, str], float]
# Above these shares, the trace cannot be believed about idle time, or about FLOPs.
_MAX_MISSING_SHARE = 0.25
_MAX_UNCOUNTED_SHARE = 0.2


class Analysis:
    def __init__(self, source: Path, scratch: Path) -> None:
        """`scratch` is an empty folder that must last as long as this is used."""
        self.source, self._scratch = source, scratch
        self.notes: list[str] = []
        self.sources: list[Source] = []
        self.time_us: Any = Counter()
        self.calls: Counter[tuple[str, str]] = Counter()
        self.network = Network()
        self._habits: set[str] = set()
        self._on_device = False
        self._has_all_flops = True
        self._lacks_kernels = False
        self._peak_bytes = 0
        # By the rank's number, or by its process while it has no number.
        self.ranks: dict[Any, Rank] = {}
        self.damaged: list[Source] = []
        self._read_all()
        self._number_ranks()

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
                        self._add_file(path, found.ranks[path])
                except NotATrace as refusal:
                    problems.append(str(refusal))
                task.advance()
        damaged, skipped = ([self._as_named(text) for text in texts] for texts in (damaged, skipped))
        if not self.ranks:
            raise Refused(damaged[0]) if damaged else found.refusal(self.source, skipped[0])
        self.notes += [f"Left out: {problem}." for problem in damaged[:10]]
        if skipped:
            self.notes.append(f"{count(len(skipped), 'file')} left out, such as: {skipped[0]}.")

    def _add_file(self, path: Path, rank_in_path: int | None) -> None:
        """In a function of its own, so that a trace's arrays are freed before the next is read."""
        trace = without_impossible_times(read_trace(path))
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
        rank = self.ranks.setdefault(key, Rank(self._scratch / f"rank{len(self.ranks)}"))
        if rank.devices and {step for step, _ in rank.first.steps} & set(steps.numbers) - {None}:
            self.notes.append(self._as_named(f"{path} repeats steps of {rank.files[0]}: are they from different runs?"))
        details = rank.add_window(events, steps)
        self.network.add(details.collectives)
        time_us, calls = time_by_name(events, steps)
        rank.add_names(time_us, calls)
        self.time_us.update(time_us)
        self.calls.update(calls)
        self._habits |= habits_in(name for _, name in trace.labels)
        self._on_device |= events.on_device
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
            self.ranks[number] = rank
            if len(self.ranks) > 1:
                self.notes.append(f"A process in {rank.files[0].name} names no rank, and is counted as rank {number}.")
        self.ranks = dict(sorted(self.ranks.items()))

    @property
    def total_steps(self) -> int:
        return sum(len(rank.first.steps) for rank in self.ranks.values())

    def step_time_by_name(self) -> Names:
        return {name: time_us / self.total_steps for name, time_us in self.time_us.items()}

    def steps_us(self) -> list[float]:
        """Those of the first rank that count in a mean."""
        return [times["step_us"] for _, times in next(iter(self.ranks.values())).first.counted]

    def result(self, chosen: DeviceSettings | None = None, facts: Facts | None = None) -> ProfileResult:
        """`chosen` is the job's device. Its specifications, if any, replace those of the device in the trace."""
        named = next((source for source in self.sources if source.device_name), self.sources[0])
        hardware = chosen if chosen and chosen.peak_tflops else None
        if hardware is None and self._on_device:
            hardware = recognise(named.device_name)
        devices = [(number, device) for number, rank in self.ranks.items() for device in rank.devices.values()]
        means = [device.mean for _, device in devices]
        cut_off = any(source.cut_off for source in self.sources)
        is_whole = not cut_off and not self._lacks_kernels
        straggler = find_straggler({number: rank.first for number, rank in self.ranks.items()}) if is_whole else None
        copies = [(kind, name) for kind, name in self.time_us if kind == "kernel" and "memcpy" in name.lower()]
        evidence = Evidence(
            ranks=self.ranks,
            straggler=straggler,
            on_device=self._on_device,
            largest_copy=max(copies, key=self.time_us.__getitem__, default=("", ""))[1],
            network=self.network,
            hardware=hardware,
            has_tensor_cores=bool(hardware) or has_tensor_cores(named.device_name, named.capability),
            facts=facts or Facts(),
            habits=self._habits,
        )
        notes = list(self.notes)
        if openings := [gap.length_us for _, device in devices for gap in device.gaps if gap.cause == OPENING]:
            notes.append(
                f"A gap of {duration_us(max(openings))} at the start is set apart: the device was still busy with "
                "work from before the recording. That is no fault of the program, and it is in no step."
            )
        return ProfileResult(
            traces=str(self.source),
            world_size=max(max(self.ranks) + 1, *(source.distributed.get("world_size", 1) for source in self.sources)),
            ranks=[_rank_result(number, device) for number, device in devices],
            on_device=self._on_device,
            mean_step={name: fmean(mean[name] for mean in means) for name in means[0]},
            straggler=straggler,
            peak_memory_gib=self._peak_bytes / 2**30 or None,
            cut_off=cut_off,
            kernels_missing=self._lacks_kernels,
            findings=find(evidence) if is_whole else [],
            events_mended=sum(source.repaired for source in self.sources),
            events_lost=sum(source.lost for source in self.sources),
            device_name=named.device_name if self._on_device else None,
            peak_tflops=hardware.peak_tflops if hardware else None,
            memory_gb_s=hardware.memory_gb_s if hardware else None,
            mfu_pct=self._mfu_pct(hardware.peak_tflops) if hardware and hardware.peak_tflops and is_whole else None,
            notes=notes,
        )

    def _mfu_pct(self, peak_tflops: float) -> float | None:
        rates = [
            rank.operators["flops"] / len(rank.first.steps) / len(rank.devices) / rank.first.mean["step_us"] / 1e6
            for rank in self.ranks.values()
            if rank.operators["flops"] and rank.first.mean["step_us"]
        ]
        return 100 * fmean(rates) / peak_tflops if rates and self._has_all_flops else None


def _rank_result(number: int, device: Device) -> RankResult:
    totals, mean = device.totals, device.mean
    marked = sum(step is not None for step, _ in device.steps)
    split = ("span_us", "compute_us", "exposed_comm_us", "exposed_copy_us", "idle_us", "comm_us")
    return RankResult(
        rank=number,
        steps=marked,
        step_us=mean["step_us"] if marked else None,
        **{name: round(totals[name], 3) for name in split},
        overlap_pct=100 * (1 - totals["exposed_comm_us"] / totals["comm_us"]) if totals["comm_us"] else None,
        data_loading_pct=100 * mean["data_loading_us"] / (mean["step_us"] or 1),
        device=device.name,
    )
