"""Records a program's module calls: which take the time, how they are called, and a few real calls of each kind.

All of it stays in the program's memory. Only the shapes of the outermost calls go to a log, which the job follows.
"""

import copy
import functools
import itertools
import os
import random
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils import _pytree as pytree

from ...packages import kv_cache
from ...packages.call import FlatCall, Parameters, autocast_type, why_context_needs_eager
from ...packages.forwards import Forward, Wrappers, is_compiled
from ...packages.guards.weight_writes import move_out_of_files
from ...process.counts import CountLog
from ...runtime.speculation import tokens_and_cache
from .recording import KeptModule, KeptModules, Kind, Recording, Sample, Settings, Shapes, Site, magnitudes, stratum_of

_SAMPLES_OF_A_STRATUM = 4
# A decoder's step gives one answer, and the error of a lower precision is measured on these.
_STEPS_OF_A_STRATUM = 16
# For the copies of the arguments of outermost calls, and again for those of inner calls.
_MAX_SAMPLE_BYTES = 512 * 2**20
# A program may pass a counter, and then each call has a new signature.
_MAX_KINDS = 5000
_MAX_NESTINGS = 20_000
_MAX_TEXTS = 64
# Each of these is compared with the package's guards.
_MAX_KEPT_ALIKE = 64
_parameters = functools.cache(functools.partial(Parameters, has_self=True))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.caller: Kind | None = None
        self.is_inside = False
        self.overhead_s = 0.0
        self.calls: list[tuple[Site, float]] = []


