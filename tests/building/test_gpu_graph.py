"""The steps for a GPU that a CPU can check. TensorRT has not run: its provider is played by the CPU's."""

import copy
import os

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from runner.building.graphs.export import Export
from runner.building.graphs.rewrites import move_constants, packed_attention
from runner.building.target import CheckedIndices, Target
from runner.building.trial_calls import Behaviour
from runner.building.validate import validate
from runner.packages.call import FallBack
from runner.packages.engines.onnxruntime import BoundSession
from runner.packages.engines.tensorrt import ENGINE as TENSOR_RT
from runner.packages.inputs import Inputs, TensorSpec
from runner.runtime.package import Package

pytestmark = pytest.mark.usefixtures("without_gradients")
CPU, OTHER = torch.device("cpu"), torch.device("meta")


class KeepsTensorsOnTheHost(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.table = torch.ones(3), torch.ones(3)

    def forward(self, rows):
        scale = torch.tensor([1.0, 2.0, 3.0]).to(rows.device)
        return (rows - self.mean.to(rows.device).add_(1)) * scale + self.table.cumsum(0).to(rows.device)


def test_constants_that_are_only_copied_go_to_the_device():
    module, rows = KeepsTensorsOnTheHost(), torch.ones(2, 3, device=OTHER)
    program = torch.export.export(module, (rows,), strict=False)
    originals = move_constants(program, OTHER)
    assert sorted(tensor.tolist() for tensor in originals.values()) == [[1, 1, 1], [1, 2, 3]]
    assert {name for name, tensor in program.constants.items() if tensor.is_cpu} == {"table"}
    assert program.module()(rows).shape == (2, 3)
    (mean,) = (node for node in program.graph.nodes if node.name == "c_mean")
    assert {user.target for user in mean.users} == {torch.ops.aten.clone.default}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int64])
def test_a_bound_session_returns_tensors_of_their_own(dtype, monkeypatch):
    # As before ONNX Runtime 1.26.
    monkeypatch.delattr(onnxruntime.OrtValue, "__dlpack__")
    name = {torch.bfloat16: "bfloat16", torch.bool: "bool", torch.int64: "int64"}[dtype]
    text = f'<ir_version: 9, opset_import: ["": 20]> g ({name}[N] x) => ({name}[M] y) {{ y = Concat<axis=0>(x, x) }}'
    session = BoundSession(onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString()), CPU)
    inputs = [torch.tensor(values).to(dtype) for values in ([1, 0], [0, 1], [])]
    results = [session.run({"x": tensor})[0] for tensor in inputs]
    del session
    torch.testing.assert_close(results, [tensor.repeat(2) for tensor in inputs])


@pytest.fixture
def sessions(monkeypatch):
    """The provider's options in each session. The saved engine is the model itself, with its outputs in reverse."""
    opened = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, settings, providers, **options):
            ((self.asked, given),) = providers
            opened.append({**given, "tf32": os.environ.get("NVIDIA_TF32_OVERRIDE")})
            if given.get("trt_dump_ep_context_model"):
                saved = onnx.load_from_string(model)
                outputs = copy.deepcopy(list(saved.graph.output))
                del saved.graph.output[:]
                saved.graph.output.extend(reversed(outputs))
                onnx.save(saved, given["trt_ep_context_file_path"])
            super().__init__(model)

        def get_providers(self):
            return [self.asked]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    return opened


@pytest.mark.slow
def test_tensor_rt_is_built_once_for_a_range_and_runs_on_the_modules_weights(sessions, tmp_path):
    module, inputs = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).eval(), Inputs([TensorSpec(["rows", 4], "float32")])
    shapes = [(3,), (5,)]
    target = Target(
        "net", module, inputs, CPU, {"rows": [1, 512, 1]}, (3,), shapes, shapes, [], inputs.arguments, [], [], 0
    )
    behaviour = Behaviour(target)
    manifest = Export(target, behaviour).build(TENSOR_RT, tmp_path)
    validate(target, behaviour, tmp_path, manifest)
    build, *loads = sessions
    assert [build[f"trt_profile_{end}_shapes"].partition(":")[2] for end in ("min", "opt", "max")] == [
        "1x4",
        "3x4",
        "20x4",
    ]
    assert not build["trt_fp16_enable"] and build["tf32"] == "0" and "NVIDIA_TF32_OVERRIDE" not in os.environ
    assert loads == [{"device_id": 0, "tf32": "0"}] and sorted(manifest.checksums) == ["engine.json", "engine.onnx"]
    package, rows = Package(module, tmp_path, manifest), torch.randn(20, 4)
    package.validate(module, package.accept(module, [rows], {}), module)
    module[0].weight.mul_(2)
    torch.testing.assert_close(package.run(module, package.accept(module, [rows], {})).output, module(rows))
    with pytest.raises(FallBack, match="a shape outside"):
        package.accept(module, [torch.randn(21, 4)], {})
    assert "has no TensorrtExecutionProvider" in TENSOR_RT.why_unavailable(torch.device("cuda"))


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, at: nn.functional.embedding(at, table),
        lambda table, at: table[at],
        lambda table, at: table.t()[torch.tensor([True, False]), at],
        lambda table, at: table.index_select(0, at),
        lambda table, at: table.gather(0, at[:, None]),
        lambda table, at: table.index_add_(0, at, table[:1].clone()),
        lambda table, at: table.scatter(0, at[:, None], 1),
    ],
)
def test_a_made_up_index_is_refused_before_its_kernel_starts(look_up):
    with CheckedIndices():
        look_up(torch.ones(3, 2), torch.tensor([2]))
        with pytest.raises(IndexError, match=r"index out of range in (embedding|index|gather|scatter)"):
            look_up(torch.ones(3, 2), torch.tensor([3]))


def test_a_trial_call_is_no_larger_than_a_recorded_one():
    inputs = Inputs([TensorSpec(["batch", "sequence"], "int64")])
    ranges = {"batch": [1, 64, 1], "sequence": [1, 4096, 1]}
    target = Target("net", nn.Identity(), inputs, CPU, ranges, (1, 1024), [], [], [], inputs.arguments, [], [], 0)
    assert target.shape_beside((1, 1024)) == (2, 1023)


@pytest.mark.parametrize("mask_shape", [(2, 1, 3, 7), (2, 6, 3, 7), (1, 1, 1, 7), (3, 7)])
def test_packed_heads_give_attention_with_shared_heads(mask_shape):
    query, key, value, mask = (
        torch.randn(2, 6, 3, 4),
        torch.randn(2, 2, 7, 4),
        torch.randn(2, 2, 7, 5),
        torch.randn(mask_shape),
    )
    expected = nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    torch.testing.assert_close(packed_attention(query, key, value, mask, 0.0, False, None, True), expected)
