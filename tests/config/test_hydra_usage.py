"""A lab's own Hydra folder, and Hydra's own settings."""

import json

import pytest
import yaml
from support import job, network, read_table, request

from runner.errors import Refused

LAB = {
    "one.yaml": "seed: 11",
    "two.yaml": "job: auto_settings",
    "both.yaml": "defaults: [one, two, _self_]",
    "swept.yaml": "job: auto_settings\nhydra: {mode: MULTIRUN, sweeper: {params: {auto_settings.devices: '8,16'}}}",
    "self_first.yaml": "defaults: [_self_, job: auto_settings, model: llama3_70b]\nmodel.config.hidden_size: 1024",
    "lenient.yaml": "defaults: [job: auto_settings, override hydra/launcher: basic, optional l: x, _self_]\nseed: 1",
    "chosen_first.yaml": "defaults: [model: llama3_70b, job: auto_settings]",
    "slot.yaml": "defaults: [device: cpu, model: mixtral_8x7b, job: '???']",
    "embeds.yaml": "stage: embed\nseed: 5\nauto_settings.devices: 64",
    "loop.yaml": "defaults: [loop_back]",
    "loop_back.yaml": "defaults: [loop]",
    "experiment/big.yaml": "# @package _global_\ndefaults: [override /model: llama3_70b]\nauto_settings: {devices: 64}",
    "job/mine.yaml": "job: auto_settings\ndevice: b200\nauto_settings.devices: 16",
    "model/llama3_8b.yaml": "config: {model_type: llama, hidden_size: 64}",
}
EMBED = ["job=embed_cache", "embed.raw=true", "embed.inputs=data.bin"]


@pytest.fixture
def lab(shell, monkeypatch):
    for name, text in LAB.items():
        shell.write(f"lab/{name}", text)
    shell.write("data.bin", b"data")
    monkeypatch.chdir(shell.folder)


