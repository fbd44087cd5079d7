import torch
from safetensors.torch import save_file
from support import network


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
    assert "No speed-up" in done.out and "=too wide [bold]<b>" in done.err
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


def test_ascends_variables_are_set_before_its_device_is_opened(shell):
    """The driver may read them as early as that."""
    spy = "import os, pathlib\npathlib.Path('seen').write_text(os.environ['ACL_OP_COMPILER_CACHE_DIR'])\nraise OSError"
    shell.write("npu/torch_npu.py", spy)
    shell.refused(*network("Small"), "warm.cache_dir=cache", f"device.env.PYTHONPATH={shell.folder / 'npu'}")
    assert (shell.folder / "seen").read_text() == str(shell.folder / "cache/npu")
