"""Tunes a recorded program: each outermost module gets a package, or else its parts do, and so on down.

At the end the program's own calls are timed with and without the packages, and they are kept only if that shows a
speed-up.
"""

import dataclasses
import functools
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from ..errors import CacheMismatch, Failed, one_line
from ..process import events
from ..serving import caches, weights
from ..serving.engines.engine import Engine
from ..serving.engines.registry import ENGINES
from ..serving.guards.guard import Guard
from ..serving.inputs import PAST, SOURCE
from ..serving.precision import KEEP, program_name
from . import replay
from .budget import Budget
from .find_or_build import PackageCache, Provided, choose_engines, for_inference
from .findings import MIN_SHARE, Findings, ModuleFinding, Request, ShapeFinding
from .prompt_as_step import merge_decoder_calls
from .ranges import Axes, infer_axes
from .recorded_target import recorded_target
from .recording import Kind, Recording, Sample, Shapes, Times
from .select import OverBudget
from .target import CannotPackage, Target
from .trial_calls import Behaviour


@dataclass
class Verdict:
    kind: Kind
    # The calls that no package around them serves.
    times: dict[Shapes, Times]
    modules: list[nn.Module]
    why_eager: str | None = None
    provided: Provided | None = None
    axes: Axes | None = None
    # Whether its parts are tried in its place.
    descends: bool = False

    @property
    def seconds(self) -> float:
        return sum(times.total_s for times in self.times.values())

    @property
    def has_package(self) -> bool:
        return bool(self.provided and self.provided.manifest.engine)

    def serves(self, shapes: Shapes) -> bool:
        if not self.provided or not self.axes or self.kind.has_empty_input(shapes):
            return False
        return self.provided.serves(self.axes.shape_of(shapes))


