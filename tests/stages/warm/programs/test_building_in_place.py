"""A process that uses a GPU cannot be forked, so the program's own process builds its packages."""

import pytest

pytestmark = pytest.mark.slow
ENDS_SLOWLY = """
    import atexit, os, time, torch

    def refuse():
        raise OSError

    os.fork = refuse
    atexit.register(open, "ended", "w")
    atexit.register(time.sleep, 2)
    torch.nn.Linear(2, 2)(torch.ones(2))
"""
COMPILES = """
    import threading, psutil, torch
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile
    from runner.packages.engines.inductor import compile_workers

    with compile_workers(torch.device("cpu")) as settings, config.patch(settings):
        assert not AsyncCompile.use_process_pool()
    with compile_workers(torch.device("cuda")) as settings, config.patch(settings):
        assert AsyncCompile.process_pool().submit(abs, -1).result() == 1
    assert not psutil.Process().children() and threading.active_count() == 1, threading.enumerate()
"""


def test_the_budget_does_not_end_a_program_that_is_exiting(shell):
    done = shell.run("job=warm_program", f"warm.script={shell.write('main.py', ENDS_SLOWLY)}", "warm.budget_s=1")
    assert (shell.folder / "ended").exists() and "The budget ended the program" not in done.out


def test_inductor_compiles_for_a_gpu_in_parallel_and_leaves_no_process_or_thread(shell):
    shell.python(COMPILES, {"TORCHINDUCTOR_COMPILE_THREADS": "2"})
