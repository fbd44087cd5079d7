"""From the shapes that a module was called with to its axes, and to the range that its package is built for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .target import Shape

# A range reaches this many times beyond the sizes seen, and is then rounded to powers of two. The rounding also
# gives the same range, and so the same package, to runs whose inputs differ a little.
_REACH = 4
_MIN_HIGHEST_BATCH, _MIN_HIGHEST_LENGTH = 64, 512
_NAMES = {(2, 1): "sequence", (3, 1): "length", (4, 2): "height", (4, 3): "width"}

Shapes = tuple[tuple[int, ...], ...]
# A tensor's position among a call's tensors, and one of its dimensions.
Place = tuple[int, int]


@dataclass(frozen=True)
class Axes:
    # For each tensor of a call: a number or an axis for each dimension.
    template: list[list[int | str]]
    ranges: dict[str, list[int]]

    def shape_of(self, shapes: Shapes) -> Shape:
        sizes = {
            axis: size
            for names, shape in zip(self.template, shapes, strict=True)
            for axis, size in zip(names, shape, strict=True)
        }
        return tuple(sizes[axis] for axis in self.ranges)


def infer_axes(types: Sequence[str], called_with: Collection[Shapes], *, guess: bool) -> Axes:
    """Dimensions that had the same size in every call are one axis.

    With `guess`, the batch and the length of token ids are axes too if they never varied, because they usually do.
    """
    seen = sorted(called_with)
    ranks = list(map(len, seen[0]))
    sizes_at = {
        (tensor, dimension): tuple(shapes[tensor][dimension] for shapes in seen)
        for tensor, rank in enumerate(ranks)
        for dimension in range(rank)
    }
    names: dict[tuple[int, ...], str] = {}
    for (tensor, dimension), sizes in sizes_at.items():
        if len(set(sizes)) > 1:
            names.setdefault(sizes, _new_name(ranks[tensor], dimension, list(names.values())))
    axis_at = {place: names[sizes] for place, sizes in sizes_at.items() if sizes in names}
    if guess:
        with_batch = [tensor for tensor, rank in enumerate(ranks) if rank > 1]
        with_ids = [tensor for tensor, rank in enumerate(ranks) if rank == 2 and "int" in types[tensor]]
        _add_guessed_axis("batch", with_batch, 0, sizes_at, axis_at)
        _add_guessed_axis("sequence", with_ids, 1, sizes_at, axis_at)
    template: list[list[int | str]] = [
        [axis_at.get((tensor, dimension), size) for dimension, size in enumerate(shape)]
        for tensor, shape in enumerate(seen[0])
    ]
    return Axes(template, {axis: _range(axis, sizes_at[place]) for place, axis in sorted(axis_at.items())})


def _add_guessed_axis(
    axis: str, tensors: list[int], dimension: int, sizes_at: dict[Place, tuple[int, ...]], axis_at: dict[Place, str]
) -> None:
    if not tensors or axis in axis_at.values() or (tensors[0], dimension) in axis_at:
        return
    for place, sizes in sizes_at.items():
        if place[1] == dimension and sizes == sizes_at[tensors[0], dimension]:
            axis_at[place] = axis


def _new_name(rank: int, dimension: int, taken: list[str]) -> str:
    name = "batch" if dimension == 0 else _NAMES.get((rank, dimension), f"axis{dimension}")
    return name if name not in taken else f"{name}_{len(taken) + 1}"


def _range(axis: str, sizes: Collection[int]) -> list[int]:
    highest = 1 << (_REACH * max(sizes) - 1).bit_length()
    if axis == "batch":
        return [1, max(highest, _MIN_HIGHEST_BATCH), 1]
    if axis == "sequence":
        return [1, max(highest, _MIN_HIGHEST_LENGTH), 1]
    lowest = 1 << max((min(sizes) // _REACH).bit_length() - 1, 0)
    return [lowest, highest, 1]
