"""What limits the step, in plain words. A finding is reported only above a minimum share of the step."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean, median
from typing import NamedTuple

from runner.display.numbers import duration_us
from runner.inject.profiling.step_times import FIRST_STEPS, HostStep
from runner.stages.profile.analysis import Analysis, Device
from runner.stages.profile.capture.run_training import Facts
from runner.stages.profile.result import Finding, ProfileResult
from runner.traces.analyses.window import HOST, LOADER, SYNC, Gap

STRAGGLER_SHARE_PCT = 15
_MIN_LAG_US = 1000
_MIN_SHARE_PCT = 10
_HIGHER_MIN_SHARE_PCT = {
    "devices_take_turns": 20,
    "communication": 15,
    "host": 20,
    # On a CPU some time always passes between operators, and the profiler adds to it.
    "python": 40,
    "small_kernels": 20,
    "optimizer": 25,
    "output_layer": 20,
    "float32": 15,
}
# The part of a finding's time that its change can save. Waiting can be saved whole.
_SAVED = {"optimizer": 0.5, "float32": 0.5, "unfused_attention": 0.7, "small_kernels": 0.5, "output_layer": 0.5}
_ABOUT_COMPUTE = ("optimizer", "float32", "unfused_attention", "rare_stall", "padding", "recomputing", "output_layer")
# Time spent waiting for a late rank is not the network's, so these are judged on the rank that has least.
_ABOUT_NETWORK = ("communication", "small_collectives", "pipeline_bubble")
_MIN_SMALL_COLLECTIVES = 10
_MIN_SOFTMAX_SHARE = 0.03
_MIN_PADDING_PCT = 50
_LOSSES = {
    "data_loading_us": "data loading",
    "host_wait_us": "waiting for the host",
    "kernel_wait_us": "gaps between kernels",
    "exposed_comm_us": "communication",
    "exposed_copy_us": "copies",
    "other_idle_us": "idle time of no recorded cause",
}
_STALL_TIMES_THE_MEDIAN = 2.5
# A busy machine makes a step of a few milliseconds twice as long now and then.
_MIN_EXCESS_US = 50_000
_STALL_ADVICE = "do that work less often, or in another thread or process"


def _find_straggler(ranks: Mapping[int, Device]) -> int | None:
    """The rank that waits least in collectives, since the others wait for it. Step times look equal."""
    talking = {rank: device for rank, device in ranks.items() if device.mean["comm_us"]}
    if len(talking) < 2:
        return None
    waiting = _field_of_waiting([device.mean for device in talking.values()])
    suspect = min(talking, key=lambda rank: talking[rank].mean[waiting])
    others = [dict(device.steps) for rank, device in talking.items() if rank != suspect]
    lags = [
        (median(waits) - times[waiting], times["step_us"])
        for number, times in talking[suspect].steps
        if (waits := [other[number][waiting] for other in others if number in other])
    ]
    # One slow step does not make a rank a straggler.
    late = [lag >= max(_MIN_LAG_US, step_us * STRAGGLER_SHARE_PCT / 100) for lag, step_us in lags]
    return suspect if sum(late) > len(late) / 2 else None


def _field_of_waiting(means: list[dict[str, float]]) -> str:
    """A pipeline's send stays open while its stage computes. That stage does not wait."""
    is_pipeline = any(mean["bubble_us"] > mean["exposed_comm_us"] / 2 for mean in means)
    return "exposed_comm_us" if is_pipeline else "comm_us"


class _Cause(NamedTuple):
    """How much of a step one device loses in one way."""

    kind: str
    time_us: float
    happens: str
    advice: str


