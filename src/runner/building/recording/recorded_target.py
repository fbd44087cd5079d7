"""A target from the recorded calls of one kind: their axes, and the range that its package is built for."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ...errors import CannotPackage
from ...packages import kv_cache
from ...packages.call import Arguments, Parameters
from ...packages.inputs import KEPT, Inputs, TensorSpec
from ...packages.kv_cache import CONTEXT, IDS, PAST, POSITIONS, SEQUENCE, SOURCE, is_formula
from .. import decoders
from ..target import PROGRAM, Shape, Target, TimedCall
from . import replay
from .recording import Kind, Sample, Shapes, Times

_MAX_VALIDATED_SAMPLES = 6
# A range reaches this many times beyond the sizes seen, and is then rounded to powers of two. The rounding also
# gives the same range, and so the same package, to runs whose inputs differ a little.
_REACH = 4
_MIN_HIGHEST_BATCH = 64
_MIN_HIGHEST_LENGTH = 512
# No limit of ours: the graph checks the model's own. Engines are exact for positions below it.
_HIGHEST_CONTEXT = 2**22
_NAMES = {(2, 1): "sequence", (3, 1): "length", (4, 2): "height", (4, 3): "width"}

# A tensor's position among a call's tensors, and one of its dimensions.
Place = tuple[int, int]
# The size of each place in each call.
Sizes = dict[Place, tuple[int, ...]]


@dataclass(frozen=True)
class Axes:
    # For each tensor of a call: a number or an axis for each dimension.
    template: list[list[int | str]]
    ranges: dict[str, list[int]]

    def shape_of(self, shapes: Shapes) -> Shape:
        sizes = dict(zip(itertools.chain(*self.template), itertools.chain(*shapes), strict=True))
        return tuple(sizes[axis] for axis in self.ranges)


def infer_axes(
    types: Sequence[str],
    called_with: Collection[Shapes],
    *,
    guess: bool,
    names: Sequence[str] = (),
    images: bool = False,
) -> Axes:
    """Dimensions that had the same size in every call are one axis.

    With `guess`, the batch and the length of token ids are axes too if they never varied, because they usually do.
    With `images`, so are the height and the width of the first image.
    The tensors' `names` are given for a call with a key-value cache.
    """
    seen = sorted(called_with)
    ranks = list(map(len, seen[0]))
    sizes_at = {
        (tensor, dimension): tuple(shapes[tensor][dimension] for shapes in seen)
        for tensor, rank in enumerate(ranks)
        for dimension in range(rank)
    }
    in_cache = {tensor for tensor, name in enumerate(names) if kv_cache.is_cache_tensor(name)}
    axis_at = _decoder_axes(names, sizes_at, guess=guess)
    by_sizes = {sizes_at[place]: axis for place, axis in axis_at.items() if axis in (SEQUENCE, CONTEXT, SOURCE)}
    for (tensor, dimension), sizes in sizes_at.items():
        if len(set(sizes)) > 1 and (tensor, dimension) not in axis_at:
            name = "batch" if dimension == 0 else _NAMES.get((ranks[tensor], dimension), f"axis{dimension}")
            if name in by_sizes.values():
                name = f"{name}_{len(by_sizes) + 1}"
            axis_at[tensor, dimension] = by_sizes.setdefault(sizes, name)
    if guess:
        with_batch = [tensor for tensor, rank in enumerate(ranks) if rank > 1]
        with_ids = [
            tensor
            for tensor, rank in enumerate(ranks)
            if rank == 2 and "int" in types[tensor] and axis_at.get((tensor, 1)) != SOURCE
        ]
        outside_cache = {place: sizes for place, sizes in sizes_at.items() if place[0] not in in_cache}
        _add_guessed_axis("batch", with_batch, 0, sizes_at, axis_at)
        _add_guessed_axis(SEQUENCE, with_ids, 1, outside_cache, axis_at)
    if images and not in_cache:
        with_pixels = [tensor for tensor, rank in enumerate(ranks) if rank == 4 and "float" in types[tensor]]
        _add_guessed_axis("height", with_pixels, 2, sizes_at, axis_at)
        _add_guessed_axis("width", with_pixels, 3, sizes_at, axis_at)
    if IDS in names and POSITIONS in names and ranks[names.index(POSITIONS)] == 3:
        _follow_the_ids(names.index(POSITIONS), names.index(IDS), sizes_at, axis_at)
    template: list[list[int | str]] = [
        [axis_at.get((tensor, dimension), size) for dimension, size in enumerate(shape)]
        for tensor, shape in enumerate(seen[0])
    ]
    ranges = {axis: _range(axis, sizes_at[place]) for place, axis in sorted(axis_at.items()) if not is_formula(axis)}
    if PAST in ranges and SEQUENCE in ranges:
        ranges[SEQUENCE] = [1, _HIGHEST_CONTEXT, 1]
    # Layers with a state have other code for one token, which is much faster.
    has_states = any(map(kv_cache.is_written_in_place, names))
    if has_states and any(1 in sizes_at[place] for place, axis in axis_at.items() if axis == SEQUENCE):
        ranges[SEQUENCE] = [1, 1, 1]
    return Axes(template, ranges)


def _decoder_axes(names: Sequence[str], sizes_at: Sizes, *, guess: bool) -> dict[Place, str]:
    decoded: list[Place] = []
    encoded: list[Place] = []
    for tensor, name in enumerate(names):
        if (dimension := kv_cache.token_dimension(name)) is not None:
            (decoded if name.startswith(kv_cache.SELF) else encoded).append((tensor, dimension))
    # transformers' name for what the encoder has made.
    encoded += [(tensor, 1) for tensor, name in enumerate(names) if name.startswith("encoder_outputs")]
    lengths = [(tensor, 1) for tensor, name in enumerate(names) if not kv_cache.is_cache_tensor(name)]
    encoded, lengths = ([place for place in places if place in sizes_at] for places in (encoded, lengths))
    axis_at = {place: kv_cache.length_of(names[place[0]]) for place in decoded}
    decoded = [place for place in decoded if axis_at[place] == PAST]
    if encoded and (guess or len(set(sizes_at[encoded[0]])) > 1):
        masks = [place for place in lengths if "mask" in names[place[0]]]
        axis_at.update({place: SOURCE for place in (*encoded, *masks) if sizes_at[place] == sizes_at[encoded[0]]})
    lengths = [place for place in lengths if place not in axis_at]
    for tokens in lengths if decoded else ():
        context = tuple(map(sum, zip(sizes_at[decoded[0]], sizes_at[tokens], strict=True)))
        if masks := [place for place in lengths if sizes_at[place] == context != sizes_at[tokens]]:
            axis_at.update({place: SEQUENCE for place in lengths if sizes_at[place] == sizes_at[tokens]})
            axis_at.update(dict.fromkeys(masks, CONTEXT))
            break
    return axis_at


def _follow_the_ids(positions: int, ids: int, sizes_at: Sizes, axis_at: dict[Place, str]) -> None:
    """A vision-language model has several positions for each token: [kinds of position, batch, tokens]."""
    for dimension in range(3):
        axis_at.pop((positions, dimension), None)
        of_ids = (ids, dimension - 1)
        if of_ids in axis_at and sizes_at[positions, dimension] == sizes_at[of_ids]:
            axis_at[positions, dimension] = axis_at[of_ids]


def _add_guessed_axis(
    axis: str, tensors: list[int], dimension: int, sizes_at: Sizes, axis_at: dict[Place, str]
) -> None:
    if not tensors or axis in axis_at.values() or (tensors[0], dimension) in axis_at:
        return
    for place, sizes in sizes_at.items():
        if place[1] == dimension and sizes == sizes_at[tensors[0], dimension]:
            axis_at.setdefault(place, axis)


def _range(axis: str, sizes: Collection[int]) -> list[int]:
    highest = 1 << (_REACH * max(sizes) - 1).bit_length()
    if axis == "batch":
        return [1, max(highest, _MIN_HIGHEST_BATCH), 1]
    if axis in (PAST, SOURCE):
        return [int(axis == SOURCE), _HIGHEST_CONTEXT, 1]
    if axis == SEQUENCE:
        return [1, max(highest, _MIN_HIGHEST_LENGTH), 1]
    lowest = 1 << max((min(sizes) // _REACH).bit_length() - 1, 0)
    return [lowest, highest, 1]


def recorded_target(
    kind: Kind, module: nn.Module, axes: Axes, by_stratum: dict[int, list[Sample]], recorded_times: dict[Shapes, Times]
) -> Target:
    parameters = Parameters(type(module).forward, has_self=True)
    paths = kind.paths
    types = [dtype.removeprefix("torch.") for dtype in kind.types]
    inputs = Inputs(list(map(TensorSpec, axes.template, types, paths)), any_strides=True)
    samples = [sample for _, of_stratum in sorted(by_stratum.items()) for sample in of_stratum]
    flat_calls = {id(sample): parameters.flatten(sample.args, sample.kwargs) for sample in samples}
    whole = next((sample for sample in samples if len(flat_calls[id(sample)].tensors) == len(paths)), None)
    if whole is None:
        raise CannotPackage("no call of it with a filled cache was small enough to keep")
    device = replay.device_of(whole)
    if axes.ranges.keys() >= {PAST, SEQUENCE}:
        takes_kept = flat_calls[id(whole)].constants.get(KEPT) == "1" and KEPT in whole.kwargs
        takes_kept = takes_kept and axes.ranges[SEQUENCE][1] > 1 and hasattr(module, "generate")
        inputs = dataclasses.replace(inputs, appends_in_place=True, takes_kept=takes_kept)
    elif kv_cache.COUNTER in paths:
        raise CannotPackage(f"its calls carry {kv_cache.NAME} with a sliding window, and no token ids or mask")

    def tensors_of(sample: Sample) -> list[torch.Tensor]:
        tensors = inputs.complete(list(map(flat_calls[id(sample)].tensors.get, paths)), device)
        return [tensor.contiguous() for tensor in tensors or ()]

    def arguments(tensors: Sequence[torch.Tensor], like: Sample = whole) -> Arguments:
        return parameters.replace_tensors(like.args, like.kwargs, dict(zip(paths, tensors, strict=True)))

    if isinstance(inputs.sizes_of(tensors_of(whole), device), str):
        raise CannotPackage(f"its inputs are not all plain tensors on {device}")
    times = {axes.shape_of(shapes): its for shapes, its in recorded_times.items() if not kind.has_empty_input(shapes)}
    # A call as it really came, because sizes that vary together may not fit in any other pairing.
    shapes = sorted(times, key=lambda shape: (0 in shape, 1 in shape, -times[shape].calls))
    ends = {end(shapes, key=lambda shape: shape[at]) for at in range(len(axes.ranges)) for end in (min, max)}
    validated = [of_stratum[0] for _, of_stratum in sorted(by_stratum.items())]
    validated = validated[:: math.ceil(len(validated) / _MAX_VALIDATED_SAMPLES)]
    if not any(sample is whole for sample in validated):
        validated.append(whole)
    seconds = sum(entry.total_s for entry in recorded_times.values())
    replays = replay.choose_replays(by_stratum, recorded_times)
    target = Target(
        name=type(module).__name__,
        module=module,
        inputs=inputs,
        device=device,
        ranges=axes.ranges,
        typical_shape=shapes[0],
        shapes=shapes,
        shapes_to_validate=sorted(ends),
        timed_calls=[TimedCall(tensors_of(call.sample), call.seconds / seconds) for call in replays],
        arguments=arguments,
        origin=PROGRAM,
        real_inputs=list(map(tensors_of, validated)),
        sampled=list(map(tensors_of, samples)),
        autocast=kind.autocast,
        gradients=kind.gradients,
    )
    if not kind.cache_variant:
        return target
    traced = target.traced_shape()
    step = target.example(traced)
    prompt = target.example(tuple(0 if axis == PAST else size for axis, size in target.named(traced).items()))
    calls = [arguments(step), arguments(prompt)]
    for sample in samples:
        is_step = any(path.startswith(kv_cache.SELF) for path in flat_calls[id(sample)].tensors)
        calls.append(arguments(step if is_step else prompt, sample))
    return dataclasses.replace(target, variants=decoders.with_other_variants(calls, parameters))
