"""CUDA graphs of calls that cannot be exported, or that change between requests. The graph object is a stand-in."""

import json
import sys
import textwrap

import pytest
from support import PROGRAMS, STAND_INS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("captured modules")]
PROGRAM = f"""
    import sys
    sys.path[:0] = [{str(PROGRAMS)!r}, {str(STAND_INS / "graphs")!r}]
    from generating import *
    import bitsandbytes
    from stand_in_graphs import counts

    # It has no kernel for fake tensors, so it cannot be exported.
    @torch.library.custom_op("foreign::twice", mutates_args=())
    def twice(rows: torch.Tensor) -> torch.Tensor:
        return 2 * rows

    class Foreign(torch.nn.Linear):
        scale, log = 3.0, []

        def forward(self, rows):
            if len(rows) == 17:
                rows = rows * self.scale
            if len(rows) == 19:
                self.log.append(len(rows))
            result = twice(super().forward(rows))
            return (result,) if len(rows) == 21 else result

    class Waits(torch.nn.Linear):
        def forward(self, rows):
            return twice(super().forward(rows)) * rows.max().item()

    class Shifted(torch.nn.Linear):
        def forward(self, rows):
            return super().forward(rows) + self.shift

    def quantised(model):
        for layer in model.model.layers:
            plain = layer.mlp.up_proj
            layer.mlp.up_proj = bitsandbytes.nn.Linear8bitLt(32, 64, bias=False, has_fp16_weights=False)
            layer.mlp.up_proj.load_state_dict(plain.state_dict())
        return model.to("cpu").eval()

    def with_other_kernels_for_steps(model):
        # As `generate` does on a GPU.
        output = model(**prompts(model, 5))
        model.set_experts_implementation("batched_mm")
        tokens = []
        for length in range(5, 25):
            token, place = output.logits[:, -1:].argmax(-1), torch.tensor([[length]])
            output = model(input_ids=token, position_ids=place, past_key_values=output.past_key_values)
            tokens.append(int(token))
        model.set_experts_implementation("grouped_mm")
        return tokens

    def show(*results):
        print([(type(result), result[0].mul(1000).round().tolist()) for result in results])

    torch.set_grad_enabled(False)
    llama, experts = quantised(build("llama")), build("experts")
    foreign, waits, shifted = Foreign(4, 3), Waits(4, 3), Shifted(4, 3)
    shifted.shift = torch.ones(3)
    if sys.argv[1:]:
        exec(sys.argv[1])
        print(dict(counts), file=sys.stderr)
    else:
        list(short(llama)), list(short(llama)), with_other_kernels_for_steps(experts)
        [(foreign(rows), waits(rows), shifted(rows)) for rows in (torch.randn(size, 4) for size in (2, 2, 3, 3))]
"""


@pytest.fixture(scope="module")
def warmed(module_shell):
    module_shell.write("program.py", PROGRAM)
    forced = ["warm.engines=[cuda_graph]", "warm.min_speedup=0", "warm.cache_dir=cache"]
    return module_shell.run("job=warm_program", "warm.script=program.py", *forced).result


@pytest.fixture
def both_ways(module_shell, warmed):
    def run(code):
        """Returns the stand-in's counts, and the report's modules."""
        command = ["--report", "report.json", "--", sys.executable, "program.py", textwrap.dedent(code)]
        plain, served = (module_shell.run("exec", "--cache-dir", cache, *command) for cache in ("none", "cache"))
        assert served.out == plain.out != ""
        counts = json.loads(served.err.splitlines()[-1].replace("'", '"'))
        return counts, json.loads((module_shell.folder / "report.json").read_text())["modules"]

    return run


def test_the_summary_says_what_cannot_be_captured(warmed):
    networks = warmed["networks"]
    assert networks["Foreign"]["engine"] == networks["LlamaForCausalLM"]["engine"] == "cuda_graph"
    assert "could not be captured" in networks["Waits"]["why_eager"]


def test_quantised_weights_and_experts_with_other_kernels_for_steps(both_ways):
    code = """
        print(generate(llama, prompts(llama, 4), 90).tolist(), generate(llama, prompts(llama, 9, 2), 20).tolist())
        print(with_other_kernels_for_steps(experts))
    """
    counts, modules = both_ways(code)
    assert counts["replays"] > 10 * counts["captures"] > 0
    assert modules["LlamaForCausalLM"]["package_calls"] > 100 and modules["Qwen3MoeForCausalLM"]["package_calls"] >= 19


def test_each_size_is_guarded_by_what_it_reads(both_ways):
    code = """
        show(*(foreign(torch.randn(size, 4)) for size in (2, 19, 21) for _ in range(4)))
        for Foreign.scale in (3.0, 5.0):
            show(*(foreign(torch.randn(size, 4)) for size in (2, 17) for _ in range(4)))
        print(Foreign.log)
    """
    _, modules = both_ways(code)
    reasons = " ".join(modules["Foreign"]["reasons"])
    assert "scale is different" in reasons and "each call sets log" in reasons and "another structure" in reasons
    # A failed capture ends all graphs, and a size is captured on its second call.
    assert modules["Foreign"]["package_calls"] == (3 + 3 + 4) + 3


def test_a_small_tensor_that_each_request_replaces_ends_no_graph(both_ways):
    code = """
        for request in range(12):
            shifted.shift = torch.randn(3)
            show(*(shifted(torch.ones(2, 4)) for _ in range(3)))
    """
    counts, modules = both_ways(code)
    assert counts["captures"] == 2 and modules["Shifted"]["package_calls"] == 35
