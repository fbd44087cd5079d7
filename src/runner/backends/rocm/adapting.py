"""Chooses the warmed problems that can stand in for an unwarmed one. `exec` runs this choice, and warm predicts it."""

import bisect
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

# The padding limit: an adapted convolution does at most this many times its own arithmetic.
MAX_GROWTH = 4
# Each piece of a split batch is one more kernel launch.
MAX_PIECES = 64
_REMEMBERED = 2**16

Size = tuple[int, ...]


class Piece(NamedTuple):
    """The sizes of one warmed problem. Pieces sort from the cheapest to the most expensive."""

    # Positions that the filter visits in one sample. The arithmetic is proportional to this.
    positions: int
    in_size: Size
    out_size: Size
    batch: int


class Adaptation(NamedTuple):
    # They take the batch's samples in this order, and the last one may have room left.
    pieces: tuple[Piece, ...]
    # Their arithmetic divided by that of the problem itself.
    growth: float


class _Key(NamedTuple):
    # All that a warmed problem must share: channels, filter, padding, stride, dilation, layout, type and so on.
    family: str
    in_size: str
    out_size: str
    batch: str


class WarmedProblems:
    """Safe for threads and forks without a lock: a race only computes the same answer twice."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = set(keys)
        # Both are built on first use, so a program whose problems are all warmed never pays for them.
        self._keys_by_channels: dict[str, list[str]] | None = None
        self._pieces: dict[str, list[Piece]] = {}
        self._cheapest_by_batch = functools.lru_cache(_REMEMBERED)(self._find_cheapest_by_batch)

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: str) -> None:
        if key in self._keys:
            return
        self._by_channels().setdefault(key.partition("-")[0], []).append(key)
        self._keys.add(key)
        self._pieces.pop(_split(key).family, None)
        self._cheapest_by_batch.cache_clear()

    def adapt(self, key: str) -> Adaptation | None:
        """The cheapest way to run a problem as warmed ones, or None if that is past the padding limit."""
        family, in_size, out_size, batch_text = _split(key)
        positions, candidates = self._cheapest_by_batch(family, in_size, out_size)
        batch = int(batch_text)
        usable = [piece for piece in candidates if piece.batch * MAX_PIECES >= batch]
        if not usable or batch < 1:
            return None
        cost, chosen = _split_batch(batch, tuple((piece.batch, piece.positions) for piece in usable))
        growth = cost / (batch * positions)
        if growth > MAX_GROWTH:
            return None
        return Adaptation(tuple(usable[index] for index in chosen), growth)

    def _find_cheapest_by_batch(self, family: str, in_size: str, out_size: str) -> tuple[int, list[Piece]]:
        """The problem's own positions, and for each warmed batch size the cheapest problem that is large enough."""
        unpadded = _piece(_Key(family, in_size, out_size, "1"))
        pieces = self._pieces_of(family)
        first = bisect.bisect_left(pieces, (unpadded.positions,))
        last = bisect.bisect_left(pieces, (MAX_GROWTH * unpadded.positions + 1,))
        batches = {piece.batch for piece in pieces[first:last]}
        cheapest: dict[int, Piece] = {}
        for piece in pieces[first:last]:
            if piece.batch in cheapest:
                continue
            if all(map(operator.ge, piece.in_size + piece.out_size, unpadded.in_size + unpadded.out_size)):
                cheapest[piece.batch] = piece
                if len(cheapest) == len(batches):
                    break
        return unpadded.positions, sorted(cheapest.values(), key=lambda piece: -piece.batch)

    def _pieces_of(self, family: str) -> list[Piece]:
        pieces = self._pieces.get(family)
        if pieces is None:
            # Splitting every key of a large find-db would delay the program's first call.
            channels, _, _, ending = family.split("-", 3)
            similar = (_split(key) for key in self._by_channels().get(channels, ()) if key.endswith(ending))
            pieces = [_piece(parts) for parts in similar if parts.family == family and _has_sizes(parts)]
            pieces = self._pieces[family] = sorted(piece for piece in pieces if piece.positions and piece.batch)
        return pieces

    def _by_channels(self) -> dict[str, list[str]]:
        if self._keys_by_channels is None:
            groups = defaultdict(list)
            for key in list(self._keys):
                groups[key.partition("-")[0]].append(key)
            self._keys_by_channels = dict(groups)
        return self._keys_by_channels


def _has_sizes(parts: _Key) -> bool:
    """A killed process can leave a broken line, which is no problem that anyone can ask for."""
    return (parts.in_size + parts.out_size + parts.batch).replace("-", "").isdecimal()


def arithmetic(key: str) -> int:
    parts = _split(key)
    return int(parts.batch) * _piece(parts).positions * _weight_count(parts.family)


@functools.lru_cache(_REMEMBERED)
def _weight_count(family: str) -> int:
    in_channels, kernel, out_channels, _ = family.split("-", 3)
    groups = int(family.partition("_g")[2].partition("_")[0] or 1)
    return int(in_channels) // groups * int(out_channels) * math.prod(map(int, kernel.split("x")))


def _split(key: str) -> _Key:
    """Several times faster than `ConvProblem.parse`, which matters for a large find-db."""
    # The first field with an x is the filter's size, and it follows the input's channels and size.
    dimensions = key.count("-", 0, key.find("x")) - 1
    fields = key.split("-", 2 * dimensions + 4)
    if len(fields) < 2 * dimensions + 5 or dimensions < 2:
        return _Key("", "", "", "")
    kernel, out_channels = fields[dimensions + 1 : dimensions + 3]
    return _Key(
        f"{fields[0]}-{kernel}-{out_channels}-{fields[-1]}",
        "-".join(fields[1 : dimensions + 1]),
        "-".join(fields[dimensions + 3 : -2]),
        fields[-2],
    )


def _piece(parts: _Key) -> Piece:
    in_size, out_size = _size(parts.in_size), _size(parts.out_size)
    is_forward = parts.family.rpartition("-")[2].startswith("F")
    return Piece(math.prod(out_size if is_forward else in_size), in_size, out_size, int(parts.batch))


@functools.lru_cache(_REMEMBERED)
def _size(text: str) -> Size:
    return tuple(int(length or 0) for length in text.split("-"))


@functools.lru_cache(_REMEMBERED)
def _split_batch(batch: int, choices: tuple[tuple[int, int], ...]) -> tuple[int, tuple[int, ...]]:
    """The least cost of covering a batch, and the indices of the choices that give it, largest batch first.

    A choice is a batch size and its positions. This is the coin change problem, solved by dynamic programming.
    Among equal costs, fewer pieces win.
    """
    best = [(0, 0, 0)]
    for samples in range(1, batch + 1):
        options = []
        for index, (size, positions) in enumerate(choices):
            cost, pieces, _ = best[max(samples - size, 0)]
            options.append((cost + size * positions, pieces + 1, index))
        best.append(min(options))
    chosen = []
    samples = batch
    while samples > 0:
        chosen.append(best[samples][2])
        samples -= choices[chosen[-1]][0]
    return best[batch][0], tuple(sorted(chosen))
