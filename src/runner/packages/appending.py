"""Calling a decoder so that it writes its new keys and values into the cache's storage, in place of a `cat`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..errors import CannotPackage
from . import kv_cache, outputs
from .call import Arguments
from .inputs import KEPT, Inputs
from .kv_cache import COUNTER, SEQUENCE


class Appending(TorchFunctionMode):
    """Takes the code's inputs. The module gets each storage without its last rows, which are for the new tokens."""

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
