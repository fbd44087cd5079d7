"""Makes a decoder's prompts and steps one kind of call, so that one package serves them with one copy of the weights.

A prompt lacks the cache's tensors, and a call may lack its mask. The package then gets empty ones, and a mask of ones.
"""

import dataclasses
from collections import Counter

from ...serving.inputs import Inputs, TensorSpec
from .ranges import infer_axes
from .recording import Kind, Recording, Shapes, Times, stratum_of


def merge_decoder_calls(recording: Recording) -> None:
    shapes_of: dict[Kind, set[Shapes]] = {}
    for (_, kind), by_shapes in recording.times.items():
        shapes_of.setdefault(kind, set()).update(by_shapes)
    with_cache = [kind for kind in shapes_of if kind.cache_variant and not kind.opaque]
    merged: dict[Kind, tuple[Kind, dict[Shapes, Shapes]]] = {}
    whole_kinds = set()
    for whole in sorted(with_cache, key=lambda kind: (-len(kind.tensors), -len(shapes_of[kind]))):
        if whole in merged:
            continue
        whole_kinds.add(whole)
        for kind in shapes_of.keys() - merged.keys() - whole_kinds:
            if _is_part_of(kind, whole) and (completed := _completed(kind, whole, shapes_of)):
                merged[kind] = whole, completed
    if merged:
        _rename(recording, merged)


def _is_part_of(kind: Kind, whole: Kind) -> bool:
    is_alike = kind._replace(tensors=whole.tensors, cache_variant=whole.cache_variant) == whole
    return is_alike and set(kind.tensors) <= set(whole.tensors)


def _completed(kind: Kind, whole: Kind, shapes_of: dict[Kind, set[Shapes]]) -> dict[Shapes, Shapes] | None:
    template = infer_axes(whole.types, shapes_of[whole], guess=True, names=whole.paths).template
    inputs = Inputs(list(map(TensorSpec, template, whole.types, whole.paths)))
    completed = {}
    for shapes in shapes_of[kind]:
        by_path = dict(zip(kind.paths, shapes, strict=True))
        found = inputs.complete_shapes(list(map(by_path.get, whole.paths)))
        if found is None:
            return None
        completed[shapes] = tuple(found)
    return completed


def _rename(recording: Recording, merged: dict[Kind, tuple[Kind, dict[Shapes, Shapes]]]) -> None:
    def renamed(kind: Kind, shapes: Shapes) -> tuple[Kind, Shapes]:
        return (merged[kind][0], merged[kind][1][shapes]) if kind in merged else (kind, shapes)

    earlier, recording.times = recording.times, {}
    for (caller, kind), by_shapes in earlier.items():
        new_caller = merged[caller][0] if caller in merged else caller
        for shapes, times in by_shapes.items():
            new_kind, new_shapes = renamed(kind, shapes)
            total = recording.times.setdefault((new_caller, new_kind), {}).setdefault(new_shapes, Times())
            total.calls += times.calls
            total.total_s += times.total_s
    nestings, recording.nestings = recording.nestings, Counter()
    for nesting, number in nestings.items():
        recording.nestings[tuple(renamed(*call) for call in nesting)] += number
    for kind, (whole, completed) in merged.items():
        recording.modules[whole].update(recording.modules.pop(kind))
        for samples in recording.samples.pop(kind, {}).values():
            # A call that raised in an outer module has a sample and no time.
            for sample in (sample for sample in samples if sample.shapes in completed):
                sample = dataclasses.replace(sample, shapes=completed[sample.shapes])
                recording.samples.setdefault(whole, {}).setdefault(stratum_of(sample.shapes), []).append(sample)
