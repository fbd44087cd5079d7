import json
import sys
import textwrap

import pytest
from support import PROGRAMS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gradients")]
SCRIPT = PROGRAMS / "leaves_gradients_on.py"
WEIGHTS = "show(*(weight.grad for weight in scorer.parameters()))"


@pytest.fixture(scope="module", params=["onnxruntime", "inductor"])
def warmed(request, module_shell):
    forced = [f"warm.engines=[{request.param}]", "warm.min_speedup=0", f"warm.cache_dir={request.param}"]
    return module_shell.run("job=warm_program", f"warm.script={SCRIPT}", *forced)


def run_both_ways(shell, warmed, code):
    """Returns the report's calls, and what was said on standard error."""
    command = ["--report", "report.json", "--", sys.executable, SCRIPT, textwrap.dedent(code)]
    plain = shell.run("exec", "--cache-dir", "none", *command)
    served = shell.run("exec", "--cache-dir", warmed.result["cache_dir"], *command)
    assert served.out == plain.out
    return json.loads((shell.folder / "report.json").read_text())["modules"], served.err


def test_only_modules_without_a_backward_pass_are_served(module_shell, warmed):
    causes = {name: network["why_eager"] for name, network in warmed.result["networks"].items()}
    assert (causes["Scorer"], causes["Mixed"], causes["Mixed_2"]) == (None, None, None)
    assert "backward pass" in causes["Trained"] and "other things with gradients on" in causes["Watching"]
    code = """
        output = scorer(rows)
        print({name: tensor.requires_grad for name, tensor in output.items()}, output["rows"] is rows)
        expected = torch.nn.functional.linear(mixed.norm(rows), mixed.layer.weight, mixed.layer.bias).relu()
        for dtype in (torch.bfloat16, torch.float16):
            with torch.no_grad(), torch.autocast("cpu", dtype):
                print(mixed(rows).dtype, torch.allclose(mixed(rows).float(), expected, atol=0.03))
    """
    modules, _ = run_both_ways(module_shell, warmed, code)
    assert (modules["Scorer"]["package_calls"], modules["Mixed"]["package_calls"]) == (3, 6)
    assert modules["Mixed"]["reasons"]["another autocast setting than the package's"] == 2


BACKWARD_PASSES = {
    "hooks, reused inputs and changes in place": f"""
        scorer.first.weight.register_hook(lambda gradient: gradient * 3)
        scores = scorer(rows)["scores"]
        rows.zero_()
        scores.mul_(2).sum().backward()
        {WEIGHTS}
    """,
    "a module that has changed since": f"""
        scores = scorer(rows)["scores"]
        scorer.train()
        scorer.gain, OFFSET = 9.0, 3.0
        scores.square().sum().backward()
        print(scorer.drop.training, scorer.gain, OFFSET)
        {WEIGHTS}
    """,
    "a checkpoint, whose second pass must save what its first did": """
        start = rows.clone().requires_grad_()
        scorer(start), scorer(start)
        scorer.second.bias.requires_grad_(False)
        from torch.utils.checkpoint import checkpoint
        checkpoint(scorer, start, use_reentrant=False)["scores"].sum().backward()
        show(start.grad, scorer.first.weight.grad)
    """,
    "its own output as input, and a gradient of a gradient": f"""
        start = rows.clone().requires_grad_()
        scorer(start)
        scores = scorer(scorer(start)["scores"])["scores"]
        (slope,) = torch.autograd.grad(scores.square().sum(), start, create_graph=True)
        (slope.square().sum() + scores.sum()).backward()
        show(slope, start.grad)
        {WEIGHTS}
    """,
}


@pytest.mark.parametrize("case", BACKWARD_PASSES)
def test_a_later_backward_pass_gets_the_right_gradients(module_shell, warmed, case):
    modules, _ = run_both_ways(module_shell, warmed, BACKWARD_PASSES[case])
    assert modules["Scorer"]["package_calls"] >= 3


def test_training_goes_on_eagerly(module_shell, warmed):
    code = """
        optimizer = torch.optim.SGD(scorer.parameters(), 0.01)
        for _ in range(4):
            optimizer.zero_grad()
            scorer(rows)["scores"].square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            show(scorer(rows)["scores"], scorer(rows)["scores"])
    """
    modules, errors = run_both_ways(module_shell, warmed, code)
    assert modules["Scorer"]["reasons"]["gradients on, after a backward pass"] == 3 and errors.count("\n") == 1
    assert modules["Scorer"]["package_calls"] == 4


def test_large_weights_in_a_mapped_file_are_served(shell):
    program = """
        import os, torch
        layer = torch.nn.Linear(4200, 4200)
        if not os.path.exists("weights.pt"):
            torch.save(layer.state_dict(), "weights.pt")
        layer.load_state_dict(torch.load("weights.pt", mmap=True), assign=True)
        outputs = [layer(torch.ones(2, 4200)) for _ in range(3)]
    """
    script, forced = shell.write("mapped.py", program), ["warm.engines=[onnxruntime]", "warm.min_speedup=0"]
    shell.run("job=warm_program", f"warm.script={script}", *forced, "warm.cache_dir=cache")
    shell.run("exec", "--cache-dir", "cache", "--report", "report.json", "--", sys.executable, script)
    assert json.loads((shell.folder / "report.json").read_text())["package_calls"] == 2


def test_an_output_that_outlives_the_calls_does_not_cost_the_package(shell):
    script, forced = PROGRAMS / "keeps_an_output.py", ["warm.engines=[onnxruntime]", "warm.min_speedup=0"]
    warmed = shell.run("job=warm_program", f"warm.script={script}", "warm.cache_dir=cache", *forced)
    assert warmed.result["networks"]["Sequential"]["engine"] == "onnxruntime"
    shell.run("exec", "--cache-dir", "cache", "--report", "report.json", "--", sys.executable, script)
    assert json.loads((shell.folder / "report.json").read_text())["package_calls"] == 2
