"""vLLM needs a GPU. The stand-in keys, saves and loads a compiled model as its `compilation/decorators.py` does."""

import json

import pytest

pytestmark = pytest.mark.slow
VLLM = """
    import os, pathlib, torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def forward(self, rows):
            return self.layer(rows) * 2

        def __call__(self, rows):
            key = f"{self.forward.__code__.co_firstlineno:064x}"
            path = pathlib.Path(os.environ["VLLM_CACHE_ROOT"], "torch_compile_cache/torch_aot_compile", key)
            path /= "rank_0_0/model"
            if not path.exists():
                options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
                compiled = torch.compile(self.forward, fullgraph=True, backend="eager", options=options)
                path.parent.mkdir(parents=True)
                compiled.aot_compile(((rows,), {})).save_compiled_function(path)
            with path.open("rb") as file:
                loaded = torch.compiler.load_compiled_function(file, f_globals=globals())
            # vLLM compiles again unless each of these is a file of the model's.
            print(sorted(source.module for source in loaded.source_info().inlined_sources))
"""
MAIN = """
    import torch, vllm

    torch.nn.Linear(2, 2)
    with torch.no_grad():
        vllm.Model()(torch.ones(1, 2))
"""


def test_exec_finds_what_vllm_has_compiled_in_the_warm_run(program):
    program.write("vllm.py", VLLM)
    program.write("main.py", MAIN)
    warmed = program.warm()
    assert warmed.result["caches"]["vllm"]["misses"] == 1
    # Another program's package for a class of the same name.
    manifest = {"engine": "inductor", "class_name": "Model"}
    program.shell.write("cache/packages/other/manifest.json", json.dumps(manifest))
    sources, report = program.run("vllm")
    assert report["misses"] == 0 and "runner" not in sources