def add_findings(result: ProfileResult, analysis: Analysis, facts: Facts) -> None:
    if result.cut_off or result.kernels_missing:
        return
    result.straggler = _find_straggler({number: rank.first for number, rank in analysis.ranks.items()})
    devices = analysis.devices
    if not all(device.mean["step_us"] for device in devices):
        return
    whole = "the step" if devices[0].steps[0][0] is not None else "the trace"
    found = [] if result.straggler is None else [_straggling(devices, result.straggler, whole)]
    small_calls = analysis.network.small_in_a_step()
    bandwidth = analysis.network.about_bandwidth(analysis.hardware)
    by_kind = defaultdict(list)
    for device in devices:
        communicating = _communicating(device, small_calls, bandwidth)
        for cause in (*_waiting(device, analysis, facts), *communicating, *_computing(device, analysis, facts)):
            by_kind[cause.kind].append((100 * cause.time_us / device.mean["step_us"], device, cause))
    for kind, candidates in by_kind.items():
        pick = min if kind in _ABOUT_NETWORK else max
        share, device, cause = pick(candidates, key=lambda candidate: candidate[0])
        if share >= _HIGHER_MIN_SHARE_PCT.get(kind, _MIN_SHARE_PCT):
            place = f" on rank {device.rank.number}" if len(analysis.ranks) > 1 else ""
            place += f" on device {device.name}" if device.name else ""
            times = f"{duration_us(cause.time_us)} of {duration_us(device.mean['step_us'])}{place}"
            main, _, more = cause.happens.partition("; ")
            text = f"{share:.0f}% of {whole} {main} ({times})" + (f"; {more}" if more else "")
            found.append(Finding(kind, share, text, cause.advice, share * _SAVED.get(kind, 1)))
    compute_share = median(device.mean["compute_us"] / device.mean["step_us"] for device in devices)
    found += filter(None, [rare_stall(devices), _padding_finding(facts, compute_share)])
    found.sort(key=lambda finding: -finding.saving_pct)
    result.findings = [*found, *_unexplained(devices, found, analysis.on_device, whole)]


def _straggling(devices: list[Device], straggler: int, whole: str) -> Finding:
    its_step = next(device.mean for device in devices if device.rank.number == straggler)
    waiting = _field_of_waiting([device.mean for device in devices])
    others = median(device.mean[waiting] for device in devices if device.rank.number != straggler)
    share = 100 * (others - its_step[waiting]) / its_step["step_us"]
    times = f"it spends {duration_us(its_step[waiting])} in collectives, the others {duration_us(others)}"
    evidence = f"{share:.0f}% of {whole} waits for rank {straggler}, the straggler ({times})"
    advice = "look at that rank's data, its device's clocks and what else runs there"
    if waiting == "exposed_comm_us":
        advice = "it is the slowest stage of the pipeline, so give it fewer layers"
    return Finding("straggler", share, evidence, advice, share)


def _waiting(device: Device, analysis: Analysis, facts: Facts) -> Iterator[_Cause]:
    mean = device.mean
    advice = _loading_advice(facts, analysis.habits, mean["data_loading_us"] / mean["step_us"])
    yield _Cause("data_loading", mean["data_loading_us"], _about_loading(device, facts), advice)
    advice = "call gc.freeze() after set-up, and collect only every few hundred steps, on all ranks at once"
    yield _Cause("garbage_collection", mean["gc_us"], "is Python's garbage collection", advice)
    advice = "run with TORCH_LOGS=recompiles to see what changes, and make it a tensor or mark it dynamic"
    yield _Cause("recompiling", mean["compile_us"], "is torch.compile recompiling", advice)

    function, function_us = next(iter(device.in_functions(HOST, SYNC).most_common(1)), ("", 0.0))
    if 100 * function_us < _MIN_SHARE_PCT * mean["step_us"]:
        function, function_us = "", 0.0
    waits = "leaves the device waiting for" if analysis.on_device else "passes outside any operator, in"
    longest = next((gap for gap in device.gaps if gap.function == function), None)
    happens = f"{waits} {function}" + (f"; the longest gap is {_describe_gap(longest, function)}" if longest else "")
    advice = "do that work ahead of time, in a DataLoader's workers or another thread, or less often"
    yield _Cause("slow_function", function_us, happens, advice)

    # What another finding names does not count for the host.
    host_us = mean["host_wait_us"] - (mean["gc_us"] + mean["compile_us"] + function_us)
    sync_us = mean["sync_us"] - device.in_functions(SYNC)[function]
    if 100 * sync_us >= _MIN_SHARE_PCT * mean["step_us"]:
        host_us -= sync_us
    if not analysis.on_device:
        advice = "look for sleeps, logging and Python loops in the step; profiler=detailed records the stacks"
        yield _Cause("python", host_us, "passes outside any operator", advice)
        return
    happens = f"leaves the device idle after the host has synchronised with it, mostly in {device.main_sync}"
    advice = "call .item(), .cpu() and print less often, keep sums on the device, and copy with non_blocking=True"
    yield _Cause("synchronising", sync_us, happens, advice)
    untried = ["larger batches"]
    if "compiles" not in analysis.habits:
        untried.append("torch.compile")
    if "replays_graphs" not in analysis.habits:
        untried.append('CUDA graphs (mode="reduce-overhead")')
    advice = f"try {', or '.join(untried)}"
    yield _Cause("host", host_us, "leaves the device waiting for the host to launch work", advice)
    yield _Cause("small_kernels", mean["kernel_wait_us"], "is gaps between queued kernels", advice)
    advice = "run a process for each device, or split the batch into micro-batches"
    yield _Cause("devices_take_turns", mean["other_device_us"], "leaves a device idle while another works", advice)
    yield _Cause("copies", mean["exposed_copy_us"], "is copying that nothing hides", _copying_advice(analysis, facts))


