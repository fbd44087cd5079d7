"""Builds a recorded program's packages: each outermost module gets one, or else its parts do, and so on down.

At the end the program's own calls are timed with and without the packages, and they are kept only if that shows a
speed-up.
"""

import dataclasses
import math
import traceback
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ...errors import CacheMismatch, CannotPackage, Failed, one_line
from ...packages import weights
from ...packages.engines.cuda_graphs import can_pad
from ...packages.engines.engine import Engine
from ...packages.engines.registry import ENGINE_NAMES, engine_named
from ...packages.guards.reads import Guard
from ...packages.kv_cache import PAST, SOURCE
from ...packages.manifest import program_digest
from ...process import events
from ..select import OverBudget
from ..store import PackageStore, Provided, choose_engines, for_inference
from ..target import Budget, Target
from ..timing import NOTE
from ..trial_calls import Behaviour
from . import replay
from .call_tree import CallTree, seconds_of
from .findings import MIN_SHARE, Findings, Measurement, NetworkResult, RecordedModule, Request, ShapeFinding
from .recorded_target import Axes, infer_axes, recorded_target
from .recording import DELETED, Kind, Recording, Sample, Shapes, Times

# Another run of the same program may make this many times the recorded calls, or as many times fewer.
_OTHER_RUNS = 1.25
# Parts below `MIN_SHARE` count together. If they have this much, those above the second share are built.
_MIN_SHARE_TOGETHER = 0.2
_MIN_SHARE_OF_EACH = 0.015
_TOO_LITTLE = "each kind of call that it gets takes too little of the time"
_MANY_SIGNATURES = "its non-tensor arguments split its calls into {:,} signatures that each take too little of the time"


def describe_package(result: NetworkResult, provided: Provided) -> None:
    manifest = provided.manifest
    result.engine = manifest.engine_and_strategy
    result.engines = manifest.speedups
    result.speedup = provided.speedups.get(manifest.candidate)
    result.agreement = manifest.agreement
    if manifest.engine:
        result.precision = manifest.precision


def when_to_load(cost_s: float, saved_s: float) -> float:
    """In lengths of the recorded run, in which the packages save `saved_s`: once they would have saved the cost."""
    paid_after = max(cost_s, 0) / saved_s
    # A run like the recorded one must not end before it has won the cost back.
    return paid_after if 2 * paid_after * _OTHER_RUNS <= 1 else max(paid_after, _OTHER_RUNS)


@dataclass
class _Group:
    """Alike modules with one kind of call, which one package can serve."""

    kind: Kind
    # The calls that no package around them serves.
    times: dict[Shapes, Times]
    modules: list[nn.Module]
    why_eager: str | None = None
    provided: Provided | None = None
    axes: Axes | None = None
    # Whether its parts are tried in its place.
    descends: bool = True

    @property
    def has_package(self) -> bool:
        return bool(self.provided and self.provided.manifest.engine)

    def serves(self, shapes: Shapes) -> bool:
        if not self.provided or not self.axes or self.kind.has_empty_input(shapes):
            return False
        return self.provided.serves(self.axes.shape_of(shapes))

    def recorded_module(self, *, is_outermost: bool) -> RecordedModule:
        shapes_seen = len(self.times)
        result = NetworkResult(self.kind.module_class.__name__, shapes_seen, shapes_seen, why_eager=self.why_eager)
        module = RecordedModule(result, seconds_of(self.times), is_outermost, has_gradients_on=self.kind.gradients)
        if not self.provided or not self.axes:
            return module
        describe_package(result, self.provided)
        module.package = self.provided.folder.name
        module.was_cached = self.provided.was_cached
        module.is_new = self.provided.is_new
        module.axes = list(self.axes.ranges)
        if result.engine:
            result.sizes = self.provided.manifest.domain.in_words()
        if result.engine and (large_from := self.provided.manifest.large_from):
            size = " × ".join(axis for axis in module.axes if axis not in (PAST, SOURCE))
            module.eager_where = f"{size} is {large_from:,} or more"
        for shapes, times in self.times.items():
            shape = self.axes.shape_of(shapes)
            measures = self.provided.validation.matched.get(shape, {})
            module.shapes.append(ShapeFinding(list(shape), times.calls, self.serves(shapes), measures))
        return module


