"""The jobs, recipes and group options that are on offer: those shipped, and those in a user's `--config-dir`."""

from dataclasses import dataclass
from pathlib import Path

from runner.errors import Refused, suggest
from runner.formats.files import absolute, shipped

_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Catalog:
    user_dir: Path | None = None

    def options(self, group: str) -> dict[str, Path]:
        folders = [shipped("recipes") if group == "recipe" else shipped("conf") / group]
        if self.user_dir:
            folders.insert(0, self.user_dir / group)
        return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}

    def groups(self) -> set[str]:
        return {path.name for path in shipped("conf").iterdir() if path.is_dir()} - {"job", "hydra"}

    def find(self, kind: str, name: str) -> Path:
        """The file of a job or recipe, given by name or by path. A run's directory stands for its config.yaml."""
        options = self.options(kind)
        if name in options:
            return options[name]
        path = absolute(name)
        if path.is_dir() and (path / "config.yaml").is_file():
            return path / "config.yaml"
        if path.exists() and not path.is_dir():
            return path
        if "/" in name or name.lower().endswith(_SUFFIXES):
            beside = [other.name for other in path.parent.glob("*.y*ml")][:200] if path.parent.is_dir() else []
            hint = suggest(path.name, beside, name.removesuffix(path.name))
            raise Refused(f"there is no {kind} file {path}{hint if 'did you mean' in hint else ''}")
        other = "recipe" if kind == "job" else "job"
        if name in self.options(other):
            raise Refused(f"'{name}' is a {other}; did you mean '{other}={name}'?")
        raise Refused(f"unknown {kind} '{name}'{suggest(name, options)}")


def purpose(path: Path) -> str:
    """What a file is for: its first comment."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return next((line[1:].strip() for line in lines if line.startswith("#") and "@package" not in line), "")
