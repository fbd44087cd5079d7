"""CUDA graphs on the CPU, with a stand-in for the graph object. They have not run on a GPU."""

import json
import sys
import textwrap

import pytest
from support import PROGRAMS, STAND_INS

from runner.packages.engines.cuda_graphs import padded_length

slow = [pytest.mark.slow, pytest.mark.xdist_group("graphs")]
PROGRAM = f"""
    import sys
    sys.path[:0] = [{str(PROGRAMS)!r}, {str(STAND_INS / "graphs")!r}]
    from generating import *
    from stand_in_graphs import counts, failing, memory

    class Scorer(torch.nn.Linear):
        def forward(self, rows):
            return {{"scores": super().forward(rows).tanh() * torch.tensor([1.0, 2.0, 3.0]), "half": rows[:, :2]}}

    class Picks(torch.nn.Linear):
        def forward(self, rows):
            return super().forward(rows)[rows[:, 0] > 0]

    torch.set_grad_enabled(False)
    llama, gpt2, t5, scorer, picks = build("llama"), build("gpt2"), build("t5"), Scorer(4, 3), Picks(4, 3)
    batches = [torch.randn(size, 4) for size in (2, 2, 5, 2, 5, 5)]

    def show(*results):
        print([result["scores"].mul(1000).round().tolist() for result in results])

    if sys.argv[1:]:
        exec(sys.argv[1])
        print(dict(counts), file=sys.stderr)
    else:
        [list(short(model)) for model in (llama, gpt2)], generate(t5, prompts(t5, 4), 3)
        [(scorer(rows), picks(rows)) for rows in batches]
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


def test_a_bucket_always_has_padding_and_wastes_little():
    lengths = {past: padded_length(past) for past in range(1, 20_000)}
    assert all(past < length <= max(past + 64, 1.26 * past) and length % 64 == 63 for past, length in lengths.items())
    assert len(set(lengths.values())) < 32


class TestWithGraphs:
    pytestmark = slow

    def test_what_cannot_be_captured_stays_eager(self, warmed):
        networks = warmed["networks"]
        assert {networks[name]["engine"] for name in ("LlamaForCausalLM", "GPT2LMHeadModel", "Scorer")} == {
            "cuda_graph"
        }
        assert "waits for values" in networks["Picks"]["why_eager"]
        # T5 has two call signatures, named in the order of their measured time. Only the later steps have a cache.
        of_t5 = [one for one in networks.values() if one["class_name"] == "T5ForConditionalGeneration"]
        (later_steps,) = [one for one in of_t5 if one["shapes_planned"] > 1]
        assert later_steps["engine"] is None and "no position_ids" in later_steps["why_eager"]

    def test_generation_gives_the_same_tokens_from_few_graphs(self, both_ways):
        code = """
            for model in (llama, gpt2):
                print([getattr(result, "tolist", lambda: result)() for result in with_generate(model)])
                print([str(result) for result in with_a_kept_cache(model)])
            print(generate(gpt2, prompts(gpt2, POSITIONS - 30), 30).tolist())
        """
        counts, modules = both_ways(code)
        assert counts["replays"] > 10 * counts["captures"] > 0
        assert all(module["package_calls"] > 10 * module["eager_calls"] for module in modules.values())

    def test_outputs_belong_to_the_caller_in_any_thread_and_mode(self, both_ways):
        code = """
            from concurrent.futures import ThreadPoolExecutor
            with torch.inference_mode():
                kept = [scorer(rows) for rows in batches]
            with ThreadPoolExecutor(4) as pool:
                kept += pool.map(torch.no_grad()(scorer), batches * 20)
            scorer.weight.mul_(2)
            kept.append(scorer(batches[0]))
            scorer.weight.data = scorer.weight + 1
            show(*kept, *map(scorer, batches))
            print([result["half"].tolist() for result in kept])
        """
        counts, _ = both_ways(code)
        assert counts["captures"] == 4 and counts["replays"] > 120

    @pytest.mark.parametrize("step", ["operator", "end", "replay"])
    def test_a_failed_capture_costs_no_result(self, both_ways, step):
        code = f"""
            failing.add({step!r})
            show(*map(scorer, batches))
            print(torch.cpu.current_stream() is torch.cpu._default_cpu_stream)
        """
        _, modules = both_ways(code)
        assert [calls for reason, calls in modules["Scorer"]["reasons"].items() if "not be captured" in reason] == [2]

    def test_graphs_stay_within_their_memory(self, both_ways):
        code = "memory['total'] = 25 * 2**20; show(*(scorer(torch.ones(size // 3, 4)) for size in range(6, 60)))"
        counts, modules = both_ways(code)
        assert counts["captures"] == 3 and modules["Scorer"]["eager_calls"] == 1
