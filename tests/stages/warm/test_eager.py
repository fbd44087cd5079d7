import pytest
import torch
from safetensors.torch import save_file
from support import ROCM, network


def test_failed_shapes_are_recorded_and_the_rest_go_on(shell):
    done = shell.run(*network("Picky"), "warm.mode=eager", code=1)
    rows = {(row["height"], row["width"]): row for row in done.table("shapes.csv")}
    assert {shape: row["outcome"] for shape, row in rows.items()} == {
        ("8", "8"): "ok",
        ("8", "16"): "failed",
        ("16", "8"): "out_of_memory",
        ("16", "16"): "ok",
    }
    assert float(rows["8", "8"]["repeat_call_s"]) > 0
    assert (done.result["shapes_warmed"], done.result["shapes_failed"], done.result["persistent"]) == (2, 2, False)
    assert "Nothing was gained" in done.out and "=too wide [bold]<b>" in done.err
    assert "[bold]&lt;b&gt;" in (done.directory / "report.html").read_text()


def test_a_users_module_with_weights_and_several_inputs_and_no_compiler(shell):
    weights = {
        "conv.weight": torch.full((2, 3, 1, 1), 0.5),
        "conv.bias": torch.ones(2),
        "table.weight": torch.ones(5, 2),
    }
    save_file(weights, shell.folder / "weights.safetensors")
    shell.write(
        "job.yaml",
        """
        stage: warm
        model:
          networks:
            main:
              build: {_target_: nets.TwoInputs}
              weights: weights.safetensors
              dtype: bfloat16
              memory_format: channels_last
              inputs:
                - shape: [batch, 3, 8, 8]
                - {shape: [batch, tokens], dtype: int64, name: ids}
        shape_grid: {batch: [1, 2], axes: {tokens: {min: 2, max: 6, step: 2}}}
        """,
    )
    done = shell.run("job=job.yaml", "device=cpu", "device.env.CXX=absent-compiler")
    assert (done.result["mode"], done.result["shapes_warmed"]) == ("eager", 6)
    assert "no C++ compiler" in done.out


@pytest.mark.slow
def test_rocm_fills_miopens_own_folders_and_skips_what_they_hold(shell):
    first = shell.run(*network("Small"), *ROCM)
    result = first.result
    assert (result["mode"], result["persistent"]) == ("eager", True)
    assert result["conv_problems"] == result["conv_problems_cached"] == 8
    assert ".config/miopen:/root/.config/miopen" in first.out and ".cache/miopen:/root/.cache/miopen" in first.out

    times = {way["setting"]: way["first_call_s"] for way in result["alternatives"]}
    assert len(times) == 3 and max(times, key=times.get) == "as it is" and "served best by" in first.out

    wider = shell.run(*network("Small"), *ROCM, "shape_grid.max_side=24")
    assert sorted(row["outcome"] for row in wider.table("shapes.csv")) == ["cached"] * 4 + ["ok"] * 5

    counted = shell.run(*network("Small"), "device=rocm", "warm.mode=coverage", "shape_grid.max_side=32").result
    assert (counted["conv_problems"], counted["conv_problems_cached"]) == (32, 18)


@pytest.mark.slow
def test_rocm_fails_when_nothing_reaches_the_find_db(shell):
    done = shell.run(*network("Small"), *ROCM, "device.env.STAND_IN_FORGETS=1", "warm.cache_dir=cache", code=1)
    assert "8 of the 8 problems that ran are not in" in done.err
    assert not done.result["persistent"]


def test_rocm_refuses_a_setting_that_defeats_warming(shell):
    assert "writes no search results" in shell.refused(*network("Small"), *ROCM, env={"MIOPEN_FIND_MODE": "FAST"})


@pytest.mark.slow
def test_two_runs_on_one_cache_search_each_problem_once(shell):
    runs = [shell.start(*network("Small"), *ROCM, "warm.cache_dir=cache") for _ in range(2)]
    assert all("export MIOPEN_USER_DB_PATH=" in shell.finish(process).out for process in runs)
    (find_db,) = shell.folder.glob("cache/miopen/db/*.ufdb.txt")
    assert len(find_db.read_text().splitlines()) == 8


@pytest.mark.slow
def test_rocm_remembers_a_network_that_leaves_no_line_in_the_find_db(shell):
    words = [word.replace("nets.Small", "torch.nn.PReLU") for word in (*network("Small"), *ROCM)]
    assert "has no convolution" in shell.run(*words).out
    assert shell.run(*words, "warm.check=true").result["shapes_cached"] == 4
