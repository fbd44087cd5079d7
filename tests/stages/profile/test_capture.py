import json
import signal
import socket
import venv

import pytest
import torch
from support import PROGRAMS, STAND_INS, Shell, wait_until

SCRIPT = ["job=profile_script", f"profile.script={PROGRAMS / 'train.py'}", "profiler=quick", "device=cpu"]
TWO = [*SCRIPT, "profile.nproc=2"]


def seen(done, rank=0):
    return json.loads((done.directory / f"script_files/seen{rank}.json").read_text())


def test_a_slow_rank_is_named(shell):
    awkward = ["--name", "a b", "数据,${x}", "--num_processes=9", "-m"]
    done = shell.run(*TWO, "profile.ddp.static_graph=true", "profiler.repeat=2", "--", "--fault", "slow", *awkward)
    result = done.result
    assert (result["world_size"], result["straggler"], result["events_lost"]) == (2, 1, 0)
    assert [rank["steps"] for rank in result["ranks"]] == [4, 4]
    assert "waits for rank 1" in done.out
    assert (seen(done)["arguments"], seen(done)["static_graph"]) == (awkward, True)
    assert int((done.directory / "script_files/step0").read_text()) == result["stopped_at_step"] - 1 >= 8


def test_a_slow_loader_is_named_on_the_chosen_rank(shell):
    result = shell.run(*TWO, "profiler.ranks=[1]", "--", "--fault", "loader").result
    assert [rank["rank"] for rank in result["ranks"]] == [1]
    first = result["findings"][0]
    assert first["kind"] == "data_loading" and "__getitem__" in first["evidence"]
    assert "has num_workers=0; try num_workers=" in first["advice"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*SCRIPT, "--", "--steps", "4"], "made 4 optimizer steps, and the schedule needs 5"),
        ([*TWO, "--", "--fault", "crash"], "rank 1 failed: ValueError: bad batch"),
        pytest.param([*TWO, "--", "--fault", "kill"], "rank 1 was killed by SIGKILL", marks=pytest.mark.slow),
        pytest.param([*TWO, "--", "--fault", "apart"], "ran in a world of 1, not 2", marks=pytest.mark.slow),
        pytest.param([*TWO, "--", "--fault", "apart and late"], "ran in a world of 1, not 2", marks=pytest.mark.slow),
    ],
    ids=["short", "crash", "kill", "apart", "apart and late"],
)
def test_a_failure_has_its_own_cause(shell, words, message):
    assert message in shell.run(*words, code=1).err
    assert not shell.processes()


def test_ctrl_c_leaves_no_worker(shell):
    process = shell.start(*TWO, "--", "--fault", "hang")
    wait_until((shell.folder / "step1").exists)
    process.send_signal(signal.SIGINT)
    shell.finish(process, code=130)
    assert not shell.processes() and not (shell.folder / "step1").exists()


def test_a_script_that_counts_flops_tries_an_optimizer_expects_torchrun_and_catches_everything(shell):
    done = shell.run(*SCRIPT, "--", "--fault", "habits")
    assert done.result["ranks"][0]["steps"] == 2
    assert int((done.directory / "script_files/step0").read_text()) == done.result["stopped_at_step"]


@pytest.mark.parametrize("fault", ["own profiler", "own profiler that only prints"])
def test_a_script_that_starts_its_own_profiler_inside_our_window(shell, fault):
    done = shell.run(*SCRIPT, "--", "--fault", fault)
    assert done.result["ranks"][0]["steps"] == 2 and "its own profiler" in done.out


def test_a_module_in_another_environment_that_goes_on(shell):
    """That environment sees torch and accelerate, and nothing of the runner."""
    venv.create(shell.folder / "other", symlinks=True)
    (site,) = (shell.folder / "other").glob("lib/*/site-packages")
    words = [
        *SCRIPT,
        "profile.script=train",
        "profile.python=other",
        "profile.keep_going=true",
        "profile.mixed_precision=bf16",
    ]
    assert "has no accelerate" in shell.refused(*words)
    (site / "borrowed.pth").write_text(torch.__path__[0].rpartition("/")[0])
    done = shell.run(*words, "--", "--steps", "9")
    assert (shell.folder / "step0").read_text() == "9"
    assert "bf16 had no effect" in done.out


def test_the_device_index_counts_within_the_visible_devices(shell):
    words, visible = [*TWO, "device=cuda", "dry_run=true"], {"CUDA_VISIBLE_DEVICES": "4,6,7"}
    assert "--gpu_ids 6,7 " in shell.run(*words, "device.index=1", env=visible).out
    assert "CUDA_VISIBLE_DEVICES lists 3" in shell.refused(*words, "device.index=2", env=visible)


@pytest.mark.slow
def test_an_absent_device_is_refused(shell):
    assert "device=npu is not here" in shell.refused(*SCRIPT, "device=npu")


@pytest.mark.slow
def test_two_machines(shell):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        words = [*SCRIPT, "profile.machines=2", f"profile.port={probe.getsockname()[1]}"]
    words.append("profile.main_address=localhost")
    (shell.folder / "far").mkdir()
    machines = [shell, Shell(shell.folder / "far")]
    started = [machine.start(*words, f"profile.machine_rank={rank}") for rank, machine in enumerate(machines)]
    runs = [machine.finish(process) for machine, process in zip(machines, started, strict=True)]
    assert seen(runs[1], rank=1)["environment"]["MASTER_ADDR"] == "localhost"
    results = [done.result for done in runs]
    assert [(result["world_size"], result["ranks"][0]["rank"]) for result in results] == [(2, 0), (2, 1)]


@pytest.mark.slow
def test_an_unmodified_trainer_script(shell):
    result = shell.run(*TWO, f"profile.script={PROGRAMS / 'train_with_trainer.py'}").result
    assert [(rank["steps"], rank["comm_us"] > 0) for rank in result["ranks"]] == [(2, True), (2, True)]


@pytest.mark.slow
def test_recomputing_lowers_the_built_in_loops_peak(shell):
    narrow = ["model.config.hidden_size=64", "model.config.intermediate_size=172", "model.config.vocab_size=256"]
    done = shell.run("-m", "job=profile_model", "profiler=quick", *narrow, "profile.recompute_layers=0,2,all")
    none, some, every = (float(row["peak_memory_gib"]) for row in done.table("summary.csv"))
    assert none > some > every > 0


def test_the_built_in_loop_trains_a_network(shell):
    words = ["model=mock_ocr", "shape_grid.max_side=64", "profile.recompute_layers=1", "profile.microbatches=2"]
    words.append("profile.predicted_memory_gib=3")
    done = shell.run("job=profile_model", "profiler=detailed", "profiler.wait=0", "profiler.warmup=1", *words)
    calls = {row["name"]: float(row["step_calls"]) for row in done.table("kernels.csv")}
    assert calls["aten::convolution"] == 2 * (9 + 1)
    assert done.result["peak_memory_gib"] > 0 and done.table("memory.csv")
    assert f"predicted ({100 * (3 / done.result['peak_memory_gib'] - 1):+.1f}%)" in done.out


@pytest.mark.slow
def test_ascends_profiler_is_believed_only_by_its_files(shell):
    words = [*SCRIPT, "device=npu", f"profile.env.PYTHONPATH={STAND_INS / 'npu'}"]
    result = shell.run(*words).result
    assert (result["ranks"][0]["compute_us"], result["on_device"], result["peak_memory_gib"]) == (180, True, 1)
    assert "left no readable trace" in shell.run(*words, "profile.env.STAND_IN_FORGETS=1", code=1).err
