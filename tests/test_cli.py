import pytest
import yaml
from support import network


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ([], 0, "warm_mineru"),
        (["--help"], 0, "shape_grid"),
        (["job=warm_mineru", "dry_run=true", "device=rocm"], 0, "detector: 900 shapes"),
        (["job=warm_mineru", "dry_run=true", "shape_grid.step=16"], 0, "left out of its plan"),
        (["job=warm_minru"], 2, "did you mean 'warm_mineru'"),
        (["rnus"], 2, "did you mean 'runs'"),
        (["--info", "defaults"], 0, "shape_grid/square"),
    ],
)
def test_asking_imports_no_torch_and_writes_nothing(shell, words, code, text):
    shell.write("poison/torch.py", "raise SystemExit(99)")
    done = shell.run(*words, code=code, env={"PYTHONPATH": str(shell.folder / "poison")})
    assert text in done.out + done.err
    assert not (shell.folder / "outputs").exists()


def test_cfg_job_prints_the_settings(shell):
    printed = yaml.safe_load(shell.run("job=warm_mineru", "shape_grid.step=64", "--cfg", "job").out)
    assert printed["shape_grid"]["axes"]["line_width"]["step"] == 64


def test_an_unwritable_folder_is_refused(shell):
    shell.write("outputs", "a file")
    assert "cannot write to" in shell.refused("job=warm_mineru")


def test_an_absent_device_is_refused_with_the_alternatives(shell):
    line = shell.refused("job=warm_mineru", "device=npu")
    assert "device=npu is not here" in line and "device=cpu" in line and "warm.mode=coverage" in line


def test_no_secret_is_written_or_printed(shell):
    secrets = ["token-from-the-environment", "password-from-the-shell"]
    words = [*network("misbehave", how="leak"), "warm.mode=coverage", f"device.env.DB_PASSWORD={secrets[1]}"]
    done = shell.run(*words, "seed=7", env={"HF_TOKEN": secrets[0], "MIOPEN_LOG_LEVEL": "3", "UNRELATED": "x"})
    written = "".join(path.read_text() for path in done.directory.iterdir()) + done.out + done.err
    assert "logging in with <hidden> <hidden>" in written
    assert not any(secret in written for secret in secrets)
    provenance = done.record["provenance"]
    assert provenance["environment"]["MIOPEN_LOG_LEVEL"] == "3" and "UNRELATED" not in provenance["environment"]
    assert provenance["seed"] == 7 and "torch" in provenance["versions"]


def test_reading_traces_and_starting_a_program_do_not_wait_for_torch(shell):
    stages = "runner.stages.profile.run, runner.stages.warm.program.warm_program, runner.stages.embed.run"
    assert shell.python(f"import sys, {stages}; print('torch' in sys.modules)") == "False\n"
