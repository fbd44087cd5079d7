"""From trace files to a result, one file at a time. Only small summaries outlive a file."""

from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from runner.display.numbers import count, duration
from runner.errors import Refused
from runner.process import events
from runner.stages.profile.findings.advice import Facts
from runner.stages.profile.findings.findings import Evidence, Network, find, find_straggler
from runner.stages.profile.measuring import Device, Measured, Rank, measure_file
from runner.stages.profile.result import ProfileResult, RankResult
from runner.traces.analyses.gaps import OPENING
from runner.traces.read.chrome import CHROME
from runner.traces.read.registry import reader_for
from runner.traces.read.trace_files import find_traces
from runner.traces.trace import NotATrace, Source
from runner.workload.known_devices import has_tensor_cores, recognise
from runner.workload.settings import DeviceSettings

Names = dict[tuple[str, str], float]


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
        self.ranks = self._numbered(self._read_all())

    @property
    def damaged(self) -> list[Source]:
        return [source for source in self.sources if source.repaired or source.lost or source.cut_off]

    def _read_all(self) -> dict[Any, Rank]:
        found = find_traces(self.source, self._scratch / "unpacked")
        self.notes += [f"Left out: {problem}." for problem in found.unreadable[:10]]
        ranks: dict[Any, Rank] = {}
        damaged: list[str] = []
        skipped: list[str] = []
        task = events.Task("reading traces", len(found.ranks))
        for paths in found.by_format(damaged):
            if ranks:
                self.notes.append(f"Left out: {paths[0].name} is in another format; name it alone to read it.")
                continue
            # A vendor's file that cannot be read matters more than a JSON file that is no trace.
            problems = skipped if reader_for(paths[0]) is CHROME else damaged
            for path in paths:
                try:
                    self._add_file(path, found.ranks[path], ranks)
                except NotATrace as refusal:
                    problems.append(str(refusal))
                task.advance()
        damaged, skipped = ([self._as_named(text) for text in texts] for texts in (damaged, skipped))
        if not ranks:
            raise Refused(damaged[0]) if damaged else found.refusal(self.source, skipped[0])
        self.notes += [f"Left out: {problem}." for problem in damaged[:10]]
        if skipped:
            self.notes.append(f"{count(len(skipped), 'file')} left out, such as: {skipped[0]}.")
        return ranks

    def _add_file(self, path: Path, rank_in_path: int | None, ranks: dict[Any, Rank]) -> None:
        """In a function of its own, so that a trace's arrays are freed before the next is read."""
        for measured in measure_file(path, rank_in_path):
            source = measured.source
            key = (measured.process,) if measured.rank is None else measured.rank
            self._add(ranks.setdefault(key, Rank(self._scratch / f"rank{len(ranks)}")), measured)
        self.sources.append(source)
        self.notes += [f"{path.name}: {note}." for note in source.notes]
        if source.repaired or source.lost or source.cut_off:
            cut = " It is cut off, so all that followed is missing too." if source.cut_off else ""
            self.notes.append(f"{path.name}: {count(source.repaired, 'event')} repaired, {source.lost:,} lost.{cut}")

    def _add(self, rank: Rank, measured: Measured) -> None:
        path = measured.source.path
        if rank.devices and {number for number, _ in rank.first.steps} & measured.windows[0].steps.keys() - {None}:
            self.notes.append(self._as_named(f"{path} repeats steps of {rank.files[0]}: are they from different runs?"))
        rank.add(measured)
        self.network.add(measured.details.collectives)
        self.time_us.update(measured.time_us)
        self.calls.update(measured.calls)
        self._habits |= measured.habits
        self._on_device |= measured.on_device
        self._has_all_flops &= measured.has_all_flops
        self._peak_bytes = max(self._peak_bytes, measured.peak_device_bytes)
        if measured.missing_share and not measured.source.cut_off and not self._lacks_kernels:
            self._lacks_kernels = True
            self.notes.append(
                f"Kernels are missing from {path.name}: {measured.missing_share:.0%} of its launches have none. "
                "The profiler could not trace the device (CUPTI, roctracer or their permissions), or ran out of room."
            )

    def _as_named(self, text: str) -> str:
        """A file from an archive is named by that archive, not by where it was unpacked."""
        return text.replace(str(self._scratch / "unpacked"), str(self.source.parent))

    def _numbered(self, ranks: dict[Any, Rank]) -> dict[int, Rank]:
        numbered = {key: rank for key, rank in ranks.items() if isinstance(key, int)}
        for rank in (rank for key, rank in ranks.items() if not isinstance(key, int)):
            number = min(set(range(len(ranks))) - numbered.keys())
            numbered[number] = rank
            if len(ranks) > 1:
                self.notes.append(f"A process in {rank.files[0].name} names no rank, and is counted as rank {number}.")
        return dict(sorted(numbered.items()))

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
        hardware = (
            chosen if chosen and chosen.peak_tflops else recognise(named.device_name) if self._on_device else None
        )
        devices = [(number, device) for number, rank in self.ranks.items() for device in rank.devices.values()]
        means = [device.mean for _, device in devices]
        cut_off = any(source.cut_off for source in self.sources)
        is_whole = not cut_off and not self._lacks_kernels
        straggler = find_straggler({number: rank.first for number, rank in self.ranks.items()}) if is_whole else None
        evidence = Evidence(
            ranks=self.ranks,
            straggler=straggler,
            on_device=self._on_device,
            by_name=self.step_time_by_name(),
            network=self.network,
            hardware=hardware,
            has_tensor_cores=bool(hardware) or has_tensor_cores(named.device_name, named.capability),
            facts=facts or Facts(),
            habits=self._habits,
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
            notes=[*self.notes, *_about_opening_gap([device for _, device in devices])],
        )

    def _mfu_pct(self, peak_tflops: float) -> float | None:
        rates = [
            rank.operators["flops"] / len(rank.first.steps) / len(rank.devices) / rank.first.mean["step_us"] / 1e6
            for rank in self.ranks.values()
            if rank.operators["flops"] and rank.first.mean["step_us"]
        ]
        return 100 * fmean(rates) / peak_tflops if rates and self._has_all_flops else None


def _about_opening_gap(devices: list[Device]) -> list[str]:
    lengths = [gap.length_us for device in devices for gap in device.gaps if gap.cause == OPENING]
    if not lengths:
        return []
    return [
        f"A gap of {duration(max(lengths) / 1e6)} at the start is set apart: the device was still busy with work from "
        "before the recording. That is no fault of the program, and it is in no step."
    ]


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
