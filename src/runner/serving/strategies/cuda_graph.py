"""Runs an engine's code inside CUDA graphs: one launch for a whole call, in place of one for each kernel.

Sizes that come a second time are captured. Any other call runs the code as it is.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...errors import one_line
from ..engines.engine import LoadedCode, allows_tf32
from ..inputs import PAST, SEQUENCE
from ..packages import Manifest
from .exported import ExportedGraph
from .graph_capture import Gpu, alone, gpu_of
from .static_buffers import Results, StaticBuffers, padded_length
from .strategy import FallBack

# For one package. The driver's own memory for a graph is not in torch's count.
MAX_GRAPHS = 256
_MAX_FAILURES, _MAX_REMEMBERED = 3, 10_000


def captured_sizes(sizes: Mapping[str, int]) -> dict[str, int] | None:
    """Those of the graph that serves a call. None for a prompt, whose length rarely comes again."""
    if PAST not in sizes:
        return dict(sizes)
    if sizes.get(SEQUENCE, 1) != 1 or not sizes[PAST]:
        return None
    return {**sizes, PAST: padded_length(sizes[PAST])}


class CudaGraphs(ExportedGraph):
    def _load(self) -> LoadedCode:
        return _CapturedCode(super()._load(), self._manifest, self._device)


class _Graph(NamedTuple):
    graph: Any
    buffers: StaticBuffers
    results: Results


class _CapturedCode:
    def __init__(self, code: LoadedCode, manifest: Manifest, device: torch.device) -> None:
        self._code, self._manifest, self._device, self._gpu = code, manifest, device, gpu_of(device)
        self._names = [spec.name for spec in manifest.inputs.tensors]
        self._owner, self._failures = object(), 0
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