class CallRecorder:
    """Without `keeps_calls`, it only writes the log. `on_fault` gets any error of ours, and the program goes on."""

    def __init__(self, folder: Path, *, keeps_calls: bool, on_fault: Callable[[Exception], None]) -> None:
        self._folder = folder
        self._keeps_calls = keeps_calls
        self._on_fault = on_fault
        self.log = CountLog(folder, on_fault)
        self.on_first_call: Callable[[], None] = lambda: None
        self.wrappers = Wrappers(self._handle)
        self.wrappers.wrap_new_modules(lambda kind: True, at_exit=self.forget_calls)
        self._thread = _Thread()
        self._modules = KeptModules()
        if keeps_calls:
            register_module_parameter_registration_hook(self._modules.make_room)
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)

    def _start_process(self) -> None:
        self.recording = Recording()
        self._turn = threading.Condition()
        self._running = 0
        self._is_paused = False
        self._seen = Counter[tuple[Kind, int]]()
        # By the request's cache, which an outer module hands on to its parts.
        self._texts = weakref.WeakKeyDictionary[Any, dict[str, list[list[int]]]]()
        self._random = random.Random(0)

    def forget_calls(self) -> None:
        self._keeps_calls = False
        self.recording = Recording()
        self._thread.calls = []
        self._seen.clear()
        self._modules.release()
        _parameters.cache_clear()

    @contextmanager
    def paused(self, wait_s: float) -> Iterator[None]:
        """New outermost calls wait until the block ends. Those that are running get `wait_s` to finish."""
        with self._turn:
            self._is_paused = True
            self._turn.wait_for(lambda: self._running <= self._thread.is_inside, wait_s)
        try:
            yield
        finally:
            with self._turn:
                self._is_paused = False
                self._turn.notify_all()

    @contextmanager
    def not_recording(self) -> Iterator[None]:
        """Ends the recording. The outermost classes stay wrapped, so that other threads wait during a pause."""
        self.wrappers.switch(on=False, but_not={kind.module_class for kind in self.recording.first_calls})
        self.wrappers.handles_exports = True
        # Another thread may go on deleting modules.
        for kept in [kept for alike in self.recording.modules.values() for kept in alike if not kept.is_gone]:
            kept.module()
        self.recording.drop_deleted()
        thread = self._thread
        before = dict(vars(self._thread))
        thread.is_inside = True
        thread.caller = None
        self._keeps_calls = False
        try:
            yield
        finally:
            vars(thread).update(before)
            self.wrappers.switch(on=False)
            self.forget_calls()

    def _handle(self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = self._thread
        if thread.is_inside:
            if thread.caller is None or _is_single_layer(module):
                return forward(module, *args, **kwargs)
            return self._record(module, forward, args, kwargs)
        # Losses and image transforms are modules too.
        if next(module.parameters(), None) is None and next(module.buffers(), None) is None:
            return forward(module, *args, **kwargs)
        with self._turn:
            self._turn.wait_for(lambda: not self._is_paused)
            self._running += 1
            self.recording.has_parallel_calls |= self._running > 1
            try:
                self._write_to_log(module, args, kwargs)
            except Exception as error:  # noqa: BLE001 - a fault of ours must not break the program
                self._on_fault(error)
        thread.is_inside = True
        thread.calls = []
        try:
            if self._keeps_calls:
                return self._record(module, forward, args, kwargs)
            return forward(module, *args, **kwargs)
        finally:
            thread.is_inside = False
            with self._turn:
                self._running -= 1
                self._turn.notify_all()

    def _write_to_log(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = [*((None, value) for value in args), *kwargs.items()]
        tensors = [(name, value) for name, value in given if isinstance(value, torch.Tensor)]
        inputs = tuple((name, tuple(tensor.shape)) for name, tensor in tensors if not tensor.is_nested)
        if not self.log.counts:
            self.on_first_call()
        self.log.add((type(getattr(module, "_orig_mod", module)).__name__, inputs))
        if not self._folder.exists():
            # The run has ended and removed the folder, and a detached server lives on.
            self.forget_calls()

    def _record(self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = self._thread
        entered = _now()
        caller = thread.caller
        try:
            with self._turn:
                kind, shapes, sample = self._describe(module, forward, args, kwargs)
        except Exception as error:  # noqa: BLE001 - a fault of ours must not break the program
            self._on_fault(error)
            return forward(module, *args, **kwargs)
        started = time.perf_counter()
        thread.overhead_s += started - entered
        thread.caller = None if is_compiled(type(module)) else kind
        overhead_before_s = thread.overhead_s
        try:
            output = forward(module, *args, **kwargs)
        finally:
            thread.caller = caller
        ended = _now()
        thread.calls.append(((caller, kind, shapes), ended - started - (thread.overhead_s - overhead_before_s)))
        try:
            self._add_result(kind, sample, output, is_outermost=caller is None)
            self._add_tokens(type(module), *tokens_and_cache(args, kwargs, output))
        except Exception as error:  # noqa: BLE001 - as above
            self._on_fault(error)
        thread.overhead_s += time.perf_counter() - ended
        return output

    def _add_result(self, kind: Kind, sample: Sample | None, output: Any, *, is_outermost: bool) -> None:
        if kind.gradients and not self.recording.is_training(kind):
            # The garbage collector cannot see into the autograd graph, so this must not refer to the program's class.
            on_backward = functools.partial(self._on_backward, (kind.module_class.__qualname__, kind.signature_hash))
            for leaf in pytree.tree_leaves(output):
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                    leaf.grad_fn.register_prehook(on_backward)
        if is_outermost:
            with self._turn:
                self._add_times(kind, self._thread.calls)
        if sample:
            sample.output_sizes = magnitudes(output)
            with self._turn:
                self._keep(kind, sample)

    def _add_tokens(self, module_class: type, tokens: list[int], cache: Any) -> None:
        if cache is None:
            return
        texts = self.recording.texts.setdefault(module_class, [])
        by_class = self._texts.setdefault(cache, {})
        if module_class.__qualname__ not in by_class and len(texts) < _MAX_TEXTS:
            texts.append(by_class.setdefault(module_class.__qualname__, []))
        by_class.get(module_class.__qualname__, []).append(tokens)

    def _on_backward(self, identity: tuple[str, str], _: Any) -> None:
        with self._turn:
            if identity not in self.recording.trained:
                self.recording.trained.add(identity)
                self.recording.drop_deleted()

    def _describe(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Kind, Shapes, Sample | None]:
        parameters = _parameters(forward)
        modules = self.recording.modules
        call = parameters.flatten(args, kwargs)
        if any(type(one) not in (torch.Tensor, nn.Parameter) or one.is_nested for one in call.tensors.values()):
            call = FlatCall(opaque="a special tensor")
        tensors = dict(sorted(call.tensors.items()))
        device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
        context = why_context_needs_eager(device)
        if is_compiled(type(module)):
            context = "torch.compile or TorchScript, which use no package"
        specs = tuple((path, str(tensor.dtype), tensor.dim()) for path, tensor in tensors.items())
        sources = itertools.chain(tensors.values(), module.parameters())
        gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sources)
        signature = (call.digest, specs, call.opaque, context, call.cache_variant, autocast_type(device), gradients)
        kept = self._modules.of(module)
        kind = Kind(type(module), kept.signature_hash(module), *signature, Settings.digest(module))
        if kept.lacks_weights:
            kind = kind._replace(context="weights that are lazy or on the meta device")
        if kind not in modules and len(modules) >= _MAX_KINDS:
            kind = Kind(type(module), "", "", (), None, "arguments that differ in every call")
            tensors = {}
        shapes = tuple(tuple(tensor.shape) for tensor in tensors.values())
        modules.setdefault(kind, {})
        if kind.context or self.recording.is_training(kind) or not self._add_module(kind, kept, module):
            return kind, shapes, None
        size_bytes = sum(tensor.nbytes for tensor in tensors.values())
        if not self._is_drawn(kind, shapes, size_bytes):
            return kind, shapes, None
        # A view would keep all the memory behind it alive, which may be a whole data set.
        copies = {path: tensor.detach().clone() for path, tensor in tensors.items()}
        arguments = parameters.replace_tensors(args, kwargs, copies)
        if call.opaque:
            # A key-value cache. Only a copy can be replayed.
            arguments, size_bytes = _deep_copy(arguments)
        if arguments is None:
            return kind, shapes, None
        is_outermost = self._thread.caller is None
        sample = Sample(kept, *arguments, shapes, size_bytes, is_outermost, Settings(module), kind.autocast)
        return kind, shapes, sample

    def _add_module(self, kind: Kind, kept: KeptModule, module: nn.Module) -> bool:
        """Returns False for one too many of its kind."""
        if kept in self.recording.modules[kind]:
            return True
        is_outermost = self._thread.caller is None
        if is_outermost and kept.attributes is None:
            self._modules.keep_outermost(kept, module)
            self.recording.drop_deleted()
        if len(self.recording.modules[kind]) >= _MAX_KEPT_ALIKE:
            return False
        self.recording.modules[kind][kept] = None
        self.recording.uses_accelerator |= any(not (weight.is_cpu or weight.is_meta) for weight in module.parameters())
        if is_outermost and kind.gradients and not module.training:
            # As `exec` does before its first call. The program may still hold an output when it ends.
            move_out_of_files([weight for weight in module.parameters() if type(weight) is nn.Parameter])
        return True

    def _is_drawn(self, kind: Kind, shapes: Shapes, size_bytes: int) -> bool:
        """Reservoir sampling: each call of a stratum is as likely to be kept as any other."""
        is_outermost = self._thread.caller is None
        key = (kind, stratum_of(shapes))
        if kind.opaque and not (is_outermost and kind.opaque.startswith(kv_cache.NAME)):
            return False
        self._seen[key] += 1
        has_room = self.recording.sample_bytes[is_outermost] + size_bytes <= _MAX_SAMPLE_BYTES
        is_first = kind not in self.recording.samples and is_outermost
        wanted = _samples_per_stratum(kind, size_bytes)
        # The calls of a deleted module leave a gap.
        has_gap = len(self.recording.samples.get(kind, {}).get(key[1], ())) < wanted
        return (has_room or is_first) and (has_gap or self._random.randrange(self._seen[key]) < wanted)

    def _keep(self, kind: Kind, sample: Sample) -> None:
        kept = self.recording.samples.setdefault(kind, {}).setdefault(stratum_of(sample.shapes), [])
        sizes = self.recording.sample_bytes
        if len(kept) >= _samples_per_stratum(kind, sample.size_bytes):
            sizes[sample.is_outermost] -= kept.pop(self._random.randrange(len(kept))).size_bytes
        kept.append(sample)
        sizes[sample.is_outermost] += sample.size_bytes

    def _add_times(self, outermost: Kind, calls: list[tuple[Site, float]]) -> None:
        recording = self.recording
        recording.first_calls.setdefault(outermost, calls)
        for site, seconds in calls:
            recording.times[site].add(1, seconds)
        nesting = tuple((kind, shapes) for (_, kind, shapes), _ in calls)
        if nesting in recording.nestings or len(recording.nestings) < _MAX_NESTINGS:
            recording.nestings[nesting] += 1


def _samples_per_stratum(kind: Kind, size_bytes: int) -> int:
    is_small_step = kind.cache_variant and size_bytes < _MAX_SAMPLE_BYTES // 100
    return _STEPS_OF_A_STRATUM if is_small_step else _SAMPLES_OF_A_STRATUM


def _deep_copy(arguments: Any) -> tuple[Any, int]:
    """With the size of the tensors in it. The copy is None if the arguments refuse."""
    copies: dict[int, Any] = {}
    with suppress(RuntimeError, TypeError):
        copied = copy.deepcopy(arguments, copies)
        return copied, sum(value.nbytes for value in copies.values() if isinstance(value, torch.Tensor))
    return None, 0


def _now() -> float:
    """The time after the GPUs' queued work is done, which belongs to the call that queued it."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        for index in range(torch.cuda.device_count()):
            # Waiting for a GPU that the program does not use would start it.
            if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
                torch.cuda.synchronize(index)
    return time.perf_counter()


def _is_single_layer(module: nn.Module) -> bool:
    """One operator of torch's own, in which an engine has nothing to fuse."""
    return not module._modules and type(module).__module__.startswith("torch.nn.")
