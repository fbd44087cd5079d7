import json

import pytest
from support import job, read_table

from runner.errors import Refused
from runner.formats.files import shipped
from runner.stages.auto_settings.calibration.runs_table import read_runs
from runner.stages.auto_settings.run import run

CLEAN = """\
model,layers,hidden,ffn,heads,vocab,tied,seq,dp,tp,pp,mbs,microbatches,status,step_s
=a,16,2048,8192,32,32000,true,4096,8,1,1,2,16,ok,1.25
b,32,4096,14336,32,32000,false,4096,2,2,2,1,8,ok,0.875
b,32,4096,14336,32,32000,false,4096,1,1,1,64,8,oom,
"""
MEMORY = job("job=auto_settings").memory


def rows(shell, text):
    return [
        (row.model, row.candidate, row.fitted, row.measured)
        for row in read_runs(shell.write("runs.csv", text), MEMORY).rows
    ]


@pytest.mark.parametrize(
    "saved",
    [
        (
            "\ufeffOur runs;;\n\n"
            + CLEAN.upper().replace(",", ";").replace(".", ",").replace("32000", "32.000")
            + ";;;\n"
        ).encode(),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").replace("step_s", " Step S ").encode("utf-16"),
        CLEAN.replace("32000", '"32,000"').replace("1.25", '"1,25"').replace(",16,", ", 16.0,").encode(),
    ],
    ids=["continental", "unicode text", "quoted"],
)
def test_tables_as_spreadsheets_save_them(shell, saved):
    assert rows(shell, saved) == rows(shell, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.25", '"1,250"', "line 2: step_s .* decimals or thousands"),
        ("14336", "wide", "line 3: ffn is 'wide'"),
        (",8,1,1,2", ",0,1,1,2", "dp is '0'"),
        (",8,1,1,2", ",8,7,1,2", "tp=7 does not divide"),
        ("oom", "crashed", "line 4: status"),
        ("vocab", "words", "lacks the column vocab"),
        ("1.25", "1,25", "line 2: 16 cells"),
    ],
)
def test_bad_tables_are_refused_with_the_place(shell, old, new, message):
    with pytest.raises(Refused, match=message):
        rows(shell, CLEAN.replace(old, new))


def test_calibrating_on_ones_own_runs_and_scoring_with_the_file(shell):
    """The runs are our own predictions at half the speed, so a fit that works must find that."""
    header, *lines = CLEAN.splitlines()
    table = [
        line.replace(",4096,8,", f",{seq},8,").replace(",4096,2,", f",{seq},2,")
        for line in lines[:2]
        for seq in (2048, 4096, 8192)
    ]
    shell.write("layouts.csv", "\n".join([header, *table]))
    words = ["device=mi300x", "auto_settings.runs=runs.csv"]
    first = shell.run("job=score_layouts", "device=mi300x", "auto_settings.runs=layouts.csv")
    predicted = first.table("predictions.csv")
    assert not first.result["calibrated"] and predicted[0]["model"] == "'=a" and predicted[0]["pred_fits"] == "true"
    slower = [
        f"{line.rpartition(',')[0]},{2 * float(row['pred_step_s'])}" for line, row in zip(table, predicted, strict=True)
    ]
    shell.write("runs.csv", "\n".join([header, *slower]))
    fitted = shell.run("job=calibrate", *words).result
    assert fitted["errors"]["columns"]["step_s"]["median_pct"] < 20
    scored = shell.run("job=score_layouts", *words, f"memory.calibration={fitted['calibration']}").result
    assert scored["calibrated"] and scored["errors"]["columns"]["step_s"]["median_pct"] < 10
    assert "is for megatron on mi300x" in shell.refused(
        "job=auto_settings", f"memory.calibration={fitted['calibration']}"
    )


@pytest.mark.parametrize(
    ("table", "device", "more", "most"),
    [
        ("nanotron_h100", "h100_80gb", [], {"stage0_reserved_gib": 8}),
        ("megatron_b200", "b200", [], {"allocated_gib": 1.5, "step_s": 10}),
        ("megatron_a100", "a100_80gb", ["memory.flash_attention=false"], {"step_s": 10}),
    ],
)
@pytest.mark.slow
def test_the_shipped_coefficients_are_what_calibrate_gives(reference_data, tmp_path, table, device, more, most):
    framework, path = table.partition("_")[0], reference_data / "training_runs" / f"{table}.csv"
    errors = run(
        job("job=calibrate", f"device={device}", f"memory={framework}", f"auto_settings.runs={path}", *more), tmp_path
    ).errors
    ours, kept = (
        json.loads(file.read_text())
        for file in (tmp_path / "calibration.json", shipped("conf") / f"memory/calibration/{framework}_{device}.json")
    )
    assert ours["table_sha256"] == kept["table_sha256"] and ours["coefficients"].keys() == kept["coefficients"].keys()
    for group, values in kept["coefficients"].items():
        assert ours["coefficients"][group] == pytest.approx(values, rel=0.02)
    assert all(errors.columns[column]["median_pct"] <= limit for column, limit in most.items())
    assert errors.fits_right_pct >= 97 and len(read_table(tmp_path / "predictions.csv")) == len(read_table(path))
    if framework == "nanotron":
        assert errors.columns["stage0_reserved_gib"]["p90_pct"] <= 22
        assert errors.oom_called_fit_pct <= 2 and errors.regret_median_pct <= 8 and errors.regret_mean_pct <= 18
    elif device == "b200":
        assert errors.columns["allocated_gib"]["worst_pct"] <= 4


def test_a_useless_fit_is_a_failure(shell):
    shell.write("runs.csv", CLEAN.replace("1.25", "1250").replace("0.875", "875"))
    done = shell.run("job=calibrate", "device=b200", "auto_settings.runs=runs.csv", code=1)
    assert "check that column's unit" in done.err and not (done.directory / "calibration.json").exists()
