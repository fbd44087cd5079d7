"""Guessing a text's next tokens from its own n-grams (prompt lookup). Only counts decide, and never the clock."""

from collections.abc import Iterable, Sequence

_LONGEST_SEARCH = 4
_MAX_KEPT = 2**16
_CHARACTERS = 0x110000
# By the length of the n-gram that has matched: how often the token after it is right, before this text has shown it.
_FIRST_CHANCES = (0.0, 0.15, 0.35, 0.5, 0.65, 0.75, 0.85)
# They count as this many tries.
_FIRST_TRIES = 3


class Guesser:
    """For one request. It learns from each token, also where no pass was spent on the guess."""

    def __init__(self) -> None:
        # One character for each token, so that `rfind` does the search.
        self._text = ""
        # Where the text went on after an earlier n-gram like its end, and the length of that n-gram.
        self._source = 0
        self._matched = 0
        self._hits = [chance * _FIRST_TRIES for chance in _FIRST_CHANCES]
        self._tries = [_FIRST_TRIES] * len(_FIRST_CHANCES)

    def add(self, tokens: Iterable[int]) -> None:
        """The tokens of one call."""
        new = "".join(chr(token % _CHARACTERS) for token in tokens)
        is_hit = False
        if len(new) == 1 and self._matched:
            is_hit = self._text[self._source] == new
            level = min(self._matched, len(_FIRST_CHANCES) - 1)
            self._tries[level] += 1
            self._hits[level] += is_hit
        self._text += new
        if is_hit and self._matched >= _LONGEST_SEARCH:
            self._source += 1
            self._matched += 1
        else:
            self._search()

    def _search(self) -> None:
        text = self._text = self._text[-_MAX_KEPT:]
        self._matched = 0
        for length in range(_LONGEST_SEARCH, 0, -1):
            found = text.rfind(text[-length:], 0, len(text) - 1)
            if found >= 0:
                self._source = found + length
                self._matched = length
                return

    def guess(self, pass_costs: Sequence[float]) -> list[int]:
        """As many as give the most tokens for the time. `pass_costs` are the times for 1, 2, 3... tokens."""
        best_rate = 1 / pass_costs[0]
        best_count = 0
        expected = chance = 1.0
        for count in range(1, len(pass_costs) if self._matched else 0):
            level = min(self._matched + count - 1, len(_FIRST_CHANCES) - 1)
            chance *= self._hits[level] / self._tries[level]
            expected += chance
            if expected / pass_costs[count] > best_rate:
                best_rate = expected / pass_costs[count]
                best_count = count
        # A text that repeats itself soon goes on in the same way beyond its end.
        following = self._text[self._source : self._source + best_count] * best_count
        return list(map(ord, following[:best_count]))
