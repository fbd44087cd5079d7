import pytest
import torch

from runner.packages.call import FallBack
from runner.packages.outputs import find_views, restore_views

VIEWS = {
    "itself": lambda base: base,
    "first": lambda base: base[:, 0],
    "last": lambda base: base[:, -1],
    "all but the first": lambda base: base[:, 1:],
    "the last two": lambda base: base[:, -2:, 1],
    "every other": lambda base: base[:, ::2],
    "flat": lambda base: base.flatten(1),
    "turned": lambda base: base.transpose(0, 2),
    "repeated": lambda base: base[:, :1].expand(-1, 7, -1),
}


def restored(view, shape):
    example, base = torch.randn(2, 5, 3), torch.randn(shape)
    results = [base.clone(), view(base).clone()]
    restore_views(results, find_views([example, view(example)], {}, {}), {}, [])
    return results


@pytest.mark.parametrize("name", [name for name in VIEWS if name != "repeated"])
@pytest.mark.parametrize("shape", [(1, 9, 3), (4, 6, 3)])
def test_a_view_shows_a_later_write_at_other_sizes(name, shape):
    base, view = restored(VIEWS[name], shape)
    base.normal_()
    assert torch.equal(view, VIEWS[name](base))


def test_a_view_of_a_weight_is_found():
    weight = torch.randn(1, 4, 3)
    (view,) = find_views([VIEWS["repeated"](weight)], {}, {0: weight})
    results = [VIEWS["repeated"](weight).clone()]
    restore_views(results, [view], {}, [weight])
    weight.normal_()
    assert torch.equal(results[0], VIEWS["repeated"](weight))


def test_parts_that_do_not_overlap_need_no_view_and_an_unknown_overlap_is_refused():
    base = torch.randn(4, 6)
    assert find_views(base.chunk(2, -1), {}, {}) == []
    with pytest.raises(TypeError, match="shares memory"):
        find_views([base, base.view(torch.int32)], {}, {})


def test_a_view_that_lies_elsewhere_at_these_sizes_falls_back():
    with pytest.raises(FallBack):
        restored(lambda base: base[:, base.shape[1] // 2], (2, 9, 3))
