"""Whether a package may use speculative decoding: it must give eager's steps, and it must pay on the recorded texts."""

import dataclasses
import functools
import itertools
import statistics
from pathlib import Path
from typing import Any

import torch

from ..errors import Failed
from ..packages import kv_cache, outputs
from ..packages.kv_cache import IDS, MASK, MAX_TOKENS, PAST, SEQUENCE
from ..packages.manifest import Manifest
from ..runtime import speculation
from ..runtime.dispatch import dispatch
from ..runtime.package import Package
from ..runtime.speculation import Guesser
from . import decoders
from .target import Shape, Target, timed
from .timing import take_turns
from .validate import compare_with_eager, on_trial

NAME = "speculative decoding"
# Later texts may repeat more than the recorded ones, so a small loss on those is accepted.
_LEAST_SPEEDUP = 0.97
# With `warm.min_speedup=0`, a guess costs at most this share of a step, so that noise cannot turn guessing off.
_FORCED_COST = 0.1


def add_speculation(target: Target, folder: Path, manifest: Manifest) -> Manifest:
    """For a validated package. Raises `Failed` with the reason if it is to do without."""
    longest = max(target.named(shape)[PAST] for shape in target.shapes)
    past = max(min(target.named(target.typical_shape)[PAST], longest + 1 - MAX_TOKENS), 2)
    shapes = [_shape(target, past, tokens) for tokens in range(1, MAX_TOKENS + 1)]
    if not all(manifest.domain.serves(target.named(shape)) for shape in shapes):
        raise Failed("the package does not serve one text with several new tokens")
    always_guesses = dataclasses.replace(manifest, pass_costs=[1.0] * MAX_TOKENS)
    across_windows = [max(window - MAX_TOKENS // 2, 2) for window in decoders.windows_of(target)]
    checked = [_shape(target, start, MAX_TOKENS) for start in (past, *across_windows)]
    package = on_trial(target, folder, always_guesses, [*shapes, *checked])
    package.manifest.domain.proven += manifest.domain.proven
    compare_with_eager(target, package, target.arguments(target.example(shapes[0])))
    with target.autocasting():
        for shape in checked:
            _compare_steps(target, package, shape)
        costs = _pass_costs(target, package, shapes)
    if not target.min_speedup:
        costs = [min(cost, 1 + _FORCED_COST * guesses) for guesses, cost in enumerate(costs)]
    if manifest.is_captured:
        # Each size needs a graph, and more tokens cost a GPU little. With equal costs, a pass has all or no guesses.
        costs[1:] = [costs[-1]] * (MAX_TOKENS - 1)
    speedup = speedup_on(target.texts or [], costs)
    if speedup < _LEAST_SPEEDUP and target.min_speedup:
        raise Failed(f"the recorded texts' decode steps would run at {speedup:.2f}× their speed")
    return dataclasses.replace(manifest, pass_costs=costs, speculation_speedup=round(speedup, 3))


def _shape(target: Target, past: int, tokens: int) -> Shape:
    return tuple({PAST: past, SEQUENCE: tokens}.get(axis, 1) for axis in target.ranges)


def _compare_steps(target: Target, package: Package, shape: Shape) -> None:
    """Right guesses must give what eager gives for one token at a time. That fails if a token sees a later one."""
    tensors = target.example(shape)
    past = target.named(shape)[PAST]
    names = [spec.name for spec in target.inputs.tensors]
    if tensors[names.index(IDS)].shape != (1, MAX_TOKENS):
        raise Failed("the recorded calls always have several texts")
    recorded = [token for real in target.sampled for token in real[names.index(IDS)].flatten().tolist()]
    tokens = list(itertools.islice(itertools.cycle(dict.fromkeys(recorded)), MAX_TOKENS))
    speculated = []

    def served(*args: Any, **kwargs: Any) -> Any:
        outcome = dispatch([package], target.module, target.eager, args, kwargs)
        speculated.append(outcome.was_speculated)
        return outcome.output

    def steps(function: Any) -> list[torch.Tensor]:
        cache = kv_cache.among(*target.arguments(tensors))
        cache = kv_cache.copy_with(cache, {name: one.clone() for name, one in kv_cache.contents(cache).tensors.items()})
        speculation.note_tokens(2 * tokens, cache)
        results = []
        for done, token in enumerate(tokens):
            given = [_of_step(name, tensor, token, past + done) for name, tensor in zip(names, tensors, strict=True)]
            args, kwargs = target.arguments(given)
            args = [cache if kv_cache.is_cache(value) else value for value in args]
            kwargs = {key: cache if kv_cache.is_cache(value) else value for key, value in kwargs.items()}
            results += outputs.without_cache(function(*args, **kwargs))
        return [*results, *kv_cache.contents(cache).tensors.values()]

    def run_eager() -> list[torch.Tensor]:
        with target.checking_indices():
            return steps(target.eager)

    if problem := package.compare(target.module, run_eager(), steps(served), run_eager).problem:
        raise Failed(f"a pass over several tokens does not give eager's steps: {problem}")
    if not any(speculated):
        raise Failed("no pass over several tokens could be compared with eager's steps")


def _of_step(name: str | None, tensor: torch.Tensor, token: int, position: int) -> torch.Tensor:
    if kv_cache.is_cache_tensor(name):
        return tensor
    if name == MASK:
        return tensor.new_ones(1, position + 1)
    return torch.full_like(tensor[..., :1], token if name == IDS else position)


def _pass_costs(target: Target, package: Package, shapes: list[Shape]) -> list[float]:
    def time_pass(arguments: Any) -> list[float]:
        call = package.accept(target.module, *arguments)
        return [timed(target.device, lambda: package.run_pass(target.module, call, call.sizes[SEQUENCE]))[1]]

    ways = {str(shape): functools.partial(time_pass, target.arguments(target.example(shape))) for shape in shapes}
    rounds = take_turns(ways, is_decisive=bool(target.min_speedup))
    costs = [statistics.median(times[way][0] / times[str(shapes[0])][0] for times in rounds) for way in ways]
    # More tokens never take less time.
    return [round(cost, 3) for cost in itertools.accumulate(costs, max)]


def speedup_on(texts: list[list[list[int]]], pass_costs: list[float]) -> float:
    """Of the decode steps. A text has the tokens of each of its calls."""
    steps = 0
    cost = 0.0
    for calls in texts:
        guesser = Guesser()
        computed: list[int] = []
        for tokens in calls:
            guesser.add(tokens)
            steps += len(tokens) == 1
            if tokens == computed[:1]:
                del computed[0]
            elif len(tokens) == 1:
                computed = guesser.guess(pass_costs)
                cost += pass_costs[len(computed)]
            else:
                computed = []
    return steps / cost if cost else 1.0
