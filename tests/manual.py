"""The manual's pages, and the commands and files that they show."""

import re
import shlex

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TASK_PAGES = [ROOT / f"docs/{name}.md" for name in ("inference", "caches", "training", "planning", "recipes")]
NAMED_YAML = re.compile(r"Save this as `(.*?)`:\n\n```yaml\n(.*?)```", re.DOTALL)
_COMMAND = re.compile(r"(?m)^(?:#   |RUN |\$ )?(?:python -m runner|accel-runner)(?: (.*))?$")


def commands_in(path):
    text = path.read_text().replace("\\\n", "")
    if path.suffix == ".md":
        # A sentence may start with the product's name too.
        text = "\n".join(re.findall(r"```.*?```", text, re.DOTALL))
    return [shlex.split(line, comments=True) for line in _COMMAND.findall(text)]