def _about_loading(device: Device, facts: Facts) -> str:
    if facts.loader and (facts.loader.workers or not facts.loader_function):
        return f"waits for data from {facts.loader.dataset}"
    function = facts.loader_function or next((gap.function for gap in device.gaps if gap.cause == LOADER), None)
    return "waits for data" + (f"; most of that passes in {function}" if function else "")


def _loading_advice(facts: Facts, habits: set[str], waiting_share: float) -> str:
    if facts.loader is None and "loads_in_process" not in habits:
        return "raise num_workers, or prepare the data ahead of time"
    workers = facts.loader.workers if facts.loader else 0
    # The workers must make a batch in the time that the rest of the step takes.
    needed = max((workers or waiting_share) / max(1 - waiting_share, 0.01), 1)
    wanted = min(max(2 ** math.ceil(math.log2(needed)), 2 * workers, 2), 4 * max(workers, 2))
    return f"the DataLoader has num_workers={workers}; try num_workers={wanted}, or prepare the data ahead of time"


def _copying_advice(analysis: Analysis, facts: Facts) -> str:
    copies = [(kind, name) for kind, name in analysis.time_us if kind == "kernel" and "memcpy" in name.lower()]
    largest_copy = max(copies, key=analysis.time_us.__getitem__, default=("", ""))[1]
    if not any(word in largest_copy for word in ("Pageable", "Host")):
        return "copy less, or on a stream of its own"
    if facts.loader and facts.loader.pins_memory:
        return "the DataLoader pins its batches already, so look for other tensors that are made on the host"
    return "use pin_memory=True and non_blocking=True"


def _communicating(device: Device, small_calls: float, bandwidth: str) -> Iterator[_Cause]:
    small_us = device.mean["small_collectives_us"] if small_calls >= _MIN_SMALL_COLLECTIVES else 0.0
    bubble_us = device.mean["bubble_us"]
    large_us = device.mean["exposed_comm_us"] - bubble_us - small_us
    advice = "use larger batches or gradient accumulation with no_sync, and check the links between the devices"
    yield _Cause("communication", large_us, f"is communication that no compute hides{bandwidth}", advice)
    happens = f"is small collectives, {small_calls:.0f} of under 1 MiB in a step"
    advice = "send larger messages: raise bucket_cap_mb, wrap larger FSDP units, or reduce metrics in one tensor"
    yield _Cause("small_collectives", small_us, happens, advice)
    advice = "use more micro-batches in a step, or an interleaved schedule"
    yield _Cause("pipeline_bubble", bubble_us, "is a pipeline bubble, spent in sends and receives", advice)


