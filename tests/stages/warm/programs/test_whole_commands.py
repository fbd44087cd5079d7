"""What makes a whole command faster under `exec`, and what keeps it from getting slower."""

import json
import os
import sys
import textwrap

import pytest

FORCED = ["job=warm_program", "warm.engines=[onnxruntime]", "warm.min_speedup=0", "warm.cache_dir=cache"]
slow = [pytest.mark.slow, pytest.mark.xdist_group("whole commands")]
PROGRAM = """
    import sys
    import torch
    from torch import nn

    class Detector(nn.Conv2d):
        shape = None

        def forward(self, image):
            maps = super().forward(image)
            if self.shape != maps.shape:
                self.anchors = torch.arange(maps.shape[2] * maps.shape[3]).float()
                self.shape = maps.shape
            return maps.flatten(2) + self.anchors

    class Grows(nn.Conv2d):
        shape = (0, 0)

        def forward(self, image):
            if image.shape[2:] > self.shape:
                self.offset = torch.ones(1) * image.shape[2]
                self.shape = image.shape[2:]
            return super().forward(image) + self.offset

    class Hooked(nn.Sequential):
        pass

    class Switched(nn.Conv2d):
        is_doubled = True

        def forward(self, image):
            return super().forward(image) * (2 if self.is_doubled else 1)

    class Prints(nn.Linear):
        def forward(self, rows):
            print("called")
            return super().forward(rows)

    BY_CLASS = {}

    class Dispatches(nn.Linear):
        def forward(self, rows):
            return BY_CLASS.setdefault(type(rows), torch.relu)(super().forward(rows))

    class Outer(nn.Sequential):
        pass

    def numbers(*shape):
        # Whole numbers leave nothing to rounding.
        return torch.randint(-9, 9, shape).float()

    def show(*results):
        print([result.tolist() for result in results])

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    detector, grows, switched = Detector(3, 2, 1), Grows(3, 2, 1), Switched(3, 2, 1)
    hooked, outer = Hooked(nn.Linear(4, 4)), Outer(nn.Identity(), Prints(4, 4))
    for weight in nn.ModuleList([detector, grows, switched]).parameters():
        weight.copy_(numbers(*weight.shape))
    switched.is_doubled = True
    dispatches = Dispatches(4, 4)
    if sys.argv[1:]:
        exec(sys.argv[1])
    else:
        for size in [(8, 12), (12, 8), (12, 8), (16, 16)]:
            detector(numbers(1, 3, 8, 8)), grows(numbers(1, 3, 16, 16)), switched(numbers(1, 3, 8, 8))
            with hooked[0].register_forward_hook(lambda module, inputs, output: output + 1):
                hooked(numbers(2, 4))
            outer(numbers(2, 4)), dispatches(numbers(2, 4))
        switched.is_doubled = False
"""


@pytest.fixture(scope="module")
def warmed(module_shell):
    return module_shell.run(*FORCED, f"warm.script={module_shell.write('program.py', PROGRAM)}")


@pytest.fixture
def both_ways(module_shell, warmed):
    def run(code):
        command = ["--report", "report.json", "--", sys.executable, "program.py", textwrap.dedent(code)]
        plain, served = (module_shell.run("exec", "--cache-dir", cache, *command) for cache in ("none", "cache"))
        assert served.out == plain.out != ""
        return json.loads((module_shell.folder / "report.json").read_text())["modules"], served.err

    return run


