"""Which of a log's or a find-db's convolutions PyTorch can hand to MIOpen again. Needs no torch."""

from collections import Counter

from runner.backends.rocm.keys import CHANNELS_LAST_LAYOUTS, DEFAULT_LAYOUTS, TORCH_TYPES, ConvProblem
from runner.backends.rocm.logs import Problems, read_problems
from runner.display.numbers import count
from runner.errors import Refused
from runner.formats.files import absolute
from runner.stages.warm.shapes.plan import PROBLEM_AXIS, Plan, Shape
from runner.workload.grid_settings import GridSettings

NETWORK = "convolutions"


def listed_problems(grid: GridSettings) -> Problems | None:
    """None unless the grid's file is a log or a find-db."""
    return read_problems(absolute(grid.file)) if grid.file else None


def why_not_replayable(problem: ConvProblem) -> str | None:
    dimensions = len(problem.kernel)
    (channels, size), (out_channels, out_size) = problem.input_and_output()
    if problem.dtype not in TORCH_TYPES:
        return f"PyTorch sends MIOpen no {problem.dtype}"
    if problem.layout not in (DEFAULT_LAYOUTS[dimensions], CHANNELS_LAST_LAYOUTS[dimensions]):
        return "PyTorch has no such layout"
    if problem.bias or problem.suffix:
        return "PyTorch never asks for a fused bias or a cast"
    if problem.groups > 1 and set(problem.dilation) != {1}:
        return "PyTorch runs dilated grouped convolutions itself"
    sizes = (
        channels,
        out_channels,
        problem.batch,
        problem.groups,
        *size,
        *out_size,
        *problem.kernel,
        *problem.stride,
        *problem.dilation,
    )
    if min(sizes) < 1 or channels % problem.groups or out_channels % problem.groups:
        return "its sizes make no convolution"
    along = zip(size, problem.kernel, problem.padding, problem.stride, problem.dilation, strict=True)
    expected = tuple((length + 2 * pad - gap * (width - 1) - 1) // step + 1 for length, width, pad, step, gap in along)
    return None if expected == out_size else "its output's size does not follow from its input's"


def replayable(found: Problems) -> list[ConvProblem]:
    """The most frequent first. A problem's number in a plan is its place here, from 1."""
    return [problem for problem, _ in found.calls.most_common() if not why_not_replayable(problem)]


def replay_plan(found: Problems) -> Plan:
    reasons = Counter(filter(None, map(why_not_replayable, found.calls)))
    notes = [f"{count(number, 'problem')} left out: {reason}" for reason, number in reasons.items()]
    if found.unreadable_lines:
        notes.append(f"{count(found.unreadable_lines, 'line')} left out: not a whole command or key")
    calls: dict[Shape, int] = {
        (number,): found.calls[problem] for number, problem in enumerate(replayable(found), start=1)
    }
    if not calls:
        raise Refused(f"shape_grid.file has no convolution to replay: {'; '.join(notes)}")
    return Plan.listing(NETWORK, (PROBLEM_AXIS,), calls, notes)
