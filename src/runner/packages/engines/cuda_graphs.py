"""Runs an engine's code inside CUDA graphs: one launch for a whole call, in place of one for each kernel.

Sizes that come a second time are captured. Any other call runs the code as it is.
"""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch

from ...errors import one_line
from ..call import FallBack
from ..inputs import Inputs
from ..kv_cache import CONTEXT, MASK, PAST, SELF, SEQUENCE, token_dimension
from ..manifest import Manifest
from .engine import LoadedCode, allows_tf32

T = TypeVar("T")
# The graphs of all packages may take this share of a GPU's memory, and must leave as much free.
MEMORY_SHARE = 0.1
# Older torch marks the random generator's state while it captures, and another thread that draws a number then fails.
_CAPTURES_LEAVE_THE_GENERATOR = torch.__version__ >= "2.13"
_capturing = threading.RLock()
# An entry for each call that is waiting for a whole device now.
_waiting: list[None] = []
_SMALLEST_BUCKET = 64
_BUCKETS_IN_A_DOUBLING = 4
_POSITIONS = "position_ids"
_PLACE_IN_CACHE = "cache_position"
# For one package. The driver's own memory for a graph is not in torch's count.
MAX_GRAPHS = 256
_MAX_FAILURES = 3
_MAX_REMEMBERED = 10_000


class Gpu:
    """All that is asked of the GPU: streams, capturing, and a pool of memory.

    Its graphs share that pool, so one runs at a time, and its results are copied before the next.
    """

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

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            if self.has_dead_graphs:
                self._forget_graphs()
            stream = self._api.current_stream(self._device)
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            yield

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

    def capture(self, run: Callable[[], T]) -> tuple[Any, T]:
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
        if not _gpus:
            _hold_back_during_captures()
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


