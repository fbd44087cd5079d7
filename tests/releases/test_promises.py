"""The two promises: what worked with a release still works, and what a release stored still opens.

A release's own code writes the stored outputs here, because a package and a run's paths hold only on the machine that
made them.
"""

import json
import pkgutil
import re
import shutil
import sys

import pytest
from released import ARCHIVES, Release
from support import ROOT, Shell, network

import runner

RECIPE = """
    steps:
      plan: {job: auto_settings, device: b200}
      header: {job: embed_cache, embed: {inputs: [blob.bin], raw: true, output: recipe.h}}
"""
RUNS = "layers,hidden,ffn,heads,vocab,seq,dp,tp,pp,mbs,microbatches,step_s\n" + "".join(
    f"16,2048,8192,32,32000,{seq},{8 // tp},{tp},1,2,16,{seq / 2000 / tp**0.8:.3f}\n"
    for seq in (2048, 4096, 8192)
    for tp in (1, 2)
)
# In this order, because the bundle is made of the warm run's cache.
COMMANDS = {
    "warm": [*network("Small"), "device=cpu", "warm.mode=aot", "warm.cache_dir=cache"],
    "coverage": [*network("Small"), "device=rocm", "warm.mode=coverage"],
    "profile": ["job=profile_model", "profiler=quick", "device=cpu", "profile.seq_len=16"],
    "auto_settings": ["job=auto_settings", "device=b200"],
    "calibration": ["job=calibrate", "device=mi300x", "auto_settings.runs=runs.csv"],
    "header": ["job=embed_cache", "embed.inputs=blob.bin", "embed.raw=true", "embed.output=blob.h"],
    "bundle": ["job=bundle_cache", "embed.inputs=cache", "embed.output=bundle.tar.gz"],
    "recipe": ["recipe=recipe.yaml"],
    "sweep": ["-m", "job=auto_settings", "device=b200", "auto_settings.devices=8,16"],
}

pytestmark = pytest.mark.xdist_group("releases")


@pytest.fixture(scope="module", params=ARCHIVES)
def release(request, tmp_path_factory):
    return Release(request.param, Shell(tmp_path_factory.mktemp("release")))


@pytest.fixture(scope="module")
def stored(release):
    """The release's run of each command."""
    for name, content in {"recipe.yaml": RECIPE, "runs.csv": RUNS, "blob.bin": bytes(range(256))}.items():
        release.shell.write(name, content)
    runs = {name: release.run_released(*words) for name, words in COMMANDS.items()}
    # Replays put today's packages into the cache, and bundle it again.
    shutil.copy(release.shell.folder / "bundle.tar.gz", release.shell.folder / "released.tar.gz")
    return runs


def fields(data, prefix=""):
    """The paths of a result's fields. The items of a list share one path."""
    if isinstance(data, list):
        return {path for item in data[:1] for path in fields(item, prefix)}
    if isinstance(data, dict):
        return {path for key, value in data.items() for path in {prefix + key} | fields(value, f"{prefix}{key}.")}
    return set()


def columns(table):
    return set(table.read_text().partition("\n")[0].split(","))


