"""Gives `torch.cpu` the graph object of `torch.cuda`. A replay repeats the recorded operators on the recorded tensors.

Like the real one, it runs no Python again, computes nothing during a capture, and refuses to wait for a value there.
A replay ruins the tensors of the other graphs in its pool.
"""

import ctypes
import itertools
import weakref
from collections import Counter

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

counts = Counter()
memory = {"total": 2**40, "reserved": 0, "reusable": 0, "taken": 0}
failing = set()
alive = weakref.WeakSet()
capturing = set()


def _tensors(values):
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _by_address(tensor):
    """A real graph has only the addresses of the tensors that it has not made, and keeps none of them alive."""
    size = tensor.untyped_storage().nbytes()
    if not size:
        return tensor
    raw = (ctypes.c_char * size).from_address(torch._C._data_address(tensor))
    return torch.frombuffer(raw, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def made_shapes():
    """Of the floating-point tensors that the graphs' operators make."""
    made = [step[-1] for graph in alive for step in graph.steps]
    return [tensor.shape for tensor in _tensors(made) if tensor.is_floating_point()]


class CUDAGraph(TorchDispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        assert torch.cpu.current_stream() is not torch.cpu._default_cpu_stream and capture_error_mode == "thread_local"
        self.pool, self.steps = pool, []
        alive.add(self)
        capturing.add(self)
        self.__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if operator is torch.ops.aten._local_scalar_dense.default or "operator" in failing:
            raise RuntimeError("operation not permitted when stream is capturing")
        written = args[0].clone() if operator is torch.ops.aten.index_put_.default else None
        result = operator(*args, **(kwargs or {}))
        if written is not None:
            args[0].copy_(written)
        given = {tensor.untyped_storage()._cdata for tensor in _tensors((args, kwargs))}
        made = [None if tensor.untyped_storage()._cdata in given else tensor for tensor in _tensors(result)]
        if not operator.is_view or any(tensor is not None for tensor in made):
            self.steps.append((operator, *pytree.tree_map_only(torch.Tensor, _by_address, (args, kwargs or {})), made))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        capturing.clear()
        counts["captures"] += 1
        memory["reserved"] += 2**20
        self.ruin()
        if "end" in failing:
            raise RuntimeError("operation failed due to a previous error during capture")

    def ruin(self):
        for *_, made in self.steps:
            for tensor in _tensors(made):
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

    def replay(self):
        counts["replays"] += 1
        for other in [graph for graph in alive if graph.pool == self.pool]:
            other.ruin()
        for operator, args, kwargs, made in () if "replay" in failing else self.steps:
            for tensor, value in zip(made, _tensors(operator(*args, **kwargs)), strict=True):
                if tensor is not None:
                    tensor.copy_(value)


class Generator:
    def graphsafe_get_state(self):
        return self

    clone_state = graphsafe_get_state

    def graphsafe_set_state(self, state):
        pass


torch.cpu.CUDAGraph, torch.cpu.graph_pool_handle = CUDAGraph, itertools.count().__next__
torch.cuda.is_current_stream_capturing = lambda: bool(capturing)
torch.cpu.default_generators = [Generator()]
torch.cpu.memory_reserved = lambda device: memory["reserved"]
torch.cpu.mem_get_info = lambda device: (memory["total"] - memory["taken"], memory["total"])
torch.cpu.memory_allocated = lambda device: memory["reserved"] - memory["reusable"]
