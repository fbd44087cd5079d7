"""For a trial of `tune_training`: seeds the script, and notes what shows whether two runs train the same."""

import importlib
import os
import random
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..intercept import patch
from ..training_changes import change, loaders
from .patches import watch

# Gradients and weights are sampled in this many steps, which are not timed.
SAMPLED_STEPS = 3
# On a GPU. The step after these gets TF32 back, may search for kernels again, and is the last that is not timed.
_STEPS_WITHOUT_TF32 = 2
_VALUES_OF_A_TENSOR = 256
_MAX_TENSORS = 300
_VALUES_OF_A_BATCH = 4096
_MAX_NOTES = 500
# Dropout with this probability does all its work, and drops nothing.
_NEVER = 1e-15


def seed_everything(torch: Any, seed: int) -> None:
    """A script's own seed comes later, and wins."""
    seed = (seed + int(os.environ.get("RANK", "0"))) % 2**32
    numpy = importlib.import_module("numpy")
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    # `default_rng()` takes its seed from this.
    numpy.random.bit_generator.randbits = random.Random(seed).getrandbits


class Observer:
    def __init__(self, torch: Any, status: Mapping[str, Any], ways: list[list[str]]) -> None:
        """Each way lists the changes that are switched off in it. The sampled steps go the first way."""
        self._ways = ways
        self._left_in_round: list[int] = []
        # A fixed order could fall in with a rhythm of the script's.
        self._order = random.Random(0)
        self._way_by_step: dict[int, int] = {}
        change.switched_off.update(ways[0])
        # For each backward pass: the state of torch's generator, and the shapes and strides that dropout got.
        self._masks: list[tuple[int, int]] = []
        self._dropout_inputs = 0
        self._has_emptied_dropout = False
        self._torch = torch
        self._status = status
        self._losses: list[Any] = []
        self._steps: list[dict[str, list[list[float]]]] = []
        self._weights_before: list[list[Any]] = []
        self._batches: list[int] = []
        self._generators: list[int] = []
        self._loaders: dict[str, dict[str, Any]] = {}
        self._batches_of: Counter[str] = Counter()
        self._facts: dict[str, Any] = {"is_16_bit": False, "has_convolutions": False, "is_compiled": False}
        self._skipped_steps = 0
        self._has_paused_tf32 = False
        self._end_of_last_step: Any = None
        # By then the script has set its flags, and has not yet called its model.
        watch(torch.optim.Optimizer, "__init__", after=self._pause_tf32)
        watch(torch.optim.Optimizer, "__init__", after=self._empty_dropout)
        watch(torch.nn.parallel.DistributedDataParallel, "__init__", after=lambda *_: self._facts.update(has_ddp=True))
        hooks = importlib.import_module("torch.optim.optimizer")
        hooks.register_optimizer_step_pre_hook(self._before_step)
        hooks.register_optimizer_step_post_hook(self._after_step)
        self._watch_backward()
        self._watch_loaders()

    def _pause_tf32(self, *_: Any) -> None:
        """With cuDNN's default rounding, another order of sums moves a deep network's gradients by several percent."""
        cudnn = self._torch.backends.cudnn
        # The flag cannot be read if the script has turned TF32 off through the newer settings.
        with suppress(RuntimeError):
            if not self._steps and self._torch.cuda.device_count() and cudnn.allow_tf32:
                cudnn.allow_tf32 = False
                self._has_paused_tf32 = True
                if hasattr(cudnn, "conv"):
                    # They would otherwise follow `torch.backends.fp32_precision`.
                    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"

    def _empty_dropout(self, *_: Any) -> None:
        """Other masks would hide whether a change computes the same."""
        if self._has_emptied_dropout:
            return
        self._has_emptied_dropout = True
        torch = self._torch

        def emptied(tensor: Any, probability: float) -> float:
            is_traced = torch.compiler.is_compiling() or isinstance(tensor, torch.fx.Proxy)
            if probability and not is_traced and torch._C._current_graph_task_id() == -1:
                layout = None if tensor.is_nested else (tensor.shape, tensor.stride())
                self._dropout_inputs = zlib.crc32(str(layout).encode(), self._dropout_inputs)
            return _NEVER if probability else 0.0

        @patch(torch.nn.functional, "dropout")
        def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, original: Any) -> Any:
            return original(input, emptied(input, p if training else 0.0), training, inplace)

        @patch(torch.nn.functional, "scaled_dot_product_attention")
        def attend(*args: Any, original: Any, **kwargs: Any) -> Any:
            kwargs.update(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False))
            return original(**{**kwargs, "dropout_p": emptied(kwargs["query"], kwargs.get("dropout_p", 0.0))})

        # TorchScript cannot compile these wrappers.
        module = torch.nn.functional
        module.dropout.__prepare_scriptable__ = lambda: module.dropout.__wrapped__
        torch.jit._builtins._register_builtin(module.scaled_dot_product_attention, "aten::scaled_dot_product_attention")

    def end_step(self, kind: str, index: int | None) -> None:
        """The host may work one step ahead of the device. Where ways take turns, each must pay for its own work."""
        before = self._end_of_last_step
        if self._facts.get("device") == kind:
            api = getattr(self._torch, kind)
            self._end_of_last_step = api.Event()
            self._end_of_last_step.record(api.current_stream(index))
        awaited = self._end_of_last_step if len(self._ways) > 1 else before
        if awaited is not None:
            awaited.synchronize()
        if self._status["step"] - self._skipped_steps >= SAMPLED_STEPS:
            if not self._left_in_round:
                self._left_in_round = self._order.sample(range(len(self._ways)), len(self._ways))
            way = self._way_by_step[self._status["updates"] - 1] = self._left_in_round.pop()
            change.switched_off.clear()
            change.switched_off.update(self._ways[way])

    def _watch_backward(self) -> None:
        @patch(self._torch.autograd, "backward")
        def noting(tensors: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
            is_loss = isinstance(tensors, self._torch.Tensor) and tensors.numel() == 1
            if is_loss and len(self._losses) < _MAX_NOTES:
                if not self._losses:
                    self._look_at_graph(tensors.grad_fn)
                self._losses.append(tensors.detach().clone())
                self._masks.append((zlib.crc32(self._torch.get_rng_state().numpy()), self._dropout_inputs))
                self._dropout_inputs = 0
                # The next batch must not depend on how many numbers dropout has drawn.
                self._torch.default_generator.manual_seed((self._torch.initial_seed() + 1) % 2**63)
            return original(tensors, *args, **kwargs)

    def _look_at_graph(self, last: Any) -> None:
        pending = [last]
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            self._facts["is_compiled"] |= "CompiledFunction" in node.name()
            for output in getattr(node, "_input_metadata", ()):
                self._facts["is_16_bit"] |= output.dtype in (self._torch.float16, self._torch.bfloat16)
                self._facts["has_convolutions"] |= "Convolution" in node.name() and len(output.shape) == 4
            pending += [following for following, _ in node.next_functions]

    def _watch_loaders(self) -> None:
        module = self._torch.utils.data.dataloader

        @patch(module.DataLoader, "__iter__")
        def iterate_noted(loader: Any, *, original: Any) -> Any:
            described = loaders.describe(self._torch, loader)
            self._loaders.setdefault(described["identity"], {**described, "epochs": 0})["epochs"] += 1
            iterator = original(loader)
            iterator.accel_runner_identity = described["identity"]
            return iterator

        @patch(module._BaseDataLoaderIter, "__next__")
        def fetch_noted(iterator: Any, *, original: Any) -> Any:
            batch = original(iterator)
            self._batches_of[getattr(iterator, "accel_runner_identity", "")] += self._status["step"] > 0
            if len(self._batches) < _MAX_NOTES:
                self._batches.append(zlib.crc32(b"".join(self._bytes_of(batch))))
            return batch

    def _bytes_of(self, batch: Any) -> Iterator[bytes]:
        if isinstance(batch, self._torch.Tensor) and not batch.is_nested:
            values = self._sample(batch, _VALUES_OF_A_BATCH)
            yield str(batch.shape).encode() + values.cpu().numpy().tobytes()
        elif isinstance(batch, Mapping | list | tuple):
            for item in batch.values() if isinstance(batch, Mapping) else batch:
                yield from self._bytes_of(item)
        elif isinstance(batch, str | int | float):
            yield repr(batch).encode()

    def _sample(self, tensor: Any, count: int = _VALUES_OF_A_TENSOR) -> Any:
        tensor = tensor.detach()
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        values = (tensor if tensor.layout == self._torch.strided else tensor.to_dense()).reshape(-1)
        # An odd stride does not stay in one column.
        return values[:: len(values) // count | 1].to(self._torch.float64, copy=True)

    def _weights_of(self, optimizer: Any) -> list[Any]:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        return weights[:: len(weights) // _MAX_TENSORS + 1]

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        has_enough = self._has_paused_tf32 and len(self._steps) >= _STEPS_WITHOUT_TF32
        if has_enough or self._status["step"] - self._skipped_steps >= SAMPLED_STEPS:
            return
        # After an overflow, a gradient scaler still calls the `step` of a fused optimizer, which then does nothing.
        if getattr(optimizer, "found_inf", None):
            self._skipped_steps += 1
        else:
            self._weights_before.append(list(map(self._sample, self._weights_of(optimizer))))

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        """The gradients are read now, since a closure makes them inside the step."""
        if len(self._generators) < _MAX_NOTES:
            numpy_state = sys.modules["numpy"].random.get_state()
            states = (numpy_state[1], str((numpy_state[2], hash(random.getstate()[1]))).encode())
            self._generators.append(zlib.crc32(b"".join(map(bytes, states))))
        if not self._weights_before:
            return
        weights = self._weights_of(optimizer)
        before = self._weights_before.pop()
        gradients: list[Any] = [[] if weight.grad is None else self._sample(weight.grad).tolist() for weight in weights]
        updates = [(self._sample(weight) - old).tolist() for weight, old in zip(weights, before, strict=True)]
        self._steps.append({"gradients": gradients, "updates": updates})
        if self._has_paused_tf32 and len(self._steps) == _STEPS_WITHOUT_TF32:
            self._torch.backends.cudnn.allow_tf32 = True
        options = {name: optimizer.defaults[name] for name in ("fused", "foreach") if name in optimizer.defaults}
        self._facts.setdefault("optimizer", options)
        self._facts.update(device=weights[0].device.type, threads=self._torch.get_num_threads())

    def notes(self) -> dict[str, Any]:
        torch = self._torch
        device = self._facts.get("device", "cpu")
        if device == "cpu":
            has_fast_bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        else:
            has_fast_bfloat16 = device != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
        most_read = max(self._loaders, key=self._batches_of.__getitem__, default=None)
        facts = {**self._facts, "has_fast_bfloat16": has_fast_bfloat16, "loader": self._loaders.get(str(most_read), {})}
        facts["reached"] = sorted(change.reached)
        notes: dict[str, Any] = {
            "losses": [float(loss) for loss in self._losses],
            "steps": self._steps,
            "batches": self._batches,
            "generators": self._generators,
        }
        notes.update(masks=self._masks, ways=list(self._way_by_step.items()), memory=self._memory(device))
        products = getattr(torch.backends.cuda.matmul, "fp32_precision", None) if device == "cuda" else None
        tf32 = {"convolutions": self._has_paused_tf32, "products": products == "tf32"}
        return {**notes, "tf32": tf32, "facts": facts, "torch": str(torch.__version__)}

    def _memory(self, device: str) -> tuple[int, int]:
        """The peak, and the most that this process could have had, in bytes."""
        if device != "cpu":
            api = getattr(self._torch, device)
            return api.max_memory_reserved(), api.memory_reserved() + api.mem_get_info()[0]
        lines = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
        kib = {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+) kB", lines)}
        most = 1024 * (kib["VmRSS"] + kib["MemAvailable"])
        # A container's limit, if it has one.
        with suppress(OSError, ValueError):
            most = min(most, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return 1024 * kib["VmHWM"], most
