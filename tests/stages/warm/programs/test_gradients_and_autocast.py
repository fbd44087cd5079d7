import json
import sys
import textwrap

import pytest
from support import PROGRAMS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gradients")]
SCRIPT = PROGRAMS / "leaves_gradients_on.py"
NO_GRAD = ["--allow", "no_grad"]


@pytest.fixture(scope="module", params=["onnxruntime", "inductor"])
def warmed(request, module_shell):
    forced = [f"warm.engines=[{request.param}]", "warm.min_speedup=0", f"warm.cache_dir={request.param}"]
    return module_shell.run("job=warm_program", f"warm.script={SCRIPT}", *forced)


def run_both_ways(shell, warmed, code, *consent):
    """Returns the report's calls, and what was said on standard error."""
    command = ["--report", "report.json", "--", sys.executable, SCRIPT, textwrap.dedent(code)]
    plain = shell.run("exec", "--cache-dir", "none", *command)
    served = shell.run("exec", "--cache-dir", warmed.result["cache_dir"], *consent, *command)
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
    modules, _ = run_both_ways(module_shell, warmed, code, *NO_GRAD)
    assert (modules["Scorer"]["package_calls"], modules["Mixed"]["package_calls"]) == (3, 6)
    assert modules["Mixed"]["reasons"]["another autocast setting than the package's"] == 2


def test_the_summary_names_the_consent_that_its_speed_up_needs(warmed):
    assert warmed.result["allow"] == ["no_grad"] and "assumes that the program takes no gradients" in warmed.out
    assert f"--allow no_grad -- python {SCRIPT}" in warmed.out


BACKWARD_PASSES = """
    start = rows.clone().requires_grad_()
    scorer(start), scorer(start)
    for gradient_of in (
        lambda output: output["scores"].sum().backward() or scorer.first.weight.grad,
        lambda output: torch.autograd.grad(output["scores"].sum() + start.sum(), start)[0],
        lambda output: torch.autograd.grad(output["scores"].sum() + output["hidden"].sum(), output["hidden"])[0],
        lambda output: output["scores"].mul_(2).sum().backward(inputs=[scorer.first.bias]) or scorer.first.bias.grad,
    ):
        try:
            show(gradient_of(scorer(start)))
        except RuntimeError as error:
            print(error)
"""


def test_without_consent_gradients_are_eagers_and_that_is_said_once(module_shell, warmed):
    code = textwrap.dedent(BACKWARD_PASSES) + "with torch.no_grad(): show(*(scorer(rows)['scores'] for _ in range(3)))"
    modules, errors = run_both_ways(module_shell, warmed, code)
    assert modules["Scorer"]["reasons"]["gradients on, without --allow no_grad"] == 9
    assert modules["Scorer"]["package_calls"] == 2 and errors.count("exec --allow no_grad would") == 1


def test_with_consent_each_backward_pass_through_a_served_call_raises(module_shell, warmed):
    command = [sys.executable, SCRIPT, textwrap.dedent(BACKWARD_PASSES)]
    served = module_shell.run("exec", "--cache-dir", warmed.result["cache_dir"], *NO_GRAD, "--", *command)
    assert served.out.count("a backward pass goes through a call of Scorer") == 4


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
    shell.run("exec", "--cache-dir", "cache", *NO_GRAD, "--report", "report.json", "--", sys.executable, script)
    assert json.loads((shell.folder / "report.json").read_text())["package_calls"] == 2


def test_an_output_that_outlives_the_calls_does_not_cost_the_package(shell):
    script, forced = PROGRAMS / "keeps_an_output.py", ["warm.engines=[onnxruntime]", "warm.min_speedup=0"]
    warmed = shell.run("job=warm_program", f"warm.script={script}", "warm.cache_dir=cache", *forced)
    assert warmed.result["networks"]["Sequential"]["engine"] == "onnxruntime"
    shell.run("exec", "--cache-dir", "cache", *NO_GRAD, "--report", "report.json", "--", sys.executable, script)
    assert json.loads((shell.folder / "report.json").read_text())["package_calls"] == 2
