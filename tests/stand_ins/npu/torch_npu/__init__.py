"""Stands in for torch_npu, with the signatures that its documentation gives. The CPU does the work."""

import types

import torch

torch.npu = types.SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda index: "stand-in",
    max_memory_allocated=lambda index: 2**30,
)