@dataclass
class Tuner:
    recording: Recording
    request: Request
    # The packages that another process of the program has kept.
    kept_by_others: set[str]
    verdicts: list[Verdict] = field(default_factory=list)
    measurement: replay.Measurement | None = None

    def __post_init__(self) -> None:
        self.cache = PackageCache(
            Path(self.request.packages_folder), Budget(self.request.budget_s), self.request.only_check
        )
        _leave_out_set_up(self.recording)
        merge_decoder_calls(self.recording)
        self._outermost = self._calls_under({None: 1.0})
        self.total_s = sum(times.total_s for calls in self._outermost.values() for times in calls.values()) or 1e-9

    def run(self) -> None:
        with for_inference():
            level, tried = self._outermost, set[Kind]()
            while level:
                first = len(self.verdicts)
                # The largest first, since the budget may not reach the others.
                for kind, times in sorted(level.items(), key=lambda entry: -_seconds(entry[1])):
                    self.verdicts += self._judge(Verdict(kind, times, list(self.recording.modules[kind].values())))
                tried.update(level)
                descending: dict[Kind | None, float] = defaultdict(float)
                for verdict in self.verdicts[first:]:
                    descending[verdict.kind] += verdict.descends * verdict.seconds / self._all_seconds(verdict.kind)
                level = {kind: times for kind, times in self._calls_under(descending).items() if kind not in tried}
            self._measure()

    def _calls_under(self, callers: dict[Kind | None, float]) -> dict[Kind, dict[Shapes, Times]]:
        """`callers` has the share of each one's calls that counts."""
        calls: dict[Kind, dict[Shapes, Times]] = defaultdict(lambda: defaultdict(Times))
        for (caller, kind), by_shapes in self.recording.times.items():
            for shapes, times in by_shapes.items() if callers.get(caller) else ():
                calls[kind][shapes].calls += max(round(times.calls * callers[caller]), 1)
                calls[kind][shapes].total_s += times.total_s * callers[caller]
        return calls

    def _all_seconds(self, kind: Kind) -> float:
        return sum(_seconds(times) for (_, called), times in self.recording.times.items() if called == kind) or 1e-9

    def _judge(self, verdict: Verdict) -> list[Verdict]:
        """Modules that differ in an attribute get verdicts of their own."""
        kind, verdict.descends = verdict.kind, True
        is_forced = not self.request.min_speedup and kind in self._outermost
        if kind.context:
            verdict.why_eager = f"it is called with {kind.context}"
        elif self.recording.is_training(kind):
            verdict.why_eager = "a backward pass goes through these calls"
        elif kind.opaque:
            verdict.why_eager = f"its calls carry {kind.opaque}"
        elif not kind.tensors:
            verdict.why_eager = "its calls carry no tensor"
        elif verdict.seconds < MIN_SHARE * self.total_s and not is_forced:
            verdict.why_eager = "it takes too little of the time"
        else:
            try:
                return self._package(verdict)
            except OverBudget as cause:
                verdict.why_eager, verdict.descends = f"the budget was used up before its build: {cause}", False
            except CannotPackage as cause:
                verdict.why_eager = str(cause)
            except (Failed, CacheMismatch, OSError):
                raise
            except Exception as error:  # noqa: BLE001 - the program's own code runs here, and the reason is reported
                traceback.print_exc()
                verdict.why_eager = f"it fails on inputs of other sizes ({one_line(error)})"
        return [verdict]

    def _package(self, verdict: Verdict) -> list[Verdict]:
        by_stratum = self._unchanged_samples(verdict)
        kind = verdict.kind
        called_with = [shapes for shapes in verdict.times if not kind.has_empty_input(shapes)]
        called_with += [sample.shapes for samples in by_stratum.values() for sample in samples]
        names = kind.paths if kind.cache_variant else ()
        wide, narrow = (infer_axes(kind.types, set(called_with), guess=guess, names=names) for guess in (True, False))
        others: list[Verdict] = []
        # A module that takes only the sizes that it was seen with still gets a package for those.
        for axes in [wide] if wide == narrow else [wide, narrow]:
            target = self._target(verdict, axes, by_stratum)
            behaviour = Behaviour(target)
            if len(verdict.modules) > 1 and axes is wide:
                others = self._split_off_others(verdict, behaviour)
                if verdict.seconds < MIN_SHARE * self.total_s and self.request.min_speedup:
                    verdict.why_eager = "it takes too little of the time"
                    break
            try:
                provided = self.cache.provide(target, behaviour)
            except CannotPackage as cause:
                traceback.print_exc()
                verdict.why_eager = str(cause)
                continue
            except Failed:
                # The build may have found no package for the wider range.
                if self.request.only_check and axes is wide and wide != narrow:
                    continue
                raise
            verdict.why_eager = provided.why_eager()
            if not provided.every_engine_failed:
                verdict.provided, verdict.axes, verdict.descends = provided, axes, False
                break
        return [verdict, *(found for other in others for found in self._judge(other))]

    def _unchanged_samples(self, verdict: Verdict) -> dict[int, list[Sample]]:
        """Of the calls whose results the module would still give."""
        by_stratum, problem = {}, "no call of it was small enough to keep"
        for stratum, samples in self.recording.samples.get(verdict.kind, {}).items():
            samples = [sample for sample in samples if not verdict.kind.has_empty_input(sample.shapes)]
            if samples:
                by_stratum[stratum] = samples
        smallest = by_stratum[min(by_stratum)] if by_stratum else []
        for sample in reversed(smallest):
            torch.set_num_threads(sample.threads)
            if sample.module.training != sample.is_training:
                sample.module.train(sample.is_training)
            problem = replay.why_not_repeatable(sample)  # type: ignore[assignment]
            if problem != replay.CHANGED:
                # The trial calls of the build say more about any other problem.
                return by_stratum
        raise CannotPackage(problem)

    def _split_off_others(self, verdict: Verdict, behaviour: Behaviour) -> list[Verdict]:
        """Alike modules, such as a transformer's layers, share a package only if all that they read is the same."""
        others = [module for module in verdict.modules if Guard(behaviour.log.reads).difference(module)]
        if not others:
            return []
        share, times = len(others) / len(verdict.modules), verdict.times
        verdict.modules = [module for module in verdict.modules if module not in others]
        verdict.times = _scaled(times, 1 - share)
        return [Verdict(verdict.kind, _scaled(times, share), others)]

    def _target(self, verdict: Verdict, axes: Axes, by_stratum: dict[int, list[Sample]]) -> Target:
        kind, module = verdict.kind, verdict.modules[0]
        target = recorded_target(kind, module, axes, by_stratum, verdict.times)
        engines = self._engines(target.device)
        # A decoder's first call may need a package of its own, and the two must not hold a copy of the weights each.
        shares_weights = any(
            other.has_package and module in other.modules and (other.kind.cache_variant or kind.cache_variant)
            for other in self.verdicts
        )
        if shares_weights and any(engine.can_share_weights for engine in engines):
            engines = [engine for engine in engines if engine.can_share_weights]
        same_class = [other for other in self.recording.modules if other.module_class.__name__ == type(module).__name__]
        other_modules = {other.signature_hash for other in same_class} - {weights.signature_hash(module)}
        has_other_calls = any(other._replace(signature_hash=kind.signature_hash) != kind for other in same_class)
        return dataclasses.replace(
            target,
            engines=engines,
            engine_names=self.request.engine_names,
            min_speedup=self.request.min_speedup,
            seed=self.request.seed,
            allowed_precision=self.request.precision,
            shares_weights=shares_weights,
            manifest_fields={
                "origin": "program",
                "allowed_for": None if self.request.precision == KEEP else program_name(),
                "other_modules": sorted(other_modules),
                "has_other_calls": has_other_calls,
            },
        )

    def _engines(self, device: torch.device) -> list[Engine]:
        engines, unavailable = choose_engines(self.request.engine_names, device)
        if not engines and not self.request.only_check:
            raise Failed(f"no engine can build here: {'; '.join(dict.fromkeys(unavailable.values()))}")
        if self.recording.has_parallel_calls and self.request.min_speedup:
            for engine in [engine for engine in engines if engine.graph == "inductor"]:
                unavailable[engine.name] = (
                    "the program calls modules from several threads, and they would have to queue"
                )
                engines.remove(engine)
        if device.type == "cpu" and len(self.request.engine_names) == len(ENGINES):
            unavailable = {name: cause for name, cause in unavailable.items() if not ENGINES[name].needs_gpu}
        for name, cause in unavailable.items():
            if (note := f"{name} was not tried: {cause}.") not in self.cache.notes:
                self.cache.notes.append(note)
        if not engines and not self.request.only_check:
            raise CannotPackage("it is called from several threads, which Inductor's code would make queue")
        return engines

    def _measure(self) -> None:
        kept = [verdict for verdict in self.verdicts if verdict.has_package]
        if not kept:
            return
        task = events.Task("timing the program's calls with and without the packages", 1)
        available = [(verdict.provided.folder, verdict.provided.manifest) for verdict in kept if verdict.provided]
        replays = self._replays(self._outermost, {verdict.kind for verdict in kept}, set())
        measured = self.measurement = replay.measure(replays, self.total_s, available) if replays else None
        task.advance()
        for verdict in kept:
            assert verdict.provided
            name = verdict.provided.folder.name
            if not measured or name not in measured.reached:
                cause = "the program's calls did not reach its package; run.log says why"
            elif not measured.speedup.reaches(min(self.request.min_speedup, 1.0)):
                cause = "its package gave the program's calls no measurable speed-up"
            else:
                continue
            verdict.why_eager = cause
            if name not in self.kept_by_others and not self.request.only_check:
                self.cache.withdraw(verdict.provided, cause)
            verdict.provided = dataclasses.replace(
                verdict.provided, manifest=dataclasses.replace(verdict.provided.manifest, engine=None)
            )

    def _replays(
        self, level: dict[Kind, dict[Shapes, Times]], packaged: set[Kind], tried: set[Kind]
    ) -> list[replay.Replay]:
        """The outermost calls around the packages that can be repeated without a side effect."""
        replays, descending = [], dict[Kind | None, float]()
        for kind, times in level.items():
            if kind in tried or not self._contains(kind, packaged, frozenset()):
                continue
            samples = self.recording.samples.get(kind)
            chosen = replay.choose_replays(samples, times) if samples else []
            problems = [replay.why_not_repeatable(call.sample) for call in chosen]
            if chosen and (kind in packaged or not any(problems)):
                replays += [call for call, problem in zip(chosen, problems, strict=True) if not problem]
            else:
                descending[kind] = _seconds(times) / self._all_seconds(kind)
        return replays + (
            self._replays(self._calls_under(descending), packaged, tried | level.keys()) if descending else []
        )

    def _contains(self, kind: Kind, packaged: set[Kind], callers: frozenset[Kind]) -> bool:
        inner = self._inner_kinds.get(kind, set()) - callers
        return kind in packaged or any(self._contains(part, packaged, callers | {kind}) for part in inner)

    @functools.cached_property
    def _inner_kinds(self) -> dict[Kind | None, set[Kind]]:
        inner = defaultdict(set)
        for caller, kind in self.recording.times:
            inner[caller].add(kind)
        return inner

    def outermost_calls(self) -> Counter[bool]:
        """By whether they spend most of their time in packages. One with a cache that no package takes never does."""
        served = {
            (verdict.kind, shapes) for verdict in self.verdicts for shapes in verdict.times if verdict.serves(shapes)
        }
        mean_s = {
            (kind, shapes): times.total_s / times.calls
            for (_, kind), by_shapes in self.recording.times.items()
            for shapes, times in by_shapes.items()
        }
        calls: Counter[bool] = Counter()
        for nesting, number in self.recording.nestings.items():
            served_s = sum(mean_s[call] for call in nesting if call in served)
            calls[served_s > mean_s[nesting[-1]] / 2 and caches.NAME not in str(nesting[-1][0].opaque)] += number
        return calls


