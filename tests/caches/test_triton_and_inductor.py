import shutil

import pytest

pytestmark = pytest.mark.slow
TRITON = """
    import hashlib, os, triton, triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def add_one(values, BLOCK: tl.constexpr):
        places = values + tl.arange(0, BLOCK)
        tl.store(places, tl.load(places) + 1)

    source = triton.compiler.ASTSource(add_one, {"values": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 64})
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    print(hashlib.sha256(kernel.asm["cubin"]).hexdigest(), os.environ.get("TRITON_CACHE_AUTOTUNING", "1"))
"""
# The recorder wraps each `forward`, and must not change the graphs.
TRAINING = """
    import torch
    from torch import nn
    from torch._dynamo.utils import counters

    class Breaks(nn.Linear):
        def forward(self, rows):
            rows = super().forward(rows)
            print(end="")
            return rows * 3

    torch.manual_seed(0)
    first, second = torch.compile(Breaks(4, 8)), torch.compile(nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 2)))
    loss = second(first(torch.ones(3, 4)))[0, 0]
    loss.backward()
    print(f"{loss.item():.4f}", counters["aot_autograd"]["autograd_cache_miss"])
"""


@pytest.mark.parametrize("is_users_own", [False, True])
def test_a_kernel_for_a_gpu_is_found_after_a_move(program, is_users_own):
    program.use("triton")
    program.write("main.py", TRITON)
    if is_users_own:
        expected = program.plain().strip()
        program.ship("home/.triton/cache")
    else:
        warmed = program.warm()
        assert warmed.result["caches"]["triton"]["files"] > 0
        expected = (warmed.directory / "run.log").read_text()
        program.ship()
    output, report = program.run("triton")
    assert output in expected and (report["hits"], report["misses"]) == (1, 0)
    program.edit("main.py", "+ 1", "+ 2")
    output, report = program.run("triton")
    assert output not in expected and [miss["name"] for miss in report["missed"]] == ["kernel add_one"]


def test_compiled_training_moves(program):
    program.write("main.py", TRAINING)
    warmed = program.warm()
    assert list(warmed.result["caches"]) == ["inductor"] and "exec --cache-dir cache" in warmed.out
    # Without the folder around it, it is what Inductor leaves by itself.
    shutil.move(program.shell.folder / "cache/inductor", program.shell.folder / "mine")
    program.ship("mine")
    temp = program.shell.folder / "tmp"
    temp.mkdir()
    program.shell.env["TMPDIR"] = str(temp)
    output, report = program.run("inductor")
    loss, graphs_traced_again = output.split()
    assert f"\n{loss} " in (warmed.directory / "run.log").read_text()
    assert (graphs_traced_again, report["misses"]) == ("0", 0) and report["hits"] >= 3
    assert not list(temp.rglob("*.gch"))
    (needs, *_) = (program.shell.folder / program.cache).glob("inductor/*/*.main.needs")
    needs.write_text("avx4096")
    assert [miss["name"][:10] for miss in program.run("inductor")[1]["missed"]] == ["C++ kernel"]
    program.edit("main.py", "rows * 3", "rows * 4")
    output, report = program.run("inductor")
    assert output.split()[0] != loss and "the graph has changed" in report["missed"][0]["cause"]
