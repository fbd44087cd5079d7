import torch

from runner.serving.parity import compare


def test_a_difference_is_judged_against_the_spread_not_the_size():
    flat = 0.5 + 1e-3 * torch.linspace(0, 1, 100)
    assert compare([flat], [flat.flip(0)], {torch.float32}).problem
    assert not compare([flat], [flat + 6e-8], {torch.float32}).problem


def test_a_nan_or_another_shape_never_passes():
    values = torch.arange(4.0)
    assert compare([values], [values * torch.nan], set()).problem
    assert compare([values], [values[:3]], set()).problem
