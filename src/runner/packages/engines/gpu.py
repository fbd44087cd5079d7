"""What CUDA graphs need of a GPU: streams, capturing, and memory."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

from ..cache_storage import StoragePool

T = TypeVar("T")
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
