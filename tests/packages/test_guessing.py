"""Guessing a text's next tokens from its n-grams."""

import random

from runner.building.speculating import speedup_on
from runner.runtime.speculation import Guesser

COSTS = [1 + 0.06 * guesses for guesses in range(8)]


def fed(prompt, *tokens):
    guesser = Guesser()
    for call in (prompt, *([token] for token in tokens)):
        guesser.add(call)
    return guesser


def test_the_guess_is_what_followed_the_longest_match():
    assert fed([1, 2, 3, 4, 5, 6, 7, 9, 3, 8], 1, 2, 3).guess(COSTS)[:3] == [4, 5, 6]
    assert fed([1, 2], 3, 4, 3, 4, 3, 4, 3, 4, 3).guess(COSTS) == [4, 3, 4, 3, 4, 3, 4]
    assert fed([1, 2, 3], 4).guess(COSTS) == fed([]).guess(COSTS) == []


def test_nothing_is_guessed_where_more_tokens_cost_as_much_as_more_steps():
    assert fed([5] * 9, *[5] * 30).guess([1.0 + guesses for guesses in range(8)]) == []


def test_it_guesses_less_when_guesses_fail_so_that_a_random_text_loses_little():
    generator = random.Random(0)
    text = [[generator.randrange(60)] for _ in range(300)]
    assert speedup_on([text], COSTS) > 0.99
    copied = [[token for (token,) in text], *text]
    assert speedup_on([copied], COSTS) > 4.5
