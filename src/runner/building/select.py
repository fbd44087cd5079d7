"""Building a module with each engine that is worth its time, and keeping the fastest package that is right."""

import copy
import dataclasses
import functools
import gc
import itertools
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import CacheMismatch, Failed, one_line
from ..packages import weights
from ..packages.accuracy import KEEP, allowed_by
from ..packages.call import FallBack, autocast
from ..packages.engines.engine import Engine
from ..packages.engines.registry import engine_named
from ..packages.kv_cache import PAST
from ..packages.manifest import CAPTURED, Manifest, candidate_name
from ..process import events
from ..runtime.dispatch import dispatch
from ..runtime.package import Package
from . import speculating
from .graphs.export import CannotExport, Export, OwnCall
from .recording.findings import MIN_SHARE
from .speedup import Speedup
from .target import Budget, Target, timed
from .timing import Timing, overall, time_ways
from .trial_calls import Behaviour
from .validate import Validation, compare_with_eager, measure_agreement, on_trial, validate, why_too_far

# Where a quick engine reaches this, a compiler has not been seen to do better, and its build is ten times as long.
_SPEEDUP_THAT_SPARES_A_COMPILER = 1.25
# A candidate must be this much faster to be worth a lower precision's error, or a copy of all weights.
_SPEEDUP_FOR_A_COST = 1.05
# Engines are compared by what a process takes that would spend this long in eager calls, loading included.
_TYPICAL_PROCESS_S = 60.0
# In calls this long, eager's kernels are near the processor's peak unless a quick engine shows otherwise.
_LONG_CALL_S = 0.05
_EAGER = "eager"
_SIGNS_OF_SHORTAGE = ("MemoryError", "out of memory", "bad_alloc", "allocate memory", "Killed", "No space left")


class OverBudget(Exception):
    """Not even the quickest engine fits into what is left of the budget."""


@dataclass
class _Candidate:
    folder: Path
    manifest: Manifest
    speedup: Speedup = dataclasses.field(default_factory=Speedup)
    # The same for only the calls that it serves, if those are worth a package.
    served_speedup: Speedup = dataclasses.field(default_factory=Speedup)
    # Loading it, and the first comparison with eager.
    load_s: float = 0.0


