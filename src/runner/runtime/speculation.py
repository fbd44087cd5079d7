"""Speculative decoding under the program's own loop.

A decode step also computes the tokens that are guessed to follow. If the next call then brings the guessed token and
the cache as we left it, it is answered from that pass. Tokens stay in memory, and only as long as their cache does.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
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

# Runs the code on a call's tensors, and keeps the logits of so many tokens. It gives the flat outputs too.
RunPass = Callable[[Call, int], tuple[CacheStep, list[torch.Tensor]]]
_LONGEST_SEARCH = 4
_MAX_KEPT = 2**16
_CHARACTERS = 0x110000
# By the length of the n-gram that has matched: how often the token after it is right, before this text has shown it.
_FIRST_CHANCES = (0.0, 0.15, 0.35, 0.5, 0.65, 0.75, 0.85)
# They count as this many tries.
_FIRST_TRIES = 3


class Guesser:
    """Guesses a request's next tokens from its own n-grams (prompt lookup). Only counts decide, and never the clock.

    It learns from each token, also where no pass was spent on the guess.
    """

    def __init__(self) -> None:
        # One character for each token, so that `rfind` does the search.
        self._text = ""
        # Where the text went on after an earlier n-gram like its end, and the length of that n-gram.
        self._source = 0
        self._matched = 0
        self._hits = [chance * _FIRST_TRIES for chance in _FIRST_CHANCES]
        self._tries = [_FIRST_TRIES] * len(_FIRST_CHANCES)

    def add(self, tokens: Iterable[int]) -> None:
        new = "".join(chr(token % _CHARACTERS) for token in tokens)
        is_hit = False
        if len(new) == 1 and self._matched:
            is_hit = self._text[self._source] == new
            level = min(self._matched, len(_FIRST_CHANCES) - 1)
            self._tries[level] += 1
            self._hits[level] += is_hit
        self._text += new
        if is_hit and self._matched >= _LONGEST_SEARCH:
            self._source += 1
            self._matched += 1
        else:
            self._search()

    def _search(self) -> None:
        text = self._text = self._text[-_MAX_KEPT:]
        self._matched = 0
        for length in range(_LONGEST_SEARCH, 0, -1):
            found = text.rfind(text[-length:], 0, len(text) - 1)
            if found >= 0:
                self._source = found + length
                self._matched = length
                return

    def guess(self, pass_costs: Sequence[float]) -> list[int]:
        """As many as give the most tokens for the time. `pass_costs` are the times for 1, 2, 3... tokens."""
        best_rate = 1 / pass_costs[0]
        best_count = 0
        expected = chance = 1.0
        for count in range(1, len(pass_costs) if self._matched else 0):
            level = min(self._matched + count - 1, len(_FIRST_CHANCES) - 1)
            chance *= self._hits[level] / self._tries[level]
            expected += chance
            if expected / pass_costs[count] > best_rate:
                best_rate = expected / pass_costs[count]
                best_count = count
        # A text that repeats itself soon goes on in the same way beyond its end.
        following = self._text[self._source : self._source + best_count] * best_count
        return list(map(ord, following[:best_count]))


@dataclass
class _Pass:
    """One with guesses. It has answered the calls for its first `answered` tokens."""

    # Stands for the code with its weights.
    binding: object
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
            return _Pass(code.binding, inputs, step, results, seal)
        request.may_guess = False
        return None

    def _continues(self, earlier: _Pass, call: Call) -> bool:
        done = earlier.answered
        if call.sizes[PAST] != earlier.step.past + done:
            return False
        for position, name in self._names.items():
            start = 0 if name == MASK else done
            end = earlier.step.past + done + 1 if name == MASK else done + 1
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
