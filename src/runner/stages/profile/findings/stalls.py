"""Steps that take far longer than the usual one. A mean hides them, and a short window misses them."""

import itertools
from collections import Counter
from statistics import fmean, median

from runner.display.numbers import duration
from runner.inject.profiling.step_times import FIRST_STEPS, HostStep
from runner.stages.profile.measuring import Device
from runner.stages.profile.result import Finding
from runner.traces.analyses.gaps import HOST, Gap

_TIMES_THE_MEDIAN = 2.5
# A busy machine makes a step of a few milliseconds twice as long now and then.
_MIN_EXCESS_US = 50_000
_MIN_SHARE_PCT = 10
_ADVICE = "do that work less often, or in another thread or process"


def describe_gap(gap: Gap, known_function: str | None = None) -> str:
    text = duration(gap.length_us / 1e6) + ("" if gap.cause == HOST or known_function else f" of {gap.cause}")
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
        return _finding(lengths, stalled, f"; the longest gap is {describe_gap(longest)}")
    return _finding(lengths, stalled, "")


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
    return sorted([_finding(lengths, stalled, cause), *others], key=lambda finding: -finding.saving_pct)


def _stalled(lengths: list[float]) -> list[int]:
    if len(lengths) < 3:
        return []
    usual = median(lengths)
    limit = max(_TIMES_THE_MEDIAN * usual, usual + _MIN_EXCESS_US)
    stalled = [index for index, length in enumerate(lengths) if length > limit]
    return stalled if 100 * sum(lengths[index] - usual for index in stalled) >= _MIN_SHARE_PCT * sum(lengths) else []


def _finding(lengths: list[float], stalled: list[int], cause: str) -> Finding:
    usual = median(lengths)
    excess = [lengths[index] - usual for index in stalled]
    share = 100 * sum(excess) / sum(lengths)
    periods = {later - earlier for earlier, later in itertools.pairwise(stalled)}
    period = f", one in every {periods.pop()}," if len(periods) == 1 else ""
    which = f"{len(stalled)} of {len(lengths)} steps{period}"
    evidence = (
        f"{share:.0f}% of the time is rare stalls: {which} took {duration(fmean(excess) / 1e6)} longer than the usual "
        f"{duration(usual / 1e6)}{cause}"
    )
    return Finding("rare_stall", share, evidence, _ADVICE, share)
