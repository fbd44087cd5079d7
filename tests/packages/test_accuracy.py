"""The comparison with eager, on planted errors and on honest rounding."""

import copy
import importlib
import math

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.packages.accuracy import compare_outputs
from runner.packages.call import FallBack
from runner.packages.forwards import OperatorMode


def model(dtype, outputs=64, seed=0):
    torch.manual_seed(seed)
    layers = [layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64))]
    return nn.Sequential(*layers, nn.Linear(64, outputs)).to(dtype).eval(), torch.randn(4, 64).to(dtype)


@torch.no_grad()
def problem(eager, wrong, dtype=torch.float32):
    return compare_outputs([eager()], [wrong(eager())], lambda: [eager()], {dtype}).problem


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 0.99), (torch.float32, 1.002), (torch.float16, 0.95), (torch.bfloat16, 0.9)]
)
@pytest.mark.parametrize("outputs", [1, 64])
def test_a_scaled_output_fails(dtype, factor, outputs):
    module, rows = model(dtype, outputs)
    assert "differs from eager" in problem(lambda: module(rows[:1]), lambda right: right * factor, dtype)


@pytest.mark.parametrize("masked", [-1e9, -math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("columns", [1, 60])
def test_one_wrong_element_beside_masked_ones_fails(masked, columns):
    module, rows = model(torch.float32)

    def eager():
        return module(rows).masked_fill(torch.arange(64) < columns, masked)

    assert problem(eager, lambda right: right) is None
    assert problem(eager, lambda right: right.index_put((torch.tensor(2), torch.tensor(62)), right[2, 62] + 0.01))


@pytest.mark.parametrize(("right", "wrong"), [(math.nan, 0.0), (1.0, math.nan), (math.inf, 3e38), (0.0, 1e-3)])
def test_a_lost_or_made_up_special_value_fails(right, wrong):
    assert problem(lambda: torch.tensor([1.0, right]), lambda _: torch.tensor([1.0, wrong]))
    assert problem(lambda: torch.tensor([1.0, right]), lambda same: same) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("outputs", [1, 64])
@torch.no_grad()
def test_a_more_exact_result_passes_also_where_it_is_one_number_near_zero(dtype, outputs):
    for seed in range(20):
        module, rows = model(dtype, outputs, seed)
        # The first output is then small beside the numbers that it is made of.
        module[-1].bias[0] -= module(rows[:1])[0, 0] * 0.9
        exact = model(dtype, outputs, seed)[0].double()
        exact.load_state_dict(module.state_dict())
        result = exact(rows[:1].double()).to(dtype)
        assert problem(lambda: module(rows[:1]), lambda _: result, dtype) is None  # noqa: B023


LAYERS = {
    "conv1d": lambda: nn.Conv1d(8, 8, 3),
    "conv2d": lambda: nn.Conv2d(2, 2, 3),
    "transposed": lambda: nn.ConvTranspose1d(8, 8, 3),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "prelu": nn.PReLU,
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3)),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_kind_of_layer_gets_a_reference(layer, mode):
    torch.manual_seed(0)
    module, rows = nn.Sequential(nn.Linear(8, 8), LAYERS[layer]()).eval(), torch.randn(2, 8, 8)
    exact = copy.deepcopy(module).double()

    def eager():
        # This rounds away all but three digits.
        return [module(rows) + 3e4 - 3e4]

    with mode():
        result = exact(rows.double()).float()
        comparison = compare_outputs(eager(), [result], eager, {torch.float32})
        assert comparison.difference > 1e-4 and comparison.problem is None
        assert compare_outputs(eager(), [result * 0.9], eager, {torch.float32}).problem


def test_a_whole_number_may_differ_only_at_a_near_tie():
    scores = torch.rand(500, 3).tril(1) + 0.1
    scores[0] = torch.tensor([0.7, 0.7, 0.2])

    def changed(row):
        return lambda right: right.index_put((torch.tensor(row),), (right[row] + 1) % 2)

    assert problem(lambda: scores.argmax(1), changed(0)) is None
    assert "1 of its whole numbers" in problem(lambda: scores.argmax(1), changed(1))


def test_another_shape_type_or_count_fails():
    one = torch.ones(2)
    for wrong in ([one[:1]], [one.double()], [one, one]):
        assert compare_outputs([one], wrong, list, set()).problem


class Results(OperatorMode):
    """The name, device and size of what each operator makes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.seen.append((operator.__name__, result.device.type, result.numel()))
        return result


def test_noise_is_drawn_on_the_device_of_its_tensor(monkeypatch):
    # The meta device stands for a GPU, but has no generator.
    generator = torch.Generator
    importlib.import_module("torch._dynamo")
    monkeypatch.setattr(torch, "Generator", lambda device="cpu": generator())
    weight = torch.ones(8, device="meta")

    def eager():
        weight.sin()
        return [torch.tensor([1])]

    with Results() as results:
        compare_outputs(eager(), [torch.tensor([2])], eager, set())
    assert {device for name, device, _ in results.seen if name.startswith("randn")} == {"meta"}


def test_a_lack_of_memory_is_no_verdict_on_a_package():
    def run_eager():
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(FallBack, match="memory"):
        compare_outputs([torch.ones(9)], [torch.ones(9) + 1e-3], run_eager, set())


@pytest.mark.parametrize("mask_rows", [None, 1, 1500])
def test_the_reference_never_holds_all_scores_of_an_attention(mask_rows):
    torch.manual_seed(0)
    query, key = torch.randn(1, 8, 1500, 4), torch.randn(1, 2, 1600, 4)
    mask = mask_rows and torch.rand(1, 1, mask_rows, 1600) > 0.5

    def attend(query, key):
        options = {"is_causal": mask is None, "scale": 0.3, "enable_gqa": True}
        return nn.functional.scaled_dot_product_attention(query, key, key, mask, **options)

    def eager():
        return [attend(query * 1, key) + 3e4 - 3e4]

    expected, exact = eager(), attend(query.double(), key.double()).float()
    # A GPU has no other kernel for float64.
    with sdpa_kernel(SDPBackend.MATH), Results() as results:
        comparison = compare_outputs(expected, [exact], eager, set())
    assert comparison.difference > 1e-3 and comparison.problem is None
    assert max(size for *_, size in results.seen) < 8 * 1500 * 1600
    assert compare_outputs(expected, [exact * 0.9], eager, set()).problem


def test_on_a_gpu_another_rounding_to_tf32_passes_and_an_error_does_not(monkeypatch):
    torch.manual_seed(0)
    weights = torch.randn(16, 16, 16, 3) / 4
    rows = torch.randn(1, 16, 256)

    def net(noise):
        hidden = rows
        for weight in weights:
            hidden = nn.functional.conv1d(hidden, weight, padding=1).tanh()
            if hidden.dtype == torch.float32:
                hidden = hidden * (1 + noise * torch.randn_like(hidden))
        return [hidden]

    expected, actual = net(3e-4), net(3.6e-4)
    assert compare_outputs(expected, actual, lambda: net(3e-4), set()).problem
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert compare_outputs(expected, actual, lambda: net(3e-4), set()).problem is None
    assert compare_outputs(expected, [actual[0] * 0.95], lambda: net(3e-4), set()).problem
    # A model without TF32 gets no more room.
    assert compare_outputs([rows.sin()], [rows.sin() * 1.002], lambda: [rows.sin()], set()).problem
