"""What a trace does not show: the script's data loader, its optimizer, and the padding in its batches."""

import threading
import time
from collections import Counter
from typing import Any

from ..intercept import patch
from .step_times import Loader

_MAX_BATCHES = 64


class ScriptFacts:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.optimizer: dict[str, Any] = {}
        # The thread that waits for a loader just now, and all such time of the training thread.
        self.loading_thread: int | None = None
        self.loading_s = 0.0
        # Where the training thread was seen meanwhile.
        self.places_in_loader: Counter[str] = Counter()
        self._waits: dict[Loader, float] = {}
        # Tensors, each with the value that marks padding in it. They are counted later, outside the trace.
        self._masks: list[tuple[Any, int]] = []
        self._token_ids: list[tuple[Any, int]] = []
        self.padding: dict[str, float] = {}

    def watch_loaders(self) -> None:
        @patch(self._torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
        def timed(iterator: Any, *, original: Any) -> Any:
            started = time.perf_counter()
            self.loading_thread = threading.get_ident()
            try:
                return original(iterator)
            finally:
                seconds = time.perf_counter() - started
                self.loading_thread = None
                ahead = getattr(iterator, "_prefetch_factor", None) or 0
                loader = Loader(iterator._num_workers, ahead, iterator._pin_memory, type(iterator._dataset).__name__)
                self._waits[loader] = self._waits.get(loader, 0.0) + seconds
                self.loading_s += seconds

    def start_training(self) -> None:
        """An evaluation before the training has a loader of its own."""
        self._waits.clear()

    @property
    def loader(self) -> Loader:
        waits = dict(self._waits)
        return max(waits, key=waits.__getitem__, default=Loader())

    def note_optimizer(self, optimizer: Any) -> None:
        self.optimizer = {"name": type(optimizer).__name__, "can_fuse": "fused" in optimizer.defaults}
        self.optimizer["is_fused"] = bool(optimizer.defaults.get("fused")) or "Fused" in type(optimizer).__name__

    def note_call(self, module: Any, args: Any, kwargs: Any, *, is_outermost: bool) -> None:
        if is_outermost and self._is_batch(mask := kwargs.get("attention_mask")):
            self._masks = [*self._masks[-_MAX_BATCHES:], (mask, 0)]
        elif self._is_batch(mask := kwargs.get("src_key_padding_mask")) and mask.dtype == self._torch.bool:
            self._masks = [*self._masks[-_MAX_BATCHES:], (mask, 1)]
        elif isinstance(module, self._torch.nn.Embedding) and args:
            if module.padding_idx is None or not self._is_batch(args[0]):
                return
            self._token_ids = [*self._token_ids[-_MAX_BATCHES:], (args[0], module.padding_idx)]

    def _is_batch(self, value: Any) -> bool:
        return type(value) is self._torch.Tensor and value.dim() == 2 and value.numel() > 0

    def count_padding(self) -> None:
        real = [tensor != padding for tensor, padding in self._masks or self._token_ids]
        self._masks = []
        self._token_ids = []
        if real:
            rows = sum(len(batch) for batch in real)
            self.padding = {
                "length": sum(batch.numel() for batch in real) / rows,
                "longest": sum(int(batch.sum(1).max()) * len(batch) for batch in real) / rows,
                "mean": sum(int(batch.sum()) for batch in real) / rows,
            }

    def for_status(self) -> dict[str, Any]:
        place = next(iter(Counter(dict(self.places_in_loader)).most_common(1)), [None])[0]
        loader = self.loader if self._waits else None
        return {"loader": loader, "loader_function": place, "optimizer": self.optimizer, "padding": self.padding}
