"""report.html: one file that opens offline."""

import base64
import hashlib
import shlex
from importlib.util import find_spec
from pathlib import Path

import jinja2

from runner.display.blocks import Table
from runner.display.numbers import figure, setting
from runner.display.run_files import RunFiles, flatten, read_run
from runner.display.terminal import is_figure_column
from runner.formats.files import write_text
from runner.formats.redaction import redact, redact_data, redact_stored
from runner.formats.run_record import REPORT_FILE, Record
from runner.report.summary import details, plots, summarise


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
    page = templates.get_template("page.html").render(
        record=run.record,
        took=figure("duration_s", run.record.duration_s),
        blocks=summarise(run),
        details=details(run),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        plots=_drawn_plots(run),
        can_draw=bool(find_spec("matplotlib")),
        parts=[name for name in run.parts() if (directory / name / REPORT_FILE).exists()],
        settings=_listing("setting", run.config),
        provenance=_listing("fact", provenance),
        is_figure_column=is_figure_column,
    )
    write_text(directory / REPORT_FILE, page)


def _listing(noun: str, data: dict[str, object]) -> Table:
    return Table([noun, "value"], [[key, setting(value)] for key, value in flatten(data).items()])


def _drawn_plots(run: RunFiles) -> list[tuple[str, str]]:
    described = plots(run)
    if not described or not find_spec("matplotlib"):
        return []
    # Importing matplotlib is slow, so a run without plots does not do it.
    from runner.display.plot_images import data_uri

    return [(plot.title, data_uri(plot)) for plot in described]
