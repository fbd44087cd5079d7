"""What a training framework provides. Its numbers, such as bytes for each parameter, are in `conf/memory/`."""

from collections.abc import Callable
from dataclasses import dataclass

from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.result import Layout


@dataclass(frozen=True)
class Training:
    """All that a framework's settings are written from."""

    model: Architecture
    layout: Layout
    global_batch: int
    seq_len: int
    devices_per_node: int
    flash_attention: bool
    # Whether each pipeline stage may recompute its own number of layers.
    recomputes_per_stage: bool


@dataclass(frozen=True)
class Framework:
    name: str
    # Returns text that is ready to paste. None for plain PyTorch, which is measured on fake tensors and not priced.
    write_settings: Callable[[Training], str] | None
    supports_experts: bool = True

    @property
    def is_measured(self) -> bool:
        return self.write_settings is None