class Selection:
    def __init__(self, target: Target, behaviour: Behaviour, folder: Path, budget: Budget) -> None:
        self._target = target
        self._behaviour = behaviour
        self._folder = folder
        self._budget = budget
        # Each round times or drops those that it has built.
        self._candidates: dict[str, _Candidate] = {}
        # For each engine that has no speed-up to show, the reason. And what speculative decoding gives.
        self._outcomes: dict[str, float | str] = {}
        self._agreement: dict[str, dict[str, float]] = {}
        # Whether the outcome says something about the module, and not only about this run.
        self.lasts = True
        self.was_busy = False
        self._has_long_calls = False
        self._can_capture = any(engine.captured == "always" for engine in target.engines)

    def run(self, wait_until_idle: Callable[[], None]) -> tuple[Path, Manifest, Validation]:
        """With the folder of the best engine's code. If there is none, the manifest names no engine."""
        target = self._target
        quickest_s = target.expected_build_s(target.engines[0])
        if not self._budget.allows(quickest_s):
            raise OverBudget(f"that takes about {quickest_s:.0f} s, and cannot be done in parts")
        task = events.Task(f"{target.name}: exporting", 1)
        export = self._export()
        task.advance()
        quick = [engine for engine in target.engines if not engine.is_native]
        slow = [[engine] for engine in target.engines if engine.is_native]
        # Those of a round are timed together. The quick builds come first, since they may spare a slow one.
        for engines in (quick, *slow):
            built = []
            for engine in filter(self._is_worth_building, engines):
                built += self._build(export, engine)
            if built:
                wait_until_idle()
                self._benchmark(built)
        can_speculate = export.can_speculate and target.texts is not None
        del export
        folder, manifest, validation = self._validate_best()
        if can_speculate and manifest.engine and (manifest.is_captured or engine_named(manifest.engine).copies_weights):
            manifest = self._with_speculation(folder, manifest)
        speedups = {name: round(candidate.speedup.median, 3) for name, candidate in self._candidates.items()}
        manifest = dataclasses.replace(manifest, speedups={**speedups, **self._outcomes}, agreement=self._agreement)
        return folder, manifest, validation

    def _export(self) -> Export | OwnCall:
        target = self._target
        try:
            with _rare_garbage_collections():
                return Export(target, self._behaviour)
        except CannotExport as cause:
            has_state = self._behaviour.state or self._behaviour.remembered
            if has_state or not self._can_capture or not target.origin.can_stay_eager:
                raise
            return OwnCall(target, self._behaviour, str(cause))

    def _with_speculation(self, folder: Path, manifest: Manifest) -> Manifest:
        name = f"{manifest.candidate} + {speculating.NAME}"
        task = events.Task(f"{self._target.name}: trying {speculating.NAME}", 1)
        try:
            manifest = speculating.add_speculation(self._target, folder, manifest)
            plain = self._candidates[manifest.candidate].speedup.median
            self._outcomes[name] = round(plain * manifest.speculation_speedup, 3)
        except (Failed, CacheMismatch, FallBack, IndexError) as error:
            self._outcomes[name] = f"not used: {error}"
        task.advance()
        return manifest

    def _is_worth_building(self, engine: Engine) -> bool:
        target = self._target
        if not engine.is_native or engine is target.engines[0]:
            return True
        speedups = [candidate.speedup for candidate in self._candidates.values()]
        expected_s = target.expected_build_s(engine)
        enough = max(_SPEEDUP_THAT_SPARES_A_COMPILER, target.min_speedup)
        # On a GPU, the compilers win by fusing kernels, which the quick engines do not.
        is_on_cpu = target.device.type == "cpu"
        if is_on_cpu and any(speedup.reaches(enough) for speedup in speedups):
            self._outcomes[engine.name] = f"not built: it takes about {expected_s:.0f} s, and another engine is fast"
        elif is_on_cpu and speedups and self._has_long_calls and target.min_speedup >= 1:
            self._outcomes[engine.name] = f"not built: it takes about {expected_s:.0f} s, and the calls are large"
        elif speedups and not self._budget.has_room_for(expected_s):
            self._outcomes[engine.name] = f"not built: about {expected_s:.0f} s is more than the budget had left"
        elif not speedups and not self._budget.allows(expected_s):
            raise OverBudget(f"only {engine.name} is left to try, and that takes about {expected_s:.0f} s")
        return engine.name not in self._outcomes

    def _build(self, export: Export | OwnCall, engine: Engine) -> list[str]:
        """Returns the names of the candidates that were built: one for each precision."""
        target = self._target
        built = []
        task = events.Task(f"{target.name}: building with {engine.name}", 1, target.expected_build_s(engine))
        allowed = allowed_by([target.allowed_precision])
        lower = [name for name in engine.lower_precisions(target.device) if name in allowed]
        for precision in (KEEP, *lower):
            name = candidate_name(engine.name, precision)
            folder = self._folder / name.replace(" ", "-")
            folder.mkdir()
            try:
                with _rare_garbage_collections():
                    self._candidates[name] = _Candidate(folder, export.build(engine, folder, precision))
                built.append(name)
            except OSError:
                # A full disk says nothing about the engine.
                raise
            except Exception as error:  # noqa: BLE001 - this candidate is out, and its reason is reported
                self._drop(name, error)
        plain = self._candidates.get(engine.name)
        if plain and engine.captured == "optionally" and self._can_capture and not export.why_not_capturable:
            domain = copy.deepcopy(plain.manifest.domain)
            manifest = dataclasses.replace(plain.manifest, strategy=CAPTURED, domain=domain)
            self._candidates[manifest.candidate] = _Candidate(plain.folder, manifest)
            built.append(manifest.candidate)
        task.advance()
        return built

    def _drop(self, name: str, error: Exception) -> None:
        traceback.print_exception(error)
        self._candidates.pop(name, None)
        is_ours = isinstance(error, Failed | CacheMismatch)
        self._outcomes[name] = str(error) if is_ours else f"the build failed: {one_line(error.__cause__ or error)}"
        if any(sign in "".join(traceback.format_exception(error)) for sign in _SIGNS_OF_SHORTAGE):
            self.lasts = False

    def _benchmark(self, names: list[str]) -> None:
        target = self._target
        packages = {}
        task = events.Task(f"{target.name}: timing against eager", 1)
        # The conversion leaves views of the weights in cycles, and those would look like a program's own.
        gc.collect()
        for name in names:
            try:
                packages[name] = self._ready(name)
            except Failed as error:
                self._drop(name, error)
        is_decisive = target.min_speedup > 0 or len(target.engines) > 1 or len(names) > 1
        timing = time_packages(target, packages, is_decisive=is_decisive) if packages else Timing([], [])
        if timing.was_busy:
            self.was_busy = True
            # A program tries again in its next run. For a job's network, `runner.load` needs the stored outcome.
            if target.origin.can_stay_eager:
                self.lasts = False
        for name in packages:
            self._has_long_calls = target.origin.can_stay_eager and min(timing.rounds[-1][_EAGER]) > _LONG_CALL_S
            candidate = self._candidates[name]
            can_fall_back = target.origin.can_stay_eager and target.min_speedup >= 1
            candidate.manifest.large_from = _switch_size(target, timing, name) if can_fall_back else None
            candidate.speedup = speedup_of(target, timing, name, candidate.manifest.large_from)
            candidate.served_speedup = speedup_of(target, timing, name, candidate.manifest.large_from, only_served=True)
        task.advance()

    def _ready(self, name: str) -> Package:
        candidate = self._candidates[name]
        load = functools.partial(ready_to_time, self._target, candidate.folder, candidate.manifest)
        package, candidate.load_s = timed(self._target.device, load)
        if candidate.manifest.precision != KEEP:
            self._agreement[name] = measure_agreement(self._target, package)
            if problem := why_too_far(self._agreement[name]):
                raise Failed(problem)
        return package

    def _rank(self, name: str) -> tuple[bool, float]:
        """With `warm.min_speedup=0` a user forces the precision, too."""
        candidate = self._candidates[name]
        manifest = candidate.manifest
        is_forced = not self._target.min_speedup and manifest.precision == self._target.allowed_precision
        costs = [manifest.precision != KEEP, not engine_named(str(manifest.engine)).can_share_weights].count(True)
        process_s = candidate.load_s + _TYPICAL_PROCESS_S / candidate.speedup.median
        return is_forced, -process_s * _SPEEDUP_FOR_A_COST**costs

    def _validate_best(self) -> tuple[Path, Manifest, Validation]:
        target = self._target
        for name in sorted(self._candidates, key=self._rank, reverse=True):
            candidate = self._candidates[name]
            if not candidate.served_speedup.reaches(target.min_speedup):
                continue
            target.before_validating()
            try:
                validation = validate(target, self._behaviour, candidate.folder, candidate.manifest)
            except Failed as error:
                self._drop(name, error)
                continue
            # With these, rounding alone can change a token, and the summary says how often it does.
            has_16_bits = target.autocast or weights.float_types(target.module) & {torch.float16, torch.bfloat16}
            if PAST in target.ranges and candidate.manifest.precision == KEEP and has_16_bits:
                package = ready_to_time(target, candidate.folder, candidate.manifest)
                self._agreement[name] = measure_agreement(target, package)
            return candidate.folder, candidate.manifest, validation
        return self._folder, self._behaviour.manifest(), Validation()