def _hold_back_during_captures() -> None:
    """CUDA lets no thread wait for the whole device during a capture, so another thread's call waits for its end."""

    def held_back(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            with _capturing:
                _waiting.append(None)
            try:
                return function(*args)
            finally:
                _waiting.pop()

        return call

    for name in ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice"):
        if hasattr(torch._C, name):
            setattr(torch._C, name, held_back(getattr(torch._C, name)))


# A graph reads and writes fixed addresses. This copies a call's tensors to them, and the results back out.
#
# A decoder's cache has a new length in each step. So it is padded at its start to the length of a bucket, and the mask
# hides the padding, as in a left-padded batch. The program's own cache never holds any of it.


def can_pad(inputs: Inputs) -> bool:
    """A model that is not given its positions takes them from the cache's length, which the padding changes."""
    shapes = {spec.name: spec.shape for spec in inputs.tensors}
    others = [name for name, shape in shapes.items() if PAST in shape or CONTEXT in shape]
    is_known = all(name == MASK or token_dimension(name) == len(shapes[name]) - 2 for name in others)
    return is_known and _POSITIONS in shapes and shapes.get(MASK, [])[1:] == [CONTEXT]


def padded_length(past: int) -> int:
    """With the new token it fills a bucket. Some padding is always added, so each comparison with eager tests it."""
    step = max(_SMALLEST_BUCKET, 2 ** (past + 1).bit_length() // (2 * _BUCKETS_IN_A_DOUBLING))
    return ((past + 1) // step + 1) * step - 1


class Results(NamedTuple):
    """A cache's tensors of one shape are stacked, so that one copy takes them all."""

    single: dict[int, torch.Tensor]
    stacked: list[tuple[list[int], torch.Tensor]]

    def copies(self, padding: int) -> list[torch.Tensor]:
        found = {position: tensor.clone() for position, tensor in self.single.items()}
        for positions, stack in self.stacked:
            layers = stack[..., padding:, :].clone(memory_format=torch.contiguous_format)
            # Without `detach`, autograd would refuse a later write into one of these views.
            found.update(zip(positions, map(torch.Tensor.detach, layers.unbind()), strict=True))
        return [found[position] for position in sorted(found)]


class StaticBuffers:
    def __init__(self, names: Sequence[str | None], tensors: Sequence[torch.Tensor], padding: int) -> None:
        self._mask = names.index(MASK) if padding else None
        self._place = names.index(_PLACE_IN_CACHE) if padding and _PLACE_IN_CACHE in names else None
        grows = [str(name).startswith(SELF) and token_dimension(name) is not None for name in names]
        cached = [position for position in range(len(names)) if padding and grows[position]]
        self._stacks = []
        inputs: dict[int, torch.Tensor] = {}
        for positions in _by_shape(tensors, cached):
            *outer, tokens, size = tensors[positions[0]].shape
            # [layers, batch, heads, padded tokens, head size]
            stack = tensors[positions[0]].new_empty(len(positions), *outer, tokens + padding, size)
            self._stacks.append((positions, stack))
            inputs.update(zip(positions, stack.unbind(), strict=True))
        if self._mask is not None:
            mask = tensors[self._mask]
            inputs[self._mask] = mask.new_empty(len(mask), mask.shape[1] + padding)
        self._unpadded = [position for position in range(len(tensors)) if position not in inputs]
        inputs.update({position: torch.empty_like(tensors[position]) for position in self._unpadded})
        self.inputs = [inputs[position] for position in range(len(tensors))]

    def fill(self, tensors: Sequence[torch.Tensor], padding: int) -> None:
        for position in self._unpadded:
            self.inputs[position].copy_(tensors[position])
        for positions, stack in self._stacks:
            # A NaN from an earlier call would get through the mask.
            stack[..., :padding, :].zero_()
            stack[..., padding:, :].copy_(torch.stack([tensors[position] for position in positions]))
        if self._mask is not None:
            self.inputs[self._mask][:, :padding].zero_()
            self.inputs[self._mask][:, padding:].copy_(tensors[self._mask])
        if self._place is not None:
            self.inputs[self._place].add_(padding)

    def clear(self) -> None:
        for tensor in self.inputs:
            tensor.zero_()

    def results_of(self, outputs: Sequence[torch.Tensor]) -> Results:
        shapes = {(*stack.shape[1:-2], stack.shape[-2] + 1, stack.shape[-1]) for _, stack in self._stacks}
        grown = [position for position, tensor in enumerate(outputs) if tuple(tensor.shape) in shapes]
        stacked = [(at, torch.stack([outputs[position] for position in at])) for at in _by_shape(outputs, grown)]
        return Results({position: tensor for position, tensor in enumerate(outputs) if position not in grown}, stacked)


def _by_shape(tensors: Sequence[torch.Tensor], positions: list[int]) -> list[list[int]]:
    groups = defaultdict(list)
    for position in positions:
        groups[tensors[position].shape, tensors[position].dtype].append(position)
    return list(groups.values())


def captured_sizes(sizes: Mapping[str, int]) -> dict[str, int] | None:
    """Those of the graph that serves a call. None for a prefill, whose length rarely comes again."""
    if PAST not in sizes:
        return dict(sizes)
    if sizes.get(SEQUENCE, 1) != 1 or not sizes[PAST]:
        return None
    return {**sizes, PAST: padded_length(sizes[PAST])}


class _Graph(NamedTuple):
    graph: Any
    buffers: StaticBuffers
    results: Results


class CapturedCode:
    """Wraps an engine's loaded code, and is used in its place."""

    def __init__(self, code: LoadedCode, manifest: Manifest, device: torch.device) -> None:
        self._code = code
        self._manifest = manifest
        self._device = device
        self._gpu = gpu_of(device)
        self._names = [spec.name for spec in manifest.inputs.tensors]
        self._owner = object()
        self._failures = 0
        self._seen: set[tuple[Any, ...]] = set()
        self._not_captured: set[tuple[Any, ...]] = set()
        weakref.finalize(self, _end_graphs_of, self._owner, self._gpu).atexit = False

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        with self._gpu.turn():
            # The graphs hold the addresses of the old weights.
            _end_graphs_of(self._owner, self._gpu)
            self._code.bind(constants)

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        sizes: Any = self._manifest.inputs.sizes_of(tensors[: len(self._names)], self._device)
        wanted = captured_sizes(sizes)
        with self._gpu.turn():
            if wanted is None:
                return self._code.run(tensors)
            # A graph keeps the kernels that these settings have chosen.
            key = (self._owner, *wanted.values(), allows_tf32(), torch.are_deterministic_algorithms_enabled())
            padding = wanted.get(PAST, 0) - sizes.get(PAST, 0)
            if key not in self._gpu.graphs:
                if key in self._not_captured or not self._may_capture(sizes, wanted):
                    self._not_captured.add(key)
                    return self._code.run(tensors)
                with alone() as is_alone:
                    if key in self._seen and is_alone:
                        self._capture(key, tensors, padding)
            if key not in self._gpu.graphs:
                self._seen.add(key)
                return self._run_uncaptured(tensors, padding)
            return _replay(self._gpu.graphs[key], tensors, padding)

    def _may_capture(self, sizes: dict[str, int], wanted: dict[str, int]) -> bool:
        domain = self._manifest.domain
        if len(self._not_captured) > _MAX_REMEMBERED or len(self._seen) > _MAX_REMEMBERED:
            self._not_captured.clear()
            self._seen.clear()
        if not domain.serves(wanted) and domain.broken(wanted) != domain.broken(sizes):
            return False
        graphs = sum(key[0] is self._owner for key in self._gpu.graphs)
        return self._failures < _MAX_FAILURES and graphs < MAX_GRAPHS and self._gpu.has_room()

    def _run_uncaptured(self, tensors: Sequence[torch.Tensor], padding: int) -> list[torch.Tensor]:
        """With the padding, since this may be the call that is compared with eager."""
        if not padding:
            return self._code.run(tensors)
        buffers = StaticBuffers(self._names, tensors, padding)
        buffers.fill(tensors, padding)
        return buffers.results_of(self._code.run(buffers.inputs)).copies(padding)

    def _capture(self, key: tuple[Any, ...], tensors: Sequence[torch.Tensor], padding: int) -> None:
        gpu = self._gpu
        try:
            # A later call may be outside inference mode, and must be able to write into the buffers.
            with torch.inference_mode(False), torch.no_grad(), gpu.counting_memory():
                buffers = StaticBuffers(self._names, tensors, padding)
                buffers.fill(tensors, padding)
                # Libraries set themselves up in their first call on a stream, which a capture does not allow.
                with gpu.on_side_stream():
                    expected = buffers.results_of(self._code.run(buffers.inputs)).copies(padding)
                # Whatever runs now, and is not captured, gives a result that the comparison below refuses.
                buffers.clear()
                captured, results = gpu.capture(lambda: buffers.results_of(self._code.run(buffers.inputs)))
                graph = _Graph(captured, buffers, results)
                if not all(map(_is_same, expected, _replay(graph, tensors, padding))):
                    raise RuntimeError("its replay gives another result")
        except Exception as error:
            self._failures += 1
            self._not_captured.add(key)
            gpu.has_dead_graphs = True
            raise FallBack(f"a CUDA graph that could not be captured ({one_line(error)})") from error
        gpu.graphs[key] = graph


def _replay(graph: _Graph, tensors: Sequence[torch.Tensor], padding: int) -> list[torch.Tensor]:
    graph.buffers.fill(tensors, padding)
    graph.graph.replay()
    return graph.results.copies(padding)


def _is_same(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    """The kernels are the same, but some add in an order that varies."""
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, actual)
    steps = 4 * torch.finfo(expected.dtype).eps
    typical = float(expected.nan_to_num(0, 0, 0).abs().float().median())
    return torch.allclose(actual, expected, rtol=steps, atol=steps * typical, equal_nan=True)


def _end_graphs_of(owner: object, gpu: Gpu) -> None:
    if any(key[0] is owner for key in list(gpu.graphs)):
        gpu.has_dead_graphs = True