def test_every_released_command_setting_option_target_and_call_exists(release):
    completing = (["-sc", "query=bash"], {"COMP_LINE": "accel-runner "})
    then = release.run_released(*completing[0], env=completing[1]).out.split()
    assert "resume" in then and set(then) <= set(release.shell.run(*completing[0], env=completing[1]).out.split())

    # Another test keeps today's page equal to the code.
    then, now = (
        set(re.findall(r"(?m)^\| `([^`]+)`", (root / "docs/settings.md").read_text())) for root in (release.code, ROOT)
    )
    assert "warm.budget_s" in then and then <= now

    shipped = [path for folder in ("conf", "recipes") for path in (release.code / folder).rglob("*.*")]
    assert [path for path in shipped if not (ROOT / path.relative_to(release.code)).exists()] == []

    texts = [path.read_text() for path in (*shipped, *release.code.rglob("*.py"))]
    targets = {name for text in texts for name in re.findall(r"""_target_["']?: *["']?(runner\.[\w.]+)""", text)}
    assert "runner.workload.mineru.detector" in targets
    assert all(callable(pkgutil.resolve_name(name)) for name in targets)

    calls = json.loads(
        release.shell.python("import json, runner; print(json.dumps(runner.__all__))", release.environment)
    )
    assert "load" in calls and all(callable(getattr(runner, name)) for name in calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_stored_run_is_shown_resumed_and_replayed(release, stored, name):
    shell, run = release.shell, stored[name]
    old_result = run.result
    assert "ok" in shell.run("show", run.directory).out

    interrupted = shutil.copytree(run.directory, run.directory.with_name(f"interrupted_{name}"))
    (interrupted / "run.json").write_text(json.dumps({**run.record, "status": "interrupted"}))
    shell.run("resume", interrupted)
    assert json.loads((interrupted / "run.json").read_text())["status"] == "ok"

    kind = "recipe" if name == "recipe" else "job"
    replayed = shell.run(f"{kind}={run.directory / 'config.yaml'}")
    assert replayed.directory != run.directory and fields(old_result) <= fields(replayed.result)
    assert {path.name for path in run.directory.iterdir()} <= {path.name for path in replayed.directory.iterdir()}
    for table in run.directory.glob("*.csv"):
        assert columns(table) <= columns(replayed.directory / table.name)


@pytest.mark.slow
def test_a_stored_bundle_is_restored_and_its_package_is_loaded(release, stored):
    shell = release.shell
    shell.run("job=restore_cache", "device=cpu", "embed.inputs=released.tar.gz", "embed.output=restored")
    program = """
        import nets, runner, torch
        module, image = nets.Small().eval(), torch.randn(1, 3, 16, 8)
        fast = runner.load("restored", module)
        with torch.inference_mode():
            torch.testing.assert_close(fast(image)["maps"], module(image)["maps"], atol=1e-4, rtol=1e-4)
        print(fast.package_calls, fast.eager_calls)
    """
    assert shell.python(program) == "1 0\n"
    assert shell.run(*COMMANDS["warm"], "warm.cache_dir=restored", "warm.check=true").result["shapes_cached"] == 4


@pytest.mark.slow
def test_a_stored_calibration_and_header_give_what_they_gave(release, stored):
    calibration = stored["calibration"].result["calibration"]
    words = ["job=score_layouts", "device=mi300x", "auto_settings.runs=runs.csv", f"memory.calibration={calibration}"]
    then, now = release.run_released(*words).result, release.shell.run(*words).result
    assert now["calibrated"]
    then_pct, now_pct = (result["errors"]["columns"]["step_s"]["median_pct"] for result in (then, now))
    assert now_pct <= then_pct + 1

    release.run_released(*COMMANDS["header"])
    assert not release.shell.run(*COMMANDS["header"], "embed.check=true").result["changed"]


OLD_PROGRAM = """
    import os, sys, torch
    from torch import nn
    SCALE, OPTIONS = float(os.environ.get("SCALE", 1)), {"inner": {"shift": 0.0}}

    class Busy(nn.Embedding):
        def forward(self, ids):
            rows = super().forward(ids) * SCALE + OPTIONS["inner"]["shift"]
            for _ in range(150):
                rows = rows + torch.tanh(rows * 0.7) * 0.01
            return rows

    class Rare(Busy):
        def forward(self, ids):
            return nn.functional.logsigmoid(super().forward(ids) * 9)

    torch.manual_seed(0)
    busy, rare = Busy(9, 2).requires_grad_(False), Rare(9, 2).requires_grad_(False)
    for _ in range(40):
        answers = [float(net(torch.tensor([1, 2])).sum()) for net in (busy, rare)]
    if sys.argv[1:]:
        try:
            busy(torch.tensor([1, -1]))
        except IndexError:
            print("bad index")
        OPTIONS["inner"]["shift"] = 1.0
        print([round(answer, 2) for answer in (*answers, float(busy(torch.tensor([1, 2])).sum()))])
"""


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0fb3007"], indirect=True)
def test_a_programs_stored_package_serves_only_what_passes_todays_checks(release):
    shell, script = release.shell, release.shell.write("old.py", OLD_PROGRAM)
    words = [f"warm.script={script}", "warm.engines=[onnxruntime]", "warm.compare=false", "warm.cache_dir=programs"]
    stored = release.run_released("job=warm_program", *words)
    assert "Busy" in shell.run("show", stored.directory).out

    def under_exec(cache, scale):
        words = ["exec", "--cache-dir", cache, "--report", "report.json", "--", sys.executable, script, "rare"]
        return shell.run(*words, env={"SCALE": scale}).out, json.loads((shell.folder / "report.json").read_text())

    out, report = under_exec("programs", "1")
    assert out == under_exec("none", "1")[0] and out.startswith("bad index")
    assert (report["modules"]["Busy"]["package_calls"], report["modules"]["Rare"]["package_calls"]) == (39, 0)
    assert "must be warmed again" in str(report["modules"]["Rare"]["reasons"])
    assert under_exec("programs", "1.00001")[1]["package_calls"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("release", ["125c0da"], indirect=True)
def test_a_programs_stored_package_serves_after_a_move(release):
    shell = release.shell
    script = shell.write("old.py", OLD_PROGRAM)
    words = [f"warm.script={script}", "warm.engines=[onnxruntime]", "warm.min_speedup=0", "warm.compare=false"]
    stored = release.run_released("job=warm_program", *words, "warm.cache_dir=programs")
    assert "Busy" in shell.run("show", stored.directory).out
    release.run_released("job=bundle_cache", "embed.inputs=programs", "embed.output=programs.tar.gz")
    shell.run("job=restore_cache", "embed.inputs=programs.tar.gz", "embed.output=moved", "embed.force=true")

    done = shell.run("exec", "--cache-dir", "moved", "--report", "report.json", "--", sys.executable, script, "rare")
    assert done.out == shell.python(f"import runpy, sys; sys.argv.append('rare'); runpy.run_path({str(script)!r})")
    assert json.loads((shell.folder / "report.json").read_text())["modules"]["Busy"]["package_calls"] >= 39
