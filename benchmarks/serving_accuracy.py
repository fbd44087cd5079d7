"""Predictions against published serving runs, with each model left out of the fit in turn, and with no fit.

python benchmarks/serving_accuracy.py FOLDER_OF_TABLES [--ship]

With --ship, the fit to all tables replaces conf/memory/calibration/serving.json.
"""

import sys
import tempfile
from pathlib import Path

from jobs import compose
from layout_accuracy import errors_by_table, show
from measuring import RUNNER, best_seconds

from runner.formats.files import hash_path, shipped, write_json
from runner.stages.auto_settings.calibration.fit import fit, predict_left_out, ranges_of
from runner.stages.auto_settings.calibration.scoring import Predictor, errors_of, with_ranges
from runner.stages.auto_settings.calibration.stored import UNCALIBRATED, as_stored
from runner.stages.auto_settings.cost.coefficients import assumed, priors
from runner.stages.auto_settings.serving.runs import read_runs

# The twelve models with timed runs come first, so that each gets a fold of its own.
TABLES = (
    *("nvidia_online", "inferencex_online", "cookbook_online"),
    *("rocm_batch", "trtllm_burst", "gpustack_burst", "kv_capacity"),
)


def rows_of(folder):
    tables = {}
    for name in TABLES:
        path = Path(folder, f"{name}.csv")
        runs = read_runs(path, compose("job=calibrate_serving", f"serving.runs={path}"))
        assert len(runs.rows) == len(runs.lines), runs.notes
        tables[name] = runs.rows
    return tables


def errors_in_all(rows, predictions):
    chosen = [index for index, row in enumerate(rows) if row.candidate.at_once and "output_tok_s" in row.measured]
    of_chosen = {column: values[chosen] for column, values in predictions.items()}
    return {
        "all": errors_of(rows, predictions),
        "batches and bursts": errors_of([rows[index] for index in chosen], of_chosen),
    }


def calibrate(folder):
    """The errors with each model left out, and the calibration file."""
    tables = rows_of(folder)
    rows = [row for table in tables.values() for row in table]
    predictions, _ = predict_left_out(priors(rows[0].job), rows)
    errors = {**errors_by_table(tables, predictions), **errors_in_all(rows, predictions)}
    sources = {"tables": {f"{name}.csv": hash_path(Path(folder, f"{name}.csv")) for name in tables}}
    return errors, as_stored("serving", fit(priors(rows[0].job), rows), ranges_of(rows, predictions), sources)


def main(folder, *words):
    errors, stored = calibrate(folder)
    show("left out", errors)
    rows = [row for table in rows_of(folder).values() for row in table]
    show("priors", errors_in_all(rows, with_ranges(Predictor(rows)(assumed), [UNCALIBRATED] * len(rows))))
    with tempfile.TemporaryDirectory() as scratch:
        write_json(Path(scratch, "gpt_oss.json"), {"model_type": "gpt_oss"})
        for model in ("llama3_70b", "./gpt_oss.json"):
            command = [*RUNNER, "job=plan_serving", f"model={model}", "serving.users=500", "serving.tpot_ms=50"]
            print(f"a whole plan with {model}: {best_seconds(command, 3, scratch):.1f} s (target 3)")
    if "--ship" in words:
        write_json(shipped("conf") / "memory" / "calibration" / "serving.json", stored)


if __name__ == "__main__":
    main(*sys.argv[1:])
