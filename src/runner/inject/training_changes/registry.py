"""Every change."""

import sys
from collections.abc import Mapping
from typing import Any

from .language_models import LABELLED_LOGITS, PADDING, SDPA
from .loaders import PERSISTENT_WORKERS, PIN_MEMORY, PREFETCH, WORKERS
from .models import BF16, CHANNELS_LAST, COMPILE, DDP_BUCKETS, NO_CHECKPOINTING
from .optimizers import FOREACH_OPTIMIZER, FUSED_OPTIMIZER
from .process import CUDNN_BENCHMARK, FREEZE_GC, TF32, THREADS

_LOADING = (WORKERS, PREFETCH, PERSISTENT_WORKERS, PIN_MEMORY)
_COMPUTING = (FUSED_OPTIMIZER, FOREACH_OPTIMIZER, CHANNELS_LAST, COMPILE, CUDNN_BENCHMARK, BF16, TF32)
_LEAVING_OUT = (NO_CHECKPOINTING, SDPA, LABELLED_LOGITS, PADDING)
# A plain run has these installed and switched off, which shows whether they would apply.
PROBED = {change.name: True for change in _LEAVING_OUT}
CHANGES = {change.name: change for change in (*_LOADING, *_COMPUTING, *_LEAVING_OUT, THREADS, FREEZE_GC, DDP_BUCKETS)}


def install(values: Mapping[str, Any]) -> None:
    # In this order, since each goes around the model calls of those before it.
    for name, change in CHANGES.items():
        if name in values:
            change.install(sys.modules["torch"], values[name])