@pytest.mark.parametrize(
    ("words", "seed", "width", "devices", "device"),
    [
        ("job=lab/both.yaml", 11, 4096, 8, "h100_80gb"),
        ("-cp lab -cn both", 11, 64, 8, "h100_80gb"),
        ("-cd lab -cn self_first", 0, 8192, 8, "h100_80gb"),
        ("-cd lab -cn lenient", 1, 4096, 8, "h100_80gb"),
        ("-cd lab -cn chosen_first", 0, 8192, 8, "h100_80gb"),
        ("-cd lab -cn slot job=auto_settings", 0, 4096, 8, "h100_80gb"),
        ("-cd lab job=auto_settings +experiment=big", 0, 8192, 64, "h100_80gb"),
        ("-cd lab job=mine experiment=big +device=h200", 0, 8192, 64, "h200"),
        ("hydra.searchpath=[file://lab] job=mine", 0, 4096, 16, "b200"),
        ("-cp lab job=auto_settings", 0, 64, 8, "h100_80gb"),
        ("-cd lab -cn embeds job=auto_settings", 5, 4096, 64, "h100_80gb"),
        ("-cd lab -cn embeds job=lab/both.yaml", 11, 4096, 64, "h100_80gb"),
        ("job=auto_settings model@model=llama3_70b", 0, 8192, 8, "h100_80gb"),
    ],
)
def test_defaults_lists_groups_and_search_paths(lab, words, seed, width, devices, device):
    composed = job(*words.split())
    found = composed.seed, composed.model.config["hidden_size"], composed.auto_settings.devices, composed.device.name
    assert found == (seed, width, devices, device)


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ("-cp lab -cn swept", ["8", "16"]),
        ("-cp lab -cn swept auto_settings.devices=4", [""]),
        ("-m job=auto_settings seed=sort(range(8,33,8),reverse=true)", ["25", "17", "9", "1"]),
        ("-m job=auto_settings timeout_s=range(0.1,0.4,0.1)", ["0.1", "0.2", str(0.1 + 0.2), "0.4"]),
        ("-m job=auto_settings model=glob(llama*)", ["llama3_70b", "llama3_8b"]),
        ("-m job=auto_settings name=甲,乙", ["甲", "乙"]),
        ("-m job=auto_settings name=1e-4,010", ["1e-4", "010"]),
    ],
)
def test_the_sweep_grammar(lab, words, values):
    assert ["".join(point.values.values()) for point in request(*words.split()).work.points] == values


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("hydra.verbose=true", "hydra.verbose is a setting of Hydra's that the runner does not honour"),
        ("hydra.output_subdir=here", "hydra.output_subdir is a setting"),
        ("hydra.job_logging.root.level=DEBUG", "hydra.job_logging.root.level is a setting"),
        ("hydra/job_logging=stdout", "hydra/job_logging is a setting"),
        ("hydra.job.chdir=maybe", "hydra.job.chdir must be true or false"),
        ("hydra.mode=often", "hydra.mode cannot be 'often'"),
        ("hydra/launchr=basic", "did you mean 'hydra/launcher'"),
        ("~hydra/launcher", "cannot be removed"),
        ("hydra/sweeper=optuna", "add -m"),
        ("-m hydra/sweeper=optuna seed=1,2", "needs a result field to optimise"),
        ("-m seed=1,2 objective=duration_s", "add hydra/sweeper=optuna"),
        ("-m seed=interval(1,2)", "needs a sweeper"),
        ("-m seed=range(0,10,0)", "cannot be 0"),
        ("-m seed=shuffle(range(1000000000))", "more than 10,000 values"),
        ("-m seed=glob(*)", "matches no option"),
        ("-m seed=1,2 hydra.sweep.subdir=same", "each needs its own"),
        ("-m seed=1,2 hydra.sweep.subdir=../${seed}", "inside the sweep's directory"),
        ("-cd lab +experiment=bog", "did you mean 'experiment=big'"),
        ("job=lab/loop.yaml", "builds on itself"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(lab, words, message):
    with pytest.raises(Refused, match=message):
        request("job=auto_settings", *words.split())


def test_settings_that_ask_for_what_happens_anyway_get_a_warning(lab):
    warnings = request("job=auto_settings", "hydra.output_subdir=null", "hydra/job_logging=disabled").warnings
    assert [warning.split()[0] for warning in warnings] == ["hydra.output_subdir", "hydra/job_logging"]


def test_cfg_and_info(shell, lab):
    words = ["-cd", "lab", "job=auto_settings", "+experiment=big", "hydra.run.dir=runs/${auto_settings.devices}"]
    everything = yaml.safe_load(shell.run(*words, "--cfg", "all").out)
    assert everything["hydra"]["run"]["dir"] == "runs/${auto_settings.devices}" and everything["seed"] == 0
    assert everything["hydra"]["runtime"]["choices"]["model"] == "llama3_70b"
    assert shell.run(*words, "--cfg", "hydra", "--resolve", "-p", "hydra.run").out == "dir: runs/64\n"
    shown = shell.run(*words, "device.env.API_KEY=very-secret", "--info").out
    assert "experiment/big" in shown and "hidden_size: 8192" in shown and "very-secret" not in shown


@pytest.mark.parametrize(
    ("words", "output"),
    [
        (["hydra.run.dir=first"], "${hydra:runtime.output_dir}/x.h"),
        (["hydra.run.dir=first"], "${hydra:run.dir}/x.h"),
        (["-m", "hydra.sweep.dir=first"], "${hydra:sweep.dir}/x.h"),
    ],
)
def test_a_replay_writes_into_its_own_directory(shell, lab, words, output):
    shell.run(*words, *EMBED, f"embed.output={output}")
    assert "finished before" in shell.run("resume", "first").out
    first = shell.folder / "first"
    header = (first / "x.h").read_text()
    shell.write("data.bin", b"other data")
    shell.run(f"job={first}/config.yaml", f"hydra.{'sweep' if '-m' in words else 'run'}.dir=second")
    assert (first / "x.h").read_text() == header != (shell.folder / "second/x.h").read_text()


def test_a_sweep_with_its_own_folders_is_resumed_and_replayed(shell, lab):
    words = ["-m", *EMBED, "seed=1,2", "embed.output=${hydra:runtime.output_dir}/n${hydra:job.num}.h"]
    excluded = "hydra.job.config.override_dirname.exclude_keys=[job,embed.raw,embed.inputs,embed.output]"
    done = shell.run(*words, excluded, "hydra.sweep.subdir=by/${hydra.job.override_dirname}")
    assert sorted(str(path.relative_to(done.directory)) for path in done.directory.rglob("*.h")) == [
        "by/seed=1/n0.h",
        "by/seed=2/n1.h",
    ]
    assert [row["point"] for row in read_table(done.directory / "summary.csv")] == ["0", "1"]
    assert shell.run("resume", "latest").out.count("skipped") == 2
    assert (shell.run(f"job={done.directory}").directory / "by/seed=2/result.json").exists()


def test_env_set_and_chdir_reach_the_job_and_its_resume(shell):
    module = """
        import os, pathlib, torch
        def build():
            pathlib.Path("seen").write_text(os.environ["LAB_FLAG"])
            return torch.nn.Conv2d(3, 2, 1)
    """
    shell.write("mine.py", module)
    words = [*network("x"), "warm.mode=coverage", "model.networks.main.build._target_=mine.build"]
    done = shell.run(*words, "seed=3", "hydra.job.env_set.LAB_FLAG=s${seed}", "hydra.job.chdir=true")
    assert (done.directory / "seen").read_text() == "s3" and not (shell.folder / "seen").exists()
    shell.write("mine.py", module.replace('["LAB_FLAG"]', '["LAB_FLAG"] * 2'))
    assert "mine.py has changed" in shell.run("resume", "latest").out
    assert (done.directory / "seen").read_text() == "s3s3"


def test_chdir_starts_relative_paths_in_the_run(shell, lab):
    words = [*EMBED, "embed.output=out.h", "hydra.job.chdir=true"]
    assert "${hydra:runtime.cwd}" in shell.refused(*words)
    assert (shell.run(*words, "embed.inputs=${hydra:runtime.cwd}/data.bin").directory / "out.h").exists()


CALLBACK = """
    import json, logging
    from hydra.experimental.callback import Callback

    class Notes(Callback):
        def __init__(self):
            self.seen = []
        def note(self, *facts):
            self.seen.append(facts)
            json.dump(self.seen, open("notes.json", "w"))
        def on_run_start(self, config, **_):
            self.note("run_start", config.seed)
        def on_multirun_start(self, config, **_):
            self.note("multirun_start")
        def on_job_start(self, config, **_):
            self.note("job_start", config.seed, config.hydra.runtime.output_dir[-1])
        def on_job_end(self, config, job_return, **_):
            self.note("job_end", job_return.status.name)
            logging.getLogger(__name__).info("changed: %s", job_return.return_value["changed"])
        def on_run_end(self, config, **_):
            self.note("run_end")
        def on_multirun_end(self, config, **_):
            self.note("multirun_end")
"""


def test_callbacks(shell, lab):
    shell.write("notes.py", CALLBACK)
    words = [*EMBED, "hydra.callbacks.notes._target_=notes.Notes"]
    assert "changed: True" in shell.run(*words, "hydra.run.dir=x").out
    seen = json.loads((shell.folder / "notes.json").read_text())
    assert seen == [["run_start", 0], ["job_start", 0, "x"], ["job_end", "COMPLETED"], ["run_end"]]

    failed = shell.run("-m", *words, "seed=4", "embed.raw=false,true", code=1)
    seen = json.loads((shell.folder / "notes.json").read_text())
    assert seen[1:] == [
        *(["job_start", 4, "0"], ["job_end", "FAILED"], ["job_start", 4, "1"], ["job_end", "COMPLETED"]),
        ["multirun_end"],
    ]
    assert "Callback Notes.on_job_end raised" in failed.err
    assert "hydra.callbacks" in shell.refused(*EMBED, "hydra.callbacks.notes._target_=notes.Absent")
