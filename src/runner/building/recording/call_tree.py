"""Which of a recording's modules call which, and how the program's time is divided among them."""

import dataclasses
import inspect
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch

from ...packages import kv_cache
from ...packages.inputs import Inputs, TensorSpec
from ...packages.kv_cache import IDS, MASK
from . import replay
from .recorded_target import infer_axes
from .recording import Kind, Recording, Shapes, Site, Times, stratum_of

# The calls at one depth of the tree.
Level = dict[Kind, dict[Shapes, Times]]


class CallTree:
    def __init__(self, recording: Recording) -> None:
        _leave_out_set_up(recording)
        add_masks(recording)
        merge_decoder_calls(recording)
        self._recording = recording
        self._inner_kinds: dict[Kind | None, set[Kind]] = defaultdict(set)
        for caller, kind, _ in recording.times:
            self._inner_kinds[caller].add(kind)
        self.outermost = self.calls_under({None: 1.0})
        self.total_s = sum(map(seconds_of, self.outermost.values())) or 1e-9

    def calls_under(self, callers: Mapping[Kind | None, float]) -> Level:
        """`callers` has the share of each one's calls that counts."""
        calls: Level = defaultdict(lambda: defaultdict(Times))
        for (caller, kind, shapes), times in self._recording.times.items():
            if share := callers.get(caller):
                calls[kind][shapes].add(max(round(times.calls * share), 1), times.total_s * share)
        return calls

    def share_of(self, kind: Kind, times: Mapping[Shapes, Times]) -> float:
        """The share that these calls have of the time in all calls of their kind."""
        all_s = sum(entry.total_s for (_, called, _), entry in self._recording.times.items() if called == kind)
        return seconds_of(times) / (all_s or 1e-9)

    def calls_of(self, module_class: type) -> int:
        recorded = self._recording.times.items()
        return sum(times.calls for (_, kind, _), times in recorded if kind.module_class is module_class)

    def replays_around(self, packaged: set[Kind]) -> list[replay.Replay]:
        """The outermost calls around the packages that can be repeated without a side effect."""
        replays = list[replay.Replay]()
        level = self.outermost
        tried = set[Kind]()
        while level:
            descending: dict[Kind | None, float] = {}
            for kind, times in level.items():
                if kind in tried or not self._contains(kind, packaged, frozenset()):
                    continue
                samples = self._recording.samples.get(kind)
                chosen = replay.choose_replays(samples, times) if samples else []
                problems = [replay.why_not_repeatable(call.sample) for call in chosen]
                if chosen and (kind in packaged or not any(problems)):
                    replays += [call for call, problem in zip(chosen, problems, strict=True) if not problem]
                else:
                    descending[kind] = self.share_of(kind, times)
            tried.update(level)
            level = self.calls_under(descending)
        return replays

    def _contains(self, kind: Kind, packaged: set[Kind], callers: frozenset[Kind]) -> bool:
        inner = self._inner_kinds[kind] - callers
        return kind in packaged or any(self._contains(part, packaged, callers | {kind}) for part in inner)

    def covered_calls(self, served: set[tuple[Kind, Shapes]]) -> int:
        recorded = self._recording.times.items()
        mean_s = {(kind, shapes): times.total_s / times.calls for (_, kind, shapes), times in recorded}
        covered = 0
        for nesting, number in self._recording.nestings.items():
            kind, shapes = nesting[-1]
            served_s = sum(mean_s[call] for call in nesting if call in served)
            # A call with a cache that no package takes never counts.
            if served_s > mean_s[kind, shapes] / 2 and kv_cache.NAME not in str(kind.opaque):
                covered += number
        return covered


def seconds_of(times: Mapping[Shapes, Times]) -> float:
    return sum(entry.total_s for entry in times.values())