class TestWholeNetworks:
    pytestmark = slow

    def test_anchors_are_remembered_as_eager_does(self, both_ways):
        code = """
            for size in [(8, 8), (9, 20), (9, 20), (20, 9), (8, 8)]:
                show(detector(numbers(1, 3, *size)), detector.anchors)
                print(detector.shape)
            detector.anchors += 1
            show(detector(numbers(1, 3, 8, 8)), detector(numbers(1, 3, 8, 9)))
        """
        modules, _ = both_ways(code)
        assert modules["Detector"]["package_calls"] == 5
        assert modules["Detector"]["reasons"]["a module that has changed (anchors is different)"] == 1

    def test_a_size_that_is_remembered_in_another_way_stays_guarded(self, both_ways):
        code = """
            for size in (16, 16, 16, 30, 16):
                show(grows(numbers(1, 3, size, size)))
                print(grows.shape)
        """
        modules, _ = both_ways(code)
        assert modules["Grows"]["package_calls"] == 1
        assert modules["Grows"]["reasons"]["a module that has changed (shape is different)"] == 2

    def test_a_module_is_built_as_it_was_called_and_for_other_image_sizes(self, both_ways):
        modules, warnings = both_ways("show(*(switched(numbers(1, 3, size, 11)) for size in (8, 20, 5, 500)))")
        assert modules["Switched"]["package_calls"] == 2
        assert "[1, 3, 500, 11], where it takes batch 1 to 64, height 2 to 32, width 2 to 32" in warnings

    def test_a_large_batch_is_compared_on_its_first_rows(self, both_ways):
        modules, _ = both_ways("show(*(switched(numbers(40, 3, 8, 8)) for _ in range(3)))")
        assert modules["Switched"]["package_calls"] == 2

    def test_a_table_by_the_class_of_tensor_is_no_state(self, warmed):
        assert warmed.result["networks"]["Dispatches"]["engine"] == "onnxruntime"

    def test_the_summary_has_paths_causes_lines_and_sizes(self, warmed):
        networks = warmed.result["networks"]
        assert "a hook on 0, and has removed that hook" in networks["Hooked"]["why_eager"]
        assert "it calls print, which a package would leave out (program.py line 35)" in networks["Outer"]["why_eager"]
        assert "Switched is served for batch 1 to 64, height 2 to 32, width 2 to 32." in warmed.out


@pytest.mark.slow
def test_a_short_command_loads_nothing_and_a_long_one_always_loads_at_the_same_call(shell):
    program = """
        # Then quicker imports pay for nothing.
        import gc; gc.disable()
        import sys, torch

        class Slow(torch.nn.Linear):
            def forward(self, rows):
                # Only eager computes this in each call, so the package is many times as fast on any machine.
                return super().forward(rows) * (sum(range(500_000)) % 7)

        model = Slow(4, 4)
        with torch.no_grad():
            for _ in range(int(sys.argv[1])):
                model(torch.ones(2, 4))
        print("onnxruntime" in sys.modules)
    """
    script = shell.write("layers.py", program)
    done = shell.run(*FORCED, "warm.min_speedup=0.01", f"warm.script={script}", "--", "20")
    (manifest,) = shell.folder.glob("cache/packages/*/manifest.json")
    waits = json.loads(manifest.read_text())["calls_before_loading"]
    assert 1 < waits < done.result["break_even_calls"]

    def run(calls):
        out = shell.run(
            "exec", "--cache-dir", "cache", "--report", "r.json", "--", sys.executable, script, str(calls)
        ).out
        return out.strip(), json.loads((shell.folder / "r.json").read_text())["package_calls"]

    assert (run(waits), run(waits + 5)) == (("False", 0), ("True", 4))


@pytest.mark.slow
def test_an_argument_that_changes_with_each_call_is_named_as_the_cause(shell):
    program = """
        import time, torch

        class Step(torch.nn.Linear):
            def forward(self, rows, position):
                time.sleep(0.02)
                return super().forward(rows) + position

        step, tiny = Step(2, 2), torch.nn.Linear(2, 2)
        for position in range(100):
            step(torch.ones(2), position)
        tiny(torch.ones(2))
    """
    script = shell.write("steps.py", program)
    networks = shell.run("job=warm_program", f"warm.script={script}", "warm.cache_dir=cache").result["networks"]
    assert "non-tensor arguments split its calls into 100 signatures" in networks["Step"]["why_eager"]
    assert networks["Linear"]["why_eager"] == "each kind of call that it gets takes too little of the time"


