"""Records a program's module calls: which take the time, how they are called, and a few real calls of each kind.

All of it stays in the program's memory. Only the shapes of the outermost calls go to a log, which the job follows.
"""

import copy
import functools
import itertools
import json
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
from torch.utils import _pytree as pytree

from ...serving import caches, weights
from ...serving.call_key import FlatCall, Parameters, autocast_type, why_context_needs_eager
from ...serving.forwards import Forward, Wrappers, is_compiled
from ...serving.guards.weight_writes import move_out_of_files
from .recording import Kind, Recording, Sample, Shapes, Times, output_sizes, stratum_of

_SAMPLES_OF_A_STRATUM = 4
# A decoder's step gives one answer, and the error of a lower precision is measured on these.
_STEPS_OF_A_STRATUM = 16
# For the copies of the arguments of outermost calls, and again for those of inner calls.
_MAX_SAMPLE_BYTES = 512 * 2**20
# A program may pass a counter, and then each call has a new signature.
_MAX_KINDS = 5000
_MAX_NESTINGS = 20_000
# A program may build the same model for each request.
_MAX_KEPT_ALIKE = 64


class _Thread(threading.local):
    def __init__(self) -> None:
        self.caller: Kind | None = None
        self.is_inside = False
        self.overhead_s = 0.0
        self.calls: list[tuple[Kind | None, Kind, Shapes, float]] = []


