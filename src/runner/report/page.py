"""What a run has to say, as blocks for the terminal and as report.html: one file that opens offline."""

import base64
import dataclasses
import hashlib
import io
import math
import shlex
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from runner.display.blocks import Answer, Block, Code, Heading, Plot, Table
from runner.display.numbers import figure, setting
from runner.display.run_files import NOT_STARTED, RunFiles, flatten, read_run
from runner.display.terminal import is_figure_column
from runner.formats.files import write_text
from runner.formats.redaction import redact, redact_data, redact_stored
from runner.formats.run_record import REPORT_FILE, Record
from runner.report import sweep

_SUBJECTS = ("warm.script", "profile.script", "profile.traces", "auto_settings.runs", "embed.inputs", "model.id")
_PANELS_IN_A_ROW = 3
_STYLE: Any = {
    # The browser draws the text, in fonts that cover users' languages. A `$` in it is not mathematics.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def write_page(directory: Path, record: Record | None = None) -> None:
    run = read_run(directory, record)
    provenance = redact_data(run.record.provenance)
    for name in {"command", "resumed_by"} & provenance.keys():
        provenance[name] = shlex.join(provenance[name])
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(redact=redact, redact_stored=redact_stored, kind=lambda block: type(block).__name__)
    script = Path(__file__).with_name("page.js").read_text(encoding="utf-8")
    can_draw = bool(find_spec("matplotlib"))
    blocks = summarise(run)
    # In a recipe, each answer stays under its step.
    answer = [] if run.record.kind == "recipe" else _answer(blocks)
    page = templates.get_template("page.html").render(
        record=run.record,
        took=figure("duration_s", run.record.duration_s),
        subject=_subject(run),
        machine=_machine(run),
        command=provenance.get("command", ""),
        answer=answer,
        blocks=[block for block in blocks if block not in answer],
        details=_from_report(run, "details"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        plots=[(plot.title, _data_uri(plot)) for plot in plots(run) if can_draw],
        can_draw=can_draw,
        parts=[name for name in run.parts() if (directory / name / REPORT_FILE).exists()],
        settings=_listing("setting", run.config),
        provenance=_listing("fact", provenance),
        is_figure_column=is_figure_column,
    )
    write_text(directory / REPORT_FILE, page)


def _answer(blocks: list[Block]) -> list[Block]:
    pairs = zip([None, *blocks], blocks, strict=False)
    return [now for last, now in pairs if isinstance(now, Answer) or (isinstance(last, Answer) and type(now) is Code)]


def _subject(run: RunFiles) -> str | None:
    settings = flatten(run.config)
    subject = next((settings[key] for key in _SUBJECTS if settings.get(key)), None)
    if isinstance(subject, list):
        return ", ".join(subject)
    return subject and f"{subject} {settings.get(f'{run.record.stage}.args') or ''}".strip()


def _machine(run: RunFiles) -> str:
    facts = flatten(run.record.provenance)
    torch = facts.get("training_versions.torch") or facts.get("versions.torch")
    device = facts.get("device.name") or facts.get("processor")
    return ", ".join(filter(None, [facts.get("host"), device, torch and f"torch {torch}"]))


def _listing(noun: str, data: dict[str, object]) -> Table:
    return Table([noun, "value"], [[key, setting(value)] for key, value in flatten(data).items()])


def summarise(run: RunFiles) -> list[Block]:
    if run.record.kind != "recipe":
        return _from_report(run, "summarise")
    blocks: list[Block] = []
    rows = []
    for name, step in run.parts().items():
        if step and step.result:
            blocks += [Heading(f"Step {name}"), *summarise(step)]
        took = figure("duration_s", step.record.duration_s if step else None)
        rows.append([name, step.record.status if step else NOT_STARTED, took])
    return [*blocks, Table(["step", "status", "time"], rows)]


def plots(run: RunFiles) -> list[Plot]:
    if run.record.kind != "recipe":
        return _from_report(run, "plots")
    steps = [(name, step) for name, step in run.parts().items() if step]
    return [dataclasses.replace(plot, title=f"{name}: {plot.title}") for name, step in steps for plot in plots(step)]


def _from_report(run: RunFiles, function: str) -> list[Any]:
    """What that function of the sweep's or the stage's report gives, if there is one."""
    report = sweep if run.record.kind == "sweep" else None
    if run.record.kind == "job" and run.result:
        report = sweep.stage_report(run)
    return list(getattr(report, function)(run)) if hasattr(report, function) else []


def _data_uri(plot: Plot) -> str:
    # matplotlib is optional, and slow to import.
    import matplotlib
    from matplotlib.figure import Figure

    rows = math.ceil(plot.panels / _PANELS_IN_A_ROW)
    columns = min(plot.panels, _PANELS_IN_A_ROW)
    picture = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        canvas = Figure(figsize=(9.0, rows * plot.height_in), layout="constrained")
        plot.draw(*(canvas.add_subplot(rows, columns, index + 1) for index in range(plot.panels)))
        if handles := canvas.axes[0].get_legend_handles_labels()[0]:
            canvas.legend(handles=handles, loc="outside right upper", frameon=False, fontsize="small")
        canvas.savefig(picture, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
