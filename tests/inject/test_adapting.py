"""The adapter, in this process: with any warmed set, a convolution gives what it gives without it."""

import itertools
import math
from contextlib import contextmanager

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from runner.backends.rocm.adapting import MAX_GROWTH, MAX_PIECES, WarmedProblems
from runner.backends.rocm.problems import ConvCall, has_channels_last_strides, problem_of
from runner.inject.environment import ExecSettings
from runner.inject.miopen import ConvolutionRouter, convolve_without_library

COMPUTE = torch.library.get_kernel("aten::_convolution", "CPU")


@contextmanager
def routed(folder, keys):
    """Yields a list that gets the key and the library switch of each convolution below the adapter."""
    (folder / "keys.txt").write_text("\n".join(keys))
    router = ConvolutionRouter(ExecSettings(str(folder), logs_misses=False, find_db=str(folder / "keys.txt")))
    seen = []

    def below(*arguments):
        problem = problem_of(ConvCall(*arguments[:9]))
        seen.append((problem and problem.key(), arguments[11]))
        return COMPUTE.call_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("convolution", router.run, "CPU")
        library.impl("_convolution", below, "CPU")
        yield seen


def laid_out(tensor, layout):
    if layout == "channels_last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "sliced":
        return torch.cat([tensor, tensor], dim=-1)[..., : tensor.shape[-1]]
    return tensor


