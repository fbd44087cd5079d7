"""Runs a graph from `torch.export` on an engine. The graph holds no tensor of the program: all are bound here."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import CacheMismatch
from ..packages import old_formats, weights
from ..packages.cache_storage import Allocate, new_storage
from ..packages.call import Call, FallBack, OtherWeights
from ..packages.engines import operators
from ..packages.engines.cuda_graphs import CapturedCode
from ..packages.engines.engine import LoadedCode, Options
from ..packages.engines.registry import engine_named
from ..packages.forwards import OperatorMode
from ..packages.guards.watch import address_of, memory_of
from ..packages.guards.weight_writes import WeightWrites
from ..packages.kv_cache import PAST
from ..packages.manifest import Manifest
from .captured_module import CapturedModule
from .threads import end_idle_threads, forks

# An engine that copies the weights is slow to bind. After this many times, binding gets only a share of the time.
_FREE_BINDS = 8
_MAX_BINDING_SHARE = 0.05
_SMALL = 4096


class BoundCode:
    def __init__(self, folder: Path, manifest: Manifest, device: torch.device) -> None:
        self._folder = folder
        self._manifest = manifest
        self._device = device
        self._engine = engine_named(str(manifest.engine))
        self._literals = old_formats.stored_constants(folder, device) if manifest.is_old else {}
        self._binds = 0
        self._next_bind_at = 0.0
        self._last_problem = ""
        self._values: list[Any] = []
        self._bound: dict[str, Any] | None = None
        self._tensors: list[torch.Tensor] = []
        # The code reads these in place of the module's own, so each call fills them. With the read's position.
        self._copies: list[tuple[int, torch.Tensor]] = []
        # The small constants that the program has replaced. A new address would end all CUDA graphs each time.
        self._replaced: set[str] = set()
        self._writes: WeightWrites | None = None
        self._threads = 0
        # A new object whenever other weights are bound.
        self.binding = object()
        self.allocate: Allocate = new_storage
        self._code: LoadedCode | None = self._load()

    def _load(self) -> LoadedCode:
        manifest = self._manifest
        self._refuse_fork()
        if manifest.captures_module:
            return CapturedModule(manifest, self._device)
        try:
            has_cache = PAST in manifest.domain.ranges
            options = Options(manifest.precision, manifest.shares_weights, has_cache, manifest.is_captured)
            code = self._engine.load(self._folder / self._engine.code_file, self._device, options)
        except ImportError as error:
            install = f": pip install {self._engine.library}" if self._engine.library else ""
            raise CacheMismatch(f"it needs {self._engine.name}, which cannot be imported ({error}){install}") from error
        if self._engine.copies_weights:
            forks.add_code_with_threads(self._engine.name, code)
        if manifest.is_captured:
            code = CapturedCode(code, manifest, self._device)
            self.allocate = code.gpu.storages.allocate
        return code

    def _refuse_fork(self) -> None:
        if forks.has_lost_threads(self._engine.name):
            raise FallBack(f"{self._engine.name} loaded before a fork")

    def prepare(self, eager: Callable[[], Any]) -> Any:
        """Makes the first eager call, and takes from it the constants that the package does not store."""
        if self._manifest.literals.keys() <= self._literals.keys():
            return eager()
        with Literals() as made:
            output = eager()
        for constant, digest in self._manifest.literals.items():
            if digest in made.by_digest:
                self._literals[constant] = made.by_digest[digest]
        return output

    def follow(self, values: list[Any]) -> None:
        """Gets the values of the manifest's reads before each call, and binds again if a weight has changed."""
        self._refuse_fork()
        is_current = self._bound is not None and (values is self._values or self._bound == self._identities(values))
        if is_current and self._writes:
            is_current = self._threads == torch.get_num_threads() and not self._writes.any_since_start()
        if not is_current:
            self._bind(values)
        elif self._replaced and values is not self._values:
            # A step that was speculated with the earlier constants must not be used.
            self.binding = object()
        self._values = values

    def unwatched_weights(self) -> list[torch.Tensor]:
        """Those into which the program can write without causing a new binding."""
        return [] if self._writes else [*self._tensors, *(self._values[position] for position, _ in self._copies)]

    def can_start_unchecked(self) -> bool:
        """Code that checks its indices does no harm if the module turns out to have changed."""
        manifest = self._manifest
        if not manifest.is_captured or not manifest.inputs.takes_padding:
            return False
        if manifest.state or manifest.remembered or manifest.captures_module or self._replaced:
            return False
        return bool(self._values) and self._bound == self._identities(self._values)

    def release(self) -> None:
        # Inductor's code holds the tensors themselves, which keep no old memory.
        if self._engine.copies_weights and not forks.has_lost_threads(self._engine.name):
            self._code = None
            self._writes = None
            self._bound = None
            self._tensors = []
        self._values = []

    def _identities(self, values: list[Any]) -> dict[str, Any]:
        tensors = {name: values[at] for name, at in self._manifest.bindings.items() if name not in self._replaced}
        return {name: (id(tensor), address_of(tensor)) for name, tensor in tensors.items()}

    def _note_replaced(self, values: list[Any]) -> None:
        if self._manifest.is_captured and not self._manifest.captures_module and self._bound:
            for name, identity in self._identities(values).items():
                tensor = values[self._manifest.bindings[name]]
                if identity != self._bound[name] and type(tensor) is torch.Tensor and tensor.numel() <= _SMALL:
                    self._replaced.add(name)

    def _bind(self, values: list[Any]) -> None:
        started = time.monotonic()
        manifest = self._manifest
        self._note_replaced(values)
        self._bound = None
        self.binding = object()
        if started < self._next_bind_at and (self._last_problem or self._binds >= _FREE_BINDS):
            raise FallBack(self._last_problem or "weights that keep changing")
        bound = {constant: values[position] for constant, position in manifest.bindings.items()}
        for constant, position in manifest.bindings.items():
            if bound[constant].device.type not in (self._device.type, "cpu"):
                raise FallBack(f"a weight on {bound[constant].device}")
            # The code must write state only through its outputs.
            if any(position == changed for changed, _ in manifest.state):
                bound[constant] = bound[constant].detach().clone()
        self._last_problem = ""
        if manifest.weights_digest and manifest.weights_digest != weights.digest(bound.values()):
            raise OtherWeights(f"other weights than those on which {manifest.precision} was measured; warm it again")
        try:
            if self._engine.copies_weights:
                self._binds += 1
                self._writes = WeightWrites(list(bound.values()), self._writes)
                self._threads = torch.get_num_threads()
                self._refuse_rare_weights(bound)
            if manifest.literals.keys() - self._literals.keys():
                raise FallBack("a path through the module that does not make all of the package's constants")
            code = self._code or self._load()
            constants = {**self._literals, **bound}
            with torch.inference_mode(False):
                names = (*manifest.moved, *self._replaced)
                copies = {name: constants[name].detach().to(self._device, copy=True) for name in names}
            code.bind({**constants, **copies})
            # A write into the original makes an engine that copies its weights bind again.
            stale = [] if self._engine.copies_weights else [name for name in copies if name in bound]
            self._copies = [(manifest.bindings[name], copies[name]) for name in stale]
        except CacheMismatch as error:
            self._last_problem = f"weights that {self._engine.name} cannot take ({error})"
            raise FallBack(self._last_problem) from error
        finally:
            self._next_bind_at = started + (time.monotonic() - started) / _MAX_BINDING_SHARE
        self._code = code
        self._bound = self._identities(values)
        # While these live, no other tensor has one of their ids.
        self._tensors = list(bound.values())

    def _refuse_rare_weights(self, bound: dict[str, torch.Tensor]) -> None:
        for constant, tensor in bound.items():
            if tensor.is_floating_point():
                ends = tensor.detach().aminmax() if tensor.numel() and constant not in self._manifest.infinite else ()
                if not all(map(math.isfinite, ends)):
                    raise CacheMismatch("one holds a NaN or an infinity")
            elif self._has_large_integer(tensor):
                raise CacheMismatch("one holds a large integer")

    def _has_large_integer(self, tensor: torch.Tensor) -> bool:
        limit = self._engine.integer_limit
        if not limit or tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
            return False
        lowest, highest = tensor.aminmax()
        return int(lowest) <= -limit or int(highest) >= limit

    def run(self, module: nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        manifest = self._manifest
        values = self._values
        code = self._code
        if code is None:
            raise FallBack("a module that another thread has changed")
        if self._engine.integer_limit and any(map(self._has_large_integer, tensors)):
            raise FallBack(operators.LARGE_INTEGER)
        state = [values[position] for position, _ in manifest.state]
        if self._engine.copies_weights and self._device.type == "cpu":
            end_idle_threads()
        for position, copy in self._copies:
            copy.copy_(values[position].detach())
        if isinstance(code, CapturedModule):
            results = code.run_call(module, call, tensors)
        else:
            results = code.run([*tensors, *(tensor.detach() for tensor in state)])
        if call.check_later:
            call.check_later()
        if not manifest.is_old:
            flags = results.pop()
            for reason, has_passed in zip(manifest.checks, flags.tolist() if manifest.checks else (), strict=True):
                if reason and not has_passed:
                    raise FallBack(reason)
        end = len(results) - len(state) - manifest.writes_input
        for remembered in reversed(manifest.remembered):
            start = end - 1 - len(remembered.names)
            remembered.store(values[remembered.owner] if remembered.owner else module, results[start:end])
            del results[start:end]
            end = start
        if manifest.writes_input:
            tensors[0].copy_(results.pop())
        for (position, in_place), tensor in zip(reversed(manifest.state), reversed(state), strict=True):
            if in_place:
                tensor.detach().copy_(results.pop())
            else:
                read = manifest.reads[position]
                setattr(values[read.owner] if read.owner else module, read.key, results.pop())
        for position, source in manifest.passed_through:
            results.insert(position, tensors[source])
        return results


class Literals(OperatorMode):
    """Collects the tensors that a call makes from Python values, with `torch.tensor` or `torch.from_numpy`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.by_digest: dict[str, torch.Tensor] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.lift_fresh.default:
            self.by_digest[literal_digest(args[0])] = args[0].clone()
        return operator(*args, **(kwargs or {}))


def literal_digest(tensor: torch.Tensor) -> str:
    values = tensor.detach().cpu().contiguous()
    digest = hashlib.sha256(f"{weights.describe(values)} {tensor.device.type}".encode())
    digest.update(memory_of(values) if values.numel() else b"")
    return digest.hexdigest()[:16]
