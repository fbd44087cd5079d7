"""Building a module with each engine that is worth its time, and keeping the fastest package that is right."""

import dataclasses
import functools
import gc
import itertools
import math
import shutil
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..errors import CacheMismatch, Failed, one_line
from ..process import events
from ..serving.dispatch import Package, dispatch
from ..serving.engines.engine import Engine
from ..serving.packages import Manifest
from ..serving.strategies.strategy import FallBack
from .behaviour import Behaviour
from .benchmark import Round, Speedup, overall, take_turns
from .budget import Budget
from .export import Export
from .target import Target, timed
from .validate import Validation, compare, on_trial, validate

# Where another engine reaches this, Inductor has not been seen to do better, and its build is ten times as long.
_SPEEDUP_THAT_SPARES_INDUCTOR = 1.25
_EAGER = "eager"


class OverBudget(Exception):
    """Not even the quickest engine fits into what is left of the budget."""


@dataclass
class _Candidate:
    folder: Path
    manifest: Manifest
    speedup: Speedup | None = None


class Selection:
    def __init__(self, target: Target, behaviour: Behaviour, folder: Path, budget: Budget) -> None:
        self._target, self._behaviour, self._folder, self._budget = target, behaviour, folder, budget
        self._candidates: dict[str, _Candidate] = {}
        # For each engine that has no speed-up to show, the reason.
        self._reasons: dict[str, str] = {}
        # Whether the outcome says something about the module, and not only about this run.
        self.lasts = True

    def run(self, wait_until_idle: Callable[[], None]) -> tuple[Manifest, Validation]:
        """Leaves the best engine's code in the folder. If there is none, the manifest names no engine."""
        target = self._target
        quickest_s = target.expected_build_s(target.engines[0])
        if not self._budget.allows(quickest_s):
            raise OverBudget(f"that takes about {quickest_s:.0f} s, and cannot be done in parts")
        task = events.Task(f"{target.name}: exporting", 1)
        export = Export(target, self._behaviour)
        task.advance()
        # The quick builds are timed first, since they may spare the slow one.
        for _, group in itertools.groupby(target.engines, key=lambda engine: engine.is_native):
            built = [engine.name for engine in group if self._is_worth_building(engine) and self._build(export, engine)]
            if built:
                wait_until_idle()
                self._benchmark(built)
        del export
        manifest, validation = self._validate_best()
        for engine in target.engines:
            if (self._folder / engine.name).exists():
                shutil.rmtree(self._folder / engine.name)
        speedups = {name: round(speedup.median, 3) for name, speedup in self._speedups().items()}
        return dataclasses.replace(manifest, speedups={**speedups, **self._reasons}), validation

    def _speedups(self) -> dict[str, Speedup]:
        return {name: candidate.speedup for name, candidate in self._candidates.items() if candidate.speedup}

    def _is_worth_building(self, engine: Engine) -> bool:
        target, speedups = self._target, self._speedups()
        if not engine.is_native or engine is target.engines[0]:
            return True
        expected_s = target.expected_build_s(engine)
        if any(
            speedup.reaches(max(_SPEEDUP_THAT_SPARES_INDUCTOR, target.min_speedup)) for speedup in speedups.values()
        ):
            self._reasons[engine.name] = f"not built: it takes about {expected_s:.0f} s, and another engine is fast"
        elif speedups and not self._budget.has_room_for(expected_s):
            self._reasons[engine.name] = f"not built: about {expected_s:.0f} s is more than the budget had left"
        elif not speedups and not self._budget.allows(expected_s):
            raise OverBudget(f"only {engine.name} is left to try, and that takes about {expected_s:.0f} s")
        return engine.name not in self._reasons

    def _build(self, export: Export, engine: Engine) -> bool:
        target, folder = self._target, self._folder / engine.name
        task = events.Task(f"{target.name}: building with {engine.name}", 1, target.expected_build_s(engine))
        folder.mkdir()
        try:
            self._candidates[engine.name] = _Candidate(folder, export.build(engine, folder))
        except OSError:
            # A full disk says nothing about the engine.
            raise
        except Exception as error:  # noqa: BLE001 - this engine is out, and its reason is reported
            self._drop(engine.name, error)
        task.advance()
        return engine.name in self._candidates

    def _drop(self, name: str, error: Exception) -> None:
        traceback.print_exception(error)
        self._candidates.pop(name, None)
        is_ours = isinstance(error, Failed | CacheMismatch)
        self._reasons[name] = str(error) if is_ours else f"the build failed: {one_line(error.__cause__ or error)}"
        if any(sign in "".join(traceback.format_exception(error)) for sign in _SIGNS_OF_SHORTAGE):
            self.lasts = False

    def _benchmark(self, names: list[str]) -> None:
        target, packages = self._target, {}
        task = events.Task(f"{target.name}: timing against eager", 1)
        # The conversion leaves views of the weights in cycles, and those would look like a program's own.
        gc.collect()
        for name in names:
            try:
                packages[name] = ready_to_time(target, self._candidates[name].folder, self._candidates[name].manifest)
            except Failed as error:
                self._drop(name, error)
        is_decisive = target.min_speedup > 0 or len(target.engines) > 1
        rounds = time_packages(target, packages, is_decisive=is_decisive) if packages else []
        for name in packages:
            candidate = self._candidates[name]
            can_fall_back = bool(target.recorded) and target.min_speedup >= 1
            candidate.manifest.large_from = _switch_size(target, rounds, name) if can_fall_back else None
            candidate.speedup = speedup_of(target, rounds, name, candidate.manifest.large_from)
        task.advance()

    def _validate_best(self) -> tuple[Manifest, Validation]:
        for name, speedup in sorted(self._speedups().items(), key=lambda entry: -entry[1].median):
            if not speedup.reaches(self._target.min_speedup):
                continue
            candidate = self._candidates[name]
            self._target.before_validating()
            try:
                validation = validate(self._target, self._behaviour, candidate.folder, candidate.manifest)
            except Failed as error:
                self._drop(name, error)
                continue
            for file in candidate.manifest.checksums:
                (candidate.folder / file).rename(self._folder / file)
            return candidate.manifest, validation
        return self._behaviour.manifest(), Validation()


