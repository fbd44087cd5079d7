import sys

import pytest
from released import Release
from support import PROGRAMS

pytestmark = pytest.mark.slow
FACTORS = """
    import pathlib, types

    def from_a_file():
        return float(pathlib.Path(__file__).with_name("factor.txt").read_text())

    FACTOR = from_a_file()
    settings = types.SimpleNamespace(factor=FACTOR)
"""
# Only the graph without an operator is not traced again.
ALL_RIGHT = "wrong: [] not traced again: 1"
CHANGES_TORCH = """
    import sys, torch
    from torch._inductor import CompiledArtifact, lowering, standalone_compile

    FACTOR = float(sys.argv[1])
    library = torch.library.Library("aten", "IMPL")

    @torch.library.custom_op("lab::scale", mutates_args=())
    def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
        return x * factor

    @torch.library.custom_op("lab::lowered", mutates_args=())
    def lowered(x: torch.Tensor) -> torch.Tensor:
        return x * FACTOR

    scale.register_fake(lambda x, factor: torch.empty_like(x))
    lowered.register_fake(lambda x: torch.empty_like(x))
    call_scale = lowering.fallback_handler(torch.ops.lab.scale.default)
    lowering.register_lowering(torch.ops.lab.lowered.default)(lambda x: call_scale(x, FACTOR))
    functions = [lambda x: lowered(x), lambda x: torch.digamma(x)]
    library.impl("digamma", lambda x: scale(x, FACTOR), "AutogradCPU")
    print([torch.compile(function)(torch.ones(1)).item() for function in functions])

    graph = torch.fx.symbolic_trace(lambda x: (torch.ops.lab.scale.default(x, 5.0),))
    compiled = standalone_compile(graph, [torch.ones(1)], dynamic_shapes="from_example_inputs")
    compiled.save(path="graph.bin")
    print(CompiledArtifact.load(path="graph.bin")(torch.ones(1))[0].item())
"""


def test_an_edited_operator_gets_no_stale_hit_and_an_unchanged_one_hits(program):
    shell = program.shell
    program.write("main.py", (PROGRAMS / "custom_operators.py").read_text())
    program.write("factors.py", FACTORS)
    program.write("factor.txt", "2")
    words = ["exec", "--cache-dir", "cache", "--report", "report.json", "--", sys.executable, "app/main.py"]
    assert Release("125c0da", shell).run_released(*words).out.startswith("wrong: []")
    program.write("factor.txt", "3")
    assert program.run("inductor")[0] == ALL_RIGHT
    program.ship()
    files = set((shell.folder / program.cache).glob("inductor/aotautograd/*"))
    output, report = program.run("inductor")
    assert (output, report["misses"]) == (ALL_RIGHT, 0) and report["hits"] >= 15
    assert set((shell.folder / program.cache).glob("inductor/aotautograd/*")) == files
    program.write("factor.txt", "4")
    output, report = program.run("inductor")
    assert output == ALL_RIGHT
    assert {miss["cause"] for miss in report["missed"]} == {
        "the graph has changed",
        "the schema or the fake function of lab.repeated.default has changed",
    }


def test_a_lowering_and_a_replaced_operator_of_torch_get_no_stale_hit(program):
    program.write("main.py", CHANGES_TORCH)
    for factor in (2.0, 3.0):
        output, report = program.run("inductor", str(factor))
        assert output == f"{[factor, factor]}\n5.0"
    assert "lab.lowered.default has a lowering from outside torch" in report["missed"][0]["cause"]
