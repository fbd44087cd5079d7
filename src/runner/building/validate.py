"""Comparing a package with eager over its whole range, and measuring how near a lower precision comes to it."""

import dataclasses
import math
import random
import traceback
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..errors import CacheMismatch, Failed, one_line
from ..packages import kv_cache, outputs
from ..packages.accuracy import FEW_VALUES, without_masked_values
from ..packages.call import Arguments, FallBack
from ..packages.engines.operators import BAD_INDEX
from ..packages.inputs import Domain
from ..packages.kv_cache import PAST, SEQUENCE, SOURCE
from ..packages.manifest import Manifest
from ..process import events
from ..runtime.dispatch import dispatch
from ..runtime.package import EAGER_IS_FASTER, Package
from . import decoders
from .target import Shape, Target, timed
from .trial_calls import Behaviour, mask_variants

# On the CPU a call this long takes no less the second time, so it is not timed again.
_LONG_CALL_S = 0.25
# Shapes between and beyond the known ones: how many are drawn, how large they may be, and how many classes they add.
_OTHER_SHAPES = 2000
_MAX_GROWTH = 3
_MAX_OTHER_CLASSES = 24
# For a decoder: the new tokens of such a shape.
_MAX_OTHER_TOKENS = 256

# The assumptions of the trace that a shape breaks. Shapes that break the same ones are a class.
Broken = tuple[int, ...]
# A comparison with eager, and its inputs. None stands for an example.
Case = tuple[Shape, Broken, list[torch.Tensor] | None]
# A candidate below either is not kept.
MIN_COSINE = 0.99
MIN_TOP_1 = 0.8
# Of fewer answers, chance alone can make a fifth differ.
_MIN_ANSWERS = 20
_MAX_CALLS = 64
Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass
class Validation:
    # Times and the difference, for each shape on which the package matched eager.
    matched: dict[Shape, dict[str, float]] = field(default_factory=dict)
    errors: dict[Shape, str] = field(default_factory=dict)


def on_trial(target: Target, folder: Path, manifest: Manifest, shapes: list[Shape]) -> Package:
    """A package that takes these shapes, before their classes are validated."""
    classes = [broken for shape in shapes if (broken := manifest.domain.broken(target.named(shape))) is not None]
    domain = dataclasses.replace(manifest.domain, proven=classes)
    manifest = dataclasses.replace(manifest, domain=domain, large_from=None)
    return Package(target.module, folder, manifest, allows_gradients=True)


def compare_with_eager(target: Target, package: Package, arguments: Arguments) -> dict[str, float]:
    """Raises `CacheMismatch` if the package is wrong, `FallBack` if it does not take the call, or eager's error."""
    eager_s: list[float] = []

    def timed_eager(*args: Any, **kwargs: Any) -> Any:
        output, seconds = timed(target.device, lambda: target.eager(*args, **kwargs))
        eager_s.append(seconds)
        return output

    def checked_eager(*args: Any, **kwargs: Any) -> Any:
        with target.checking_indices():
            return timed_eager(*args, **kwargs)

    with target.autocasting():
        call = package.accept(target.module, *arguments)
        comparison = package.validate(target.module, call, checked_eager)
        if package.manifest.is_captured:
            # The second call with these sizes is the first that a graph serves.
            comparison = package.validate(target.module, call, timed_eager)
        times = dict.fromkeys(("first_call_s", "repeat_call_s"), package.compared_call_s) | {"eager_call_s": eager_s[0]}
        is_repeatable = not package.manifest.state and not package.manifest.writes_input and call.cache is None
        if is_repeatable and (package.compared_call_s < _LONG_CALL_S or target.device.type != "cpu"):
            timed_eager(*call.args, **call.kwargs)
            times["eager_call_s"] = eager_s[-1]
            times["repeat_call_s"] = timed(target.device, lambda: package.run(target.module, call))[1]
    return {**times, "difference": comparison.difference}