def _leave_out_set_up(recording: Recording) -> None:
    """A first call also starts threads and reads weights from disk. It counts as the mean of the later ones."""
    for calls in recording.first_calls.values():
        first: dict[Site, list[float]] = defaultdict(list)
        for site, seconds in calls:
            first[site].append(seconds)
        for site, durations in first.items():
            times = recording.times[site]
            if times.calls > len(durations):
                times.total_s = (times.total_s - sum(durations)) * times.calls / (times.calls - len(durations))


# A decoder's prefills and decode steps become one kind of call. One package then serves both, with one copy of the
# weights.
#
# A prefill lacks the cache's tensors, and a call may lack its mask. The package gets empty ones, and a mask of ones.


def _shapes_by_kind(recording: Recording) -> dict[Kind, set[Shapes]]:
    shapes_of: dict[Kind, set[Shapes]] = {}
    for _, kind, shapes in recording.times:
        shapes_of.setdefault(kind, set()).add(shapes)
    return shapes_of


def add_masks(recording: Recording) -> None:
    """`generate` leaves out a mask that hides nothing. A package takes one, for padded batches and CUDA graphs."""
    shapes_of = _shapes_by_kind(recording)
    masked: dict[Kind, tuple[Kind, dict[Shapes, Shapes]]] = {}
    for kind in filter(_lacks_mask, shapes_of):
        with_mask = kind._replace(tensors=tuple(sorted((*kind.tensors, (MASK, "torch.int64", 2)))))
        if with_mask in shapes_of:
            continue
        at = with_mask.paths.index(MASK)
        completed = {shapes: (*shapes[:at], _mask_shape(kind, shapes), *shapes[at:]) for shapes in shapes_of[kind]}
        masked[kind] = with_mask, completed
        recording.modules[with_mask] = {}
        for samples in recording.samples.get(kind, {}).values():
            for sample in samples:
                mask = torch.ones(_mask_shape(kind, sample.shapes), dtype=torch.int64, device=replay.device_of(sample))
                sample.kwargs = {**sample.kwargs, MASK: mask}
    _rename(recording, masked)


def _lacks_mask(kind: Kind) -> bool:
    if not kind.cache_variant or kind.opaque or MASK in kind.paths or (IDS, "torch.int64", 2) not in kind.tensors:
        return False
    if any(path.startswith((kv_cache.CROSS, "encoder_")) for path in kind.paths):
        return False
    # Only a module that transformers can generate with is known to take a mask of ones for no mask.
    parameters = inspect.signature(kind.module_class.forward).parameters  # type: ignore[attr-defined]
    return MASK in parameters and hasattr(kind.module_class, "generate")


def _mask_shape(kind: Kind, shapes: Shapes) -> tuple[int, int]:
    by_path = dict(zip(kind.paths, shapes, strict=True))
    batch, tokens = by_path[IDS]
    lengths = [shape[kv_cache.token_dimension(path) or 0] for path, shape in by_path.items() if kv_cache.grows(path)]
    return batch, max(lengths, default=0) + tokens


def merge_decoder_calls(recording: Recording) -> None:
    shapes_of = _shapes_by_kind(recording)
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

    earlier = recording.times
    recording.times = defaultdict(Times)
    for (caller, kind, shapes), times in earlier.items():
        new_caller = merged[caller][0] if caller in merged else caller
        recording.times[(new_caller, *renamed(kind, shapes))].add(times.calls, times.total_s)
    nestings = recording.nestings
    recording.nestings = Counter()
    for nesting, number in nestings.items():
        recording.nestings[tuple(renamed(*call) for call in nesting)] += number
    for kind, (whole, completed) in merged.items():
        recording.modules[whole].update(recording.modules.pop(kind))
        for samples in recording.samples.pop(kind, {}).values():
            # A call that raised in an outer module has a sample and no time.
            for sample in (sample for sample in samples if sample.shapes in completed):
                sample = dataclasses.replace(sample, shapes=completed[sample.shapes])
                recording.samples.setdefault(whole, {}).setdefault(stratum_of(sample.shapes), []).append(sample)
