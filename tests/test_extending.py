"""An addition is one module and one entry. Each test makes one in a copy of the source, and uses it as a user would."""

import dataclasses
import json
import re
import shutil
import sys

import pytest
from made_traces import steps, text
from support import ROOT, network

from runner.packages.engines.registry import ENGINE_NAMES


@pytest.fixture
def add(shell):
    # With the bytecode, or each process would compile the source.
    for folder in ("src", "conf", "recipes"):
        shutil.copytree(ROOT / folder, shell.folder / "copy" / folder)
    shell.env["PYTHONPATH"] = f"{shell.folder / 'copy/src'}:{shell.folder / 'vendor'}:{shell.env['PYTHONPATH']}"

    def add_module_and_entry(module, code, registry, after, name):
        shell.write(f"copy/src/{module.replace('.', '/')}.py", code)
        path = shell.folder / "copy/src/runner" / registry
        assert path.read_text().count(after) == 1
        path.write_text(f"from {module} import {name}\n" + path.read_text().replace(after, f"{after} {name},"))

    return add_module_and_entry


@pytest.mark.slow
def test_a_back_end(shell, add):
    backend = """
        from runner.backends.backend import Backend, TorchDevice
        from runner.backends.kernel_cache import KernelCache

        TOY = Backend("toy", TorchDevice("cpu", plugin="torch_toy"), cache=KernelCache("toy", "TOY_CACHE"))
    """
    add("runner.backends.toy", backend, "backends/registry.py", "(CPU, CUDA,", "TOY")
    # The vendor's library: it compiles a kernel for each size, and keeps it where its variable says.
    vendor = """
        import os, pathlib, torch

        def compile_kernel(module, inputs):
            if isinstance(module, torch.nn.BatchNorm2d) and not inputs[0].is_meta:
                pathlib.Path(os.environ["TOY_CACHE"], "{2}x{3}.kernel".format(*inputs[0].shape)).write_text("code")

        torch.cpu.get_device_name = lambda index: "Toy 1"
        torch.nn.modules.module.register_module_forward_pre_hook(compile_kernel)
    """
    shell.write("vendor/torch_toy.py", vendor)

    warmed = shell.run(*network("Small"), "device.backend=toy", "warm.cache_dir=cache").result
    assert (warmed["backend"], warmed["mode"], warmed["shapes_warmed"]) == ("toy", "eager", 4)
    shell.run("job=bundle_cache", "embed.inputs=cache", "embed.output=bundle.tar.gz")
    shell.run("job=restore_cache", "embed.inputs=bundle.tar.gz", "embed.force=true")
    listed = shell.run("exec", "--", "sh", "-c", "cd $TOY_CACHE && ls *.kernel")
    assert listed.out.split() == ["16x16.kernel", "16x8.kernel", "8x16.kernel", "8x8.kernel"] and listed.err == ""


def test_a_trace_analysis(shell, add):
    analysis = """
        from runner.traces.analyses.table_analysis import TableAnalysis
        from runner.traces.trace import Role, roles_of

        def longest_kernel(trace):
            return [[int((trace.end - trace.start)[roles_of(trace) == Role.KERNEL].max()) // 1000]]

        LONGEST = TableAnalysis("longest.csv", ["kernel_us"], longest_kernel)
    """
    add("runner.traces.analyses.longest", analysis, "traces/analyses/registry.py", "(MEMORY,", "LONGEST")
    for rank, kernel_us in enumerate((4000, 4500)):
        shell.write(f"traces/{rank}.json", text(steps(2, comm=500, kernel=kernel_us), rank))
    rows = shell.run("job=analyze_traces", "profile.traces=traces").table("longest.csv")
    assert [list(row.values()) for row in rows] == [["0", "0", "4000"], ["1", "0", "4500"]]


def test_a_trace_format(shell, add):
    reader = """
        import numpy as np
        from runner.traces.trace import Source, Trace, TraceReader

        def read(path):
            start, end = np.loadtxt(path, np.int64, unpack=True)
            first = np.zeros(len(start), np.int32)
            no_memory = np.zeros((0, 3), np.int64)
            labels = [("kernel", "gemm")]
            return Trace(Source(path), start, end, first, first, first - 1, labels, [(0, 7)], {}, no_memory)

        SPANS = TraceReader((".spans",), read)
    """
    add("runner.traces.read.spans", reader, "traces/read/registry.py", "(CHROME,", "SPANS")
    shell.write("traces/rank3.spans", "0 3000000\n4000000 5000000\n")
    (rank,) = shell.run("job=analyze_traces", "profile.traces=traces").result["ranks"]
    assert (rank["rank"], rank["compute_us"], rank["idle_us"]) == (3, 4000, 1000)


def served_calls(shell, *command):
    """Under `exec`, which must print what the plain program does."""
    plain = shell.run("exec", "--cache-dir", "none", "--", sys.executable, *command)
    served = shell.run("exec", "--cache-dir", "cache", "--report", "report.json", "--", sys.executable, *command)
    assert served.out == plain.out
    return json.loads((shell.folder / "report.json").read_text())


