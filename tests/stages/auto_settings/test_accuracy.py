"""The shipped calibrations against published runs, with each model left out of its framework's fit."""

import importlib
import json
import statistics

import pytest
from support import ROOT, plan

from runner.formats.files import shipped

pytestmark = pytest.mark.slow

# By framework and table: the most that each error may be, in per cent.
MOST = {
    "nanotron": {
        "nanotron_h100": {
            "stage0_reserved_gib.median_pct": 8,
            "stage0_reserved_gib.p90_pct": 22,
            "oom_called_fit_pct": 2,
            "regret_median_pct": 8,
            "regret_mean_pct": 18,
        }
    },
    "megatron": {
        "megatron_b200": {
            "allocated_gib.median_pct": 1.5,
            "allocated_gib.worst_pct": 4,
            "step_s.median_pct": 6.5,
            "fit_called_oom_pct": 0,
        },
        "megatron_a100": {"step_s.median_pct": 10, "fit_called_oom_pct": 0},
        "megatron_h100 in bf16": {"step_s.median_pct": 10, "fit_called_oom_pct": 10},
        "megatron_h100 in fp8": {"step_s.median_pct": 10, "fit_called_oom_pct": 10},
        "megatron_bridge": {"step_s.median_pct": 15},
        "megatron_moe": {"step_s.median_pct": 13},
    },
    "fsdp": {
        "transformers_a100": {
            "allocated_gib.median_pct": 8,
            "allocated_gib.p90_pct": 20,
            "step_s.median_pct": 15,
            "fit_called_oom_pct": 5,
        },
        "fsdp_mpt": {"step_s.median_pct": 12, "fit_called_oom_pct": 10},
    },
    "torchtitan": {"torchtitan": {"reserved_gib.median_pct": 8, "step_s.median_pct": 15, "fit_called_oom_pct": 5}},
    "mindspeed": {
        "mindspeed_memory": {"allocated_gib.median_pct": 8, "fit_called_oom_pct": 10},
        "mindspeed_times": {"step_s.median_pct": 10, "fit_called_oom_pct": 10},
    },
}
LARGE_TABLE = 60


def error_of(errors, name):
    column, _, figure = name.rpartition(".")
    return errors.columns[column][figure] if column else getattr(errors, figure)


@pytest.mark.parametrize("framework", MOST)
def test_the_errors_and_the_shipped_coefficients(reference_data, monkeypatch, framework):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    errors, ours = importlib.import_module("layout_accuracy").calibrate(reference_data / "training_runs", framework)
    for table, limits in MOST[framework].items():
        for name, limit in limits.items():
            assert error_of(errors[table], name) <= limit, (table, name)
    for table, own in errors.items():
        if own.runs >= LARGE_TABLE:
            in_range = [column["in_range_pct"] for column in own.columns.values()]
            assert 70 <= statistics.fmean(in_range, [column["runs"] for column in own.columns.values()]) <= 90, table
    if framework == "nanotron":
        assert errors["nanotron_h100"].fits_right_pct >= 97

    kept = json.loads((shipped("conf") / "memory" / "calibration" / f"{framework}.json").read_text())
    assert ours["tables"] == kept["tables"] and ours["devices"].keys() == kept["devices"].keys()
    for group, values in kept["coefficients"].items():
        assert ours["coefficients"][group] == pytest.approx(values, rel=0.02)
    for device, values in kept["devices"].items():
        assert ours["devices"][device]["time"] == pytest.approx(values["time"], rel=0.02)


def test_one_table_alone_calibrates_its_device(reference_data, tmp_path):
    table = reference_data / "training_runs" / "megatron_b200.csv"
    errors = plan(tmp_path, "job=calibrate", "device=b200", f"auto_settings.runs={table}").errors
    assert errors.columns["step_s"]["median_pct"] <= 10 and errors.columns["allocated_gib"]["median_pct"] <= 1.5
    assert errors.columns["allocated_gib"]["worst_pct"] <= 4 and errors.fits_right_pct >= 97


def test_the_errors_in_serving_and_the_shipped_coefficients(reference_data, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    errors, ours = importlib.import_module("serving_accuracy").calibrate(reference_data / "serving_runs")
    for figure, limit in {"tpot_ms": 10, "ttft_ms": 30, "kv_tokens": 2}.items():
        assert errors["all"].columns[figure]["median_pct"] <= limit, figure
    assert errors["batches and bursts"].columns["output_tok_s"]["median_pct"] <= 20
    assert all(70 <= column["in_range_pct"] <= 90 for column in errors["all"].columns.values())

    kept = json.loads((shipped("conf") / "memory" / "calibration" / "serving.json").read_text())
    assert ours["tables"] == kept["tables"]
    for device, values in kept["devices"].items():
        assert ours["devices"][device]["time"] == pytest.approx(values["time"], rel=0.02)
