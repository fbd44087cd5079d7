"""One validated package for a target: from the cache if it is there, and built otherwise."""

import dataclasses
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..errors import CacheMismatch, Failed
from ..formats.files import only_writer
from ..packages import weights
from ..packages.accuracy import KEEP
from ..packages.engines.engine import Engine
from ..packages.engines.registry import ENGINE_NAMES, engine_named
from ..packages.guards.reads import Guard, digest
from ..packages.inputs import work_of
from ..packages.manifest import FORMAT, MANIFEST, Manifest, machine_fingerprint, read_all
from ..process import events
from .select import Selection, ready_to_time, speedup_of, time_packages
from .target import Budget, Shape, Target
from .timing import NOTE
from .trial_calls import Behaviour
from .validate import Validation, validate


def choose_engines(names: Sequence[str], device: torch.device) -> tuple[list[Engine], dict[str, str]]:
    """Those of the named engines that can build here, and why each of the others cannot."""
    causes = {name: engine_named(name).why_unavailable(device) for name in ENGINE_NAMES if name in names}
    available = [engine_named(name) for name, cause in causes.items() if cause is None]
    return available, {name: cause for name, cause in causes.items() if cause}


@contextmanager
def for_inference() -> Iterator[None]:
    """No gradients, and no compiling by a part of the module that is under `torch.compile`."""
    not_compiling = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with not_compiling, torch.inference_mode(False), torch.no_grad():
        yield


@dataclass(frozen=True)
class Provided:
    folder: Path
    manifest: Manifest
    validation: Validation
    was_cached: bool
    min_speedup: float
    # The file that a writer of its folder locks.
    lock: Path = Path()
    # Whether no earlier run relies on it.
    is_new: bool = False

    @property
    def speedups(self) -> dict[str, float]:
        return {name: value for name, value in self.manifest.speedups.items() if not isinstance(value, str)}

    @property
    def every_engine_failed(self) -> bool:
        return not self.manifest.engine and not self.speedups

    def why_eager(self) -> str | None:
        if self.manifest.engine:
            return None
        if self.speedups:
            best = max(self.speedups, key=self.speedups.__getitem__)
            text = f"the best engine, {best}, runs at {self.speedups[best]:.2f}× eager's speed"
            if self.speedups[best] >= self.min_speedup:
                return f"{text}, but that is within the noise of the measurement"
            return f"{text}, and warm.min_speedup asks for {self.min_speedup:g}×"
        if len(reasons := set(self.manifest.speedups.values())) == 1:
            return str(reasons.pop())
        return "; ".join(f"{name}: {reason}" for name, reason in self.manifest.speedups.items())

    def serves(self, shape: Shape) -> bool:
        manifest = self.manifest
        if not manifest.engine or shape in self.validation.errors:
            return False
        sizes = dict(zip(manifest.domain.ranges, shape, strict=True))
        is_large = manifest.large_from is not None and work_of(sizes) >= manifest.large_from
        return not is_large and manifest.domain.serves(sizes)


