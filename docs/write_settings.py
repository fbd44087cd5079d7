"""Writes settings.md from the dataclasses and the comments above their fields.

python docs/write_settings.py
"""

import dataclasses
import itertools
import json
from pathlib import Path

from runner.commands.start import all_settings
from runner.config.catalog import GROUPS, Catalog, purpose
from runner.formats import typed

PAGE = Path(__file__).with_name("settings.md")
OPENING = """\
# Settings

Written by `python docs/write_settings.py`, and checked by a test. A group's option may change these defaults;
`--cfg job` prints a job's own. An axis is a size, a list of sizes, `{min, max, step}` or `{min, opt, max}`.
"""


def default(field):
    if field.default is dataclasses.MISSING is field.default_factory:
        return "needed"
    value = field.default_factory() if field.default is dataclasses.MISSING else field.default
    return f"`{value if isinstance(value, str) and value else json.dumps(value)}`"


def row(setting):
    words = [word for word in setting.choices() if word not in ("true", "false")]
    takes = ", ".join(f"`{word}`" for word in words) or typed.describe(setting.kind).removesuffix(" or null")
    comment = setting.comment().replace("<", "\\<")
    return f"| `{setting.key}` | {takes} | {default(setting.field)} | {comment} |"


def page():
    catalog, lines = Catalog(), [OPENING]
    for section, settings in itertools.groupby(
        all_settings(), lambda one: one.key.partition(".")[0] if "." in one.key else ""
    ):
        lines += [f"## {section or 'Every job'}", ""]
        if section in GROUPS:
            options = (f"| `{name}` | {purpose(path)} |" for name, path in catalog.options(section).items())
            lines += ["| Option | |", "|---|---|", *options, ""]
        lines += ["| Setting | Takes | Default | |", "|---|---|---|---|", *map(row, settings), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
