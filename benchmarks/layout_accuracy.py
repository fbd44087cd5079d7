"""Predictions against published training runs: with each model left out of its fit, and with no fit at all.

python benchmarks/layout_accuracy.py FOLDER_OF_TABLES
"""

import sys
from pathlib import Path

from jobs import compose

from runner.stages.auto_settings.calibration.fit import predict_left_out
from runner.stages.auto_settings.calibration.runs_table import read_runs
from runner.stages.auto_settings.calibration.scoring import Predictor, errors_of
from runner.stages.auto_settings.cost.coefficients import assumed

TABLES = {
    "nanotron_h100": ["memory=nanotron", "device=h100_80gb"],
    "megatron_b200": ["memory=megatron", "device=b200"],
    "megatron_a100": ["memory=megatron", "device=a100_80gb", "memory.flash_attention=false"],
}


def main(folder):
    for name, words in TABLES.items():
        path = Path(folder, f"{name}.csv")
        job = compose("job=calibrate", f"auto_settings.runs={path}", *words)
        rows = read_runs(path, job.memory).rows
        ways = {"left out": predict_left_out(job, rows)[0], "uncalibrated": Predictor(job, rows)(assumed(job.memory))}
        for way, predictions in ways.items():
            errors = errors_of(rows, predictions)
            print(f"{name}, {way}")
            for column, one in errors.columns.items():
                print(
                    "  {}: median {median_pct:.1f}%, p90 {p90_pct:.1f}%, worst {worst_pct:.1f}%".format(column, **one)
                )
            print(
                "  "
                + ", ".join(f"{field} {value:.1f}" for field, value in vars(errors).items() if isinstance(value, float))
            )


if __name__ == "__main__":
    main(sys.argv[1])
