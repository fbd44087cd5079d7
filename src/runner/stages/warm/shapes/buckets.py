"""The few sizes to pad to that waste least, exactly."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Choice:
    sizes: list[int]
    # Padding, summed over the calls.
    waste: int


def best_buckets(calls: Mapping[int, int]) -> Iterator[Choice]:
    """For one bucket, for two, and so on until each size has its own.

    The best way to end a bucket at a size is a minimum over straight lines, one for each place where the bucket before
    could end. This is dynamic programming with the convex hull trick, so each further bucket takes linear time.
    """
    sizes = sorted(calls)
    below = [0, *itertools.accumulate(calls[size] for size in sizes)]
    unpadded = sum(size * count for size, count in calls.items())
    # The least padded total of the first n sizes, and for each number of buckets where the last but one ends.
    padded = [0, *(size * count for size, count in zip(sizes, below[1:], strict=True))]
    ends: list[list[int]] = []
    while True:
        chosen = [len(sizes)]
        for earlier in reversed(ends):
            chosen.append(earlier[chosen[-1]])
        yield Choice([sizes[end - 1] for end in reversed(chosen)], padded[-1] - unpadded)
        if len(chosen) == len(sizes):
            return
        padded, previous = _one_more(sizes, below, padded, len(chosen))
        ends.append(previous)


def _one_more(sizes: list[int], below: list[int], padded: list[int], used: int) -> tuple[list[int], list[int]]:
    better, previous = list(padded), [0] * len(padded)
    envelope: deque[int] = deque()
    for end in range(used + 1, len(padded)):
        new, size = end - 1, sizes[end - 1]
        while len(envelope) > 1:
            first, second = envelope[-2], envelope[-1]
            if (padded[new] - padded[second]) * (below[second] - below[first]) > (padded[second] - padded[first]) * (
                below[new] - below[second]
            ):
                break
            envelope.pop()
        envelope.append(new)
        while (
            len(envelope) > 1
            and padded[envelope[1]] - size * below[envelope[1]] <= padded[envelope[0]] - size * below[envelope[0]]
        ):
            envelope.popleft()
        previous[end] = envelope[0]
        better[end] = padded[envelope[0]] + size * (below[end] - below[envelope[0]])
    return better, previous
