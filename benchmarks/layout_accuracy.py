"""Predictions against published training runs, with each model left out of its framework's fit, and with no fit.

python benchmarks/layout_accuracy.py FOLDER_OF_TABLES [FRAMEWORK ...] [--ship]

With --ship, each framework's fit to all its tables replaces the file in conf/memory/calibration.
"""

import dataclasses
import sys
from pathlib import Path

from jobs import compose

from runner.formats.files import hash_path, shipped, write_json
from runner.stages.auto_settings.calibration.fit import fit, predict_left_out, ranges_of
from runner.stages.auto_settings.calibration.scoring import Predictor, errors_of, read_runs, with_ranges
from runner.stages.auto_settings.calibration.stored import FIGURES, as_stored, factor
from runner.stages.auto_settings.cost.coefficients import assumed, priors

# With what each table's source says and its columns do not.
TABLES = {
    "nanotron": {"nanotron_h100": ["device=h100_80gb"]},
    "megatron": {
        "megatron_b200": ["device=b200", "memory.overlap=[]"],
        "megatron_a100": ["device=a100_80gb", "memory.flash_attention=false", "memory.overlap=[]"],
        "megatron_h100": [],
        "megatron_bridge": [],
        "megatron_moe": [],
    },
    "fsdp": {"transformers_a100": [], "fsdp_mpt": []},
    "torchtitan": {"torchtitan": []},
    "mindspeed": {"mindspeed_memory": ["device=ascend_910b"], "mindspeed_times": []},
}


def rows_of(folder, framework):
    """Each table's rows."""
    tables = {}
    for name, words in TABLES[framework].items():
        path = Path(folder, f"{name}.csv")
        runs = read_runs(path, compose("job=calibrate", f"memory={framework}", f"auto_settings.runs={path}", *words))
        assert len(runs.rows) == len(runs.lines), runs.notes
        tables[name] = runs.rows
    if "megatron_bridge" in tables:
        # Its source does not say what was recomputed or offloaded, so it says nothing about what fits.
        tables["megatron_bridge"] = [dataclasses.replace(row, fitted=None) for row in tables["megatron_bridge"]]
    return tables


def errors_by_table(tables, predictions):
    found, start = {}, 0
    for name, rows in tables.items():
        of_table = {column: values[start : start + len(rows)] for column, values in predictions.items()}
        found[name] = errors_of(rows, of_table)
        if name == "megatron_h100":
            for precision in ("bf16", "fp8"):
                chosen = [index for index, row in enumerate(rows) if row.job.auto_settings.precision == precision]
                part = {column: values[chosen] for column, values in of_table.items()}
                found[f"{name} in {precision}"] = errors_of([rows[index] for index in chosen], part)
        start += len(rows)
    return found


def calibrate(folder, framework):
    """The errors with each model left out, and the calibration file."""
    tables = rows_of(folder, framework)
    rows = [row for table in tables.values() for row in table]
    predictions, _ = predict_left_out(priors(rows[0].job), rows)
    sources = {"tables": {f"{name}.csv": hash_path(Path(folder, f"{name}.csv")) for name in tables}}
    fitted = fit(priors(rows[0].job), rows)
    return errors_by_table(tables, predictions), as_stored(framework, fitted, ranges_of(rows, predictions), sources)


def uncalibrated(folder, framework):
    tables = rows_of(folder, framework)
    rows = [row for table in tables.values() for row in table]
    factors = {figure: factor({}, figure, ()) for figure in FIGURES}
    return errors_by_table(tables, with_ranges(Predictor(rows)(assumed), [factors] * len(rows)))


def show(way, by_table):
    for name, errors in by_table.items():
        verdicts = (f"{field} {value:.1f}" for field, value in vars(errors).items() if isinstance(value, float))
        print(f"{name}, {way}: {', '.join(verdicts)}")
        for column, one in errors.columns.items():
            figures = (f"{name.removesuffix('_pct')} {value:.1f}%" for name, value in one.items() if name != "runs")
            print(f"  {column}: {', '.join(figures)}", flush=True)


def main(folder, *words):
    for framework in [word for word in words if word != "--ship"] or TABLES:
        errors, stored = calibrate(folder, framework)
        show("left out", errors)
        show("priors", uncalibrated(folder, framework))
        if "--ship" in words:
            write_json(shipped("conf") / "memory" / "calibration" / f"{framework}.json", stored)


if __name__ == "__main__":
    main(*sys.argv[1:])
