"""Generated config folders and command lines give what they give a plain Hydra application.

RUNNER_TEST_HYDRA_CASES=3000 runs more of them. The documented differences are not generated.
"""

import dataclasses
import json
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import request

from runner.config.sweeps import Sweep
from runner.formats import typed
from runner.formats.files import shipped
from runner.stages import JOB_TYPES

CASES = int(os.environ.get("RUNNER_TEST_HYDRA_CASES", "60"))
SWEEPS = [
    "1,2",
    "range(1,4)",
    "sort(range(8,33,8),reverse=true)",
    "choice(5,3)",
    "int(2.5),7",
    "sort(9,4)",
    "int(range(1.5,3.5))",
    "tag(a,choice(1,6))",
]
TEXTS = [
    "x y",
    "'a,b'",
    "${seed}_1",
    "${hydra:job.override_dirname}",
    "a\\=b",
    "${hydra:runtime.choices.device}",
    "c:/d",
]


class Lab:
    """A random config folder, with a command line for it."""

    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        self.on_shipped = self.random.random() < 0.4
        self.inline_groups = set()
        for name in ("lab_a", "lab_b"):
            self.write(f"device/{name}", {"backend": "cpu", "index": self.number(), "env": self.variables()})
            self.write(f"extras/{name}", self.variables(), self.random.choice(["device.env", "device.env", None]))
            self.write(f"site/{name}", self.values(), "_global_")
        self.write("device/lab_c", {"defaults": self.with_self(["lab_a"]), "index": self.number()})
        for name in ("one", "two"):
            self.write(name, self.values(is_job_file=True))
            overrides = self.some([{"override /device": self.option("abc")}, {"override /model": "llama3_70b"}])
            overrides = [entry for entry in overrides if self.on_shipped or "override /device" in entry]
            self.write(f"experiment/{name}", {"defaults": self.with_self([]) + overrides, **self.values()}, "_global_")
        self.words = self.for_shipped() if self.on_shipped else self.for_own_primary()
        self.words += self.overrides()

    def number(self):
        return self.random.randrange(1, 50)

    def option(self, letters="ab"):
        return f"lab_{self.random.choice(letters)}"

    def some(self, items, share=0.5):
        return [item for item in items if self.random.random() < share]

    def variables(self):
        return {name: self.random.choice([f"v{self.number()}", "${seed}"]) for name in self.some("ABC")}

    def values(self, is_job_file=False):
        all_values = {"seed": self.number(), "timeout_s": self.number(), "device": {"env": self.variables()}}
        values = dict(self.some(all_values.items(), 0.4))
        if is_job_file:
            self.inline_groups |= values.keys()
        return values

    def with_self(self, entries):
        if self.random.random() < 0.8:
            entries.insert(self.random.randint(0, len(entries)), "_self_")
        return entries

    def write(self, name, data, package=None):
        path = self.folder / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text((f"# @package {package}\n" if package else "") + yaml.safe_dump(data, sort_keys=False))

    def for_shipped(self):
        self.experiment, self.extras = "+experiment", "+extras@device.env"
        folder = self.random.choice([["--config-dir", str(self.folder)], [f"hydra.searchpath=[file://{self.folder}]"]])
        models = ["model=llama3_70b", "model=glob(llama*)", "model=glob(*,exclude=[m*,hf,res*,tiny*])", "memory=fsdp"]
        return [*folder, "job=auto_settings", f"++seed={self.number()}", *self.some(models, 0.15)[:1]]

    def for_own_primary(self):
        entries = self.some(["one", "two", {"optional local": "default"}, {"optional site": self.option("abz")}])
        entries += self.some([{"extras@device.env": self.random.choice([self.option(), ["lab_a", "lab_b"]])}], 0.3)
        self.extras = (
            "extras@device.env" if any("extras@device.env" in entry for entry in entries) else "+extras@device.env"
        )
        entries.append({"device": self.option("abc")})
        self.random.shuffle(entries)
        slot = self.some([{"experiment": self.random.choice([None, "one"])}])
        self.experiment = "experiment" if slot else "+experiment"
        overrides = self.some([{"override device": self.option("abc")}, {"override hydra/launcher": "basic"}], 0.2)
        # Plain Hydra cannot look up a setting from here.
        hydra = {"job": {"env_set": {name: f"v{self.number()}" for name in self.some("ABC")}}}
        if self.random.random() < 0.2:
            params = {"++timeout_s": self.random.choice([*SWEEPS, "range(0.1,0.4,0.1)"]), "++name": "a,b"}
            hydra.update(mode="MULTIRUN", sweeper={"params": dict(self.some(params.items(), 0.7))})
        values = {
            "stage": "embed",
            "seed": 0,
            "embed": {"inputs": "x"},
            **self.values(is_job_file=True),
            "hydra": hydra,
        }
        self.write("main", {"defaults": self.with_self(entries + slot) + overrides, **values})
        return ["--config-path", str(self.folder), "--config-name", "main"]

    def overrides(self):
        pick = self.random.choice
        words = [
            f"{self.experiment}={pick(['one', 'two', 'one,two', 'glob(*)', 'glob(t*)'])}",
            f"{self.extras}={pick([self.option(), 'lab_a,lab_b', '[lab_b,lab_a]'])}",
            f"++timeout_s={pick([*SWEEPS, '3', '1e1', 'null'])}",
            f"++device.env.D={pick(TEXTS)}",
            "++device.env={E: e, A: 'f g'}",
        ]
        if "device" not in self.inline_groups or self.on_shipped:
            words.append(f"device={pick([self.option('abc'), 'lab_a,lab_c', 'glob(lab*,exclude=lab_b)'])}")
        words = self.some(words, 0.35)
        self.random.shuffle(words)
        if self.random.random() < 0.85:
            words += ["--multirun", *self.some(["hydra.sweep.subdir=${hydra.job.num}_${hydra.job.override_dirname}"])]
        return words


def is_flag(word):
    return word.startswith("--") or word in ("main",) or word.startswith("/")


def ours(words):
    work = request(*words).work
    points = [(point.work, point.subdir) for point in work.points] if isinstance(work, Sweep) else [(work, None)]
    return [(dataclasses.replace(own.job, name=""), subdir, own.setup.env_set) for own, subdir in points]


def expected(answer):
    jobs = []
    for job in answer:
        kind = JOB_TYPES[job["values"]["stage"]]
        values = {key: value for key, value in job["values"].items() if key in typed.field_types(kind)}
        jobs.append((typed.build(kind, {**values, "name": ""}), job["subdir"] or None, job["env_set"]))
    return jobs


@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, CASES), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_values_and_sweep_points_are_hydras(tmp_path, seeds):
    labs = [Lab(tmp_path / f"lab{seed}", seed) for seed in seeds]
    cases = tmp_path / "cases.json"
    # argparse wants Hydra's flags on one side of the overrides.
    cases.write_text(json.dumps([[str(shipped("conf")), sorted(lab.words, key=is_flag)] for lab in labs]))
    application = Path(__file__).with_name("plain_hydra.py")
    subprocess.run([sys.executable, application, cases], cwd=tmp_path, check=True, capture_output=True)
    answered = [(lab, answer) for lab, answer in zip(labs, json.loads(cases.read_text()), strict=True) if answer]
    print(
        f"Hydra composes {len(answered)} of {len(labs)} cases, with {sum(len(answer) for _, answer in answered)} jobs"
    )
    assert len(answered) > len(labs) * 0.75
    for lab, answer in answered:
        assert ours(lab.words) == expected(answer), shlex.join(lab.words)
