"""The peak memory of plain PyTorch training, from running the real model on fake tensors.

Three short models are run. Within one phase of a step, memory is linear in the number of recomputed and of kept layers,
so each phase is extended to the whole model by itself; the peak moves between phases and could not be.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # In torch 2.6 its first import fails if that happens while a model is being built.
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from runner.errors import Refused, one_line
from runner.workload import training

# Recomputed and kept layers of the three short models. Two of a kind show both ends of a stretch of them.
_SHORT = ((2, 2), (3, 2), (2, 3))
_PARAMETERS = "parameters"


class _Watcher(TorchDispatchMode):
    """Adds up the storages that are alive, and keeps the highest sum of each phase."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.phase = "setting up"
        self.peaks: dict[str, float] = defaultdict(float)
        self._alive: dict[int, int] = {}
        self._total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        for tensor in pytree.tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                self._total += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.start_phase(self.phase)
        return output

    def start_phase(self, phase: str) -> None:
        self.phase = phase
        self.peaks[phase] = max(self.peaks[phase], self._total)

    def _free(self, key: int) -> None:
        self._total -= self._alive.pop(key)


@dataclass(frozen=True)
class Peaks:
    """For each phase: bytes with no layers, and for each recomputed and each kept layer."""

    planes: dict[str, Any]

    def parameters(self, layers: int) -> int:
        return round(float(self.planes[_PARAMETERS] @ (1, 0, layers)))

    def highest(self, recomputed: int, kept: int, microbatches: int) -> tuple[float, str]:
        """The peak and its phase. A later micro-batch finds the gradients there already."""
        absent = {"recomputed": not recomputed, "kept": not kept, "later": microbatches == 1, _PARAMETERS: True}
        return max(
            (float(plane @ (1, recomputed, kept)), phase)
            for phase, plane in self.planes.items()
            if not any(absent.get(word) for word in phase.split())
        )


def layer_count(config: dict[str, Any]) -> int:
    with torch.device("meta"):
        layers = training.layers_of(training.LanguageModel(config))
    if len({sum(weight.numel() for weight in layer.parameters()) for layer in layers}) != 1:
        raise Refused("memory=torch needs a model whose layers are all of one size")
    return len(layers)


def measure(config: dict[str, Any], mbs: int, seq_len: int, autocast: bool) -> Peaks:
    try:
        runs = [_run(config, recomputed, kept, mbs, seq_len, autocast) for recomputed, kept in _SHORT]
    except (RuntimeError, NotImplementedError) as error:
        raise Refused(
            f"this model cannot run on fake tensors, as one that routes by its data cannot: {one_line(error)}"
        ) from error
    solve = np.linalg.inv([(1, *counts) for counts in _SHORT])
    phases = [phase for phase in runs[0] if "setting" not in phase and "middle" not in phase]
    return Peaks({phase: solve @ [run[phase] for run in runs] for phase in phases})


def _run(
    config: dict[str, Any], recomputed: int, kept: int, mbs: int, seq_len: int, autocast: bool
) -> dict[str, float]:
    short = {name: value for name, value in config.items() if name not in ("n_layer", "layer_types")}
    with _no_packing_check(), FakeTensorMode(allow_non_fake_inputs=True), _Watcher() as watcher:
        model = training.LanguageModel({**short, "num_hidden_layers": recomputed + kept}).train()
        training.recompute_first_layers(model, recomputed)
        optimizer = training.make_optimizer(model, torch.device("cpu"))
        batch = model.batch(mbs, seq_len)
        for weight in model.parameters():
            weight.grad = torch.empty_like(weight)
        optimizer.step()
        optimizer.zero_grad()
        names = ["bottom recomputed", *["middle"] * (recomputed - 2), "top recomputed"]
        names += ["bottom kept", *["middle"] * (kept - 2), "top kept"]
        for turn in ("first", "later"):
            with _phases_marked(training.layers_of(model), [f"{turn} {name}" for name in names], turn, watcher):
                watcher.start_phase(f"{turn} forward")
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    loss = model(batch)
                watcher.start_phase(f"{turn} loss backward")
                loss.backward()
                del loss
        watcher.start_phase("optimizer")
        optimizer.step()
        return {**watcher.peaks, _PARAMETERS: sum(weight.numel() for weight in model.parameters())}


@contextmanager
def _phases_marked(layers: list[torch.nn.Module], names: list[str], turn: str, watcher: _Watcher) -> Iterator[None]:
    """A layer's backward pass begins when its output's gradient arrives."""

    def on_gradient(tensors: Any, phase: str) -> None:
        first = next(leaf for leaf in pytree.tree_leaves(tensors) if torch.is_tensor(leaf))
        first.register_hook(lambda _: watcher.start_phase(phase))

    with ExitStack() as hooks:
        for layer, name in zip(layers, names, strict=True):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output, name=name: on_gradient(output, name)))
        embedding = f"{turn} embedding"
        hooks.enter_context(layers[0].register_forward_pre_hook(lambda _, inputs: on_gradient(inputs, embedding)))
        hooks.enter_context(layers[-1].register_forward_hook(lambda *_: watcher.start_phase(f"{turn} loss")))
        yield


def _no_packing_check() -> Any:
    """On fake tensors transformers cannot rule out packed sequences, and builds a mask that a real run does without."""
    if not find_spec("transformers.masking_utils"):
        return nullcontext()
    return mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None, create=True)
