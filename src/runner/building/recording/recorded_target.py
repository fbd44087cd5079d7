"""A target from the recorded calls of one kind."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import nn

from ...errors import CannotPackage
from ...packages import kv_cache
from ...packages.call import Arguments, Parameters
from ...packages.inputs import KEPT, Inputs, TensorSpec
from ...packages.kv_cache import PAST, SEQUENCE
from .. import decoders
from ..target import PROGRAM, Target, TimedCall
from . import replay
from .ranges import Axes
from .recording import Kind, Sample, Shapes, Times

_MAX_VALIDATED_SAMPLES = 6


def recorded_target(
    kind: Kind, module: nn.Module, axes: Axes, by_stratum: dict[int, list[Sample]], recorded_times: dict[Shapes, Times]
) -> Target:
    """Without engines, which the caller adds."""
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
    times = {
        axes.shape_of(shapes): times for shapes, times in recorded_times.items() if not kind.has_empty_input(shapes)
    }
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
        engines=[],
        engine_names=[],
        min_speedup=0,
        origin=PROGRAM,
        real_inputs=list(map(tensors_of, validated)),
        sampled=list(map(tensors_of, samples)),
        autocast=kind.autocast,
        gradients=kind.gradients,
    )
    if not kind.cache_variant:
        return target
    step = target.example(target.traced_shape())
    prompt = target.example(
        tuple(0 if axis == PAST else size for axis, size in target.named(target.traced_shape()).items())
    )
    calls = [arguments(step), arguments(prompt)]
    for sample in samples:
        is_step = any(path.startswith(kv_cache.SELF) for path in flat_calls[id(sample)].tensors)
        calls.append(arguments(step if is_step else prompt, sample))
    return dataclasses.replace(target, variants=decoders.with_other_variants(calls, parameters))
