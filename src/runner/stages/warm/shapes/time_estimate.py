"""How long the shapes of an eager pass will take."""

import math
import statistics

from runner.stages.warm.shapes.plan import Shape


class Pace:
    """Time left, by linear regression of time on size: the search time is constant, and computing grows."""

    def __init__(self, pending: dict[str, list[Shape]]) -> None:
        self._shapes_left = {name: len(shapes) for name, shapes in pending.items()}
        self._size_left = {name: sum(map(math.prod, shapes)) for name, shapes in pending.items()}
        self._seen: dict[str, list[tuple[int, float]]] = {name: [] for name in pending}

    def add(self, network: str, shape: Shape, seconds: float | None) -> None:
        self._shapes_left[network] -= 1
        self._size_left[network] -= math.prod(shape)
        if seconds is not None:
            self._seen[network].append((math.prod(shape), seconds))

    def left_s(self) -> float:
        return sum(self._time(name, self._shapes_left[name], self._size_left[name]) for name in self._seen)

    def expected_s(self, network: str, shape: Shape) -> float:
        return self._time(network, 1, math.prod(shape))

    def _time(self, network: str, shapes: int, size: int) -> float:
        seen = self._seen[network]
        if not seen:
            return 0.0
        sizes, times = zip(*seen[max(len(seen) - 200, min(len(seen) - 1, 1)) :], strict=True)
        slope = statistics.linear_regression(sizes, times).slope if len(set(sizes)) > 1 else 0.0
        slope = min(max(slope, 0.0), sum(times) / sum(sizes))
        return float((sum(times) - slope * sum(sizes)) / len(times) * shapes + slope * size)
