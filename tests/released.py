"""The code of earlier releases, which writes the stored outputs that today's code must open.

Each archive in releases/ is one release. To add a release, add its archive:

    git archive COMMIT src conf recipes docs/settings.md | xz -9e > tests/releases/COMMIT.tar.xz
"""

import compileall
import shutil
from pathlib import Path

from support import Shell

ARCHIVES = {path.name.partition(".")[0]: path for path in sorted(Path(__file__).parent.glob("releases/*.tar.xz"))}


class Release:
    """A release's code, and a shell in which `run` is today's code and `run_released` is the release's."""

    def __init__(self, commit, shell: Shell):
        self.commit = commit
        self.shell = shell
        self.code = shell.folder / "release"
        shutil.unpack_archive(ARCHIVES[commit], self.code)
        compileall.compile_dir(self.code / "src", quiet=1)
        self.environment = {"PYTHONPATH": f"{self.code / 'src'}:{self.shell.env['PYTHONPATH']}"}
        imported = self.shell.python("import runner; print(runner.__file__)", self.environment)
        assert Path(imported.strip()).is_relative_to(self.code)

    def run_released(self, *words, code=0, env=None):
        return self.shell.run(*words, code=code, env={**self.environment, **(env or {})})
