import json
import os
import random
import signal
import time

import psutil
from support import Shell, wait_until

RECIPE = """\
steps:
  first: {job: embed_cache, embed: {inputs: data.bin, raw: true, output: first.h}}
  second: {job: embed_cache, embed: {inputs: "${results.first.output}", raw: true, format: array, output: second.h}}
"""


def prepared(folder):
    folder.mkdir()
    shell = Shell(folder)
    shell.write("recipe.yaml", RECIPE)
    shell.write("data.bin", random.Random(0).randbytes(2**20))
    return shell


def test_sigkill_at_random_moments(tmp_path):
    """RUNNER_TEST_KILLS=50 makes that many kills."""
    kills = int(os.environ.get("RUNNER_TEST_KILLS", "4"))
    unbroken = prepared(tmp_path / "unbroken")
    took = unbroken.run("recipe=recipe.yaml").record["duration_s"]
    expected, chance, hits = (unbroken.folder / "second.h").read_bytes(), random.Random(kills), 0
    for number in range(5 * kills):
        if hits == kills:
            break
        shell = prepared(tmp_path / str(number))
        process = shell.start("recipe=recipe.yaml")
        parent = psutil.Process(process.pid)
        wait_until(lambda shell=shell: shell.latest)
        time.sleep(chance.uniform(0, took * 0.9))
        for victim in [parent] if number % 2 else parent.children():
            try:
                victim.send_signal(signal.SIGKILL)
            except psutil.NoSuchProcess:
                continue
        process.communicate()
        wait_until(lambda shell=shell: not shell.processes(), timeout=20)
        statuses = {path.parent.name: json.loads(path.read_text())["status"] for path in shell.latest.rglob("run.json")}
        for step in ("first", "second"):
            if "ok" in (statuses.get(step), statuses[shell.latest.name]):
                assert (shell.folder / f"{step}.h").read_bytes() == (unbroken.folder / f"{step}.h").read_bytes()
        hits += statuses[shell.latest.name] != "ok"
        assert shell.run("resume", "latest").record["status"] == "ok"
        assert (shell.folder / "second.h").read_bytes() == expected
    assert hits == kills, "too few kills came before the end"


def test_sixteen_runs_at_once_get_a_directory_each_and_lose_no_array(shell):
    words = ["job=embed_cache", "embed.raw=true", "embed.output=all.h"]
    for process in [shell.start(*words, f"embed.inputs={shell.write(f'in{n}', b'x')}") for n in range(16)]:
        shell.finish(process)
    assert len(list(shell.folder.glob("outputs/2*/*/run.json"))) == shell.run("runs").out.count(" ok ") == 16
    assert (shell.folder / "all.h").read_text().count("static const std::vector") == 16