class Recorder:
    """Without `keeps_calls`, it only writes the log. `on_fault` gets any error of ours, and the program goes on."""

    def __init__(self, folder: Path, *, keeps_calls: bool, on_fault: Callable[[Exception], None]) -> None:
        self._folder, self._keeps_calls, self._on_fault = folder, keeps_calls, on_fault
        self.on_first_call: Callable[[], None] = lambda: None
        self.wrappers = Wrappers(self._handle)
        self.wrappers.wrap_new_modules(lambda kind: True, at_exit=self._forget_calls)
        self._thread = _Thread()
        self._hashes: dict[int, tuple[Any, str]] = {}
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)

    def _start_process(self) -> None:
        self.recording = Recording()
        self.log = self._folder / f"{os.getpid()}-{os.urandom(4).hex()}.log"
        self._logged: dict[Any, bytes] = {}
        self._turn, self._running, self._is_paused = threading.Condition(), 0, False
        self._sample_bytes, self._seen = Counter[bool](), Counter[tuple[Kind, int]]()
        self._random = random.Random(0)

    def _forget_calls(self) -> None:
        self._keeps_calls, self.recording, self._thread.calls = False, Recording(), []
        self._seen.clear()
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
        thread, before = self._thread, dict(vars(self._thread))
        thread.is_inside, thread.caller, self._keeps_calls = True, None, False
        try:
            yield
        finally:
            vars(thread).update(before)
            self.wrappers.switch(on=False)
            self._forget_calls()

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
            self._write_to_log(module, args, kwargs)
        thread.is_inside, thread.calls = True, []
        try:
            return (
                self._record(module, forward, args, kwargs) if self._keeps_calls else forward(module, *args, **kwargs)
            )
        finally:
            thread.is_inside = False
            with self._turn:
                self._running -= 1
                self._turn.notify_all()

    def _write_to_log(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A line is a new call, or the number of a known one. It is written at once, since workers get killed."""
        given = [*((None, value) for value in args), *kwargs.items()]
        inputs = tuple(
            (name, tuple(value.shape))
            for name, value in given
            if isinstance(value, torch.Tensor) and not value.is_nested
        )
        call, text = (type(getattr(module, "_orig_mod", module)).__name__, inputs), b""
        if not self._logged:
            self.on_first_call()
        if call not in self._logged:
            self._logged[call], text = b"%d\n" % len(self._logged), json.dumps(call, default=int).encode() + b"\n"
        try:
            with self.log.open("ab", buffering=0) as file:
                file.write(text + self._logged[call])
        except FileNotFoundError:
            # The run has ended and removed the folder, and a detached server lives on.
            self._forget_calls()
        except OSError as error:
            self._on_fault(error)

    def _record(self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread, entered = self._thread, _now()
        caller = thread.caller
        try:
            with self._turn:
                kind, shapes, sample = self._describe(module, forward, args, kwargs)
        except Exception as error:  # noqa: BLE001 - a fault of ours must not break the program
            self._on_fault(error)
            return forward(module, *args, **kwargs)
        started = time.perf_counter()
        thread.overhead_s += started - entered
        thread.caller, overhead_before_s = None if is_compiled(type(module)) else kind, thread.overhead_s
        try:
            output = forward(module, *args, **kwargs)
        finally:
            thread.caller = caller
        ended = _now()
        thread.calls.append((caller, kind, shapes, ended - started - (thread.overhead_s - overhead_before_s)))
        if sample:
            sample.output_sizes = output_sizes(output)
        if kind.gradients and not self.recording.is_training(kind):
            self._watch_for_backward(kind, output)
        with self._turn:
            if sample:
                self._keep(kind, sample)
            if caller is None:
                self._add_times(kind, thread.calls)
        thread.overhead_s += time.perf_counter() - ended
        return output

    def _watch_for_backward(self, kind: Kind, output: Any) -> None:
        def on_backward(_: Any) -> None:
            recording = self.recording
            with self._turn:
                recording.trained.add((kind.module_class, kind.signature_hash))
                # A training program's modules and batches are not kept alive.
                for trained in filter(recording.is_training, recording.modules):
                    recording.modules[trained].clear()
                    for samples in recording.samples.pop(trained, {}).values():
                        for sample in samples:
                            self._sample_bytes[sample.is_outermost] -= sample.size_bytes

        for leaf in pytree.tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.grad_fn.register_prehook(on_backward)

    def _describe(
        self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Kind, Shapes, Sample | None]:
        parameters, modules = _parameters(forward), self.recording.modules
        call = parameters.flatten(args, kwargs)
        if any(
            type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_nested for tensor in call.tensors.values()
        ):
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
        kind = Kind(type(module), self._hash_of(module), *signature)
        if kind not in modules and len(modules) >= _MAX_KINDS:
            kind, tensors = Kind(type(module), "", "", (), None, "arguments that differ in every call"), {}
        shapes = tuple(tuple(tensor.shape) for tensor in tensors.values())
        alike = modules.setdefault(kind, {})
        is_one_too_many = id(module) not in alike and len(alike) >= _MAX_KEPT_ALIKE
        if kind.context or self.recording.is_training(kind) or is_one_too_many:
            return kind, shapes, None
        if id(module) not in alike and kind.gradients and self._thread.caller is None and not module.training:
            # As `exec` does before its first call. The program may still hold an output when it ends.
            move_out_of_files([weight for weight in module.parameters() if type(weight) is nn.Parameter])
        alike[id(module)] = module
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
        return (
            kind,
            shapes,
            Sample(module, *arguments, shapes, size_bytes, is_outermost, module.training, kind.autocast),
        )

    def _hash_of(self, module: nn.Module) -> str:
        """It is slow to compute, and changes when the program casts the module."""
        dtype = getattr(next(module.parameters(), None), "dtype", None)
        if id(module) not in self._hashes:
            weakref.finalize(module, self._hashes.pop, id(module), None).atexit = False
        elif self._hashes[id(module)][0] == dtype:
            return self._hashes[id(module)][1]
        self._hashes[id(module)] = dtype, weights.signature_hash(module)
        return self._hashes[id(module)][1]

    def _is_drawn(self, kind: Kind, shapes: Shapes, size_bytes: int) -> bool:
        """Reservoir sampling: each call of a stratum is as likely to be kept as any other."""
        is_outermost, key = self._thread.caller is None, (kind, stratum_of(shapes))
        if kind.opaque and not (is_outermost and kind.opaque.startswith(caches.NAME)):
            return False
        self._seen[key] += 1
        has_room = self._sample_bytes[is_outermost] + size_bytes <= _MAX_SAMPLE_BYTES
        is_first = kind not in self.recording.samples and is_outermost
        return (has_room or is_first) and self._random.randrange(self._seen[key]) < _samples_to_keep(kind, size_bytes)

    def _keep(self, kind: Kind, sample: Sample) -> None:
        kept = self.recording.samples.setdefault(kind, {}).setdefault(stratum_of(sample.shapes), [])
        if len(kept) >= _samples_to_keep(kind, sample.size_bytes):
            self._sample_bytes[sample.is_outermost] -= kept.pop(self._random.randrange(len(kept))).size_bytes
        kept.append(sample)
        self._sample_bytes[sample.is_outermost] += sample.size_bytes

    def _add_times(self, outermost: Kind, calls: list[tuple[Kind | None, Kind, Shapes, float]]) -> None:
        recording = self.recording
        recording.first_calls.setdefault(outermost, calls)
        for caller, kind, shapes, seconds in calls:
            times = recording.times.setdefault((caller, kind), {}).setdefault(shapes, Times())
            times.calls += 1
            times.total_s += seconds
        nesting = tuple((kind, shapes) for _, kind, shapes, _ in calls)
        if nesting in recording.nestings or len(recording.nestings) < _MAX_NESTINGS:
            recording.nestings[nesting] += 1


def _samples_to_keep(kind: Kind, size_bytes: int) -> int:
    """How many calls a stratum keeps."""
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


@functools.cache
def _parameters(forward: Forward) -> Parameters:
    return Parameters(forward, has_self=True)
