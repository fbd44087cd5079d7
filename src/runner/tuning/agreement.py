"""How near a package of lower precision comes to eager on the recorded calls, in measures that a user can judge."""

from collections import defaultdict

import torch
from torch.utils import _pytree as pytree

from ..serving import caches, outputs
from ..serving.dispatch import dispatch
from ..serving.loaded_package import Package
from ..serving.precision import FEW_VALUES, without_masked_values
from .target import Target

# A candidate below either is not kept.
MIN_COSINE, MIN_TOP_1 = 0.99, 0.8
# Of fewer answers, chance alone can make a fifth differ.
_MIN_ANSWERS = 20
_MAX_CALLS = 64

Pair = tuple[torch.Tensor, torch.Tensor]


def measure_agreement(target: Target, package: Package) -> dict[str, float]:
    """The mean cosine similarity of the worst output, and the share of equal top-1 answers if there are any."""
    cosines, equal_answers = defaultdict[int, list[float]](list), list[bool]()
    # Outputs of a few values, such as one score, are compared as one vector over all calls.
    short_outputs, calls = defaultdict[int, list[Pair]](list), 0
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
    expected, _ = pytree.tree_flatten_with_path(target.call(tensors).output, is_leaf=caches.is_cache)
    actual = pytree.tree_leaves(outcome.output, is_leaf=caches.is_cache)
    return [
        (pytree.keystr(path), pair)
        for (path, wanted), got in zip(expected, actual, strict=True)
        if not caches.is_cache(wanted)
        for pair in zip(outputs.flatten(wanted), outputs.flatten(got), strict=True)
    ]


def _cosines(expected: torch.Tensor, actual: torch.Tensor, *, is_centred: bool) -> list[float]:
    """One for each row that is not all zeros. Logits may share a large offset, which would make any two look alike."""
    if is_centred:
        expected, actual = expected - expected.mean(-1, keepdim=True), actual - actual.mean(-1, keepdim=True)
    return torch.cosine_similarity(expected, actual, -1, eps=1e-30)[expected.any(-1)].tolist()