def validate(target: Target, behaviour: Behaviour | None, folder: Path, manifest: Manifest) -> Validation:
    """Updates the manifest's validated classes and its probe. Raises `Failed` if the package is wrong.

    Without `behaviour`, the package is from the cache, and only the classes that it serves are compared again.
    """
    domain = manifest.domain
    result = Validation()
    cases = _cases(target, domain)
    if behaviour:
        # Before the package is made, because these trial calls add to its reads.
        refused = _other_code_classes(target, behaviour, cases, result)
    else:
        refused = {broken for _, broken, _ in cases if list(broken) not in domain.proven}
    cases = [case for case in cases if case[1] not in refused]
    package = on_trial(target, folder, manifest, [shape for shape, _, _ in cases])
    task = events.Task(f"{target.name}: checking {manifest.engine} against eager", len(cases))
    for shape, broken, tensors in cases:
        try:
            arguments = target.arguments(tensors or target.example(shape))
            result.matched[shape] = compare_with_eager(target, package, arguments)
            result.errors.pop(shape, None)
        except CacheMismatch as error:
            if not broken:
                raise Failed(f"at {target.named(shape)} the package {error}") from error
            refused.add(broken)
            result.errors[shape] = f"the package {error}"
        except FallBack as cause:
            if shape not in result.matched:
                result.errors[shape] = f"it falls back to eager for calls with {cause}"
        except Exception as error:
            traceback.print_exc()
            if shape not in result.matched:
                result.errors[shape] = one_line(error)
            if _serves_what_eager_refuses(target, package, tensors or target.example(shape)):
                if not broken:
                    raise Failed(f"at {target.named(shape)} the package gives a result, and eager raises") from error
                refused.add(broken)
        task.advance()
    if behaviour and target.variants:
        manifest.variants = [name for name, call in behaviour.variants.items() if _matches(target, package, call)]
    if target.gradients:
        _compare_with_gradients(target, package)
    seen = {tuple(domain.broken(target.named(shape)) or ()) for shape in result.matched}
    domain.proven = [list(broken) for broken in sorted({*map(tuple, domain.proven), *seen} - refused)]
    served = [shape for shape in result.matched if domain.serves(target.named(shape))]
    if not served:
        first_error = next(iter(result.errors.values()), "its guards hold for none of them")
        raise Failed(f"the package could be checked on no shape of the plan: {first_error}")
    manifest.probe = target.named(min(served, key=_size))
    return result


def _matches(target: Target, package: Package, variant: Arguments) -> bool:
    try:
        compare_with_eager(target, package, variant)
        compare_with_eager(target, package, decoders.with_padding_tokens(target, variant))
    except Exception as error:  # noqa: BLE001 - also eager's, since the module need not take a variant
        print(f"a variant of {target.name}'s calls stays eager: {one_line(error)}")
        # It is a prefill that is never captured. That is no news to warn of.
        return str(error) == EAGER_IS_FASTER
    return True


def _compare_with_gradients(target: Target, package: Package) -> None:
    """Some of torch's layers take a quicker path without them, which gives other values for padding."""
    for tensors in (*target.real_inputs, *mask_variants(target.example(target.traced_shape()))):
        try:
            with torch.enable_grad(), suppress(FallBack):
                compare_with_eager(target, package, target.arguments(tensors))
        except CacheMismatch as error:
            raise Failed(f"with gradients on, the package {error}") from error


def _serves_what_eager_refuses(target: Target, package: Package, tensors: list[torch.Tensor]) -> bool:
    # Without a check of its own, the code would end the CUDA context where eager's index was out of range.
    if package.manifest.state or (target.device.type != "cpu" and BAD_INDEX not in package.manifest.checks):
        return False
    try:
        with target.autocasting():
            package.run(target.module, package.accept(target.module, *target.arguments(tensors)))
    except Exception:  # noqa: BLE001 - whatever it raises, a real call then runs eagerly
        return False
    return True


def _other_code_classes(target: Target, behaviour: Behaviour, cases: list[Case], result: Validation) -> set[Broken]:
    problems: dict[Broken, str | None] = {(): None}
    for shape, broken, _ in cases:
        if broken not in problems:
            problems[broken] = behaviour.why_other_code_runs(target.example(shape))
        if problem := problems[broken]:
            result.errors[shape] = problem
    return {broken for broken, problem in problems.items() if problem}


def _cases(target: Target, domain: Domain) -> list[Case]:
    """Both ends of each class, the shapes that the caller asks for, and real inputs."""

    def by_class(shapes: list[Shape]) -> dict[Broken, list[Shape]]:
        classes = defaultdict(list)
        for shape in sorted(shapes, key=_size):
            if (broken := domain.broken(target.named(shape))) is not None:
                classes[tuple(broken)].append(shape)
        return classes

    known = by_class(target.shapes)
    others = by_class(_other_shapes(target))
    # A program's range reaches beyond its known shapes, also within a class that those have.
    extra = [members for broken, members in others.items() if target.origin.range_is_guessed or broken not in known]
    classes = [*known.values(), *sorted(extra, key=len, reverse=True)[:_MAX_OTHER_CLASSES]]
    ends = {shape for members in classes for shape in (members[0], members[-1])}
    given = [*target.real_inputs, *mask_variants(target.example(target.traced_shape()))]
    shapes = {*ends, *target.shapes_to_validate, *decoders.shapes_to_validate(target)}
    cases = [(shape, None) for shape in sorted(shapes, key=_size)]
    return [
        (shape, tuple(broken), tensors)
        for shape, tensors in (*((target.shape_of(tensors), tensors) for tensors in given), *cases)
        if (broken := domain.broken(target.named(shape))) is not None
    ]


def _size(shape: Shape) -> int:
    """An empty cache does not make a prompt small."""
    return math.prod(max(size, 1) for size in shape)


