"""The memory behind a KV cache's tensors, to which a package's code appends in place.

Each tensor has a storage of its own with the tokens first: [capacity, batch, heads, head size]. So any run of tokens
is contiguous, which the engines need. The program's cache gets views of the usual shape. A storage is written only
while that view is all that can see it. Otherwise the tokens are copied to a new storage, as eager does in each step.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..errors import CannotPackage
from . import kv_cache, outputs
from .call import Arguments, Call
from .inputs import KEPT, Inputs
from .kv_cache import COUNTER, PAST, SEQUENCE, is_held

_SMALLEST_STEP = 64
_STEPS_IN_A_DOUBLING = 4
# So that a sliding window, whose length stays the same, is not copied in each step.
_LEAST_ROOM = 16
_MARK = "accel_runner_storage"
# Our tensor on all of it, and the storage's Python object.
_OWN_USERS = 2

# Gives a storage for an input's position, with the type and device of a tensor, and a shape.
Allocate = Callable[[int, torch.Tensor, tuple[int, ...]], torch.Tensor]


def capacity_for(tokens: int) -> int:
    tokens += _LEAST_ROOM
    step = max(_SMALLEST_STEP, 2 ** tokens.bit_length() // (2 * _STEPS_IN_A_DOUBLING))
    return math.ceil(tokens / step) * step


def new_storage(position: int, like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    # A later call may be outside inference mode. And only such a tensor is the `_base` of its views.
    with torch.inference_mode(False):
        storage = torch.empty(shape, dtype=like.dtype, device=like.device)
    setattr(storage, _MARK, storage.untyped_storage()._cdata)
    return storage


def count_views(storage: torch.Tensor) -> int:
    return int(torch._C._storage_Use_Count(getattr(storage, _MARK))) - _OWN_USERS


class StoragePool:
    """Gives out the same storages for each request, since a CUDA graph has their addresses."""

    def __init__(self, max_idle_bytes: float) -> None:
        self._max_idle_bytes = max_idle_bytes
        self._storages: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        self._lock = threading.Lock()

    def allocate(self, position: int, like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        with self._lock:
            for storage in _idle(self._storages.get((position, like.dtype, shape), [])):
                return storage
            idle_bytes = sum(storage.nbytes for alike in self._storages.values() for storage in _idle(alike))
            if idle_bytes > self._max_idle_bytes:
                self._storages = {}
            storage = new_storage(position, like, shape)
            self._storages.setdefault((position, like.dtype, shape), []).append(storage)
            return storage


def _idle(storages: list[torch.Tensor]) -> list[torch.Tensor]:
    """Another thread may have taken one, and not made a view of it yet."""
    return [storages[at] for at in range(len(storages)) if not is_held(storages, at) and not count_views(storages[at])]


class _Layout(NamedTuple):
    # One token's shape, and how many values that is.
    row_shape: tuple[int, ...]
    row: int
    # Of the storage, and of the program's view.
    strides: tuple[int, ...]
    view_strides: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def _layout(shape: tuple[int, ...], dimension: int) -> _Layout:
    row_shape = (*shape[:dimension], *shape[dimension + 1 :])
    row, *strides = (math.prod(row_shape[at:]) for at in range(len(shape)))
    return _Layout(row_shape, row, (row, *strides), (*strides[:dimension], row, *strides[dimension:]))


class Place(NamedTuple):
    storage: torch.Tensor
    start: int
    end: int
    dimension: int
    layout: _Layout

    def rows(self, new_tokens: int) -> torch.Tensor:
        layout = self.layout
        shape = (self.end + new_tokens - self.start, *layout.row_shape)
        return self.storage.as_strided(shape, layout.strides, self.start * layout.row)

    def view(self, start: int, end: int) -> torch.Tensor:
        layout = self.layout
        shape = list(layout.row_shape)
        shape.insert(self.dimension, end - start)
        return self.storage.as_strided(shape, layout.view_strides, start * layout.row)


def place_of(tensor: torch.Tensor, dimension: int) -> Place | None:
    """None unless it is a view of whole tokens of a storage, and the only one."""
    storage: Any = tensor._base
    if getattr(storage, _MARK, None) != tensor.untyped_storage()._cdata or count_views(storage) != 1:
        return None
    layout = _layout(tensor.shape, dimension)
    start, remainder = divmod(int(tensor.storage_offset()), layout.row)
    if remainder or tensor.stride() != layout.view_strides or storage.stride() != layout.strides:
        return None
    return Place(storage, start, start + tensor.shape[dimension], dimension, layout)


def _copy(position: int, tensor: torch.Tensor, dimension: int, new_tokens: int, allocate: Allocate) -> Place:
    layout = _layout(tensor.shape, dimension)
    length = tensor.shape[dimension]
    storage = allocate(position, tensor, (capacity_for(length + new_tokens), *layout.row_shape))
    storage[:length] = tensor.detach().movedim(dimension, 0)
    # `torch.save` writes a whole storage, so the rest must not hold what the memory was used for before.
    storage[length:] = 0
    return Place(storage, 0, length, dimension, layout)


class CacheStep:
    """Makes room for a call's new tokens."""

    def __init__(self, inputs: Inputs, call: Call, allocate: Allocate = new_storage) -> None:
        self._inputs = inputs
        self.past = call.sizes[PAST]
        self.tokens = call.sizes[SEQUENCE]
        # By the inputs' positions.
        self.places: dict[int, Place] = {}
        self._counters: dict[int, torch.Tensor] = {}
        for position in inputs.stored:
            name = inputs.tensors[position].name
            tensor = call.tensors[position]
            if name == COUNTER:
                self._counters[position] = tensor.new_zeros(self.past + self.tokens)
                continue
            dimension = kv_cache.token_dimension(name) or 0
            place = None if call.cache_is_shared else place_of(tensor, dimension)
            if place is None or place.end + self.tokens > len(place.storage):
                place = _copy(position, tensor, dimension, self.tokens, allocate)
            self.places[position] = place

    def for_code(self, tensors: Sequence[torch.Tensor], kept: int = 1) -> list[torch.Tensor]:
        """The code computes the logits of the last `kept` tokens, if it lets us choose."""
        given = list(tensors)
        for position, place in self.places.items():
            given[position] = place.rows(self.tokens)
        for position, counter in self._counters.items():
            given[position] = counter
        if self._inputs.takes_kept:
            given.append(torch.arange(self.tokens - kept, self.tokens, device=given[0].device))
        if self._inputs.takes_padding:
            given.append(given[0].new_zeros(1, dtype=torch.int64))
        return given

    def views_after(self, tokens: int) -> dict[int, torch.Tensor]:
        """What the cache holds after so many of the new tokens, by the inputs' positions."""
        views = {position: counter[: self.past + tokens] for position, counter in self._counters.items()}
        for position, place in self.places.items():
            views[position] = place.view(*self._span_after(position, tokens))
        return views

    def has_left(self, tensors: Sequence[torch.Tensor], tokens: int) -> bool:
        """Whether these are the `views_after` so many tokens, and no other tensor sees their memory."""
        for position, place in self.places.items():
            found = place_of(tensors[position], place.dimension)
            if found is None or found.storage is not place.storage:
                return False
            if (found.start, found.end) != self._span_after(position, tokens):
                return False
        return True

    def _span_after(self, position: int, tokens: int) -> tuple[int, int]:
        place = self.places[position]
        length = str(self._inputs.tensors[position].shape[place.dimension])
        end = place.end + tokens
        return end - kv_cache.size_of(length, {PAST: self.past + tokens}), end


