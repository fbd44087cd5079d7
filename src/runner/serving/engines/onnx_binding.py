"""Running a session of ONNX Runtime on torch's own memory, so that a GPU's tensors do not pass through the host."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..guards.watch import address_of
from . import onnx_graph

# ONNX's numbers for them.
_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}


def import_runtime() -> Any:
    onnx_graph.turn_off_telemetry()
    import onnxruntime

    # For a program that had imported it before the variable was set.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


class BoundSession:
    def __init__(self, session: Any, device: torch.device, output_names: Sequence[str] = ()) -> None:
        self._session, self._device, self._place = session, device, (device.type, device.index or 0)
        self._binding, self._lock = session.io_binding(), threading.Lock()
        self._input_names = {value.name for value in session.get_inputs()}
        self._output_names = output_names or [value.name for value in session.get_outputs()]
        # The binding has only addresses, and an empty tensor has none.
        self._kept: Mapping[str, torch.Tensor] = {}
        self._stand_by = torch.empty(16, device=device)

    def keep(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Inputs that are the same in every call."""
        with self._lock:
            self._bind(tensors)
            self._kept = tensors

    def _bind(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name in self._input_names & tensors.keys():
            tensor = tensors[name]
            address = address_of(tensor if tensor.numel() else self._stand_by)
            self._binding.bind_input(name, *self._place, _TYPES[tensor.dtype], list(tensor.shape), address)

    def run(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        with self._lock:
            self._bind(tensors)
            for name in self._output_names:
                self._binding.bind_output(name, *self._place)
            # It has a stream of its own, and may reuse the memory of earlier outputs that torch's kernels still read.
            torch.get_device_module(self._device).synchronize(self._device)
            self._session.run_with_iobinding(self._binding)
            self._binding.synchronize_outputs()
            values = self._binding.get_outputs()
            # These values lie in the binding's own list, so they are taken before it changes.
            results = list(map(_as_tensor, values))
            self._binding.clear_binding_outputs()
        return results


def _as_tensor(value: Any) -> torch.Tensor:
    tensor: torch.Tensor = torch.from_dlpack(value.__dlpack__())
    return tensor.view(torch.bool) if value.data_type() == "tensor(bool)" else tensor
