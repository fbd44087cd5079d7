"""What a trace does not show: the script's data loader, its optimizer, the padding in its batches, and what the host
does between operators, which is the function that runs and when garbage is collected.

A thread looks at the training thread's stack a hundred times a second. That costs far less than tracing each call.
"""

import gc
import itertools
import os
import sys
import threading
import time
from collections import Counter
from types import FrameType
from typing import Any

from ..intercept import patch
from .step_times import FIRST_STEPS, HostStep, Loader

_MAX_BATCHES = 64
_PERIOD_S = 0.01
_LIBRARIES = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)), "<")
_MAX_STEPS = 2000
_MAX_SPANS = 20_000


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


class HostWatch:
    def __init__(self, facts: ScriptFacts) -> None:
        self.steps: list[HostStep] = []
        self._facts = facts
        self._clocks_at_start = self._clocks()
        self._thread = threading.get_ident()
        self._samples: list[tuple[float, str]] = []
        self._collections: list[tuple[float, float]] = []
        self._step_started = self._collection_started = time.perf_counter()
        self._window_started: float | None = None
        self._is_profiled = False
        self._stopped = threading.Event()
        gc.callbacks.append(self._on_collection)
        threading.Thread(target=self._sample, daemon=True).start()

    def start_step(self, action: str) -> None:
        """`action` is the profiler's: NONE, WARMUP, RECORD or RECORD_AND_SAVE."""
        self._clocks_at_start = self._clocks()
        self._step_started = time.perf_counter()
        self._is_profiled = action != "NONE"
        if self._window_started is None:
            self._samples = []
            self._collections = []
            self._window_started = self._step_started if action.startswith("RECORD") else None

    def end_step(self) -> None:
        seconds = time.perf_counter() - self._step_started
        latest = self._samples[-int(seconds / _PERIOD_S) - 1 :]
        places = Counter(place for at, place in latest if at >= self._step_started)
        place = max(places, key=places.__getitem__, default=None)
        if sum(end - start for start, end in self._collections if start >= self._step_started) > seconds / 2:
            place = "garbage collection"
        spent = (now - then for now, then in zip(self._clocks(), self._clocks_at_start, strict=True))
        self.steps.append(HostStep(seconds, self._is_profiled, place, *spent))
        del self.steps[FIRST_STEPS:-_MAX_STEPS]

    def _clocks(self) -> tuple[float, float, float]:
        """As the last fields of `HostStep`."""
        try:
            with open("/proc/thread-self/schedstat") as counters:
                queued_s = int(counters.read().split()[1]) / 1e9
        except FileNotFoundError:
            # This kernel keeps no such counter.
            queued_s = 0.0
        return self._facts.loading_s, time.thread_time(), queued_s

    def take_spans(self, *, with_functions: bool) -> list[tuple[str, int, int]]:
        """Each name with its start and end, in microseconds from the start of the first recorded step."""
        origin = self._window_started or self._step_started
        self._window_started = None
        spans = [("Python GC", start, end) for start, end in self._collections if end - start > _PERIOD_S / 10]
        for place, run in itertools.groupby(self._samples if with_functions else [], key=lambda sample: sample[1]):
            times = [at for at, _ in run]
            if len(times) > 1:
                spans.append((place, times[0] - _PERIOD_S / 2, times[-1] + _PERIOD_S / 2))
        return [
            (name, round(1e6 * (start - origin)), round(1e6 * (end - origin)))
            for name, start, end in spans[:_MAX_SPANS]
        ]

    def stop(self) -> None:
        if not self._stopped.is_set():
            self._stopped.set()
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, _: Any) -> None:
        if phase == "start":
            self._collection_started = time.perf_counter()
        else:
            self._collections.append((self._collection_started, time.perf_counter()))

    def _sample(self) -> None:
        while not self._stopped.wait(_PERIOD_S):
            if frame := sys._current_frames().get(self._thread):
                place = _place(frame)
                self._samples.append((time.perf_counter(), place))
                del frame
                if self._facts.loading_thread == self._thread:
                    self._facts.places_in_loader[place] += 1


def _place(innermost: FrameType) -> str:
    """The user's own innermost function if there is one, written as torch's tracer writes it."""
    frame: FrameType | None = innermost
    while frame and (frame.f_code.co_filename.startswith(_LIBRARIES) or "-packages/" in frame.f_code.co_filename):
        frame = frame.f_back
    frame = frame or innermost
    return f"{os.path.basename(frame.f_code.co_filename)}({frame.f_lineno}): {frame.f_code.co_name}"