def test_when_to_load_follows_from_the_costs():
    from runner.building.recording.builder import when_to_load

    # In lengths of the recorded run, which would save 10 s.
    assert when_to_load(cost_s=1, saved_s=10) == 0.1
    assert when_to_load(cost_s=-0.2, saved_s=10) == 0
    # After 0.6 of it, the rest would not win the cost back.
    assert when_to_load(cost_s=6, saved_s=10) == 1.25
    assert when_to_load(cost_s=30, saved_s=10) == 3


def test_the_smallest_calls_are_timed_with_their_own_share():
    from runner.building.recording.recording import Times, stratum_of
    from runner.building.recording.replay import choose_replays

    query, batch = ((1, 8),), ((32, 64),)
    samples = {stratum_of(query): ["query"], stratum_of(batch): ["batch"]}
    replays = choose_replays(samples, {query: Times(100, 1.0), batch: Times(9, 9.0)})
    assert {replay.sample: replay.seconds for replay in replays} == {"query": 1.0, "batch": 9.0}


class TestImports:
    @pytest.fixture
    def run(self, shell, monkeypatch):
        """Runs Python under `exec`, with libraries that are installed without bytecode."""
        (shell.folder / "site-packages").mkdir()
        (shell.folder / "cache/bytecode").mkdir(parents=True)

        def under_exec(code):
            code = (
                f"import sys; sys.dont_write_bytecode = True; sys.path[:0] = ['{shell.folder}/site-packages']\n{code}"
            )
            return shell.run("exec", "--cache-dir", "cache", "--", sys.executable, "-c", code)

        return under_exec

    COUNTS_COMPILING = (
        "sys.addaudithook(lambda event, args: event == 'compile' and 'library' in str(args[1]) and print('compiles'))\n"
        "import library; print(library.value(), library.value.__code__.co_filename == library.__file__)"
    )

    def test_bytecode_is_kept_by_the_source_and_never_stale(self, shell, run):
        library = shell.write("site-packages/library.py", "def value(): return 1")
        assert [run(self.COUNTS_COMPILING).out.split() for _ in range(2)] == [["compiles", "1", "True"], ["1", "True"]]
        times = (shell.folder / library).stat()
        shell.write("site-packages/library.py", "def value(): return 2")
        os.utime(shell.folder / library, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert run(self.COUNTS_COMPILING).out.split() == ["compiles", "2", "True"]
        for stored in shell.folder.glob("cache/bytecode/*/*"):
            stored.write_bytes(stored.read_bytes()[:-3])
        assert run(self.COUNTS_COMPILING).out.split() == ["compiles", "2", "True"]

    def test_the_users_own_code_stays_out_of_the_cache(self, shell, run):
        shell.write("own.py", "password = 'swordfish'")
        run("import own")
        assert not any(b"swordfish" in stored.read_bytes() for stored in shell.folder.glob("cache/bytecode/*/*"))

    def test_the_collector_rests_only_in_a_large_library_and_all_is_freed_at_exit(self, shell, run):
        shows = "import gc, warnings; print(gc.isenabled()); warnings.warn('old', stacklevel=2)"
        shell.write("site-packages/timm.py", shows)
        shell.write("site-packages/application.py", shows)
        done = run(
            "log = [open('log.txt', 'w')]; log.append(log); log[0].write('kept')\n"
            "import timm, application, gc; print(gc.isenabled())"
        )
        assert done.out.split() == ["False", "True", "True"] and "<string>:3: UserWarning: old" in done.err
        assert (shell.folder / "log.txt").read_text() == "kept"

    def test_a_fork_during_an_import_has_its_collector(self, shell, run):
        shell.write(
            "site-packages/timm.py",
            "import gc, os\nif not os.fork(): print(gc.isenabled(), flush=True); os._exit(0)\nos.wait()",
        )
        assert run("import timm").out.split() == ["True"]
