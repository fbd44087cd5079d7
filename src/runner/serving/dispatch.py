"""The one loop around a call: choose a package, validate it once, run it, or fall back to eager.

`runner.load`, `exec` and the benchmark of a warm job all use it, so what is timed is what runs.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import CacheMismatch, one_line
from . import accuracy, outputs, weights
from .call_key import GRADIENTS, TRACER, Parameters, why_context_needs_eager
from .engines.registry import ENGINES
from .forwards import unwrapped
from .guards.effects import SideEffect
from .guards.guard import Guard
from .guards.read_log import ReadLog
from .guards.tracer import trial
from .old_packages import InputChecks
from .packages import Manifest
from .strategies.exported import ExportedGraph
from .strategies.strategy import FallBack, Strategy

STRATEGIES: dict[str, Callable[[Path, Manifest, torch.device], Strategy]] = {"exported": ExportedGraph}
FIRST_CALL = "the first call, on which the package is compared with eager"
OTHER_ARGUMENTS = "other arguments than the package takes"
EAGER_IS_FASTER = "a size at which eager is faster"
NO_ENGINE = "no engine that is faster than eager"
# Falling back for these is no news to the user.
EXPECTED = (FIRST_CALL, EAGER_IS_FASTER, TRACER)
_MAX_REMEMBERED_SIZES = 10_000

# Runs the module eagerly on these tensors, in the places of the call's own.
Rerun = Callable[[Sequence[torch.Tensor]], Any]


class Outcome(NamedTuple):
    output: Any
    # Why the call ran eagerly, or None if a package served it. It completes "a call with".
    reason: str | None
    package: "Package | None" = None


def dispatch(
    packages: Sequence["Package"], module: nn.Module, eager: Callable[..., Any], args: Any, kwargs: Any
) -> Outcome:
    """`eager` takes the call's arguments. If the input is at fault, it raises the usual error."""
    reason = OTHER_ARGUMENTS
    for package in packages:
        try:
            tensors = package.inputs_of(module, args, kwargs)
            if package.is_validated:
                return Outcome(package.run(module, tensors), None, package)
        except FallBack as cause:
            reason = str(cause) if reason == OTHER_ARGUMENTS else reason
            continue
        except Exception as error:  # noqa: BLE001 - engines raise types of their own, and the call must go on
            reason = f"inputs on which the package raises {type(error).__name__}"
            continue
        return package.validate_on_call(module, tensors, eager, args, kwargs)
    return Outcome(eager(*args, **kwargs), reason)