def _other_shapes(target: Target) -> list[Shape]:
    """Guards mostly single out the smallest sizes, so those are drawn often."""
    generator = random.Random(target.seed)
    limit = _MAX_GROWTH * max(map(target.input_elements, target.shapes))
    ranges = dict(target.ranges)
    # A longer text may lie beyond the model's table of positions, and on a GPU that ends the process's context.
    for axis in ranges.keys() & {SEQUENCE, PAST, SOURCE} if target.origin.range_is_guessed else ():
        longest = max(target.named(shape)[axis] for shape in target.shapes)
        ranges[axis] = [ranges[axis][0], max(longest, 2), 1]

    def context(shape: Shape) -> int:
        sizes = target.named(shape)
        return sizes[PAST] + sizes.get(SEQUENCE, 0) if PAST in sizes else 0

    def size(lowest: int, highest: int, multiple: int) -> int:
        sizes = range(lowest, highest + 1, multiple)
        return generator.choice(generator.choice([sizes[:1], sizes[:4], sizes[: len(sizes) // 4 + 1], sizes]))

    shapes = {tuple(size(*limits) for limits in ranges.values()) for _ in range(_OTHER_SHAPES)}
    longest_context = max(map(context, (*target.shapes, target.traced_shape())))
    if PAST in ranges:
        # A prompt's work is in its tokens, and they are few elements beside a cache.
        most_work = min(_MAX_GROWTH * max(map(target.work, target.shapes)), _MAX_OTHER_TOKENS)
        shapes = {shape for shape in shapes if target.work(shape) <= max(most_work, 8)}
    small = (shape for shape in shapes if target.input_elements(shape) <= limit)
    return sorted(shape for shape in small if context(shape) <= longest_context)


def measure_agreement(target: Target, package: Package) -> dict[str, float]:
    """The mean cosine similarity of the worst output, and the share of equal top-1 answers if there are any."""
    cosines = defaultdict[int, list[float]](list)
    equal_answers = list[bool]()
    # Outputs of a few values, such as one score, are compared as one vector over all calls.
    short_outputs = defaultdict[int, list[Pair]](list)
    calls = 0
    for tensors in target.sampled[:: len(target.sampled) // _MAX_CALLS + 1]:
        for position, (name, pair) in enumerate(_both_ways(target, package, tensors)):
            calls += position == 0
            if not pair[0].is_floating_point():
                equal_answers += (pair[0] == pair[1]).flatten().tolist()
                continue
            width = pair[0].shape[-1] if pair[0].dim() else 1
            if "logits" in name and width > 1:
                equal_answers += (pair[0].argmax(-1) == pair[1].argmax(-1)).flatten().tolist()
            wanted, got = without_masked_values(*pair)
            if width < FEW_VALUES:
                short_outputs[position].append((wanted.flatten(), got.flatten()))
            else:
                cosines[position] += _cosines(wanted, got, is_centred="logits" in name)
    for position, pairs in short_outputs.items():
        cosines[position] += _cosines(*map(torch.cat, zip(*pairs, strict=True)), is_centred=False)
    agreement: dict[str, float] = {"calls": calls}
    if means := [sum(values) / len(values) for values in cosines.values() if values]:
        agreement["cosine"] = round(min(means), 6)
    if equal_answers:
        agreement.update(top_1=round(sum(equal_answers) / len(equal_answers), 4), answers=len(equal_answers))
    return agreement


def why_too_far(agreement: dict[str, float]) -> str | None:
    if not agreement["calls"]:
        return "it serves none of the recorded calls, so its error is not known"
    if not agreement.get("cosine", 1) >= MIN_COSINE:
        return f"its cosine similarity to eager is {agreement['cosine']:.4f}, and the bound is {MIN_COSINE}"
    is_judged = agreement.get("answers", 0) >= _MIN_ANSWERS or "cosine" not in agreement
    if is_judged and agreement.get("top_1", 1) < MIN_TOP_1:
        return f"{agreement['top_1']:.0%} of its top-1 answers are eager's, and the bound is {MIN_TOP_1:.0%}"
    return None


def _both_ways(target: Target, package: Package, tensors: list[torch.Tensor]) -> list[tuple[str, Pair]]:
    """Each output's name with eager's value and the package's. Nothing if the package does not serve the call."""
    with target.autocasting():
        # The first call of each variant is the comparison, which returns eager's output.
        for _ in range(2):
            outcome = dispatch([package], target.module, target.eager, *target.arguments(tensors))
            if outcome.package:
                break
        else:
            return []
    expected, _ = pytree.tree_flatten_with_path(target.call(tensors).output, is_leaf=kv_cache.is_cache)
    actual = pytree.tree_leaves(outcome.output, is_leaf=kv_cache.is_cache)
    return [
        (pytree.keystr(path), pair)
        for (path, wanted), got in zip(expected, actual, strict=True)
        if not kv_cache.is_cache(wanted)
        for pair in zip(outputs.flatten(wanted), outputs.flatten(got), strict=True)
    ]


def _cosines(expected: torch.Tensor, actual: torch.Tensor, *, is_centred: bool) -> list[float]:
    """One for each row that is not all zeros. Logits may share a large offset, which would make any two look alike."""
    if is_centred:
        expected = expected - expected.mean(-1, keepdim=True)
        actual = actual - actual.mean(-1, keepdim=True)
    return torch.cosine_similarity(expected, actual, -1, eps=1e-30)[expected.any(-1)].tolist()
