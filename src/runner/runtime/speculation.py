"""Speculative decoding under the program's own loop.

A decode step also computes the tokens that are guessed to follow. If the next call then brings the guessed token and
the cache as we left it, it is answered from that pass. Tokens stay in memory, and only as long as their cache does.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..packages import kv_cache
from ..packages.cache_storage import CacheStep
from ..packages.call import Call, FallBack, why_context_needs_eager
from ..packages.engines.operators import NOT_FINITE
from ..packages.guards.weight_writes import Seal
from ..packages.kv_cache import IDS, MASK, PAST, SEQUENCE
from ..packages.manifest import Manifest
from ..packages.weights import copy_of
from .code import BoundCode
from .guessing import Guesser

# Runs the code on a call's tensors, and keeps the logits of so many tokens. It gives the flat outputs too.
RunPass = Callable[[Call, int], tuple[CacheStep, list[torch.Tensor]]]


@dataclass
class _Pass:
    """One with guesses. It has answered the calls for its first `answered` tokens."""

    # Stands for the code with its weights.
    binding: object
    past: int
    # Its token ids, positions and mask, by their positions among the inputs.
    inputs: dict[int, torch.Tensor]
    step: CacheStep
    results: list[torch.Tensor]
    seal: Seal
    answered: int = 0


@dataclass
class _Request:
    guesser: Guesser = field(default_factory=Guesser)
    last_pass: _Pass | None = None
    # False after a pass that failed, as one does that reaches beyond the model's last position.
    may_guess: bool = True


_requests: "weakref.WeakKeyDictionary[Any, _Request]" = weakref.WeakKeyDictionary()


def tokens_and_cache(args: Sequence[Any], kwargs: Mapping[str, Any], output: Any = None) -> tuple[list[int], Any]:
    """Of a call for one text. The cache is None for any other call. A prefill may make it, and return it."""
    ids = kwargs.get(IDS, args[0] if args else None)
    if type(ids) is not torch.Tensor or ids.dtype != torch.int64 or ids.dim() != 2 or len(ids) != 1:
        return [], None
    cache = kv_cache.among([*args, *pytree.tree_leaves(output, is_leaf=kv_cache.is_cache)], kwargs)
    if type(cache).__module__ != kv_cache.LIBRARY or ids.is_meta or why_context_needs_eager(ids.device):
        return [], None
    return ids.tolist()[0], cache


def note_tokens(tokens: list[int], cache: Any) -> None:
    """For each call, also one that runs eagerly."""
    if cache is not None:
        if cache not in _requests:
            _requests[cache] = _Request()
        _requests[cache].guesser.add(tokens)


class Speculator:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        inputs = manifest.inputs
        self._names = {at: spec.name for at, spec in enumerate(inputs.tensors) if at not in inputs.stored}

    def answer(self, call: Call, code: BoundCode, run_pass: RunPass) -> tuple[list[torch.Tensor], bool] | None:
        """The flat outputs, and whether an earlier pass has computed them. None if the call is to run by itself."""
        request = _requests.get(call.cache) if call.cache is not None else None
        if request is None:
            return None
        last_pass = request.last_pass
        request.last_pass = None
        is_one_token = call.sizes[SEQUENCE] == 1 and call.sizes.get("batch", 1) == 1
        if not is_one_token or call.cache_is_shared or any(call.gradients):
            return None
        was_computed = last_pass is not None and last_pass.binding is code.binding and self._continues(last_pass, call)
        if was_computed and call.check_later:
            call.check_later()
        if not was_computed:
            # The old pass goes first, since it may keep the cache's earlier storage alive.
            del last_pass
            last_pass = self._new_pass(request, call, code, run_pass)
        if last_pass is None:
            return None
        results = self._next_results(last_pass)
        if last_pass.answered < last_pass.step.tokens:
            request.last_pass = last_pass
        return results, was_computed

    def _new_pass(self, request: _Request, call: Call, code: BoundCode, run_pass: RunPass) -> _Pass | None:
        guesses = request.guesser.guess(self._manifest.pass_costs) if request.may_guess else []
        sizes = {**call.sizes, SEQUENCE: 1 + len(guesses)}
        if not guesses or not self._manifest.domain.serves(sizes):
            return None
        inputs = {at: _with_guesses(name, call.tensors[at], guesses) for at, name in self._names.items()}
        tensors = [inputs.get(position, tensor) for position, tensor in enumerate(call.tensors)]
        # If the fault is in the call itself, it shows again when the call runs by itself.
        with suppress(FallBack):
            step, results = run_pass(call._replace(tensors=tensors, sizes=sizes), sizes[SEQUENCE])
            # A NaN in a guess gets through the mask to the earlier tokens. The other engines check for it themselves.
            if self._manifest.is_captured and results[0].isnan().any():
                raise FallBack(NOT_FINITE)
            # Those are views of the storage, and would look like the program's.
            for position, _ in self._manifest.passed_through:
                results[position] = results[0]
            seal = Seal([*(place.storage for place in step.places.values()), *code.unwatched_weights()])
            return _Pass(code.binding, sizes[PAST], inputs, step, results, seal)
        request.may_guess = False
        return None

    def _continues(self, earlier: _Pass, call: Call) -> bool:
        done = earlier.answered
        if call.sizes[PAST] != earlier.past + done:
            return False
        for position, name in self._names.items():
            start = 0 if name == MASK else done
            end = earlier.past + done + 1 if name == MASK else done + 1
            if not torch.equal(call.tensors[position], earlier.inputs[position][..., start:end]):
                return False
        return earlier.step.has_left(call.tensors, done) and earlier.seal.is_unbroken()

    def _next_results(self, earlier: _Pass) -> list[torch.Tensor]:
        token = earlier.answered
        earlier.answered += 1
        views = earlier.step.views_after(earlier.answered)
        grown = dict(self._manifest.passed_through)
        return [
            views[grown[position]] if position in grown else copy_of(tensor[:, token : token + 1])
            for position, tensor in enumerate(earlier.results)
        ]


def _with_guesses(name: str | None, tensor: torch.Tensor, guesses: list[int]) -> torch.Tensor:
    if name == IDS:
        return torch.cat([tensor, tensor.new_tensor([guesses])], -1)
    if name == MASK:
        return torch.nn.functional.pad(tensor, (0, len(guesses)), value=1)
    return tensor + torch.arange(1 + len(guesses), dtype=tensor.dtype, device=tensor.device)
