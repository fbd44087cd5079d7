import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import request

from runner.commands.old_scripts import translate
from runner.errors import Refused
from runner.stages.embed.header import megengine


def test_cuda_means_the_amd_gpu_on_a_rocm_torch(shell):
    words = ["cache-warmer", "--device", "cuda:1", "--max_side", "640", "--step=64", "dry_run=true"]
    rest = "device.index=1 shape_grid.max_side=640 shape_grid.step=64 dry_run=true"
    assert f"python -m runner job=warm_mineru device=cuda {rest}" in shell.run(*words).out
    shell.write("rocm/torch/__init__.py", "raise SystemExit(99)")
    shell.write("rocm/torch/version.py", "hip: Optional[str] = '6.4.43482'\n")
    assert f"device=rocm {rest}" in shell.run(*words, env={"PYTHONPATH": str(shell.folder / "rocm")}).out


def test_every_flag_of_the_pi05_launcher():
    flags = "--nproc 2 --port 29501 --resume --foreground --mix --gc --disable-outer-suffix-checkpoint"
    flags += " --profile-wait 0 --profile-warmup 2 --profile-active 3 --profile-repeat 4"
    asked = request(
        *translate(["run-profiling", "pi05", *flags.split(), "--lerobot-dir", "my,${code}", "--config", "a=b.yaml"])
    )
    profile, profiler = asked.work.job.profile, asked.work.job.profiler
    assert (profile.nproc, profile.port, profile.resume, profile.mixed_precision) == (2, 29501, True, "fp16")
    assert (profile.project_dir, profile.config, profile.recompute_layers) == ("my,${code}", "a=b.yaml", "all")
    assert profile.env["PI05_DISABLE_OUTER_TRAIN_SUFFIX_CHECKPOINT"] == "1" and not asked.switches.background
    assert (profiler.wait, profiler.warmup, profiler.active, profiler.repeat) == (0, 2, 3, 4)

    plain = request(*translate(["run-profiling", "pi05", "--mixed_precision", "bf16", "--gc", "--disable-gc"]))
    profile = plain.work.job.profile
    assert (profile.nproc, profile.mixed_precision, profile.recompute_layers, plain.switches.background) == (
        8,
        "bf16",
        0,
        True,
    )


@pytest.mark.parametrize("words", [["run-profiling"], ["embed-cache", "a.cache"], ["cache-warmer", "--stpe", "3"]])
def test_what_the_scripts_refused(words):
    with pytest.raises(Refused):
        translate(words)


def test_embed_cache_writes_vectors_and_its_printed_command_does_the_same(shell):
    shell.write("my net.1.cache", megengine.serialise([]))
    command = shell.run("embed-cache", "-o", "cache_data.h", "-r", "-a", "my net.1.cache").out.splitlines()[0]
    header = shell.folder / "cache_data.h"
    text = header.read_text()
    assert text.endswith("\nstatic const std::vector<uint8_t> my_net_1 = {\n0,0,0,0};\n")
    header.unlink()
    path = f"{Path(sys.executable).parent}{os.pathsep}{shell.env['PATH']}"
    subprocess.run(["bash", "-c", command], cwd=shell.folder, env={**shell.env, "PATH": path}, check=True)
    assert header.read_text() == text
