"""A package that is loaded for a module: which calls it accepts, comparing it with eager, and running it."""

import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import CacheMismatch, one_line
from ..packages import accuracy, kv_cache, outputs, weights
from ..packages.accuracy import KEEP, compare_loosely
from ..packages.cache_storage import CacheStep
from ..packages.call import Call, FallBack, OtherWeights, autocast, autocast_type, variant_of, why_context_needs_eager
from ..packages.engines.cuda_graphs import captured_sizes
from ..packages.guards.reads import Guard
from ..packages.inputs import OTHER_SHAPE, work_of
from ..packages.manifest import FORMAT, Manifest
from ..packages.old_formats import OldPackage
from .code import BoundCode
from .speculation import Speculator

FIRST_CALL = "the first call, on which the package is compared with eager"
OTHER_ARGUMENTS = "other arguments than the package takes"
OTHER_AUTOCAST = "another autocast setting than the package's"
GRADIENTS = "gradients on (use torch.inference_mode())"
NEEDS_NO_GRAD = "gradients on, without --allow no_grad"
EAGER_IS_FASTER = "a size at which eager is faster"
_MAX_REMEMBERED_SIZES = 10_000
_LOCK_POLL_S = 0.02
_LARGE_BATCH = 8


class CallOutcome(NamedTuple):
    output: Any
    # Why the call ran eagerly, or None if a package served it. It completes "a call with".
    reason: str | None
    package: "Package | None" = None
    # Whether an earlier pass had computed it already.
    was_speculated: bool = False


class _Run(NamedTuple):
    output: Any
    # The new values of the module's state, and of an input that the call writes into.
    changed: list[Tensor]

    def tensors(self) -> list[Tensor]:
        return [*outputs.flatten(self.output), *self.changed]