@dataclass(frozen=True)
class PackageStore:
    """The `packages` folder of a cache, as one run uses it."""

    root: Path
    budget: Budget
    only_check: bool
    notes: list[str] = field(default_factory=list)
    # Returns once the run's other work no longer disturbs a timing.
    wait_until_idle: Callable[[], None] = lambda: None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def provide(self, target: Target, behaviour: Behaviour) -> Provided:
        """Raises `CannotPackage`, `OverBudget`, or `Failed` if a check finds no package or a wrong one."""
        if self.only_check:
            return self._check(target, behaviour.manifest())
        key = _key(target, behaviour.manifest())
        lock = self.root / f".{key}.lock"
        with only_writer(lock, events.say):
            folder, stored = self._find(target, key)
            if stored and self._is_current(target, stored):
                found = "its package" if stored.engine else "the verdict that it stays eager"
                events.say(f"{target.name}: the cache has {found}, so nothing is built")
                provided = self._validate_cached(target, folder, dataclasses.replace(stored, **target.manifest_fields))
            else:
                provided = self._build(target, behaviour, folder, stored if stored and stored.engine else None)
            if folder.exists():
                provided.manifest.warmed_at = time.time()
                provided.manifest.write(folder)
        return dataclasses.replace(provided, lock=lock)

    def withdraw(self, provided: Provided, cause: str | None) -> None:
        """Removes a package that this run has built, unless another run has taken it since.

        With a cause, it leaves a verdict, so that this program's next run builds nothing.
        """
        manifest = provided.manifest
        folder = provided.folder
        with only_writer(provided.lock, events.say):
            stored = self._read(folder)
            if not stored or stored.warmed_at != manifest.warmed_at:
                return
            if cause is None:
                shutil.rmtree(folder)
                return
            speedups: dict[str, float | str] = dict.fromkeys(manifest.speedups, cause)
            dataclasses.replace(manifest, engine=None, checksums={}, speedups=speedups).write(folder)
            for name in manifest.checksums:
                (folder / name).unlink(missing_ok=True)

    def delay(self, provided: Provided, calls: int) -> None:
        with only_writer(provided.lock, events.say):
            if stored := self._read(provided.folder):
                dataclasses.replace(stored, calls_before_loading=calls).write(provided.folder)

    def _check(self, target: Target, wanted: Manifest) -> Provided:
        """Any package that a server would use counts, whatever engines were named when it was built."""
        found, unreadable = read_all(self.root.parent)
        for folder, manifest in found:
            is_same_request = _request(manifest) == _request(wanted)
            if is_same_request and not manifest.model_differences(target.module) and _fits(manifest, target):
                manifest.verify_files(folder)
                return self._validate_cached(target, folder, manifest)
        cause = f" ({unreadable[0]})" if unreadable else ""
        raise Failed(f"{self.root.parent} has no package for this network, range and machine{cause}")

    def _find(self, target: Target, key: str) -> tuple[Path, Manifest | None]:
        """The target's folder, and what it holds for this module. Another module's package is left alone."""
        while True:
            folder = self.root / f"{target.name}-{key}"
            stored = self._read(folder)
            if not stored or _fits(stored, target):
                return folder, stored
            if not stored.engine:
                return folder, None
            # The key does not cover what only the later trial calls read.
            key = digest(key, 16)

    def _read(self, folder: Path) -> Manifest | None:
        if not (folder / MANIFEST).exists():
            return None
        try:
            manifest = Manifest.read(folder)
            manifest.verify_files(folder)
        except CacheMismatch as error:
            self.note(f"{error}, so the package was built again.")
            return None
        return manifest

    def _is_current(self, target: Target, stored: Manifest) -> bool:
        # That eager is faster holds only for the calls of the program that has measured it.
        if not stored.engine and stored.program != target.manifest_fields.get("program"):
            return False
        if newcomers := [engine.name for engine in target.engines if engine.name not in stored.speedups]:
            self.note(f"{newcomers[0]} can build now, so the engines were timed again for {stored.network}.")
            return False
        return True

    def _validate_cached(self, target: Target, folder: Path, manifest: Manifest) -> Provided:
        validation = Validation()
        if manifest.engine:
            self.wait_until_idle()
            validation = validate(target, None, folder, manifest)
        if manifest.engine and manifest.candidate not in manifest.speedups:
            # A manifest of format 1 has no speed-up.
            timing = time_packages(target, {"": ready_to_time(target, folder, manifest)}, is_decisive=False)
            manifest.speedups = {manifest.engine: round(speedup_of(target, timing, "").median, 3)}
        return Provided(folder, manifest, validation, was_cached=True, min_speedup=target.min_speedup)

    def _build(self, target: Target, behaviour: Behaviour, folder: Path, earlier: Manifest | None) -> Provided:
        """`earlier` is the folder's package. It stays unless the build gives a new one."""
        if not earlier and folder.exists():
            # Whatever is here serves no call: an interrupted build, a damaged one, or a verdict.
            shutil.rmtree(folder)
        workplace = folder / "building"
        shutil.rmtree(workplace, ignore_errors=True)
        workplace.mkdir(parents=True)
        lasts = bool(earlier)
        try:
            selection = Selection(target, behaviour, workplace, self.budget)
            built_in, manifest, validation = selection.run(self.wait_until_idle)
            if selection.was_busy:
                self.note(NOTE)
            if earlier and not manifest.engine:
                earlier.speedups = {**manifest.speedups, **earlier.speedups}
                return self._validate_cached(target, folder, earlier)
            provided = Provided(folder, manifest, validation, was_cached=False, min_speedup=target.min_speedup)
            # A program goes on without the module, and stores the verdict so that its next run builds nothing.
            if provided.every_engine_failed and not target.origin.can_stay_eager:
                raise Failed(str(provided.why_eager()))
            for name in earlier.checksums if earlier else ():
                (folder / name).unlink()
            for name in manifest.checksums:
                (built_in / name).rename(folder / name)
            lasts = selection.lasts or bool(manifest.engine)
            return dataclasses.replace(provided, is_new=not earlier)
        finally:
            shutil.rmtree(workplace if lasts else folder)


def _fits(manifest: Manifest, target: Target) -> bool:
    guard = Guard(manifest.reads)
    if manifest.machine_differences(target.device) or guard.difference(target.module):
        return False
    bound = (guard.values[position] for position in manifest.bindings.values())
    return not manifest.weights_digest or manifest.weights_digest == weights.digest(bound)


def _request(manifest: Manifest) -> list[Any]:
    # An earlier release's code takes the same calls in another form.
    inputs = dataclasses.replace(manifest.inputs, appends_in_place=False, takes_kept=False, takes_padding=False)
    calls = [dataclasses.asdict(inputs), manifest.domain.ranges, manifest.call_digest]
    return [manifest.network, *calls, manifest.autocast, manifest.gradients, manifest.allowed_precision]


def _key(target: Target, manifest: Manifest) -> str:
    """It changes with anything that changes the package, and only for a lower precision with the weights' values."""
    settings = {name: engine_named(name).settings for name in target.engine_names}
    facts = [manifest.class_name, manifest.signature, manifest.reads, manifest.variants, manifest.shares_weights]
    threads = torch.get_num_threads() if target.origin.has_own_threads else 0
    request = [_request(manifest), settings, target.min_speedup, threads, target.texts is None]
    if target.allowed_precision != KEEP:
        request.append(weights.digest(target.module.parameters()))
    return digest(json.dumps([FORMAT, machine_fingerprint(target.device), facts, request], sort_keys=True), 16)