def _computing(device: Device, analysis: Analysis, facts: Facts) -> Iterator[_Cause]:
    advice = _optimizer_advice(facts, analysis.habits)
    yield _Cause("optimizer", device.mean["optimizer_us"], "is the optimizer", advice)
    advice = "turn gradient checkpointing off, or use it for fewer layers, if the memory allows"
    yield _Cause("recomputing", device.operators("recomputing"), "is recomputing activations", advice)
    advice = "compute logits only for the positions that have a label, or use a fused cross-entropy"
    yield _Cause("output_layer", device.operators("output_layer"), "is the output layer", advice)
    compute_us = device.mean["compute_us"]
    softmax_us = device.operators("softmax")
    is_unfused = device.operators("bmm") and softmax_us >= _MIN_SOFTMAX_SHARE * compute_us
    # With dropout, torch has no fused attention for a CPU.
    can_fuse = analysis.on_device or "uses_sdpa" not in analysis.habits
    attention_us = softmax_us + device.operators("bmm") if is_unfused and can_fuse else 0.0
    softmax = f"{duration_us(softmax_us)} of the {duration_us(compute_us)}"
    happens = f"is unfused attention; softmax alone is {softmax} of compute"
    advice = 'use scaled_dot_product_attention, or attn_implementation="sdpa" in transformers'
    if "uses_sdpa" in analysis.habits:
        advice = "torch found no fused kernel for these calls; try 16 bits, and a head size that is a multiple of 8"
    yield _Cause("unfused_attention", attention_us, happens, advice)
    if analysis.has_tensor_cores and analysis.on_device:
        float32_us = device.operators("float32")
        advice = 'use torch.autocast in 16 bits, or at least torch.set_float32_matmul_precision("high")'
        if device.operators("tf32") > float32_us / 2:
            advice = "they use TF32 already, so go on to torch.autocast in bfloat16"
        yield _Cause("float32", float32_us, "is float32 matrix products, on a device with tensor cores", advice)


def _optimizer_advice(facts: Facts, habits: set[str]) -> str:
    name = facts.optimizer.get("name", "the optimizer")
    if facts.optimizer.get("is_fused") or "fuses_optimizer" in habits:
        return f"{name} is fused already, so use larger batches, or train fewer weights"
    if facts.optimizer.get("can_fuse"):
        return f"{name} has fused=False; try fused=True, or larger batches"
    if facts.optimizer:
        return f"{name} has no fused version; use larger batches, or an optimizer that takes fused=True"
    return "use a fused optimizer (fused=True), or larger batches"


def _padding_finding(facts: Facts, compute_share: float) -> Finding | None:
    if not facts.padding:
        return None
    length, longest, mean = (facts.padding[name] for name in ("length", "longest", "mean"))
    share = 100 * (1 - mean / length)
    if share < _MIN_PADDING_PCT:
        return None
    evidence = f"{share:.0f}% of the tokens are padding: rows are {length:.0f} long, and hold {mean:.0f} on average"
    if longest < 0.75 * length:
        advice = f'pad each batch only to its longest row, about {longest:.0f} (padding="longest", not "max_length")'
    else:
        advice = "batch rows of similar length together, or pack several into one"
    return Finding("padding", share, evidence, advice, share * compute_share)


def _unexplained(devices: list[Device], found: list[Finding], on_device: bool, whole: str) -> Iterator[Finding]:
    """Many losses, each too small for a finding, can add up to most of the step."""
    shares = {name: median(100 * device.mean[name] / device.mean["step_us"] for device in devices) for name in _LOSSES}
    lost = sum(shares.values())
    explained = min(sum(finding.share_pct for finding in found if finding.kind not in _ABOUT_COMPUTE), lost)
    if lost - explained < (25 if on_device else _HIGHER_MIN_SHARE_PCT["python"]) or explained > lost / 2:
        return
    largest_first = sorted(shares, key=lambda name: -shares[name])
    parts = ", ".join(f"{shares[name]:.0f}% {_LOSSES[name]}" for name in largest_first if shares[name] >= 1)
    known = f"the findings explain only {explained:.0f}% of {whole}" if explained else "no one cause stands out"
    evidence = f"Only {100 - lost:.0f}% of {whole} is compute, and {known}; the rest is {parts}"
    advice = "larger batches shrink all of these at once; the report's timeline shows where each lies"
    yield Finding("many_small_losses", lost - explained, evidence, advice, lost - explained)


