"""CUDA graphs of a module's own call, for what cannot be exported: foreign kernels and quantised weights.

A graph runs no Python again, and the module's code may take another path at each size. So each capture is traced as a
trial call, and its graph gets guards of its own. A size that is not captured runs eagerly.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..errors import CannotPackage
from ..packages import outputs
from ..packages.cache_storage import Appending
from ..packages.call import Arguments, Call, FallBack, autocast
from ..packages.engines.cuda_graphs import Buffers, CapturedCode, Graph
from ..packages.forwards import unwrapped
from ..packages.guards.reads import Guard
from ..packages.guards.tracing.read_log import ReadLog
from ..packages.guards.tracing.tracer import Tracer
from ..packages.kv_cache import MASK
from ..packages.manifest import Manifest

NOT_CAPTURED = "a size that has no CUDA graph yet"


class _OwnCode:
    """The module as a function of flat tensors. It holds a call only while that call has its turn on the GPU."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.module: Any = None
        self.call = Call((), {}, [])
        self.tracer: Any = None

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        """The module has its weights already."""

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        manifest = self._manifest
        eager: Callable[..., Any] = functools.partial(self.tracer, unwrapped(type(self.module).forward), self.module)
        with autocast(tensors[0].device, manifest.autocast):
            if manifest.inputs.appends_in_place:
                result, results, grown = Appending(manifest.inputs, tensors).call(eager, self._arguments)
                results = [tensor for position, tensor in enumerate(results) if position not in grown]
            else:
                result = outputs.result_of(eager, *self._arguments(tensors))
                results = outputs.flatten(result)
        if self.call.structure not in (None, outputs.structure_of(result.output)):
            raise CannotPackage("its output has another structure at this size")
        # The last output of any code has the flags of its checks.
        return [*results, torch.empty(0)]

    def _arguments(self, tensors: Sequence[torch.Tensor]) -> Arguments:
        parameters = self._manifest.parameters_of(self.module)
        by_path = dict(zip(self._manifest.paths(parameters), tensors, strict=True))
        args, kwargs = parameters.replace_tensors(self.call.args, self.call.kwargs, by_path)
        if MASK in by_path and MASK not in self.call.given:
            kwargs[MASK] = by_path[MASK]
        return args, kwargs


class CapturedModule(CapturedCode):
    def __init__(self, manifest: Manifest, device: torch.device) -> None:
        self._own = _OwnCode(manifest)
        super().__init__(self._own, manifest, device)
        self._device = device
        # For each graph: its guard, and the values that it was captured with.
        self._guards = weakref.WeakKeyDictionary[Any, tuple[Guard, list[Any]]]()

    def run_call(self, module: nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with self.gpu.turn():
            self._own.module = module
            self._own.call = call
            try:
                return self.run(tensors)
            finally:
                self._own.module = None
                self._own.call = Call((), {}, [])

    def _is_due(self, key: tuple[Any, ...]) -> bool:
        return self._own.call.structure is None or super()._is_due(key)

    def _run_without_graph(self, tensors: Sequence[torch.Tensor], sizes: dict[str, int] | None) -> list[torch.Tensor]:
        # Until a comparison has passed, the cause is what the summary needs.
        is_compared = self._own.call.structure is None
        raise FallBack(next(reversed(self._failed.values()), NOT_CAPTURED) if is_compared else NOT_CAPTURED)

    def _run_on(self, buffers: Buffers, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with self._trial(buffers.inputs(tensors)):
            results = super()._run_on(buffers, tensors)
        # The trial does not see what a foreign kernel writes.
        if not buffers.still_hold(tensors):
            raise CannotPackage("it writes into its arguments")
        return results

    def _record(self, inputs: Sequence[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        with self._trial(inputs) as log:
            graph, results = super()._record(inputs)
        for value in list(log.values):
            # A kernel gets a number from the host by value.
            if isinstance(value, torch.Tensor) and value.device != self._device:
                log.read(value, "values")
        guard = Guard(log.reads)
        if difference := guard.difference(self._own.module):
            raise CannotPackage(f"it changes its own state: {difference}")
        self._guards[graph] = (guard, guard.values)
        return graph, results

    def _replay(self, graph: Graph, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        guard, values = self._guards[graph.graph]
        if difference := guard.difference(self._own.module):
            raise FallBack(f"a module that has changed ({difference})")
        if guard.values is not values:
            # Something was replaced by its like, and the graph has the old address.
            self.gpu.has_dead_graphs = True
            raise FallBack(NOT_CAPTURED)
        return graph.replay(tensors)

    @contextmanager
    def _trial(self, inputs: Sequence[torch.Tensor]) -> Iterator[ReadLog]:
        """It starts and ends outside a capture, since it asks the GPU for values."""
        log = ReadLog(self._own.module)
        unwritten = [tensor for position, tensor in enumerate(inputs) if position not in self._manifest.inputs.stored]
        with Tracer(log, self._device, unwritten) as tracer:
            self._own.tracer = tracer
            try:
                yield log
            finally:
                self._own.tracer = None
        result = tracer.result
        if result.problem or result.state or result.remembered or result.written_inputs:
            raise CannotPackage(result.problem or "it changes its own state, or its arguments")
