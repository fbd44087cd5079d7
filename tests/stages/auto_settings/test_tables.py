import pytest
from support import job, plan, read_table

from runner.errors import Refused
from runner.stages.auto_settings.calibration.scoring import read_runs

CLEAN = """\
model,layers,hidden,ffn,heads,vocab,tied,seq,dp,tp,pp,mbs,microbatches,status,step_s
=a,16,2048,8192,32,32000,true,4096,8,1,1,2,16,ok,1.25
b,32,4096,14336,32,32000,false,4096,2,2,2,1,8,ok,0.875
b,32,4096,14336,32,32000,false,4096,1,1,1,64,8,oom,
"""
JOB = job("job=score_layouts", "device=h100_80gb", "auto_settings.runs=runs.csv")


def rows(shell, text):
    return [
        (row.model, row.candidate, row.fitted, row.measured)
        for row in read_runs(shell.write("runs.csv", text), JOB).rows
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


def scored(shell, text, *words):
    table = shell.write("runs.csv", text)
    result = plan(shell.folder, "job=score_layouts", "device=h100_80gb", f"auto_settings.runs={table}", *words)
    return result, read_table(shell.folder / "predictions.csv")


def with_columns(*cells, row=2):
    """One row of CLEAN, once for each of the cells but the first, which has the titles."""
    lines = CLEAN.splitlines()
    return "\n".join(f"{lines[row if index else 0]},{own}" for index, own in enumerate(cells))


def test_a_cell_overrides_the_jobs_setting_for_its_row(shell):
    _, mixed = scored(shell, with_columns("device,precision", ",", "b200,fp8", "NVIDIA H200,"))
    for row, words in zip(mixed, [[], ["device=b200", "auto_settings.precision=fp8"], ["device=h200"]], strict=True):
        assert row["pred_step_s"] == scored(shell, CLEAN, *words)[1][1]["pred_step_s"]
    assert len({row["pred_step_s"] for row in mixed}) == 3


def test_a_row_that_cannot_be_predicted_says_why_and_the_others_are_scored(shell):
    table = with_columns("device,precision,ep", "tpu,,", "a100_80gb,fp8,", ",int3,", ",,7", ",,")
    result, found = scored(shell, table)
    reasons = ["no option of the device group", "has no fp8", "precision is 'int3'", "ep=7 must divide"]
    for row, reason in zip(found, reasons, strict=False):
        assert reason in row["pred_note"] and row["pred_step_s"] == row["pred_fits"] == ""
    assert found[4]["pred_note"] == "" and float(found[4]["pred_step_s"]) > 0
    assert result.errors.runs == 1 and "4 rows could not be predicted" in result.notes[-1]


def test_a_table_with_no_row_that_can_be_predicted_is_refused(shell):
    with pytest.raises(Refused, match="line 2: tp=7 does not divide"):
        scored(shell, "\n".join(CLEAN.splitlines()[:2]).replace(",8,1,1,2", ",8,7,1,2"))


@pytest.mark.parametrize(
    "saver", ["recompute-activation-function", "recompute-norm", "swap-attention", "reuse-fp32-param"]
)
def test_each_of_mindspeeds_savers_saves_memory(shell, saver):
    _, found = scored(shell, with_columns("other_flags", "", f"--{saver}"), "memory=mindspeed", "device=ascend_910b")
    assert float(found[1]["pred_reserved_gib"]) < float(found[0]["pred_reserved_gib"])


@pytest.mark.parametrize("true_share", [0.8, 1.25])
def test_ok_and_oom_alone_move_the_verdict_on_fitting(shell, true_share):
    """The runs take this share of the memory that the shipped calibration predicts."""
    header = "layers,hidden,ffn,heads,vocab,seq,dp,tp,pp,mbs,microbatches"
    lines = [f"{layers},2048,8192,32,32000,{seq},8,1,1,2,4" for layers in (16, 24) for seq in range(8192, 32768, 1024)]
    result, found = scored(shell, "\n".join([header, *lines]))
    ran = [true_share * float(row["pred_reserved_gib"]) <= result.limit_gib for row in found]
    table = "\n".join(
        [f"{header},status", *(f"{line},{'ok' if ok else 'oom'}" for line, ok in zip(lines, ran, strict=True))]
    )
    before = scored(shell, table)[0].errors.fits_right_pct
    fitted = plan(shell.folder, "job=calibrate", "device=h100_80gb", f"auto_settings.runs={shell.folder / 'runs.csv'}")
    after = scored(shell, table, f"memory.calibration={fitted.calibration}")[0].errors.fits_right_pct
    assert before < 90 < 95 < after


def test_a_useless_fit_is_a_failure(shell):
    shell.write("runs.csv", CLEAN.replace("1.25", "1250").replace("0.875", "875"))
    done = shell.run("job=calibrate", "device=b200", "auto_settings.runs=runs.csv", code=1)
    assert "check that column's unit" in done.err and not (done.directory / "calibration.json").exists()
