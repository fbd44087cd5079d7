"""What ships and what the docs say: every job, recipe and command is at least checked as a dry run would."""

import json
import re
import runpy
import subprocess
import sys
import sysconfig
import venv

import pytest
from manual import NAMED_YAML, PAGES, commands_in
from support import ROOT, request

from runner.commands import exec_program, old_scripts, past_runs
from runner.commands.start import check_work
from runner.config.catalog import Catalog, purpose
from runner.config.reading.overrides import parse_arguments

SHIPPED = [(kind, name, path) for kind in ("job", "recipe") for name, path in Catalog().options(kind).items()]
# What the examples take their reader to have.
USERS_FILES = [
    *("train.py", "serve.py", "runs.csv", "calibration.json", "traces/rank0.json", "dumps/net.cache"),
    *("cache/packages/x", "torch_extensions/x", "bundle.tar.gz"),
    *("examples/generate.py", "examples/compiled.py", "examples/train.py"),
    *("shards/0/x", "shards/0.tar.gz", "cache_data.h", "lerobot/src/lerobot/scripts/lerobot_train_profiling.py"),
]


@pytest.fixture
def dry_run(shell, monkeypatch):
    for name in USERS_FILES:
        shell.write(name, "")
    shell.write("lerobot/src/lerobot/configs/pi05.yaml", "steps: 100")
    shell.write("shapes.csv", "height,width,lines,line_width\n64,64,,\n,,1,400\n")
    shell.write("miopen.log", "MIOpenDriver conv -n 1 -c 1 -H 3 -W 3 -k 2 -y 2 -x 2 -F 1\n")
    monkeypatch.chdir(shell.folder)

    def check(words):
        asked = request(*(old_scripts.translate(words) if words[0] in old_scripts.NAMES else words))
        assert check_work(asked.work) and not asked.warnings

    return check


@pytest.mark.parametrize(("kind", "name", "path"), SHIPPED, ids=[name for _, name, _ in SHIPPED])
def test_each_job_and_recipe_opens_with_its_purpose_and_a_command_that_runs_it(dry_run, kind, name, path):
    (words,) = commands_in(path)
    assert parse_arguments(words).typed[0] == f"{kind}={name}" and 0 < len(purpose(path)) < 60
    dry_run(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_commands_and_yaml_pass_a_dry_run(dry_run, shell, page):
    text = page.read_text()
    for name, block in NAMED_YAML.findall(text):
        shell.write(name, block)
    for words in commands_in(page):
        if words[:1] == ["exec"]:
            assert exec_program.parse_options(words[1:]).command
        elif words[:1] == ["cache"]:
            shell.run(*words)
        elif words and words[0] not in past_runs.NAMES:
            if "latest" in " ".join(words) and not shell.latest:
                shell.run("job=profile_model", "profiler=quick", "profile.seq_len=16")
            dry_run(words)
    for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        dry_run([f"{'recipe' if 'steps:' in block else 'job'}={shell.write('example.yaml', block)}"])


def test_the_settings_page_is_up_to_date():
    writer = runpy.run_path(str(ROOT / "docs/write_settings.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run: python docs/write_settings.py"


@pytest.mark.slow
def test_compare_precision_as_shipped(shell):
    # Short sequences, since bfloat16 is very slow on a processor without units for it.
    changes = shell.run("recipe=compare_precision", "profile.seq_len=32").json("diff/result.json")["changes"]
    assert {change["kind"] for change in changes} == {"category", "operator"}


@pytest.mark.slow
def test_the_oldest_declared_transformers_plans_and_trains(shell):
    (oldest,) = re.findall(r'"transformers>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    wanted = [f"transformers=={oldest}", "tokenizers==0.21.*", "huggingface-hub<1"]
    wanted += ["requests", "urllib3", "charset-normalizer", "idna", "certifi"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--target", "oldest"]
    subprocess.run([*pip, *wanted], cwd=shell.folder, check=True)
    shell.env["PYTHONPATH"] = str(shell.folder / "oldest")
    shell.env.pop("PYTHONDONTWRITEBYTECODE", None)
    assert shell.run("job=auto_settings", "auto_settings.method=lora").result["parameters"] == 8_030_261_248
    done = shell.run("recipe=fit_and_profile")
    assert done.json("profile/run.json")["provenance"]["versions"]["transformers"].startswith(oldest)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_beside_an_existing_torch_runs_the_main_jobs_from_anywhere(shell, source):
    venv.create(shell.folder / "env", with_pip=True, symlinks=True)
    (site,) = shell.folder.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        # `build` makes the sdist, and the wheel from that.
        subprocess.run([sys.executable, "-m", "build", "--outdir", shell.folder / "dist", ROOT], check=True)
        (target,) = shell.folder.glob("dist/*.whl")
    pip = [shell.folder / "env/bin/pip", "install", "--quiet"]
    # The borrowed packages include this project's own record, which pip would take for an install.
    subprocess.run([*pip, "--ignore-installed", "--no-deps", target], check=True)
    subprocess.run([*pip, target], check=True)
    assert (site / "runner/py.typed").exists() and not (site / "torch").exists()
    shell.write("runner.py", "raise SystemExit(99)")
    environment = {name: value for name, value in shell.env.items() if name != "PYTHONPATH"}
    small = ["warm.mode=eager", "shape_grid.max_side=64", "shape_grid.axes={lines: 1, line_width: 320}"]
    for words in (
        ["job=warm_mineru", *small],
        ["job=auto_settings", "device=b200"],
        ["recipe=ship_mineru", "dry_run=true"],
    ):
        subprocess.run([shell.folder / "env/bin/accel-runner", *words], cwd=shell.folder, env=environment, check=True)
    assert shell.python("import json; print(json.load(open('outputs/latest/result.json'))['calibrated'])") == "True\n"

    shell.write(
        "serve.py",
        """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2)).eval()
        with torch.no_grad():
            print([model(torch.randn(2, 16)).argmax().item() for _ in range(20)])
        """,
    )
    python, command = shell.folder / "env/bin/python", shell.folder / "env/bin/accel-runner"
    printed = [
        subprocess.check_output(words, cwd=shell.folder, env=environment)
        for words in (
            [command, "job=warm_program", "warm.script=serve.py", "warm.engines=[onnxruntime]", "warm.min_speedup=0"],
            [command, "exec", "--report", "calls.json", "--", python, "serve.py"],
            [python, "serve.py"],
        )
    ]
    assert printed[1] == printed[2] and json.loads((shell.folder / "calls.json").read_text())["package_calls"] == 19