def _describe_gap(gap: Gap, known_function: str | None = None) -> str:
    text = duration_us(gap.length_us) + ("" if gap.cause == HOST or known_function else f" of {gap.cause}")
    if gap.function and gap.function != known_function:
        text += f" in {gap.function}"
    return text + (f", most of it in {gap.inner_function}" if gap.inner_function else "")


def rare_stall(devices: list[Device]) -> Finding | None:
    """Among the recorded steps. All ranks wait for a stall on one, so the longest gap of any names it."""
    lengths = [times["step_us"] for _, times in devices[0].steps]
    stalled = _stalled(lengths)
    if not stalled:
        return None
    numbers = {devices[0].steps[index][0] for index in stalled}
    gaps = [gap for device in devices for gap in device.gaps if gap.step in numbers]
    longest = max(gaps, key=lambda gap: gap.length_us, default=None)
    if longest and longest.length_us > (max(lengths) - median(lengths)) / 2:
        return _stall_finding(lengths, stalled, f"; the longest gap is {_describe_gap(longest)}")
    return _stall_finding(lengths, stalled, "")


def with_stalls_of_all_steps(findings: list[Finding], steps: list[HostStep], recorded_step_us: float) -> list[Finding]:
    """The host's clock has seen more steps than the trace, so its finding replaces those about the same stall."""
    steps = steps[FIRST_STEPS:]
    lengths = [1e6 * step.seconds for step in steps]
    stalled = _stalled(lengths)
    is_in_trace = any(finding.kind == "rare_stall" for finding in findings)
    # A host that runs ahead of its device has short steps and long ones, and loses nothing.
    if not stalled or not (is_in_trace or fmean(lengths) >= recorded_step_us * (1 + _MIN_SHARE_PCT / 100)):
        return findings
    others = [finding for finding in findings if finding.kind != "rare_stall"]
    is_loading = sum(steps[index].loading_s for index in stalled) > sum(steps[index].seconds for index in stalled) / 2
    if is_loading and any(finding.kind == "data_loading" for finding in findings):
        return others
    place = Counter(steps[index].place for index in stalled).most_common(1)[0][0]
    cause = "; they wait for data" if is_loading else f"; they pass in {place}" if place else ""
    others = [other for other in others if not (other.kind == "slow_function" and place and place in other.evidence)]
    return sorted([_stall_finding(lengths, stalled, cause), *others], key=lambda finding: -finding.saving_pct)


def _stalled(lengths: list[float]) -> list[int]:
    """Steps that take far longer than the usual one. A mean hides them, and a short window misses them."""
    usual = median(lengths or [0])
    limit = max(_STALL_TIMES_THE_MEDIAN * usual, usual + _MIN_EXCESS_US)
    stalled = [index for index, length in enumerate(lengths) if length > limit]
    return stalled if 100 * sum(lengths[index] - usual for index in stalled) >= _MIN_SHARE_PCT * sum(lengths) else []


def _stall_finding(lengths: list[float], stalled: list[int], cause: str) -> Finding:
    usual = median(lengths)
    excess = [lengths[index] - usual for index in stalled]
    share = 100 * sum(excess) / sum(lengths)
    periods = {later - earlier for earlier, later in itertools.pairwise(stalled)}
    period = f", one in every {periods.pop()}," if len(periods) == 1 else ""
    which = f"{len(stalled)} of {len(lengths)} steps{period}"
    longer = f"{duration_us(fmean(excess))} longer than the usual {duration_us(usual)}"
    evidence = f"{share:.0f}% of the time is rare stalls: {which} took {longer}{cause}"
    return Finding("rare_stall", share, evidence, _STALL_ADVICE, share)
