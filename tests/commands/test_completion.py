import subprocess
import sys
from pathlib import Path

import pytest

from runner.commands.dispatch import completions


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("job=warm_", ["job=warm_mineru", "job=warm_program"]),
        ("rec", ["recipe="]),
        ("job=warm_mineru shape", ["shape_grid.", "shape_grid="]),
        ("shape_grid.st", ["shape_grid.step="]),
        ("warm.mode=co", ["warm.mode=compile", "warm.mode=coverage"]),
        ("show ", ["latest"]),
    ],
)
def test_words_are_completed(line, expected):
    assert completions(f"accel-runner {line}") == expected


def test_bash_completes_through_the_installed_function(shell):
    script = """
        eval "$(accel-runner -sc install=bash)"
        complete -p accel-runner >/dev/null || exit 1
        COMP_LINE="accel-runner recipe=sh" COMP_CWORD=1 hydra_bash_completion
        echo "${COMPREPLY[@]}"
    """
    environment = {**shell.env, "PATH": f"{Path(sys.executable).parent}:{shell.env['PATH']}"}
    assert (
        subprocess.check_output(["bash", "-c", script], env=environment, text=True).strip()
        == "recipe=ship_mineru recipe=ship_program"
    )