class Appending(TorchFunctionMode):
    """Calls a decoder so that it writes its new keys and values into the cache's storage, in place of a `cat`.

    It takes the code's inputs. The module gets each storage without its last rows, which are for the new tokens.
    """

    def __init__(self, specs: Inputs, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._specs = specs
        self._inputs = inputs
        given = next(at for at, spec in enumerate(specs.tensors) if SEQUENCE in spec.shape)
        self._tokens = inputs[given].shape[specs.tensors[given].shape.index(SEQUENCE)]
        self._tensors = list(inputs[: len(specs.tensors)])
        for position in specs.stored:
            past = inputs[position].narrow(0, 0, inputs[position].shape[0] - self._tokens)
            self._tensors[position] = past.movedim(0, kv_cache.token_dimension(specs.tensors[position].name) or 0)
        self._position_by_id = {id(self._tensors[position]): position for position in specs.stored}
        # By the formula of a storage's length.
        self._new_rows: dict[Any, torch.Tensor] = {}
        self._grown: dict[int, torch.Tensor] = {}

    def call(
        self, eager: Callable[..., Any], arguments: Callable[[Sequence[torch.Tensor]], Arguments]
    ) -> tuple[outputs.Result, list[torch.Tensor], dict[int, int]]:
        """With the flat outputs. And for those that are the cache's tensors, the position of each one's input."""
        args, kwargs = arguments(self._tensors)
        if self._specs.takes_kept:
            kwargs[KEPT] = self._inputs[len(self._tensors)]
        cache = kv_cache.among(args, kwargs)
        try:
            kv_cache.keep_whole_windows(cache)
        except kv_cache.Unsupported as cause:
            raise CannotPackage(f"its calls carry {cause}") from None
        with self:
            result = outputs.result_of(eager, args, kwargs)
        results = outputs.without_cache(result)
        positions = {spec.name: position for position, spec in enumerate(self._specs.tensors)}
        grown = {}
        for name, tensor in kv_cache.contents(cache).tensors.items():
            if kv_cache.grows(name):
                if name != COUNTER and tensor is not self._grown.get(positions[name]):
                    raise CannotPackage(f"it does more to {kv_cache.NAME} than append its tokens")
                grown[len(results)] = positions[name]
            results.append(tensor)
        return result, results, grown

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        position = self._position_by_id.get(id(args[0][0])) if function is torch.cat and args else None
        if position is None or position in self._grown or len(args[0]) != 2:
            return function(*args, **kwargs)
        storage = self._inputs[position]
        new = args[0][1]
        spec = self._specs.of_code[position]
        dimension = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % storage.dim()
        if dimension != kv_cache.token_dimension(spec.name):
            return function(*args, **kwargs)
        if new.shape[dimension] != self._tokens or torch.promote_types(new.dtype, storage.dtype) != storage.dtype:
            raise CannotPackage(f"it adds other tokens to {kv_cache.NAME} than it is given, or changes its type")
        if spec.shape[0] not in self._new_rows:
            rows = storage.shape[0]
            self._new_rows[spec.shape[0]] = torch.arange(rows - self._tokens, rows, device=storage.device)
        # An exported graph may change no input. It is made to write in place afterwards.
        put = storage.index_put if torch.compiler.is_exporting() else storage.index_put_
        written = put((self._new_rows[spec.shape[0]],), new.to(storage.dtype).movedim(dimension, 0))
        self._grown[position] = written.movedim(0, dimension)
        return self._grown[position]