@contextmanager
def _rare_garbage_collections() -> Iterator[None]:
    """A trace makes millions of objects that stay, and Python would look through all of them again and again."""
    before = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def ready_to_time(target: Target, folder: Path, manifest: Manifest) -> Package:
    """A package that has been compared with eager on a timed call. The full validation is only for the fastest."""
    calls = [*(call.tensors for call in target.timed_calls), *target.sampled]
    package = on_trial(target, folder, manifest, list(map(target.shape_of, calls)))
    cause = "it has no call to time"
    for call in sorted(target.timed_calls, key=lambda call: target.work(target.shape_of(call.tensors))):
        try:
            compare_with_eager(target, package, target.arguments(call.tensors))
            return package
        except CacheMismatch as error:
            raise Failed(f"the package {error}") from error
        except FallBack as reason:
            cause = f"it would fall back to eager for calls with {reason}"
        except Exception as error:  # noqa: BLE001 - eager fails on this shape, which the full validation reports
            cause = f"eager fails on the timed shapes ({one_line(error)})"
    raise Failed(cause)


def time_packages(target: Target, packages: dict[str, Package], *, is_decisive: bool) -> Timing:
    def time_calls(chosen: list[Package]) -> list[float]:
        times = []
        for call in target.timed_calls:
            args, kwargs = target.arguments([tensor.clone() for tensor in call.tensors])
            run = functools.partial(dispatch, chosen, target.module, target.eager, args, kwargs)
            times.append(timed(target.device, run)[1])
        return times

    ways = {name: functools.partial(time_calls, [package]) for name, package in packages.items()}
    with autocast(target.device, target.autocast, keeps_weights=True), torch.set_grad_enabled(target.gradients):
        return time_ways({_EAGER: functools.partial(time_calls, []), **ways}, target.device, is_decisive=is_decisive)


def speedup_of(
    target: Target, timing: Timing, name: str, large_from: int | None = None, *, only_served: bool = False
) -> Speedup:
    limit = large_from or math.inf
    weights = [call.weight * (target.work(target.shape_of(call.tensors)) < limit) for call in target.timed_calls]
    if only_served and large_from and sum(weights) >= MIN_SHARE:
        weights = [weight / sum(weights) for weight in weights]
    return timing.package_speedup(lambda times: overall(weights, times[_EAGER], times[name]))


def _switch_size(target: Target, timing: Timing, name: str) -> int | None:
    """An engine saves a fixed time on each call, and may still lose on large ones, where only the kernels count."""
    sizes = sorted({target.work(target.shape_of(call.tensors)) for call in target.timed_calls})
    between = [max(math.isqrt(smaller * larger), smaller + 1) for smaller, larger in itertools.pairwise(sizes)]
    best = max([None, *between], key=lambda size: speedup_of(target, timing, name, size).median)
    # A switch that noise has chosen would cost the speed-up of all larger calls.
    is_clear = speedup_of(target, timing, name, best).median > 1.02 * speedup_of(target, timing, name).median
    return best if is_clear else None