class Package:
    """One package for one module, to which it keeps no reference."""

    def __init__(self, module: nn.Module, folder: Path, manifest: Manifest, *, allows_gradients: bool = False) -> None:
        self.folder = folder
        self.manifest = manifest
        self._allows_gradients = allows_gradients
        self.guard = Guard(manifest.reads)
        self.device = manifest.device_of(module)
        # Once this is set, the package is never used again.
        self.refusal = None if manifest.engine else "no engine that is faster than eager"
        self._parameters = manifest.parameters_of(module)
        self._paths = manifest.paths(self._parameters)
        self._not_stored = [at for at in range(len(self._paths)) if at not in manifest.inputs.stored]
        # The outputs that are an input as it came. Each of the others in `passed_through` is a longer view.
        self._unchanged = {at for at, source in manifest.passed_through if source in self._not_stored}
        # How long the package took in the last comparison.
        self.compared_call_s = 0.0
        self._code: BoundCode | None = None
        self._templates: dict[tuple[Any, ...], outputs.Template] = {}
        self._served_sizes: set[tuple[int, ...]] = set()
        self._lock = threading.RLock()
        self._is_comparing = False
        self.speculator = Speculator(manifest) if manifest.pass_costs else None
        self._old: OldPackage | None = None

    def is_validated(self, call: Call) -> bool:
        return call.validation_key in self._templates

    def accept(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Raises `FallBack` unless the package gives what the module would."""
        call = self._call_with(args, kwargs)
        if self.is_validated(call) and not torch.is_grad_enabled() and self._loaded.can_start_unchecked():
            return call._replace(check_later=functools.partial(self._check_late, module, call, self._loaded.binding))
        return self._check_module(module, call)

    def _check_module(self, module: nn.Module, call: Call) -> Call:
        self._take_lock()
        try:
            if difference := self.difference(module):
                raise FallBack(f"a module that has changed ({difference})")
            # transformers marks a layer's states for `torch.compile`.
            plain = (tensor for path, tensor in call.given.items() if not kv_cache.is_written_in_place(path))
            if any(map(vars, plain)) or any(map(self.guard.reads_tensor, call.given.values())):
                raise FallBack("an input that has attributes of its own, or that the module holds too")
            if needed := self._gradients_of(call.tensors):
                call = call._replace(gradients=needed)
            if self.is_validated(call):
                self._loaded.follow(self.guard.values)
        except OtherWeights as cause:
            self.refusal = str(cause)
            raise
        finally:
            self._lock.release()
        return call

    def _check_late(self, module: nn.Module, call: Call, binding: object) -> None:
        self._check_module(module, call)
        if self._loaded.binding is not binding:
            raise FallBack("weights that were just replaced")

    def _call_with(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """With the code's inputs, if the call has the package's signature and sizes, and runs in its mode."""
        manifest = self.manifest
        flat = self._parameters.flatten(args, kwargs)
        variant = variant_of(flat, self._paths)
        given = [flat.tensors.get(path) for path in self._paths]
        has_other_tensors = len(flat.tensors) != sum(tensor is not None for tensor in given)
        if flat.opaque or has_other_tensors or variant not in manifest.variants or flat.digest != manifest.call_digest:
            raise FallBack(OTHER_ARGUMENTS)
        tensors = manifest.inputs.complete(given, self.device)
        if tensors is None:
            raise FallBack(OTHER_ARGUMENTS)
        if autocast_type(self.device) != manifest.autocast:
            raise FallBack(OTHER_AUTOCAST)
        if reason := self.refusal or why_context_needs_eager(self.device):
            raise FallBack(reason)
        if manifest.inputs.any_strides and not manifest.writes_input:
            for position in self._not_stored:
                if tensors[position].layout == torch.strided:
                    tensors[position] = tensors[position].contiguous()
        call = Call(args, kwargs, tensors, flat.cache, variant, flat.cache_layout, (), flat.tensors)
        return call._replace(cache_is_shared=flat.cache_is_shared, sizes=self._sizes_of(tensors))

    def _take_lock(self) -> None:
        """A comparison runs the program's own code, which may wait for a lock that this thread holds."""
        while not self._lock.acquire(timeout=_LOCK_POLL_S):
            # While a module with state is compared, it has copies of its tensors, and an eager call would be lost.
            if self._is_comparing and not self.manifest.state:
                raise FallBack(FIRST_CALL)

    def _weights(self) -> list[Tensor]:
        """The module may use tensors that are not its parameters."""
        values = self.guard.values
        return [values[position] for position in dict.fromkeys(self.manifest.bindings.values())]

    def _gradients_of(self, tensors: list[Tensor]) -> tuple[bool, ...]:
        if not torch.is_grad_enabled():
            return ()
        needed = tuple(tensor.requires_grad for tensor in (*tensors, *self._weights()))
        if any(needed) and not self.manifest.gradients:
            raise FallBack(GRADIENTS)
        if any(needed) and not self._allows_gradients:
            raise FallBack(NEEDS_NO_GRAD)
        return needed

    def _sizes_of(self, tensors: list[Tensor]) -> dict[str, int]:
        manifest = self.manifest
        sizes = manifest.inputs.sizes_of(tensors, self.device)
        if isinstance(sizes, str):
            raise FallBack(sizes)
        key = tuple(sizes.values())
        if key not in self._served_sizes:
            if not manifest.domain.serves(sizes):
                raise FallBack(OTHER_SHAPE)
            is_prefill = manifest.captures_module and captured_sizes(sizes) is None
            if is_prefill or (manifest.large_from and work_of(sizes) >= manifest.large_from):
                raise FallBack(EAGER_IS_FASTER)
            if len(self._served_sizes) < _MAX_REMEMBERED_SIZES:
                self._served_sizes.add(key)
        return sizes

    def difference(self, module: nn.Module) -> str | None:
        difference = self.guard.difference(module) or (self._old and self._old.difference(module))
        if difference and self._code and self.guard.has_other_weights:
            self._code.release()
        if difference and (library := self.manifest.other_library()):
            return f"{library}: {difference}"
        return difference or None

    def run(self, module: nn.Module, call: Call) -> CallOutcome:
        """The call's cache is written last, so a call that falls back finds it as it was."""
        template = self._templates[call.validation_key]
        if self._old:
            self._old.check_inputs(call.tensors)
        if self.manifest.captures_module:
            call = call._replace(structure=template.description)
        answer = None
        if self.speculator:
            answer = self.speculator.answer(call, self._loaded, functools.partial(self.run_pass, module))
        results, was_speculated = answer or (self._results(module, call), False)
        results = template.in_order(results)
        views = self._old.views if self._old else self.manifest.views
        if views:
            with torch.no_grad():
                outputs.restore_views(results, views, call.given, self.guard.values)
        if any(call.gradients):
            positions = [position for position in template.with_gradients if position not in self._unchanged]
            if positions:
                sources = [*call.tensors, *self._weights()]
                outputs.refuse_backward(results, positions, sources, self.manifest.class_name)
        return CallOutcome(template.fill(results, call.cache), None, self, was_speculated)

    def _results(self, module: nn.Module, call: Call) -> list[Tensor]:
        if not self.manifest.inputs.appends_in_place:
            return self._compute(module, call, call.tensors)
        step, results = self.run_pass(module, call, kept=1)
        views = step.views_after(step.tokens)
        for position, source in self.manifest.passed_through:
            results[position] = views.get(source, results[position])
        return results

    def run_pass(self, module: nn.Module, call: Call, kept: int) -> tuple[CacheStep, list[Tensor]]:
        """The results have the logits of the last `kept` tokens, and not yet the cache's new views."""
        step = CacheStep(self.manifest.inputs, call, self._loaded.allocate)
        return step, self._compute(module, call, step.for_code(call.tensors, kept))

    def _compute(self, module: nn.Module, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not self.manifest.autocast and not torch.is_grad_enabled():
            return self._loaded.run(module, call, tensors)
        # Inductor's code calls some of torch's own operators.
        with torch.no_grad(), autocast(self.device, None):
            return self._loaded.run(module, call, tensors)

    def _rerun(self, call: Call, eager: Callable[..., Any]) -> Callable[[Sequence[Tensor]], outputs.Result]:
        """Runs the module eagerly on other tensors. It keeps the call's containers and its cache as they are now."""
        args, kwargs = self._parameters.replace_tensors(call.args, call.kwargs, {})

        def rerun(tensors: Sequence[Tensor]) -> outputs.Result:
            by_path = dict(zip(self._paths, tensors, strict=True))
            return outputs.result_of(eager, *self._parameters.replace_tensors(args, kwargs, by_path))

        return rerun

    def validate_on_call(self, module: nn.Module, call: Call, eager: Callable[..., Any]) -> CallOutcome:
        """Runs a real call both ways, and returns eager's output. Then the package is validated or refused."""
        first = _Once(functools.partial(outputs.result_of, eager, call.args, call.kwargs))
        # Only a module that changes something is called a second time.
        changes_something = self.manifest.state or self.manifest.writes_input or self.manifest.is_old
        changes_something = changes_something or any(map(kv_cache.is_written_in_place, self._paths))
        reason = FIRST_CALL
        try:
            with self._comparing():
                if small_call := self._with_few_rows(module, call):
                    self.validate(module, small_call, eager)
                else:
                    self.validate(module, call, eager, None if changes_something else first)
        except OtherWeights as cause:
            reason = self.refusal = str(cause)
        except FallBack as cause:
            reason = str(cause)
        except CacheMismatch as error:
            reason = self.refusal = f"a package that {error}"
        except Exception as error:  # noqa: BLE001 - if the input is at fault, eager raises below
            reason = f"inputs on which the package raises {type(error).__name__}"
        if self.is_validated(call):
            weights.give_back_free_memory()
        return CallOutcome(first().output, reason)

    def _with_few_rows(self, module: nn.Module, call: Call) -> Call | None:
        """A comparison can take as long as three calls. Of a large batch, the first rows do as well."""
        manifest = self.manifest
        if call.sizes.get("batch", 0) < _LARGE_BATCH or call.cache is not None or manifest.captures_module:
            return None
        specs = zip(self._paths, manifest.inputs.tensors, call.tensors, strict=True)
        rows = {path: tensor[:2].clone() for path, spec, tensor in specs if spec.shape[:1] == ["batch"]}
        # Otherwise rows may depend on each other, as a graph's nodes do through its edges.
        if len(rows) == len(self._paths) and not (manifest.state or manifest.remembered or manifest.is_old):
            with suppress(FallBack):
                return self.accept(module, *self._parameters.replace_tensors(call.args, call.kwargs, rows))
        return None

    @contextmanager
    def _comparing(self) -> Iterator[None]:
        self._take_lock()
        self._is_comparing = True
        try:
            yield
        finally:
            self._is_comparing = False
            self._lock.release()

    def validate(
        self,
        module: nn.Module,
        call: Call,
        eager: Callable[..., Any],
        first_call: Callable[[], Any] | None = None,
        values: list[Any] | None = None,
    ) -> accuracy.Comparison:
        """Compares with eager, and leaves the module as it was.

        Raises `CacheMismatch` if the package is wrong, and `FallBack` if it does not take these inputs.
        """
        code = self._loaded
        if call.check_later:
            call = self._check_module(module, call._replace(check_later=None))
        values = values or self.guard.values
        rerun = self._rerun(call, eager)
        if self.manifest.stored_format < FORMAT and not self._old:
            inputs = dict(zip(self._paths, call.tensors, strict=True))
            self._old = OldPackage(self.manifest, module, self.device, values, inputs, rerun)
        if any(call.gradients):
            # Eager's graph will hold views of the weights, which then could not be told from the program's own.
            with suppress(FallBack):
                code.follow(values)
        on_copies = functools.partial(self._run_on_copies, module, values, call.tensors)
        if first_call:
            expected = _Run(code.prepare(first_call), changed=[])
        else:
            expected = code.prepare(functools.partial(on_copies, rerun))
        try:
            wanted = expected.tensors()
            if self._old:
                self._old.check_inputs(call.tensors)
            code.follow(values)
            shared = call._replace(cache_is_shared=True)
            started = time.perf_counter()
            actual = on_copies(lambda copies: self._results(module, shared._replace(tensors=copies))).tensors()
            self.compared_call_s = time.perf_counter() - started
        except FallBack:
            raise
        except Exception as error:
            raise CacheMismatch(f"raised {one_line(error)}") from error

        def run_eager_again() -> list[Tensor]:
            with torch.no_grad(), autocast(self.device, self.manifest.autocast):
                return on_copies(rerun).tensors()

        comparison = self.compare(module, wanted, actual, run_eager_again)
        if comparison.problem:
            raise CacheMismatch(f"does not match eager: {comparison.problem}")
        template = outputs.Template(expected.output, self.manifest.output_orders, dict(self.manifest.passed_through))
        if template.description != self._templates.setdefault(call.validation_key, template).description:
            raise CacheMismatch("does not match eager: the output has another structure")
        return comparison

    def compare(
        self, module: nn.Module, wanted: list[Tensor], actual: list[Tensor], run_eager: Callable[[], list[Tensor]]
    ) -> accuracy.Comparison:
        if self.manifest.precision != KEEP:
            return compare_loosely(wanted, actual)
        types = weights.float_types(module)
        if self.manifest.autocast:
            types.add(getattr(torch, self.manifest.autocast))
        return accuracy.compare_outputs(wanted, actual, run_eager, types)

    def _run_on_copies(
        self, module: nn.Module, values: list[Any], tensors: Sequence[Tensor], function: Callable[[list[Tensor]], Any]
    ) -> _Run:
        """The function gets copies of the inputs, and the module has copies of the tensors that a call changes."""
        # A cache's tensors are not copied here: `kv_cache.copy_with` does that for those that a call writes into.
        pairs = zip(self._paths, tensors, strict=True)
        copies = [tensor if kv_cache.is_cache_tensor(path) else tensor.clone() for path, tensor in pairs]
        originals = []
        for position, _ in self.manifest.state:
            read = self.manifest.reads[position]
            tensor = values[position]
            originals.append((values[read.owner] if read.owner else module, read.key, tensor, tensor.data))
            tensor.data = tensor.data.clone()
        try:
            output = function(copies)
            changed = [getattr(owner, name).data for owner, name, _, _ in originals]
        finally:
            for owner, name, tensor, memory in originals:
                tensor.data = memory
                setattr(owner, name, tensor)
        if self.manifest.writes_input:
            changed.append(copies[0])
        return _Run(output, changed)

    @property
    def _loaded(self) -> BoundCode:
        """The first comparison loads it."""
        if self._code is None:
            try:
                self.manifest.verify_files(self.folder)
                self._code = BoundCode(self.folder, self.manifest, self.device)
            except FallBack:
                raise
            except Exception as error:
                cause = error if isinstance(error, CacheMismatch) else one_line(error)
                raise CacheMismatch(f"cannot be loaded: {cause}") from error
        return self._code


class _Once:
    """A call that is made at most once, and gives its output or its error again."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self._outcome: Future[Any] = Future()

    def __call__(self) -> Any:
        if not self._outcome.done():
            try:
                self._outcome.set_result(self._call())
            except Exception as error:  # noqa: BLE001 - raised below
                self._outcome.set_exception(error)
        return self._outcome.result()