@st.composite
def convolutions(draw):
    """A call, and some larger calls of the same layer."""
    dimensions = draw(st.integers(1, 3))

    def sizes(lowest, highest):
        return draw(st.lists(st.integers(lowest, highest), min_size=dimensions, max_size=dimensions))

    transposed, groups = draw(st.booleans()), draw(st.sampled_from([1, 1, 2, 3]))
    kernel, stride, padding = sizes(1, 3), sizes(1, 3), sizes(0, 2)
    dilation = sizes(1, draw(st.sampled_from([1, 2])))
    channels, out_channels = groups * draw(st.integers(1, 3)), groups * draw(st.integers(1, 3))
    size = [length + 4 for length in sizes(1, 6)]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))

    def tensor(*shape):
        # Small whole numbers add up exactly in any order, so results must be equal and not only close.
        return torch.randint(-3, 4, shape, generator=generator).float()

    ends = (channels, out_channels // groups) if transposed else (out_channels, channels // groups)
    layouts = st.sampled_from(["contiguous", "channels_last", "sliced"])
    weight, layout = laid_out(tensor(*ends, *kernel), draw(layouts)), draw(layouts)
    bias = tensor(out_channels) if draw(st.booleans()) else None

    def call(batch, lengths):
        extra = [draw(st.integers(0, step - 1)) if transposed else 0 for step in stride]
        source = laid_out(tensor(batch, channels, *lengths), layout)
        return ConvCall(source, weight, bias, stride, padding, dilation, transposed, extra, groups)

    others = [
        call(draw(st.integers(1, 5)), [length + more for length, more in zip(size, sizes(0, 3), strict=True)])
        for _ in range(draw(st.integers(0, 4)))
    ]
    return call(draw(st.integers(1, 7)), size), others


def output_and_gradients(call):
    leaves = [tensor.detach().requires_grad_() for tensor in call[:3] if tensor is not None]
    output = torch.convolution(*leaves, *call[len(leaves) :])
    weights = torch.arange(output.numel()).remainder(5).view(output.shape)
    return [output, *torch.autograd.grad((output * weights).sum(), leaves)]


@settings(max_examples=400)
@given(convolutions(), st.sampled_from("01"))
def test_outputs_strides_and_gradients_equal_the_plain_ones(tmp_path_factory, drawn, keeps_channels_last):
    call, others = drawn
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", keeps_channels_last)
        keys = {problem.key() for other in others if (problem := problem_of(other))}
        plain = output_and_gradients(call)
        with routed(tmp_path_factory.getbasetemp(), keys) as seen:
            adapted = output_and_gradients(call)
    for ours, theirs in zip(adapted, plain, strict=True):
        assert torch.equal(ours, theirs)
    assert adapted[0].stride() == plain[0].stride()
    # Whatever reaches the library is warmed.
    may_be_a_product = call.weight.dim() == 5 and tuple(call.stride) == call.weight.shape[2:]
    assert seen or may_be_a_product
    assert all(key in keys for key, uses_library in seen if key and uses_library)


def key(batch, height, width):
    return f"3-{height}-{width}-1x1-2-{height}-{width}-{batch}-0x0-1x1-1x1-0-NCHW-FP32-F"


SHAPES = st.tuples(st.integers(1, 6), st.integers(1, 8), st.integers(1, 8))


@settings(max_examples=300)
@given(SHAPES, st.lists(SHAPES, max_size=5))
@example((6, 4, 4), [(4, 4, 4), (3, 4, 4)])
def test_the_choice_is_the_cheapest_of_all_combinations(shape, warmed):
    batch, height, width = shape
    large_enough = [other for other in warmed if other[1] >= height and other[2] >= width]
    costs = [
        sum(map(math.prod, pieces))
        for number in range(1, batch + 1)
        for pieces in itertools.combinations_with_replacement(large_enough, number)
        if sum(piece[0] for piece in pieces) >= batch
    ]
    least_growth = min(costs, default=math.inf) / math.prod(shape)
    adaptation = WarmedProblems(key(*other) for other in warmed).adapt(key(*shape))
    assert (adaptation and adaptation.growth) == (least_growth if least_growth <= MAX_GROWTH else None)


def test_a_batch_is_split_into_few_pieces_and_broken_lines_are_passed_over():
    warmed = WarmedProblems([key(1, 4, 4), key(6, 4, 4), "3-4-4-1x", key("x", 4, 4), key(2, 0, 4), key(2, "", 4)])
    assert [piece.batch for piece in warmed.adapt(key(13, 4, 4)).pieces] == [6, 6, 1]
    assert len(warmed.adapt(key(6 * MAX_PIECES, 4, 4)).pieces) == MAX_PIECES
    assert warmed.adapt(key(6 * MAX_PIECES + 1, 4, 4)) is None


@given(st.lists(st.integers(1, 3), min_size=4, max_size=5), st.randoms(use_true_random=False))
def test_the_layout_is_judged_as_torch_judges_it(shape, random):
    tensor = torch.empty(shape).permute(random.sample(range(len(shape)), len(shape)))[..., :: random.choice([1, 2])]
    suggested = torch._C._conv_determine_backend_memory_format(tensor, tensor, torch._C._ConvBackend.Mkldnn)
    assert has_channels_last_strides(tensor) == (suggested != torch.contiguous_format)


def test_autocast_is_adapted_in_the_type_that_it_casts_to(tmp_path):
    layer, source = torch.nn.Conv2d(3, 2, 1), torch.randn(1, 3, 4, 5)
    warmed = key(1, 4, 6).replace("FP32", "BF16")
    with torch.autocast("cpu"):
        plain = layer(source)
        with routed(tmp_path, [warmed, key(1, 4, 5)]) as seen:
            assert torch.equal(layer(source), plain)
    assert seen == [(warmed, True)]


def test_a_warmed_call_is_not_taken_for_another_with_the_same_tensors(tmp_path):
    source, weight = torch.ones(1, 3, 4, 4), torch.ones(2, 3, 1, 1)
    with routed(tmp_path, [key(1, 4, 4)]) as seen:
        for stride in (1, 1, 2):
            torch.conv2d(source, weight, stride=stride)
    assert [uses_library for _, uses_library in seen] == [True, True, False]


def test_a_wrong_call_raises_its_own_error_and_is_not_called_our_fault(tmp_path, capfd):
    weight = torch.ones(2, 3, 1, 1)
    transposed = "2-4-6-1x1-3-8-12-1-0x0-2x2-1x1-0-NCHW-FP32-B"
    with routed(tmp_path, [key(1, 4, 6), transposed]):
        with pytest.raises(RuntimeError, match=r"expected input\[1, 4, 4, 5\] to have 3 channels"):
            torch.conv2d(torch.ones(1, 4, 4, 5), weight)
        with pytest.raises(RuntimeError, match="output padding must be smaller"):
            torch.conv_transpose2d(torch.ones(1, 2, 3, 5), weight, stride=2, output_padding=2)
        assert torch.conv2d(torch.ones(0, 3, 4, 5), weight).shape == (0, 2, 4, 5)
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_module_keeps_none_of_the_padding(tmp_path):
    layer = torch.nn.Conv2d(3, 2, 1)
    with routed(tmp_path, [key(1, 4, 6)]):
        traced = torch.jit.trace(layer, torch.randn(1, 3, 4, 5))
    source = torch.randn(2, 3, 9, 9)
    assert torch.equal(traced(source), layer(source))


@pytest.mark.parametrize("kernel", [(1, 1, 1), (2, 4, 3)])
def test_a_patch_embedding_that_misses_is_one_matrix_product(kernel):
    source, weight, bias = (
        torch.randn(5, 3, *(2 * size + 1 for size in kernel)),
        torch.randn(4, 3, *kernel),
        torch.randn(4),
    )
    call = ConvCall(source, weight, bias, kernel, [0], [1], False, [0], 1)
    with torch.profiler.profile() as profile:
        output = convolve_without_library(call, torch.contiguous_format)
    expected = torch.convolution(*call)
    torch.testing.assert_close(output, expected, check_stride=True, atol=1e-4, rtol=1e-4)
    assert not any("conv" in event.name for event in profile.events())
