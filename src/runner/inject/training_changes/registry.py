"""Every change."""

import sys
from collections.abc import Mapping
from typing import Any

from .loaders import PERSISTENT_WORKERS, PIN_MEMORY, PREFETCH, WORKERS
from .models import BF16, CHANNELS_LAST, COMPILE, DDP_BUCKETS
from .optimizers import FOREACH_OPTIMIZER, FUSED_OPTIMIZER
from .process import CUDNN_BENCHMARK, FREEZE_GC, TF32, THREADS

_LOADING = (WORKERS, PREFETCH, PERSISTENT_WORKERS, PIN_MEMORY)
_COMPUTING = (FUSED_OPTIMIZER, FOREACH_OPTIMIZER, CHANNELS_LAST, COMPILE, CUDNN_BENCHMARK, BF16, TF32)
CHANGES = {change.name: change for change in (*_LOADING, *_COMPUTING, THREADS, FREEZE_GC, DDP_BUCKETS)}


def install(values: Mapping[str, Any]) -> None:
    # In this order, since bf16 must go around the compiled call.
    for name, change in CHANGES.items():
        if name in values:
            change.install(sys.modules["torch"], values[name])
