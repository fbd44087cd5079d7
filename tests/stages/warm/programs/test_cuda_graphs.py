"""CUDA graphs on the CPU, with a stand-in for the graph object. They have not run on a GPU."""

import json
import sys
import textwrap

import pytest
from support import PROGRAMS, STAND_INS

slow = [pytest.mark.slow, pytest.mark.xdist_group("graphs")]
PROGRAM = f"""
    import sys
    sys.path[:0] = [{str(PROGRAMS)!r}, {str(STAND_INS / "graphs")!r}]
    # An import in the first capture would leave a cycle that keeps its graph alive.
    import torch._dynamo
    # Importing transformers takes longer than all that a test does with the scorer.
    if sys.argv[2:] != ["scorer"]:
        from generating import *
        llama, gpt2, t5, gemma = map(build, ("llama", "gpt2", "t5", "gemma"))
    import stand_in_graphs
    from stand_in_graphs import counts, failing, memory

    class Scorer(torch.nn.Linear):
        def forward(self, rows):
            return {{"scores": super().forward(rows).tanh() * torch.tensor([1.0, 2.0, 3.0]), "half": rows[:, :2]}}

    class Picks(torch.nn.Linear):
        def forward(self, rows):
            return super().forward(rows)[rows[:, 0] > 0]

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    scorer, picks = Scorer(4, 3), Picks(4, 3)
    batches = [torch.randn(size, 4) for size in (2, 2, 5, 2, 5, 5)]

    def show(*results):
        print([result["scores"].mul(1000).round().tolist() for result in results])

    if sys.argv[1:]:
        exec(sys.argv[1])
        print(dict(counts), file=sys.stderr)
    else:
        [list(short(model)) for model in (llama, gpt2, gemma)], generate(t5, prompts(t5, 4), 3)
        [(scorer(rows), picks(rows)) for rows in batches]
"""


@pytest.fixture(scope="module")
def warmed(module_shell):
    module_shell.write("program.py", PROGRAM)
    forced = ["warm.engines=[cuda_graph]", "warm.min_speedup=0", "warm.cache_dir=cache"]
    return module_shell.run("job=warm_program", "warm.script=program.py", *forced).result


@pytest.fixture
def both_ways(module_shell, warmed):
    def run(code, needs="decoders"):
        """Returns the stand-in's counts, and the report's modules."""
        command = ["--report", "report.json", "--", sys.executable, "program.py", textwrap.dedent(code), needs]
        plain, served = (module_shell.run("exec", "--cache-dir", cache, *command) for cache in ("none", "cache"))
        assert served.out == plain.out != ""
        counts = json.loads(served.err.splitlines()[-1].replace("'", '"'))
        return counts, json.loads((module_shell.folder / "report.json").read_text())["modules"]

    return run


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
            print(generate(gemma, prompts(gemma, 4), 200).tolist())
        """
        counts, modules = both_ways(code)
        assert counts["replays"] > 10 * counts["captures"] > 0
        assert all(module["package_calls"] > 10 * module["eager_calls"] for module in modules.values())

    def test_random_steps_crops_copies_and_reorders_give_eagers_cache(self, both_ways):
        _, modules = both_ways(
            "import cache_operations; [cache_operations.run(name, 300) for name in ('llama', 'gemma')]"
        )
        assert all(module["package_calls"] > 190 and module["speculated_calls"] > 30 for module in modules.values())

    def test_a_step_copies_no_cache_and_later_requests_use_the_same_graphs(self, both_ways, module_shell):
        code = """
            for _ in range(4):
                counts.clear()
                print(generate(llama, prompts(llama, 700), 12).tolist())
            long = [shape for shape in stand_in_graphs.made_shapes() if max(shape, default=0) > 700]
            counts.update(long=len(long), of_cache=sum(shape[-1] == llama.config.head_dim for shape in long))
        """
        counts, _ = both_ways(code)
        # The mask is as long as the cache, and has no dimension for a head's values.
        assert counts["replays"] and "captures" not in counts and counts["long"] and not counts["of_cache"]

    def test_a_step_is_discarded_if_the_module_turns_out_to_have_changed(self, both_ways):
        code = """
            def change(ids, scores):
                if ids.shape[1] == 20:
                    llama.model.layers[0].self_attn.scaling *= -3
                    counts["before"] = counts["replays"]
                return scores
            print(generate(llama, prompts(llama, 4), 30, logits_processor=[change]).tolist())
        """
        counts, modules = both_ways(code)
        assert counts["replays"] > counts.get("before", 0) > 0
        assert sum(calls for why, calls in modules["LlamaForCausalLM"]["reasons"].items() if "scaling" in why) == 13

    def test_graphs_that_are_no_longer_used_end_and_a_full_gpu_is_asked_again(self, both_ways):
        code = """
            memory["taken"] = memory["total"]
            show(*map(scorer, batches))
            counts["while full"] = counts["captures"]
            # Memory that torch has reserved and does not use is room too.
            memory["reusable"] = memory["total"]
            show(*(scorer(torch.ones(size // 3, 4)) for size in range(6, 30)))
            counts["made"] = len(stand_in_graphs.alive)
            for _ in range(4200):
                scorer(batches[0])
            counts["left"] = len(stand_in_graphs.alive)
        """
        counts, _ = both_ways(code, needs="scorer")
        assert (counts["while full"], counts["made"], counts["left"]) == (0, 8, 1)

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
        counts, _ = both_ways(code, needs="scorer")
        assert counts["captures"] == 4 and counts["replays"] > 120

    @pytest.mark.parametrize("step", ["operator", "end", "replay"])
    def test_a_failed_capture_costs_no_result(self, both_ways, step):
        code = f"""
            failing.add({step!r})
            show(*map(scorer, batches))
            print(torch.cpu.current_stream() is torch.cpu._default_cpu_stream)
        """
        _, modules = both_ways(code, needs="scorer")
        assert [calls for reason, calls in modules["Scorer"]["reasons"].items() if "not be captured" in reason] == [2]

    def test_graphs_stay_within_their_memory(self, both_ways):
        code = "memory['total'] = 25 * 2**20; show(*(scorer(torch.ones(size // 3, 4)) for size in range(6, 60)))"
        counts, modules = both_ways(code, needs="scorer")
        assert counts["captures"] == 3 and modules["Scorer"]["eager_calls"] == 1
