"""Each operator in the table gives eager's result on edge values and sizes, or makes the call fall back to eager.

All cases are in one graph, so that each engine builds once. Each has its own input, and only one input at a time holds
edge values: a check that fails for one case would otherwise hide a wrong result of another.
"""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from runner.building.graphs.export import Export
from runner.building.graphs.graph_nodes import name_of
from runner.building.graphs.safe_graph import with_tested_operators
from runner.building.target import Target
from runner.building.trial_calls import Behaviour
from runner.packages import outputs
from runner.packages.call import Call, FallBack
from runner.packages.engines import operators
from runner.packages.engines.registry import ENGINE_NAMES, engine_named
from runner.packages.inputs import Inputs, TensorSpec
from runner.runtime.code import BoundCode

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("operators")]
CPU = torch.device("cpu")
INF, NAN = math.inf, math.nan
W = torch.linspace(-1, 1, 64).view(8, 8).sin()
KERNELS = {rank: W.flatten()[: 4 * 2**rank].clone().view(2, 2, *[2] * rank) for rank in (1, 2, 3)}
ROW, TWO, SCALE, TABLE = W[0].clone(), W[0, :2].clone(), W[1, :2].abs() + 1, W.repeat(2, 1)


def image(x):
    return x.unflatten(1, (2, 2, 2)).repeat(1, 1, 2, 3)


def line(x):
    """The free size is the length here."""
    return x.t().unflatten(0, (4, 2))


def attend(x, **options):
    heads = x.unflatten(1, (2, 4)).transpose(0, 1)[None]
    return F.scaled_dot_product_attention(heads, heads, heads, **options)


def written(x, write):
    copy = x.clone()
    write(copy)
    return copy


