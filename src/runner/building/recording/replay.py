"""Makes a program's recorded calls again: to check that they can be, and to time them with and without the packages."""

import copy
import functools
import gc
import os
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...formats.consent import ASSUMPTIONS
from ...packages.call import autocast
from ...packages.forwards import Wrappers
from ...packages.guards.tracing.read_log import ReadLog
from ...packages.guards.tracing.tracer import Tracer
from ...packages.manifest import Manifest
from ...packages.weights import give_back_free_memory
from ...runtime.binding import Server
from ...runtime.speculation import tokens_and_cache
from ..target import timed
from ..timing import overall, time_ways
from .findings import MIN_SHARE, Measurement
from .recording import Sample, Shapes, Times, stratum_of

# What one round of a benchmark may take eagerly, if the calls are short enough to choose.
_ROUND_S = 0.6
_MAX_CALLS = 12
_LONG_CALL_S = 0.05
# What a new process pays once for each engine, before its first package: the engine's import, and ours.
_IMPORT_S = 0.3
CHANGED = "it has changed since the program called it, so a package for it would not serve those calls"


@dataclass(frozen=True)
class Replay:
    sample: Sample
    # The recorded time that it stands for.
    seconds: float


def device_of(sample: Sample) -> torch.device:
    tensors = (*sample.module.parameters(), *sample.module.buffers(), *sample.args, *sample.kwargs.values())
    return next((tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)), torch.device("cpu"))


def choose_replays(samples: Mapping[int, list[Sample]], times: Mapping[Shapes, Times]) -> list[Replay]:
    """Calls at even steps through the recorded time, from the smallest to the largest.

    Each stands for an equal share of it, so a size that took most of the time is timed most.
    """
    seconds_in = defaultdict[int, float](float)
    for shapes, recorded in times.items():
        # A stratum without samples goes with the nearest one that has any.
        stratum = min(samples, key=lambda known: abs(known - stratum_of(shapes)))
        seconds_in[stratum] += recorded.total_s
    total_s = sum(seconds_in.values())
    typical_call_s = sum(recorded.total_s**2 / recorded.calls for recorded in times.values()) / total_s
    count = max(min(_MAX_CALLS, int(_ROUND_S / typical_call_s)), min(len(seconds_in), 4))
    chosen = Counter[tuple[int, int]]()
    passed_s = 0.0
    step = 0
    for stratum, seconds in sorted(seconds_in.items()):
        passed_s += seconds
        while step < count and passed_s >= (step + 0.5) / count * total_s:
            chosen[stratum, step % len(samples[stratum])] += 1
            step += 1
    # The smallest calls gain most, such as single queries among batches. So they are timed, and with their own share.
    smallest = min(seconds_in)
    smallest_s = seconds_in[smallest]
    if smallest_s < MIN_SHARE * total_s or any(stratum == smallest for stratum, _ in chosen):
        smallest_s = 0.0
    replays = [Replay(samples[key][at], (total_s - smallest_s) * steps / count) for (key, at), steps in chosen.items()]
    return [Replay(samples[smallest][0], smallest_s), *replays] if smallest_s else replays


@contextmanager
def _as_recorded(sample: Sample) -> Iterator[Callable[[], Any]]:
    """Gives the call, with new copies of its arguments."""
    with torch.inference_mode(sample.is_inference_mode), torch.set_grad_enabled(sample.is_grad_enabled):
        args, kwargs = copy.deepcopy((sample.args, sample.kwargs))
        with autocast(device_of(sample), sample.autocast, keeps_weights=True), sample.settings.applied(sample.module):
            yield functools.partial(type(sample.module).forward, sample.module, *args, **kwargs)


def why_not_repeatable(sample: Sample) -> str | None:
    """A trial call shows whether the call has side effects, and whether the module still does what it did."""
    if problem := sample.settings.about_lost_hook(sample.module):
        return problem
    log = ReadLog(sample.module)
    try:
        with _as_recorded(sample) as run, Tracer(log, device_of(sample)) as call:
            output = call(run)
    except Exception:  # noqa: BLE001 - the program's own call did not fail
        traceback.print_exc()
        return CHANGED
    if call.result.problem or call.result.carried:
        return call.result.problem or "it changes its own state"
    return None if sample.has_output(output) else CHANGED


def measure(replays: Sequence[Replay], total_s: float, available: Sequence[tuple[Path, Manifest]]) -> Measurement:
    """As under `exec`: the packages are bound anew, and the calls reach them through their classes' `forward`."""
    served: list[Any] = []
    reached: set[int] = set()
    # The job measures what needs consent too, and its summary says so.
    server = Server(available, ASSUMPTIONS, warn=print, count=lambda module, reason: None)

    def handle(module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        outcome = server.call(module, forward, args, kwargs)
        served.append(outcome.package)
        return outcome.output

    wrappers = Wrappers(handle)
    names = {manifest.class_name for _, manifest in available}
    for replay in replays:
        for part in replay.sample.module.modules():
            if type(part).__name__ in names:
                wrappers.wrap(type(part))

    def time_calls(*, with_packages: bool) -> list[float]:
        wrappers.switch(on=with_packages)
        times = []
        for replay in replays:
            with _as_recorded(replay.sample) as run:
                served_before = len(served)
                seconds = timed(device_of(replay.sample), run)[1]
            # A single call has no text to guess from, so a decode step gets the speed-up of the recorded texts.
            is_step = len(tokens_and_cache(replay.sample.args, replay.sample.kwargs)[0]) == 1
            used = [package.manifest.speculation_speedup for package in served[served_before:] if package and is_step]
            times.append(seconds / max(used, default=1.0))
            if any(served[served_before:]):
                reached.add(id(replay))
        return times

    ways = {name: functools.partial(time_calls, with_packages=name == "exec") for name in ("plain", "exec")}
    device = device_of(replays[0].sample)
    with autocast(device, None):
        ways["plain"]()
        memory_before = _memory_mib()
        # The comparison with eager may fall on any call, and costs most on the largest.
        replays = replays[::-1]
        first_s = sum(ways["exec"]())
        steady = ways["exec"]()
        extra_memory_mib = _memory_mib() - memory_before
        # A long call that runs eagerly both ways would add only its noise.
        pairs = zip(replays, steady, strict=True)
        replays = [replay for replay, seconds in pairs if id(replay) in reached or seconds < _LONG_CALL_S]
        timing = time_ways(ways, device)
    wrappers.switch(on=False)
    server.forget_modules()
    engines = {str(manifest.engine) for _, manifest in available}
    shares = [replay.seconds / total_s for replay in replays]
    return Measurement(
        timing.speedup(lambda times: overall(shares, times["plain"], times["exec"])),
        max(extra_memory_mib, 0.0),
        max(first_s - sum(steady), 0.0) + _IMPORT_S * len(engines),
        sorted({package.folder.name for package in served if package}),
        timing.was_busy,
    )


def _memory_mib() -> float:
    """The process's own memory and its GPUs', without files' pages and without what glibc only keeps for later."""
    gc.collect()
    give_back_free_memory()
    _, resident, shared = map(int, Path("/proc/self/statm").read_text().split()[:3])
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return ((resident - shared) * os.sysconf("SC_PAGE_SIZE") + sum(map(torch.cuda.memory_reserved, gpus))) / 2**20
