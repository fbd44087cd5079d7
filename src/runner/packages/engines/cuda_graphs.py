"""Runs an engine's code inside CUDA graphs: one launch for a whole call, in place of one for each kernel.

Sizes that come a second time are captured. Any other call runs the code as it is.

A graph has fixed sizes and addresses. So a decode step's mask is padded at its start to the capacity of the cache's
storages, as in a left-padded batch, and the amount of padding is a tensor. The code then reads and writes those
storages themselves. A sliding window, and a cache whose attention does not allow that, is copied behind its padding.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from ...errors import CannotPackage, one_line
from ..cache_storage import StoragePool, capacity_for
from ..call import FallBack
from ..guards.watch import address_of
from ..inputs import KEPT, Inputs
from ..kv_cache import CONTEXT, COUNTER, MASK, MAX_TOKENS, PAST, PLACES, POSITIONS, SEQUENCE
from ..manifest import Manifest
from .engine import LoadedCode, allows_tf32

# For one package. The driver's own memory for a graph is not in torch's count.
MAX_GRAPHS = 256
_MAX_FAILURES = 3
_MAX_REMEMBERED = 10_000
# The graphs of all packages may take this share of a GPU's memory, and must leave as much free.
MEMORY_SHARE = 0.1
# Older torch marks the random generator's state while it captures, and another thread that draws a number then fails.
_CAPTURES_LEAVE_THE_GENERATOR = torch.__version__ >= "2.13"
_capturing = threading.RLock()
# An entry for each call that is waiting for a whole device now.
_waiting: list[None] = []
# After this many calls, the graphs are made anew if most of them were not used.
CALLS_IN_A_REVIEW = 2048


class Gpu:
    """Its graphs share a pool of memory, so one runs at a time, and its results are copied before the next."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = torch.get_device_module(device)
        self._lock = threading.RLock()
        self._last_stream = None
        self._side_stream = self._api.Stream(device)
        self._pool = self._api.graph_pool_handle()
        self._used_bytes = 0
        # By the package's id and the call's sizes.
        self.graphs: dict[tuple[Any, ...], Any] = {}
        self.has_dead_graphs = False
        # The keys of the graphs that were used since the last review.
        self.used: set[tuple[Any, ...]] = set()
        self._calls = 0
        self.storages = StoragePool(MEMORY_SHARE * self._api.mem_get_info(device)[1])

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            self._calls += 1
            if self._calls % CALLS_IN_A_REVIEW == 0:
                self.has_dead_graphs |= 2 * len(self.used) < len(self.graphs)
                self.used.clear()
            if self.has_dead_graphs:
                self._forget_graphs()
            stream = self._api.current_stream(self._device)
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            yield

    def end_graphs_of(self, owner: object) -> None:
        if any(key[0] is owner for key in list(self.graphs)):
            self.has_dead_graphs = True

    def _forget_graphs(self) -> None:
        """All at once: a graph that ends may free cuBLAS's workspace, which the others of its stream use too."""
        self.has_dead_graphs = False
        self._api.synchronize(self._device)
        self.graphs.clear()
        # A pool without graphs cannot be used again.
        self._pool = self._api.graph_pool_handle()
        self._used_bytes = 0

    def has_room(self) -> bool:
        free_bytes, total_bytes = self._api.mem_get_info(self._device)
        # What torch has reserved and does not use is free for it too.
        free_bytes += self._api.memory_reserved(self._device) - self._api.memory_allocated(self._device)
        return bool(self._used_bytes < MEMORY_SHARE * total_bytes <= free_bytes)

    @contextmanager
    def counting_memory(self) -> Iterator[None]:
        before = self._api.memory_reserved(self._device)
        yield
        self._used_bytes += max(self._api.memory_reserved(self._device) - before, 0)

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """A capture needs a stream other than the default one."""
        current = self._api.current_stream(self._device)
        self._side_stream.wait_stream(current)
        try:
            with self._api.stream(self._side_stream):
                yield
        finally:
            current.wait_stream(self._side_stream)

    def capture(self, run: Callable[[], list[torch.Tensor]]) -> tuple[Any, list[torch.Tensor]]:
        """The graph, and the tensors into which it writes. It needs `alone`, and one `run` on the side stream."""
        graph = self._api.CUDAGraph()
        with self.on_side_stream():
            self._begin(graph)
            try:
                result = run()
            finally:
                self._end(graph)
        return graph, result

    def _begin(self, graph: Any) -> None:
        # With the default mode, a capture would make other threads' allocations fail.
        begin = functools.partial(graph.capture_begin, pool=self._pool, capture_error_mode="thread_local")
        if _CAPTURES_LEAVE_THE_GENERATOR:
            begin()
            return
        # After a failed capture the mark would stay, and no number could be drawn. So a copy of the state gets it.
        generator = self._api.default_generators[self._device.index or 0]
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            begin()
        finally:
            generator.graphsafe_set_state(state)

    def _end(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Older torch raises before it tells its allocator that the capture is over. Newer torch raises here.
            with suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                torch._C._cuda_releasePool(self._device.index, self._pool)
            raise


_gpus: dict[torch.device, Gpu] = {}


def gpu_of(device: torch.device) -> Gpu:
    with _capturing:
        for name in ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice"):
            if not _gpus and hasattr(torch._C, name):
                setattr(torch._C, name, _held_back_during_captures(getattr(torch._C, name)))
        if device not in _gpus:
            _gpus[device] = Gpu(device)
        return _gpus[device]


@contextmanager
def alone() -> Iterator[bool]:
    """Whether a capture may start. It does not wait for other threads, which may need this one's work."""
    # tqdm's monitor only redraws progress bars.
    threads = [thread for thread in threading.enumerate() if type(thread).__name__ != "TMonitor"]
    with _capturing:
        yield not _waiting and (_CAPTURES_LEAVE_THE_GENERATOR or len(threads) == 1)


def _held_back_during_captures(function: Callable[..., Any]) -> Callable[..., Any]:
    """CUDA lets no thread wait for the whole device during a capture, so another thread's call waits for its end."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        with _capturing:
            _waiting.append(None)
        try:
            return function(*args)
        finally:
            _waiting.pop()

    return call


def can_pad(inputs: Inputs) -> bool:
    """A model that is not given its positions takes them from the cache's length, which the padding changes."""
    shapes = {spec.name: spec.shape for at, spec in enumerate(inputs.tensors) if at not in inputs.stored}
    with_context = [name for name, shape in shapes.items() if PAST in shape or CONTEXT in shape]
    return inputs.appends_in_place and POSITIONS in shapes and with_context == [MASK] and shapes[MASK][1:] == [CONTEXT]


def captured_sizes(sizes: Mapping[str, int], capacity: int | None = None) -> dict[str, int] | None:
    """Those of the graph that serves a call, or None for a prefill, whose length rarely comes again."""
    if PAST not in sizes:
        return dict(sizes)
    tokens = sizes.get(SEQUENCE, 0)
    if not 0 < tokens <= MAX_TOKENS or not sizes[PAST]:
        return None
    return {**sizes, PAST: (capacity or capacity_for(sizes[PAST] + tokens)) - tokens}


class Buffers:
    """A graph's inputs. It does not keep the storages that the code uses itself: their addresses are in its key."""

    def __init__(self, manifest: Manifest, tensors: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> None:
        self._inputs = manifest.inputs
        self._tokens = sizes.get(SEQUENCE, 0)
        specs = self._inputs.of_code
        self._names = {spec.name: position for position, spec in enumerate(specs)} if PAST in sizes else {}
        self._direct = {position: specs[position].shape_for(sizes) for position in manifest.used_directly}
        self._copied = [at for at in self._inputs.stored if at not in self._direct and specs[at].name != COUNTER]
        padded = (*self._inputs.stored, self._names.get(MASK))
        self._own = {}
        for position, tensor in enumerate(tensors):
            if position not in self._direct:
                shape = specs[position].shape_for(sizes) if position in padded else None
                self._own[position] = tensor.new_zeros(shape) if shape else torch.empty_like(tensor)
        self._unpadded = [at for at in self._own if at not in padded]

    def inputs(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        whole = {at: tensors[at].as_strided(shape, tensors[at].stride()) for at, shape in self._direct.items()}
        return [whole[position] if position in whole else self._own[position] for position in range(len(tensors))]

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        own = self._own
        pairs = [(own[position], tensors[position]) for position in self._unpadded]
        pairs += [(own[position][-len(tensors[position]) :], tensors[position]) for position in self._copied]
        _copy_all(pairs)
        if MASK not in self._names:
            return
        # A NaN from an earlier call would get through the mask.
        unused = [own[at][: -len(tensors[at])] for at in self._copied]
        whole = self.inputs(tensors)
        unused += [whole[at][len(tensors[at]) :] for at in self._direct]
        mask = tensors[self._names[MASK]]
        padded = own[self._names[MASK]]
        padding = padded.shape[1] - mask.shape[1]
        torch._foreach_zero_([*unused, padded])
        padded[:, padding:] = mask
        own[len(self._inputs.of_code) - 1].fill_(padding)
        if PLACES in self._names:
            own[self._names[PLACES]].add_(padding)

    def still_hold(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the inputs that `fill` has copied as they were are unchanged."""
        changed_by_fill = (self._names.get(PLACES), len(self._inputs.of_code) - 1) if MASK in self._names else ()
        pairs = [(self._own[at], tensors[at]) for at in self._unpadded if at not in changed_by_fill]
        return all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)

    def clear(self) -> None:
        for tensor in self._own.values():
            tensor.zero_()

    def write_back(self, tensors: Sequence[torch.Tensor]) -> None:
        """The new tokens of the storages that were copied."""
        _copy_all([(tensors[at][-self._tokens :], self._own[at][-self._tokens :]) for at in self._copied])


def _copy_all(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """With one kernel where they have one type."""
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


class Graph(NamedTuple):
    graph: Any
    buffers: Buffers
    results: list[torch.Tensor]

    def replay(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.buffers.fill(tensors)
        self.graph.replay()
        self.buffers.write_back(tensors)
        return [tensor.clone() for tensor in self.results]


class CapturedCode:
    """Wraps an engine's loaded code, and is used in its place."""

    def __init__(self, code: LoadedCode, manifest: Manifest, device: torch.device) -> None:
        self._code = code
        self._manifest = manifest
        self.gpu = gpu_of(device)
        self._owner = object()
        self._seen: set[tuple[Any, ...]] = set()
        # Why each of these has no graph.
        self._failed: dict[tuple[Any, ...], str] = {}
        weakref.finalize(self, self.gpu.end_graphs_of, self._owner).atexit = False

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        with self.gpu.turn():
            # The graphs hold the addresses of the old weights.
            self.gpu.end_graphs_of(self._owner)
            self._code.bind(constants)

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        gpu = self.gpu
        wanted = self._sizes_of_graph(tensors)
        with gpu.turn():
            if wanted is None:
                return self._run_without_graph(tensors, None)
            addresses = [address_of(tensors[position]) for position in self._manifest.used_directly]
            # A graph keeps the kernels that these settings have chosen.
            settings = (allows_tf32(), torch.are_deterministic_algorithms_enabled())
            key = (self._owner, *wanted.values(), *addresses, *settings)
            if key not in gpu.graphs and self._is_due(key) and key not in self._failed and self._has_room():
                with alone() as is_alone:
                    if is_alone:
                        self._capture(key, tensors, wanted)
            if key in gpu.graphs:
                gpu.used.add(key)
                return self._replay(gpu.graphs[key], tensors)
            if len(self._seen) > _MAX_REMEMBERED:
                self._seen.clear()
            self._seen.add(key)
            return self._run_without_graph(tensors, wanted)

    def _is_due(self, key: tuple[Any, ...]) -> bool:
        return key in self._seen

    def _replay(self, graph: Graph, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return graph.replay(tensors)

    def _record(self, inputs: Sequence[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        return self.gpu.capture(lambda: self._code.run(inputs))

    def _run_without_graph(self, tensors: Sequence[torch.Tensor], sizes: dict[str, int] | None) -> list[torch.Tensor]:
        if sizes is None or PAST not in sizes:
            return self._code.run(tensors)
        # With the padding, since this may be the call that is compared with eager.
        return self._run_on(Buffers(self._manifest, tensors, sizes), tensors)

    def _sizes_of_graph(self, tensors: Sequence[torch.Tensor]) -> dict[str, int] | None:
        manifest = self._manifest
        if PAST in manifest.domain.ranges and not manifest.inputs.takes_padding:
            # The package of an earlier release, whose code copies the cache.
            return None
        sizes = {KEPT: 0}
        for spec, tensor in zip(manifest.inputs.of_code, tensors, strict=False):
            sizes.update((axis, size) for axis, size in zip(spec.shape, tensor.shape, strict=True) if type(axis) is str)
        if manifest.inputs.takes_padding:
            sizes[PAST] = sizes[CONTEXT] - sizes[SEQUENCE]
        sizes = {axis: sizes[axis] for axis in (*manifest.domain.ranges, KEPT)}
        direct = [tensors[position] for position in manifest.used_directly]
        capacities = {len(tensor._base) for tensor in direct}  # type: ignore[arg-type]
        if len(capacities) > 1 or any(tensor.storage_offset() for tensor in direct):
            return None
        wanted = captured_sizes(sizes, next(iter(capacities), None))
        domain = manifest.domain
        return wanted if wanted and (domain.serves(wanted) or domain.broken(wanted) == domain.broken(sizes)) else None

    def _has_room(self) -> bool:
        graphs = sum(key[0] is self._owner for key in self.gpu.graphs)
        return len(self._failed) < _MAX_FAILURES and graphs < MAX_GRAPHS and self.gpu.has_room()

    def _run_on(self, buffers: Buffers, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        buffers.fill(tensors)
        results = self._code.run(buffers.inputs(tensors))
        buffers.write_back(tensors)
        return results

    def _capture(self, key: tuple[Any, ...], tensors: Sequence[torch.Tensor], sizes: dict[str, int]) -> None:
        gpu = self.gpu
        try:
            # A later call may be outside inference mode, and must be able to write into the buffers.
            with torch.inference_mode(False), torch.no_grad(), gpu.counting_memory():
                buffers = Buffers(self._manifest, tensors, sizes)
                # Libraries set themselves up in their first call on a stream, which a capture does not allow.
                with gpu.on_side_stream():
                    expected = [tensor.clone() for tensor in self._run_on(buffers, tensors)]
                # Whatever runs now, and is not captured, gives a result that the comparison below refuses.
                buffers.clear()
                captured, results = self._record(buffers.inputs(tensors))
                graph = Graph(captured, buffers, results)
                if not all(map(_is_same, expected, graph.replay(tensors))):
                    raise RuntimeError("its replay gives another result")
        except Exception as error:
            gpu.has_dead_graphs = True
            cause = error if isinstance(error, CannotPackage) else one_line(error)
            self._failed[key] = f"a CUDA graph that could not be captured ({cause})"
            raise FallBack(self._failed[key]) from error
        gpu.graphs[key] = graph


def _is_same(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    """The kernels are the same, but some add in an order that varies."""
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, actual)
    steps = 4 * torch.finfo(expected.dtype).eps
    typical = float(expected.nan_to_num(0, 0, 0).abs().float().median())
    return torch.allclose(actual, expected, rtol=steps, atol=steps * typical, equal_nan=True)