UNARY = "abs neg square isnan isinf exp expm1 log log1p reciprocal rsqrt sqrt ceil floor round sign cos sin erf tanh"
ACTIVATIONS = "elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 silu softplus"
BINARY = "add sub rsub mul div eq ne lt le gt ge maximum minimum"
REDUCING = "sum mean cumsum amax amin argmax argmin max min std var softmax log_softmax sort"
# Functions of a float tensor with a free number of rows and 8 columns.
FLOATS = {
    **{name: getattr(torch, name) for name in (*UNARY.split(), "sigmoid")},
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
    **{name: lambda x, name=name: getattr(torch, name)(x, x.flip(1)) for name in BINARY.split()},
    **{name: lambda x, name=name: getattr(torch, name)(x, 1) for name in REDUCING.split()},
    "whole reductions": lambda x: (x.max(), x.min(), x.argmax()),
    "pow": lambda x: (x**2, x**3, x**0.5, x**-1, 2**x),
    "float remainder": lambda x: (x % 3, x.fmod(3), x // 2, x.div(2, rounding_mode="trunc")),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "prelu": lambda x: F.prelu(x, ROW),
    "clamp": lambda x: (x.clamp(-1, 1), x.clamp_min(0), x.clamp_max(0)),
    "in place": lambda x: (x + 1).relu_().mul_(2).log1p_(),
    "a gate": lambda x: x * x.sigmoid(),
    "a NaN from inside": lambda x: (x / x.sum(1, keepdim=True)).relu(),
    "norm": lambda x: (F.normalize(x), torch.linalg.vector_norm(x, 1, 1)),
    "topk": lambda x: x.topk(3),
    "casts": lambda x: (x.clamp(-99, 99).long(), x.bool(), x.type_as(x > 0)),
    "logic": lambda x: [
        f(x > 0, x < 1) for f in (torch.logical_and, torch.logical_or, torch.bitwise_and, torch.bitwise_or)
    ],
    "masks": lambda x: ((x > 0) & (x < 1) | ~(x > 2), (x > 0).logical_not(), (x > 0).all(1), (x > 0).any(1)),
    "masks in place": lambda x: (x > 0).__iand__(x < 2).__ior__(x < -1),
    "products": lambda x: (
        F.linear(x, W, ROW),
        x @ W,
        x.mm(W),
        torch.addmm(ROW, x, W),
        torch.einsum("ab,bc->ac", x, W),
    ),
    "batched products": lambda x: (x[None].bmm(W[None]), torch.baddbmm(ROW, x[None], W[None])),
    "layer_norm": lambda x: F.layer_norm(x, [8], ROW, ROW),
    "batch_norm": lambda x: F.batch_norm(image(x), TWO, SCALE, TWO, TWO),
    "group_norm": lambda x: F.group_norm(image(x), 1, TWO, TWO),
    "instance_norm": lambda x: F.instance_norm(image(x)),
    "conv1d": lambda x: (F.conv1d(line(x), KERNELS[1], TWO, 2, 1), F.conv_transpose1d(line(x), KERNELS[1], stride=2)),
    "conv2d": lambda x: (
        F.conv2d(image(x), KERNELS[2], TWO, padding=1),
        F.conv_transpose2d(image(x), KERNELS[2], stride=2),
    ),
    "conv3d": lambda x: (
        F.conv3d(image(x)[..., None].repeat(1, 1, 1, 1, 2), KERNELS[3]),
        F.conv_transpose3d(image(x)[..., None], KERNELS[3], stride=2, output_padding=1),
    ),
    "max_pool": lambda x: (F.max_pool1d(x[None], 3, 2, 1), F.max_pool2d(image(x), 3, 2, ceil_mode=True)),
    "avg_pool": lambda x: (F.avg_pool1d(line(x), 3, 2, 1), F.avg_pool2d(image(x), 3, 2, 1, count_include_pad=False)),
    "adaptive pool": lambda x: (F.adaptive_avg_pool1d(line(x), 1), F.adaptive_avg_pool2d(image(x), (2, 3))),
    "nearest": lambda x: [F.interpolate(line(x), **how) for how in ({"size": 64}, {"size": 7}, {"scale_factor": 3})],
    "nearest 2d": lambda x: (F.interpolate(image(x), scale_factor=2), F.interpolate(line(x)[None], size=(3, 46))),
    "linear resize": lambda x: [F.interpolate(line(x), 10, mode="linear", align_corners=way) for way in (True, False)],
    "bilinear": lambda x: F.interpolate(image(x), scale_factor=2, mode="bilinear"),
    "attention": lambda x: (attend(x), attend(x, is_causal=True, scale=0.3)),
    "masked attention": lambda x: attend(x.clamp(-3, 3), attn_mask=(x[:, :1] > 0) & (x[:, 1] > -1)),
    "attention with a bias": lambda x: attend(
        x.clamp(-3, 3), attn_mask=(x[:, :1] + x[:, 1]).masked_fill(x[:, :1] < 0, -INF)
    ),
    "attention and a view of its result": lambda x: attend(x.clamp(-3, 3)).transpose(1, 2).view(1, -1, 8),
    "masked max": lambda x: x.masked_fill(torch.arange(8) > 5, -3e38).max(1),
    "masked softmax": lambda x: x.masked_fill(x <= 0, -INF).softmax(1),
    # Ordinary inputs make a NaN in these, which `where` leaves out. T5 and MPNet number their distances so.
    "discarded root": lambda x: torch.where(x > 0, x.sqrt() * 2, x).relu(),
    "discarded logarithm": lambda x: torch.where(x < 1, 0, (x.log() * 3).long() + 1),
    "views": lambda x: (
        x.view(-1, 4),
        x.flatten(),
        x.reshape(-1),
        x.t().contiguous(),
        x.T,
        x.permute(1, 0),
        x.movedim(0, 1),
        x.view_as(x),
    ),
    "parts": lambda x: (
        *x.chunk(2, 1),
        *x.split(3, 1),
        *x.split([1, 7], 1),
        *x.unbind(1),
        x.narrow(1, 2, 3),
        x[:, 1::3],
        x[...],
    ),
    "joins": lambda x: (
        torch.cat([x, x]),
        torch.stack([x, x], 1),
        x.repeat_interleave(2, 1),
        x[:, :1].expand_as(x),
        x[None].squeeze(0),
    ),
    "shifts": lambda x: (
        x.roll(3, 1),
        x.roll(-1, 0),
        x.tril(),
        x.triu(1),
        F.pixel_shuffle(x.view(-1, 4, 2, 1), 2),
        x[:, :1].expand(-1, 3),
    ),
    "pad": lambda x: [F.pad(x[None], (2, 1), mode) for mode in ("constant", "reflect", "replicate")],
    "constant_pad_nd": lambda x: torch.constant_pad_nd(x, (1, -2), 1.5),
    "choices": lambda x: (torch.where(x > 0, x, 1.0), x.masked_fill(x > 0, 2.0), F.dropout(x, 0.5, False), x.detach()),
    "new": lambda x: (
        x.new_zeros(2),
        x.new_ones(2),
        x.new_full((2,), 3.0),
        torch.zeros_like(x),
        torch.ones_like(x),
        torch.full_like(x, 2),
    ),
    "made": lambda x: (
        x
        + torch.arange(8)
        + torch.zeros(8)
        + torch.ones(8) * torch.tensor([1.0] * 8)
        + torch.full((8,), 2.0)
        + torch.scalar_tensor(1)
    ),
    "empty": lambda x: x + x.new_empty(8).fill_(2) + torch.empty(8).zero_() + torch.empty_like(x).fill_(1),
    "writes": lambda x: written(x, lambda y: (y[:, 1:3].copy_(x[:, :2]), y[:, 5].zero_())),
    "scatters": lambda x: (
        x.select_scatter(x[:, 0], 1, 2),
        x.slice_scatter(x[:, :2], 1, 3, 5),
        torch.ops.aten._unsafe_view(x + 1, [-1]),
        torch.ops.aten._to_copy(x),
    ),
    "an assertion": lambda x: written(x, lambda y: torch._assert_async((y != -20).all())),
}
# Functions of an int64 tensor of the same shape.
INTEGERS = {
    **{f"int {name}": lambda n, name=name: getattr(torch, name)(n, n.flip(1)) for name in BINARY.split()},
    **{f"int {name}": lambda n, name=name: getattr(torch, name)(n, 1) for name in ("sum", "cumsum", "amax", "argmax")},
    "int scalars": lambda n: (n * 1000 + 7, -n.abs(), n.clamp(0, 5), n.float(), n.square(), n & 6, n | 1),
    "remainder": lambda n: (n % 1000, n % -7, n.fmod(1009)),
    "quotient": lambda n: (n // 10, n // -7, n.div(3, rounding_mode="floor"), n.div(3, rounding_mode="trunc")),
    "division by a tensor": lambda n: (n // n.flip(1), n % n.flip(1)),
    "embedding": lambda n: F.embedding(n, TABLE),
    "computed index": lambda n: F.embedding(n // 2 + 1, TABLE),
    "index": lambda n: TABLE[n],
    "two indices": lambda n: TABLE[n, n.flip(1)],
    "index_select": lambda n: TABLE.index_select(1, n[:, 0]),
    "gather": lambda n: TABLE[:1].expand(n.shape[0], 8).gather(1, n),
    "scatter": lambda n: torch.zeros(n.shape).scatter(1, n[:, :1], 1.0),
    "index_put": lambda n: written(TABLE, lambda table: table.index_put_((n[:, 0],), ROW)),
}
CASES = {**FLOATS, **INTEGERS}
EDGE_FLOATS = [NAN, INF, -INF, 0.0, -0.0, 1e-8, -1e-8, 0.5, 2.5, -1.0, -20.0, 20.0, -100.0, 100.0, 1e4, 1e30, -3e38]
EDGE_INTEGERS = [
    0,
    -1,
    -8,
    -17,
    7,
    8,
    16,
    4000,
    2**23 - 1,
    -(2**23) + 1,
    123_456_789,
    3_000_000_123,
    2**32 + 5,
    -(2**40) - 1,
]
ROWS = 5


class AllCases(nn.Module):
    def forward(self, *inputs):
        return [case(tensor) for case, tensor in zip(CASES.values(), inputs, strict=True)]


def ordinary(name, rows):
    generator = torch.Generator().manual_seed(rows)
    if name in INTEGERS:
        return torch.randint(1, 8, (rows, 8), generator=generator)
    is_positive = name in ("log", "log1p", "rsqrt", "sqrt", "pow", "masked softmax")
    values = torch.randn(rows, 8, generator=generator)
    return values.abs() if is_positive else values


def edge_inputs(name):
    """One edge value inside a row, and a whole first row of it."""
    for value in EDGE_INTEGERS if name in INTEGERS else EDGE_FLOATS:
        for place in ((2, 5), (0, slice(None))):
            yield written(ordinary(name, ROWS), lambda tensor: tensor[place].fill_(value))  # noqa: B023


@pytest.fixture(scope="module")
def exported():
    specs = [TensorSpec(["rows", 8], "int64" if name in INTEGERS else "float32") for name in CASES]
    inputs, recorded = Inputs(specs), [[ordinary(name, ROWS) for name in CASES]]
    target = Target(
        "all",
        AllCases(),
        inputs,
        CPU,
        {"rows": [1, 99, 1]},
        (ROWS,),
        [],
        [],
        [],
        inputs.arguments,
        [],
        [],
        0,
        0,
        recorded,
    )
    with torch.no_grad():
        behaviour = Behaviour(target)
        export = Export(target, behaviour)
    return target, behaviour, export, {name_of(node) for node in export._unchanged.graph.nodes}


def test_each_operator_of_the_table_has_a_case(exported):
    assert operators.TESTED - exported[3] - {"lift_fresh_copy"} == set()


def problem_of(case, tensor, run):
    try:
        expected = outputs.flatten(case(tensor))
    except (IndexError, RuntimeError):
        expected = None
    try:
        actual = run()
    except FallBack:
        return None
    if expected is None:
        return "no error"
    for wanted, got in zip(expected, actual, strict=True):
        # Sums lose what is small beside their largest term, but a function of one value must be exact for a tiny one.
        largest = float(tensor.double().nan_to_num(0, 0, 0).abs().max())
        is_pointwise = case in (
            torch.log1p,
            torch.expm1,
            F.logsigmoid,
            F.softplus,
            torch.sigmoid,
            torch.tanh,
            torch.exp,
        )
        absolute = 1e-30 if is_pointwise else 2e-5 * max(largest, 1)
        is_float = wanted.is_floating_point()
        if got.dtype != wanted.dtype or got.shape != wanted.shape:
            return f"{got.dtype} {got.shape}"
        right = torch.isclose(got, wanted, 1e-4, absolute, equal_nan=True) if is_float else got == wanted
        if not right.all():
            return f"{got[~right][:2].tolist()} for {wanted[~right][:2].tolist()}"
    return None


@pytest.mark.parametrize("engine", [name for name in ENGINE_NAMES if not engine_named(name).needs_gpu])
@torch.no_grad()
def test_the_engine_is_right_on_edge_values_and_sizes(exported, engine, tmp_path):
    target, behaviour, export, _ = exported
    manifest = export.build(engine_named(engine), tmp_path)
    graph = BoundCode(tmp_path, manifest, CPU)
    graph.prepare(lambda: target.call(target.real_inputs[0]))
    graph.follow(behaviour.log.values)
    counts = [len(outputs.flatten(case(ordinary(name, ROWS)))) for name, case in CASES.items()]
    problems = {}

    def run(inputs):
        return graph.run(target.module, Call(inputs, {}, inputs), inputs)

    def own_outputs(position, results):
        return results[sum(counts[:position]) :][: counts[position]]

    for rows in (2, 3, 5, 13, 23, 26, 47, 92):
        assert manifest.domain.broken({"rows": rows}) is not None, manifest.domain.required
        inputs = [ordinary(name, rows) for name in CASES]
        # This must not fall back, or the test would pass for an engine that always does.
        results = run(inputs)
        for position, (name, case) in enumerate(CASES.items()):
            if problem := problem_of(case, inputs[position], lambda: own_outputs(position, results)):  # noqa: B023
                problems.setdefault(name, []).append(f"{rows} rows: {problem}")
    for position, (name, case) in enumerate(CASES.items()):
        for tensor in edge_inputs(name):
            inputs = [*target.real_inputs[0][:position], tensor, *target.real_inputs[0][position + 1 :]]
            if problem := problem_of(case, tensor, lambda: own_outputs(position, run(inputs))):  # noqa: B023
                value = (tensor[tensor != ordinary(name, ROWS)].tolist() or [None])[0]
                problems.setdefault(name, []).append(f"{value}: {problem}")
    assert not problems, "\n".join(f"{name}: {list(dict.fromkeys(found))[:6]}" for name, found in problems.items())


@torch.no_grad()
def test_a_batch_norm_stays_when_another_operator_must_be_decomposed():
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, eps=0.5), nn.Softshrink(0.1)).eval()
    for tensor in (network[1].weight, network[1].bias, network[1].running_mean, network[1].running_var):
        tensor.uniform_(0.5, 2)
    images = torch.randn(2, 3, 5, 5)
    program = with_tested_operators(torch.export.export(network, (images,)))
    names = {name_of(node) for node in program.graph.nodes}
    assert "batch_norm" in names and not names & {"softshrink", "_native_batch_norm_legit_no_training"}
    torch.testing.assert_close(program.module()(images), network(images))
