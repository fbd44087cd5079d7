import pytest
import yaml
from support import network, read_table, wait_until

EMBED = ["-m", "job=embed_cache", "embed.raw=true"]
OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "objective=size_bytes"]


@pytest.fixture
def inputs(shell):
    for name, size in (("large", 300), ("small", 5), ("middle", 40)):
        shell.write(name, b"x" * size)


def test_optuna_finds_the_best_point_past_a_failed_one_and_resume_repeats_only_that(shell, inputs):
    sampler = ["hydra/sweeper/sampler=random", "hydra.sweeper.n_trials=16", "hydra.sweep.subdir=${embed.inputs}"]
    done = shell.run(*EMBED, *OPTUNA, *sampler, "embed.inputs=large,small,absent,middle", code=1)
    rows = {row["embed.inputs"]: row for row in read_table(done.directory / "summary.csv")}
    assert {name: row["size_bytes"] for name, row in rows.items()} == {
        "large": "300",
        "small": "5",
        "middle": "40",
        "absent": "",
    }
    assert f"Best: point {rows['small']['point']} (embed.inputs=small)" in done.out
    found = yaml.safe_load((done.directory / "optimization_results.yaml").read_text())
    assert (found["best_params"], found["best_value"]) == ({"embed.inputs": "small"}, 5)

    shell.write("absent", b"x")
    resumed = shell.run("resume", "latest").out
    assert resumed.count("skipped") == 3 and "(embed.inputs=absent), whose size_bytes is 1 B" in resumed


def test_a_stopped_search_goes_on_to_its_last_trial(shell, inputs):
    process = shell.start(
        *EMBED, *OPTUNA, "embed.inputs=small", "timeout_s=interval(50.5,99)", "hydra.sweeper.n_trials=5"
    )
    wait_until(lambda: shell.latest and (shell.latest / "1" / "result.json").exists())
    # The other trials take less than a second, and `stop` can need longer than that to start.
    process.terminate()
    assert shell.finish(process, code=143).record["status"] == "interrupted"
    rows = read_table(shell.run("resume", "latest").directory / "summary.csv")
    assert [row["status"] for row in rows] == ["ok"] * 5 and len({row["timeout_s"] for row in rows}) == 5


def test_an_unknown_objective_ends_the_search_at_once(shell, inputs):
    line = shell.refused(*EMBED, *OPTUNA, "embed.inputs=small,large", "objective=size_byte", "hydra.sweeper.n_jobs=1")
    assert "did you mean 'size_bytes'" in line and not (shell.latest / "1").exists()


def test_joblib_runs_each_point_in_its_own_process_also_for_optuna(shell, inputs):
    words = [*EMBED, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "embed.inputs=large,small"]
    done = shell.run(*words, *OPTUNA, "hydra.sweeper.n_trials=4")
    assert [row["status"] for row in done.table("summary.csv")] == ["ok"] * 4
    assert len({done.json(f"{point}/run.json")["process"]["mark"] for point in range(4)}) == 4
    wait_until(lambda: not shell.processes())


@pytest.mark.slow
def test_joblib_outlives_a_killed_point_and_is_stopped_and_resumed(shell):
    words = [*network("misbehave", unless="mended"), "warm.mode=coverage", "model.networks.main.build.how=kill,hang"]
    process = shell.start("-m", *words, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    wait_until(lambda: (shell.folder / "hanging").exists() and "failed" in (shell.latest / "0/run.json").read_text())
    shell.run("stop", "latest")
    stopped = shell.finish(process, code=143)
    assert [row["status"] for row in stopped.table("summary.csv")] == ["failed", "interrupted"]
    assert "resource_tracker" not in stopped.err
    wait_until(lambda: not shell.processes())
    shell.write("mended", "")
    assert [row["status"] for row in shell.run("resume", "latest").table("summary.csv")] == ["ok", "ok"]


@pytest.mark.slow
def test_tune_batch_as_shipped(shell):
    done = shell.run("job=tune_batch", "hydra.sweeper.n_trials=2", "profile.seq_len=32")
    steps = [float(row["mean_step.step_us"]) for row in done.table("summary.csv")]
    assert yaml.safe_load((done.directory / "optimization_results.yaml").read_text())["best_value"] == min(steps) > 0


def test_a_grid_search_survives_a_failing_last_trial(shell):
    """Whichever point comes last, it fails in one of the two searches."""
    grid = ["-m", "job=auto_settings", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "objective=best.step_s"]
    for caps in ("1,70", "70,1"):
        done = shell.run(*grid, f"memory.cap_gib={caps}", code=1)
        assert "the sweeper stopped" not in done.err and (done.directory / "optimization_results.yaml").exists()