@pytest.mark.slow
def test_an_engine(shell, add):
    engine = """
        import dataclasses
        from . import cuda_graph

        # It runs the graph's Python code on torch's own kernels.
        ENGINE = dataclasses.replace(
            cuda_graph.ENGINE, name="replay", needs_gpu=False, captured="never", why_unavailable=lambda device: None
        )
    """
    shell.write("copy/src/runner/packages/engines/replay.py", engine)
    registry = shell.folder / "copy/src/runner/packages/engines/registry.py"
    registry.write_text(registry.read_text().replace("ENGINE_NAMES = (", 'ENGINE_NAMES = ("replay", '))
    program = """
        import torch
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 4).requires_grad_(False)
        print([layer(torch.ones(rows, 4)).sum().item() for rows in (2, 3, 5)])
    """
    script = shell.write("program.py", program)
    forced = ["warm.engines=[replay]", "warm.min_speedup=0", "warm.cache_dir=cache"]
    warmed = shell.run("job=warm_program", f"warm.script={script}", *forced)
    assert warmed.result["networks"]["Linear"]["engine"] == "replay"
    assert served_calls(shell, script)["package_calls"] == 2


def test_no_other_file_tests_an_engines_name():
    names = "|".join(ENGINE_NAMES)
    name_is_tested = re.compile(rf"""(==|!=|\bin) [(\[{{]?"({names})"|engine\.name (==|!=|in \()""")
    folders = ("packages", "runtime", "building", "stages/warm", "stages/embed")
    files = [file for folder in folders for file in (ROOT / "src/runner" / folder).rglob("*.py")]
    assert name_is_tested.search('if engine.graph == "inductor":') and len(files) > 50
    assert [
        file.name for file in files if file.stem not in ENGINE_NAMES and name_is_tested.search(file.read_text())
    ] == []


DECODER = """
    import sys, torch, transformers
    from latent import LatentLayer

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(30, 8), torch.nn.Linear(8, 30)

        def forward(self, ids, cache):
            hidden = self.embed(ids)
            latents, total = cache.layers[0].update(hidden)
            scores = (hidden @ latents.transpose(1, 2)).softmax(-1)
            return self.head(scores @ latents + total[:, None].sin())

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    decoder = Decoder()
    for length in map(int, sys.argv[1:]):
        cache, ids = transformers.DynamicCache(), torch.randint(30, (2, length))
        cache.layers, cache.layer_class_to_replicate = [LatentLayer()], None
        for _ in range(8):
            ids = decoder(ids, cache)[:, -1:].argmax(-1)
        print(ids.tolist(), cache.layers[0].latents.shape, f"{cache.layers[0].total.sum():.2f}")
"""


@pytest.mark.slow
def test_a_kind_of_kv_cache_layer(shell, add):
    layer = """
        import torch

        class LatentLayer:
            def __init__(self):
                self.latents = self.total = None

            def update(self, hidden):
                is_empty = self.latents is None
                self.latents = hidden + 0 if is_empty else torch.cat([self.latents, hidden], 1)
                self.total = hidden.sum(1) if is_empty else self.total + hidden.sum(1)
                return self.latents, self.total
    """
    shell.write("vendor/latent.py", layer)
    entry = 'LayerKind("latent", "LatentLayer", {"latents": CacheTensor(3, 1), "total": CacheTensor(2, None)})'
    source = shell.folder / "copy/src/runner/packages/kv_cache.py"
    source.write_text(source.read_text().replace("_KINDS = (\n", f"_KINDS = ({entry},\n"))
    script = shell.write("decode.py", DECODER)
    forced = ["warm.engines=[onnxruntime]", "warm.min_speedup=0", "warm.cache_dir=cache"]
    shell.run("job=warm_program", f"warm.script={script}", *forced, "--", "3", "5")
    # All but the first prefill and the first decode step, which are compared with eager.
    assert served_calls(shell, script, "2", "20", "9")["package_calls"] == 3 * 8 - 2


@pytest.mark.usefixtures("without_gradients")
def test_a_jobs_module_and_a_programs_differ_only_by_their_origin():
    import torch

    from runner.building.target import JOB, PROGRAM, Target
    from runner.building.trial_calls import Behaviour
    from runner.errors import CannotPackage
    from runner.packages.inputs import Inputs, TensorSpec

    inputs, shapes = Inputs([TensorSpec(["batch", 4], "float32")]), [(3,)]
    norm, ranges = torch.nn.BatchNorm1d(4), {"batch": [2, 8, 1]}
    target = Target(
        "norm", norm, inputs, torch.device("cpu"), ranges, (3,), shapes, shapes, [], inputs.arguments, [], [], 0
    )
    # Real inputs are only data, and do not make it a program's.
    target = dataclasses.replace(target, real_inputs=[[torch.randn(3, 4)]])
    for origin in (JOB, dataclasses.replace(PROGRAM, may_change_tensors=True)):
        manifest = Behaviour(dataclasses.replace(target, origin=origin)).manifest()
        assert (manifest.origin, len(manifest.state)) == (origin.name, 3)
    for origin in (PROGRAM, dataclasses.replace(JOB, may_change_tensors=False)):
        with pytest.raises(CannotPackage, match="it changes its own state"):
            Behaviour(dataclasses.replace(target, origin=origin))