_SIGNS_OF_SHORTAGE = ("MemoryError", "out of memory", "bad_alloc", "allocate memory", "Killed", "No space left")


def ready_to_time(target: Target, folder: Path, manifest: Manifest) -> Package:
    """A package that has been compared with eager on a timed call. The full validation is only for the fastest."""
    package = on_trial(target, folder, manifest, [target.shape_of(call.tensors) for call in target.timed_calls])
    cause = "it has no call to time"
    for call in sorted(target.timed_calls, key=lambda call: math.prod(target.shape_of(call.tensors))):
        try:
            compare(target, package, call.tensors)
        except CacheMismatch as error:
            raise Failed(f"the package {error}") from error
        except FallBack as reason:
            cause = f"it would fall back to eager for calls with {reason}"
        except Exception as error:  # noqa: BLE001 - eager fails on this shape, which the full validation reports
            cause = f"eager fails on the timed shapes ({one_line(error)})"
        else:
            return package
    raise Failed(cause)


def time_packages(target: Target, packages: dict[str, Package], *, is_decisive: bool) -> list[Round]:
    def time_calls(chosen: list[Package]) -> list[float]:
        times = []
        for call in target.timed_calls:
            args, kwargs = target.arguments([tensor.clone() for tensor in call.tensors])
            run = functools.partial(dispatch, chosen, target.module, target.eager, args, kwargs)
            times.append(timed(target.device, run)[1])
        return times

    ways = {name: functools.partial(time_calls, [package]) for name, package in packages.items()}
    return take_turns({_EAGER: functools.partial(time_calls, []), **ways}, is_decisive=is_decisive)


def speedup_of(target: Target, rounds: list[Round], name: str, large_from: int | None = None) -> Speedup:
    sizes = [math.prod(target.shape_of(call.tensors)) for call in target.timed_calls]
    weights = [
        call.weight * (size < (large_from or math.inf)) for call, size in zip(target.timed_calls, sizes, strict=True)
    ]
    return Speedup.of([overall(weights, times[_EAGER], times[name]) for times in rounds])


def _switch_size(target: Target, rounds: list[Round], name: str) -> int | None:
    """An engine saves a fixed time on each call, and may still lose on large ones, where only the kernels count."""
    sizes = sorted({math.prod(target.shape_of(call.tensors)) for call in target.timed_calls})
    between = [max(math.isqrt(smaller * larger), smaller + 1) for smaller, larger in itertools.pairwise(sizes)]
    best = max([None, *between], key=lambda size: speedup_of(target, rounds, name, size).median)
    # A switch that noise has chosen would cost the speed-up of all larger calls.
    is_clear = speedup_of(target, rounds, name, best).median > 1.02 * speedup_of(target, rounds, name).median
    return best if is_clear else None