class Package:
    """One package for one module, to which it keeps no reference."""

    def __init__(self, module: nn.Module, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.guard = Guard(manifest.reads)
        self.device = manifest.device_of(module)
        # Once this is set, the package is never used again.
        self.refusal = None if manifest.engine else NO_ENGINE
        self._parameters = Parameters(unwrapped(type(module).forward), has_self=True, ignored=manifest.inputs.ignored)
        positions = iter(range(len(manifest.inputs.tensors)))
        self._paths = [spec.name or self._parameters.name_at(next(positions)) for spec in manifest.inputs.tensors]
        # How long the package took in the last comparison.
        self.compared_call_s = 0.0
        self._strategy: Strategy | None = None
        self._template: outputs.Template | None = None
        self._served_sizes: set[tuple[int, ...]] = set()
        self._lock = threading.RLock()
        self._old_checks: tuple[Guard, InputChecks] | None = None

    @property
    def is_validated(self) -> bool:
        return self._template is not None

    def inputs_of(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """The package's inputs for this call. Raises `FallBack` unless the package gives what the module would."""
        manifest, call = self.manifest, self._parameters.flatten(args, kwargs)
        same_tensors = len(call.tensors) == len(self._paths) and all(path in call.tensors for path in self._paths)
        if call.opaque or not same_tensors or call.digest != manifest.call_digest:
            raise FallBack(OTHER_ARGUMENTS)
        tensors = [call.tensors[path] for path in self._paths]
        if reason := self.refusal or why_context_needs_eager(module, tensors, self.device):
            raise FallBack(reason)
        if manifest.inputs.any_strides and not manifest.writes_input:
            tensors = [tensor.contiguous() if tensor.layout == torch.strided else tensor for tensor in tensors]
        self._check_sizes(tensors)
        with self._lock:
            if difference := self.difference(module):
                raise FallBack(f"a module that has changed ({difference})")
            # The module may use trainable tensors that are not its parameters.
            if torch.is_grad_enabled() and any(
                self.guard.values[at].requires_grad for at in manifest.bindings.values()
            ):
                raise FallBack(GRADIENTS)
            if self._strategy and self.is_validated:
                self._strategy.follow(self.guard.values)
        return tensors

    def _check_sizes(self, tensors: list[torch.Tensor]) -> None:
        manifest = self.manifest
        sizes = manifest.inputs.sizes_of(tensors, self.device)
        if isinstance(sizes, str):
            raise FallBack(sizes)
        key = tuple(sizes.values())
        if key not in self._served_sizes:
            if not manifest.domain.serves(sizes):
                raise FallBack("a shape outside the package")
            if manifest.large_from and math.prod(key) >= manifest.large_from:
                raise FallBack(EAGER_IS_FASTER)
            if len(self._served_sizes) < _MAX_REMEMBERED_SIZES:
                self._served_sizes.add(key)

    def difference(self, module: nn.Module) -> str | None:
        """How the module differs now from the one that the package was built from."""
        difference = self.guard.difference(module) or (self._old_checks and self._old_checks[0].difference(module))
        if difference and self._strategy and self.guard.has_other_weights:
            self._strategy.release()
        if difference and (library := self.manifest.other_library()):
            return f"{library}: {difference}"
        return difference or None

    def run(self, module: nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        assert self._strategy and self._template
        if self._old_checks and (reason := self._old_checks[1].why_not(tensors)):
            raise FallBack(reason)
        return self._template.fill(self._strategy.run(module, tensors))

    def validate_on_call(
        self, module: nn.Module, tensors: Sequence[torch.Tensor], eager: Callable[..., Any], args: Any, kwargs: Any
    ) -> Outcome:
        """Runs a real call both ways, and returns eager's output. Then the package is validated or refused."""

        def rerun(others: Sequence[torch.Tensor]) -> Any:
            replaced = self._parameters.replace_tensors(args, kwargs, dict(zip(self._paths, others, strict=True)))
            return eager(*replaced[0], **replaced[1])

        with self._lock:
            reason = FIRST_CALL
            try:
                # Only a module that changes something is called a second time.
                changes_something = self.manifest.state or self.manifest.writes_input or self.manifest.is_old
                first = None if changes_something else _Once(functools.partial(eager, *args, **kwargs))
                self.validate(module, tensors, rerun, first)
            except FallBack as cause:
                reason = str(cause)
            except CacheMismatch as error:
                reason = self.refusal = f"a package that {error}"
            except Exception as error:  # noqa: BLE001 - if the input is at fault, eager raises below
                reason = f"inputs on which the package raises {type(error).__name__}"
        return Outcome(first() if first else eager(*args, **kwargs), reason)

    def validate(
        self,
        module: nn.Module,
        tensors: Sequence[torch.Tensor],
        rerun: Rerun,
        first_call: Callable[[], Any] | None = None,
        values: list[Any] | None = None,
    ) -> accuracy.Comparison:
        """Compares with eager, and leaves the module as it was.

        Raises `CacheMismatch` if the package is wrong, and `FallBack` if it does not take these inputs.
        """
        strategy = self._load()
        if self.manifest.is_old and not self._old_checks:
            self._check_old_package(module, tensors, rerun)
        values = values or self.guard.values
        state_now: list[torch.Tensor] = []

        def with_effects(run: Rerun) -> Any:
            copies = [tensor.clone() for tensor in tensors]
            with self._state_kept(module, values, state_now):
                output = run(copies)
            state_now.extend(copies[:1] if self.manifest.writes_input else ())
            return output

        def eager_results() -> list[torch.Tensor]:
            return [*outputs.flatten(with_effects(rerun)), *state_now]

        expected = strategy.prepare(first_call or (lambda: with_effects(rerun)))
        try:
            flat = [*outputs.flatten(expected), *state_now]
            if self._old_checks and (reason := self._old_checks[1].why_not(tensors)):
                raise FallBack(reason)
            strategy.follow(values)
            started = time.perf_counter()
            actual = [*with_effects(functools.partial(strategy.run, module)), *state_now]
            self.compared_call_s = time.perf_counter() - started
        except FallBack:
            raise
        except Exception as error:
            raise CacheMismatch(f"raised {one_line(error)}") from error
        comparison = accuracy.compare(flat, actual, eager_results, weights.float_types(module))
        if comparison.problem:
            raise CacheMismatch(f"does not match eager: {comparison.problem}")
        template = outputs.Template(expected, self.manifest.output_orders)
        if self._template and template.description != self._template.description:
            raise CacheMismatch("does not match eager: the output has another structure")
        self._template = template
        return comparison

    @contextmanager
    def _state_kept(self, module: nn.Module, values: list[Any], state_now: list[torch.Tensor]) -> Iterator[None]:
        """Gives the block copies of the tensors that a call changes, and puts their new values into `state_now`."""
        reads = [self.manifest.reads[position] for position, _ in self.manifest.state]
        owners = [values[read.owner] if read.owner else module for read in reads]
        tensors = [values[position] for position, _ in self.manifest.state]
        memories = [tensor.data for tensor in tensors]
        for tensor in tensors:
            tensor.data = tensor.data.clone()
        try:
            yield
            state_now[:] = [getattr(owner, read.key).data for owner, read in zip(owners, reads, strict=True)]
        finally:
            for owner, read, tensor, memory in zip(owners, reads, tensors, memories, strict=True):
                tensor.data = memory
                setattr(owner, read.key, tensor)

    def _load(self) -> Strategy:
        if self._strategy is None:
            try:
                self.manifest.verify_files(self.folder)
                self._strategy = STRATEGIES[self.manifest.strategy](self.folder, self.manifest, self.device)
            except Exception as error:
                cause = error if isinstance(error, CacheMismatch) else one_line(error)
                raise CacheMismatch(f"cannot be loaded: {cause}") from error
        return self._strategy

    def _check_old_package(self, module: nn.Module, tensors: Sequence[torch.Tensor], rerun: Rerun) -> None:
        log, copies = ReadLog(module), [tensor.clone() for tensor in tensors]
        log.read_entry("forward")
        checks = InputChecks(copies, self._paths, is_onnx=not ENGINES[str(self.manifest.engine)].is_native)
        # Without inference mode, operators have the names that the checks know.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            trial(log, self.device) as call,
            suppress(SideEffect),
            checks,
        ):
            call(rerun, copies)
        problem = call.result.problem
        if len(call.result.state) != len(self.manifest.state):
            problem = problem or "it changes its own tensors"
        if checks.unsafe_operator:
            problem = problem or f"its code does not check the values that reach {checks.unsafe_operator}"
        if problem:
            raise CacheMismatch(f"is of an earlier release, and must be warmed again: {problem}")
        self._old_checks = Guard(log.reads), checks


class _Once:
    """A call that is made at most once, and gives its output or its error again."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self._outcome: tuple[Any, Exception | None] | None = None

    def __call__(self) -> Any:
        if self._outcome is None:
            try:
                self._outcome = self._call(), None
            except Exception as error:  # noqa: BLE001 - raised below
                self._outcome = None, error
        if error_raised := self._outcome[1]:
            raise error_raised
        return self._outcome[0]
