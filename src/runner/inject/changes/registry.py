"""Every change."""

from collections.abc import Mapping
from typing import Any

from .channels_last import CHANNELS_LAST
from .compiling import COMPILE
from .ddp_buckets import DDP_BUCKETS
from .gpu_flags import CUDNN_BENCHMARK, TF32
from .host import FREEZE_GC, THREADS
from .loaders import PERSISTENT_WORKERS, PIN_MEMORY, PREFETCH, WORKERS
from .mixed_precision import BF16
from .optimizers import FOREACH_OPTIMIZER, FUSED_OPTIMIZER

_LOADING = (WORKERS, PREFETCH, PERSISTENT_WORKERS, PIN_MEMORY)
_COMPUTING = (FUSED_OPTIMIZER, FOREACH_OPTIMIZER, CHANNELS_LAST, COMPILE, CUDNN_BENCHMARK, BF16, TF32)
CHANGES = {change.name: change for change in (*_LOADING, *_COMPUTING, THREADS, FREEZE_GC, DDP_BUCKETS)}


def install(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        CHANGES[name].install(value)