def tune(recording: Recording, request: Request, kept_by_others: set[str]) -> Findings:
    tuner = Tuner(recording, request, kept_by_others)
    tuner.run()
    found = Findings(seconds=tuner.total_s, covered_calls=tuner.outermost_calls()[True], notes=tuner.cache.notes)
    found.threads, found.budget_used_up = torch.get_num_threads(), tuner.cache.budget.used_up
    found.modules = [_finding(verdict, (None, verdict.kind) in recording.times) for verdict in tuner.verdicts]
    if measured := tuner.measurement:
        found.speedup = list(dataclasses.astuple(measured.speedup))
        found.extra_memory_mib, found.first_call_extra_s = measured.extra_memory_mib, measured.first_call_extra_s
    for verdict in tuner.verdicts:
        if verdict.provided:
            found.device = str(verdict.provided.manifest.device_of(verdict.modules[0]))
    return found


def _finding(verdict: Verdict, is_outermost: bool) -> ModuleFinding:
    name = verdict.kind.module_class.__name__
    finding = ModuleFinding(name, verdict.seconds, is_outermost, verdict.why_eager, len(verdict.times))
    if verdict.provided and verdict.axes:
        manifest, matched = verdict.provided.manifest, verdict.provided.validation.matched
        finding.package, finding.was_cached = verdict.provided.folder.name, verdict.provided.was_cached
        finding.engine, finding.speedups, finding.large_from = (
            manifest.engine_and_strategy,
            manifest.speedups,
            manifest.large_from,
        )
        finding.precision, finding.agreement = manifest.precision, manifest.agreement
        finding.speedup = verdict.provided.speedups.get(manifest.candidate)
        finding.size_axes = [axis for axis in verdict.axes.ranges if axis not in (PAST, SOURCE)]
        finding.axes = list(verdict.axes.ranges)
        for shapes, times in verdict.times.items():
            shape = verdict.axes.shape_of(shapes)
            finding.shapes.append(
                ShapeFinding(list(shape), times.calls, verdict.serves(shapes), matched.get(shape, {}))
            )
    return finding


def _seconds(times: dict[Shapes, Times]) -> float:
    return sum(entry.total_s for entry in times.values())


def _scaled(times: dict[Shapes, Times], share: float) -> dict[Shapes, Times]:
    return {shapes: Times(max(round(entry.calls * share), 1), entry.total_s * share) for shapes, entry in times.items()}


def _leave_out_set_up(recording: Recording) -> None:
    """A first call also starts threads and reads weights from disk. It counts as the mean of the later ones."""
    for calls in recording.first_calls.values():
        first: dict[tuple[Kind | None, Kind, Shapes], list[float]] = defaultdict(list)
        for caller, kind, shapes, seconds in calls:
            first[caller, kind, shapes].append(seconds)
        for (caller, kind, shapes), durations in first.items():
            times = recording.times[caller, kind][shapes]
            if times.calls > len(durations):
                times.total_s = (times.total_s - sum(durations)) * times.calls / (times.calls - len(durations))