class Builder:
    def __init__(self, recording: Recording, request: Request) -> None:
        self.recording = recording
        self.request = request
        self.groups: list[_Group] = []
        self.cache = PackageStore(Path(request.packages_folder), Budget(request.budget_s), request.only_check)
        self.tree = CallTree(recording)
        # A module of the current level is worth a build from this time on.
        self._min_s = 0.0

    def run(self) -> Findings:
        with for_inference():
            level = self.tree.outermost
            tried = set[Kind]()
            while level:
                # A module that the program has called once by itself may take most of the time inside another.
                self.groups = [group for group in self.groups if group.kind not in level]
                first = len(self.groups)
                shares = [seconds_of(times) / self.tree.total_s for times in level.values()]
                small = sum(share for share in shares if _MIN_SHARE_OF_EACH <= share < MIN_SHARE)
                self._min_s = (_MIN_SHARE_OF_EACH if small >= _MIN_SHARE_TOGETHER else MIN_SHARE) * self.tree.total_s
                # The largest first, since the budget may not reach the others.
                for kind, times in sorted(level.items(), key=lambda entry: -seconds_of(entry[1])):
                    modules = [kept.module() for kept in self.recording.modules[kind]]
                    self.groups += self._judge(_Group(kind, times, modules))
                tried.update(group.kind for group in self.groups[first:] if group.why_eager != _TOO_LITTLE)
                descending: dict[Kind | None, float] = defaultdict(float)
                for group in self.groups[first:]:
                    descending[group.kind] += group.descends * self.tree.share_of(group.kind, group.times)
                level = {kind: times for kind, times in self.tree.calls_under(descending).items() if kind not in tried}
            return self._findings(self._measure())

    def _findings(self, measured: Measurement) -> Findings:
        served = {(group.kind, shapes) for group in self.groups for shapes in group.times if group.serves(shapes)}
        found = Findings(seconds=self.tree.total_s, covered_calls=self.tree.covered_calls(served), measured=measured)
        found.notes = self.cache.notes
        found.threads = torch.get_num_threads()
        found.budget_used_up = self.cache.budget.used_up
        outermost = [module for group in self.groups if group.kind in self.tree.outermost for module in group.modules]
        paths = {id(part): path for module in outermost for path, part in module.named_modules() if path}
        small_kinds = {group.kind for group in self.groups if group.why_eager == _TOO_LITTLE}
        signature_counts = Counter(kind._replace(call_digest="") for kind in small_kinds)
        for group in self.groups:
            count = signature_counts[group.kind._replace(call_digest="")]
            if group.why_eager == _TOO_LITTLE and count > 1:
                group.why_eager = _MANY_SIGNATURES.format(count)
            found.modules.append(group.recorded_module(is_outermost=group.kind in self.tree.outermost))
            found.modules[-1].result.path = paths.get(id(group.modules[0])) if group.modules else None
            if group.provided:
                found.device = str(group.provided.manifest.device_of(group.modules[0]))
        return found

    def _judge(self, group: _Group) -> list[_Group]:
        """Modules that differ in an attribute get groups of their own."""
        kind = group.kind
        is_forced = not self.request.min_speedup and kind in self.tree.outermost
        if kind.context:
            group.why_eager = f"it is called with {kind.context}"
        elif self.recording.is_training(kind):
            group.why_eager = "a backward pass goes through these calls"
        elif not group.modules:
            group.why_eager = DELETED
        elif kind.opaque:
            group.why_eager = f"its calls carry {kind.opaque}"
        elif not kind.tensors:
            group.why_eager = "its calls carry no tensor"
        elif seconds_of(group.times) < self._min_s and not is_forced:
            group.why_eager = _TOO_LITTLE
            group.descends = False
        else:
            try:
                with ExitStack() as as_called:
                    by_stratum = self._unchanged_samples(group)
                    for module in group.modules:
                        as_called.enter_context(by_stratum[min(by_stratum)][-1].settings.applied(module))
                    return self._package(group, by_stratum)
            except OverBudget as cause:
                group.why_eager = f"the budget was used up before its build: {cause}"
                group.descends = False
            except CannotPackage as cause:
                group.why_eager = str(cause)
            except (Failed, CacheMismatch, OSError):
                raise
            except Exception as error:  # noqa: BLE001 - the program's own code runs here, and the reason is reported
                traceback.print_exc()
                group.why_eager = f"it fails on inputs of other sizes ({one_line(error)})"
        return [group]

    def _package(self, group: _Group, by_stratum: dict[int, list[Sample]]) -> list[_Group]:
        kind = group.kind
        called_with = [shapes for shapes in group.times if not kind.has_empty_input(shapes)]
        called_with += [sample.shapes for samples in by_stratum.values() for sample in samples]
        names = kind.paths if kind.cache_variant else ()
        wide, narrow = (infer_axes(kind.types, set(called_with), guess=guess, names=names) for guess in (True, False))
        takes_images = any(isinstance(part, nn.Conv2d) for part in group.modules[0].modules())
        widest = infer_axes(kind.types, set(called_with), guess=True, names=names, images=takes_images)
        others: list[_Group] = []
        # A module that takes only the sizes that it was seen with still gets a package for those.
        ladder = [widest, *([wide] if wide != widest else []), *([narrow] if narrow != wide else [])]
        for axes in ladder:
            target = self._target(group, axes, by_stratum)
            behaviour = Behaviour(target)
            if len(group.modules) > 1 and axes is widest:
                others = self._split_off_others(group, behaviour)
                if seconds_of(group.times) < self._min_s and self.request.min_speedup:
                    group.why_eager = _TOO_LITTLE
                    break
            try:
                provided = self.cache.provide(target, behaviour)
            except CannotPackage as cause:
                traceback.print_exc()
                group.why_eager = str(cause)
                continue
            except Failed:
                # The build may have found no package for the wider range.
                if self.request.only_check and axes is not ladder[-1]:
                    continue
                raise
            group.why_eager = provided.why_eager()
            if not provided.every_engine_failed:
                group.provided = provided
                group.axes = axes
                group.descends = False
                break
        return [group, *(found for other in others for found in self._judge(other))]

    def _unchanged_samples(self, group: _Group) -> dict[int, list[Sample]]:
        """Of the calls whose results the module would still give."""
        by_stratum = {}
        problem = "no call of it was small enough to keep"
        for stratum, samples in self.recording.samples.get(group.kind, {}).items():
            if usable := [sample for sample in samples if not group.kind.has_empty_input(sample.shapes)]:
                by_stratum[stratum] = usable
        smallest = by_stratum[min(by_stratum)] if by_stratum else []
        for sample in reversed(smallest):
            torch.set_num_threads(sample.threads)
            if lost_hook := sample.settings.about_lost_hook(sample.module):
                raise CannotPackage(lost_hook)
            problem = replay.why_not_repeatable(sample)  # type: ignore[assignment]
            if problem != replay.CHANGED:
                # The trial calls of the build say more about any other problem.
                return by_stratum
        raise CannotPackage(problem)

    def _split_off_others(self, group: _Group, behaviour: Behaviour) -> list[_Group]:
        """Alike modules, such as a transformer's layers, share a package only if all that they read is the same."""
        others = [module for module in group.modules if Guard(behaviour.log.reads).difference(module)]
        if not others:
            return []
        share = len(others) / len(group.modules)
        times = group.times
        group.modules = [module for module in group.modules if module not in others]
        group.times = _scaled(times, 1 - share)
        return [_Group(group.kind, _scaled(times, share), others)]

    def _target(self, group: _Group, axes: Axes, by_stratum: dict[int, list[Sample]]) -> Target:
        kind = group.kind
        module = group.modules[0]
        target = recorded_target(kind, module, axes, by_stratum, group.times)
        engines = self._engines(target.device)
        # A decoder's first call may need a package of its own, and the two must not hold a copy of the weights each.
        shares_weights = any(
            other.has_package and module in other.modules and (other.kind.cache_variant or kind.cache_variant)
            for other in self.groups
        )
        if shares_weights and any(engine.can_share_weights for engine in engines):
            engines = [engine for engine in engines if engine.can_share_weights]
        same_class = [other for other in self.recording.modules if other.module_class.__name__ == type(module).__name__]
        other_modules = {other.signature_hash for other in same_class} - {weights.signature_hash(module)}
        has_other_calls = any(other._replace(signature_hash=kind.signature_hash) != kind for other in same_class)
        takes_padding = any(engine.captured == "always" for engine in engines) and can_pad(target.inputs)
        return dataclasses.replace(
            target,
            inputs=dataclasses.replace(target.inputs, takes_padding=takes_padding),
            engines=engines,
            engine_names=self.request.engine_names,
            min_speedup=self.request.min_speedup,
            seed=self.request.seed,
            allowed_precision=self.request.precision,
            shares_weights=shares_weights,
            texts=self.recording.texts.get(kind.module_class, []) if self.request.speculate else None,
            manifest_fields={
                "program": program_digest(),
                "other_modules": sorted(other_modules),
                "has_other_calls": has_other_calls,
            },
        )

    def _engines(self, device: torch.device) -> list[Engine]:
        engines, unavailable = choose_engines(self.request.engine_names, device)
        if not engines and not self.request.only_check:
            raise Failed(f"no engine can build here: {'; '.join(dict.fromkeys(unavailable.values()))}")
        if self.recording.has_parallel_calls and self.request.min_speedup:
            cause = "the program calls modules from several threads, and they would have to queue"
            unavailable.update({engine.name: cause for engine in engines if engine.queues_threads})
            engines = [engine for engine in engines if not engine.queues_threads]
        if device.type == "cpu" and len(self.request.engine_names) == len(ENGINE_NAMES):
            unavailable = {name: cause for name, cause in unavailable.items() if not engine_named(name).needs_gpu}
        for name, cause in unavailable.items():
            self.cache.note(f"{name} was not tried: {cause}.")
        if not engines and not self.request.only_check:
            raise CannotPackage("it is called from several threads, which Inductor's code would make queue")
        return engines

    def _measure(self) -> Measurement:
        kept = [group for group in self.groups if group.has_package]
        if not kept:
            return Measurement()
        task = events.Task("timing the program's calls with and without the packages", 1)
        available = [(group.provided.folder, group.provided.manifest) for group in kept if group.provided]
        replays = self.tree.replays_around({group.kind for group in kept})
        measured = replay.measure(replays, self.tree.total_s, available) if replays else Measurement()
        task.advance()
        if measured.was_busy:
            self.cache.note(NOTE)
        for group in kept:
            assert group.provided
            if group.provided.folder.name not in measured.reached:
                cause = "the program's calls did not reach its package; run.log says why"
            elif not measured.speedup.reaches(min(self.request.min_speedup, 1.0)):
                cause = "its package gave the program's calls no measurable speed-up"
            else:
                continue
            group.why_eager = cause
            if not group.provided.is_new:
                # It has served another run well, which may be another program's.
                group.why_eager += ". An earlier run has kept that package, so it stays in the cache"
            else:
                self.cache.withdraw(group.provided, None if measured.was_busy else cause)
            verdict = dataclasses.replace(group.provided.manifest, engine=None)
            group.provided = dataclasses.replace(group.provided, manifest=verdict)
        if measured.speedup.median > 1:
            self._delay_loading(measured)
        return measured

    def _delay_loading(self, measured: Measurement) -> None:
        """By a count of calls and not by the clock, so that a command gives the same bits in each run."""
        saved_s = self.tree.total_s * (1 - 1 / measured.speedup.median)
        cost_s = measured.first_call_extra_s
        unpaid_s = cost_s - self.recording.saved_in_imports_s
        loads_after = when_to_load(unpaid_s, saved_s) if self.request.min_speedup else 0
        outermost_calls = sum(times.calls for kind in self.tree.outermost.values() for times in kind.values())
        measured.break_even_calls = math.ceil((loads_after + cost_s / saved_s) * outermost_calls)
        for group in self.groups:
            if group.provided and group.has_package and not self.request.only_check:
                calls = self.tree.calls_of(group.kind.module_class)
                self.cache.delay(group.provided, math.ceil(loads_after * calls))


def _scaled(times: dict[Shapes, Times], share: float) -> dict[Shapes, Times]:
    return {shapes: Times(max(round(entry.calls * share), 1), entry.total_s * share) for shapes, entry in times.items()}
