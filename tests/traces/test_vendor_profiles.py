"""The files of Nsight Systems, rocprofv3 and Ascend's profiler."""

import os
import sqlite3
from contextlib import closing

import pytest
from made_profiles import US, nsight, rocprof_database, rocprof_json, write_database
from made_traces import analyse

from runner.errors import Refused
from runner.traces.read.registry import reader_for

MADE = {"a.sqlite": nsight, "7_results.db": rocprof_database, "7_results.json": rocprof_json}


@pytest.mark.parametrize(
    ("file", "kernels", "kernels_us", "exposed_us"),
    [
        ("h100_2gpu_1s.sqlite", 3442, [22385.163, 22444.359], [0, 0]),
        ("mfu_2gpu_before.sqlite", 4010, [253690.832, 256095.624], [17172.652, 8229.1]),
    ],
)
def test_the_reference_nsight_exports(reference_data, file, kernels, kernels_us, exposed_us):
    path = reference_data / "profiles/nsight" / file
    trace, result = reader_for(path).read(path), analyse(path)
    assert sum(trace.labels[label][0] == "kernel" for label in trace.label) == kernels
    # The reference leaves memsets out of compute.
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as database:
        query = "SELECT SUM(end - start) / 1000.0 FROM CUPTI_ACTIVITY_KIND_MEMSET GROUP BY deviceId"
        memsets_us = [time for (time,) in database.execute(query)]
    compute_us = [rank.compute_us - memsets for rank, memsets in zip(result.ranks, memsets_us, strict=True)]
    assert compute_us == pytest.approx(kernels_us, rel=1e-5)
    assert [rank.exposed_comm_us for rank in result.ranks] == exposed_us
    assert not result.kernels_missing and "aten::copy_" in {row["operator"] for row in result.tables["operators"]}


@pytest.mark.parametrize("level", ["level0", "level1"])
def test_ascends_databases_agree_with_its_own_step_table(reference_data, level):
    folder = reference_data / "profiles/ascend_db" / level
    result = analyse(folder)
    for rank, summary in zip(result.ranks, sorted(folder.glob("*/*/analysis.db")), strict=True):
        with closing(sqlite3.connect(f"file:{summary}?immutable=1", uri=True)) as database:
            query = "SELECT computing, communication_not_overlapped, communication, free FROM StepTraceTime"
            (theirs,) = database.execute(query)
        assert (rank.compute_us, rank.exposed_comm_us, rank.comm_us, rank.idle_us) == pytest.approx(theirs, rel=1e-6)
    assert result.tables["collectives"][0]["message_bytes"] and result.tables["modules"] and not result.notes


def test_the_reference_rocprof_file(reference_data):
    path = reference_data / "profiles/rocprofv3/908_results.json.gz"
    trace, result = reader_for(path).read(path), analyse(path)
    assert (len(trace.start), (trace.end - trace.start).sum()) == (43915, 4441741378)
    assert result.ranks[0].span_us - result.ranks[0].idle_us == pytest.approx(4233112.334, abs=0.01)
    assert all(lack in " ".join(result.notes) for lack in ("no steps", "no launches", "no operators"))


@pytest.mark.parametrize("name", MADE)
def test_each_format_gives_the_same_steps_and_is_left_as_it_was(tmp_path, name):
    content = MADE[name](tmp_path / name).read_bytes()
    result = analyse(tmp_path)
    (rank,) = result.ranks
    assert (rank.steps, rank.step_us, rank.compute_us, rank.exposed_comm_us) == (4, 1000, 2400, 400)
    assert rank.exposed_copy_us == (0 if name == "a.sqlite" else 50) and result.peak_tflops
    assert [*tmp_path.iterdir()] == [tmp_path / name] and (tmp_path / name).read_bytes() == content


@pytest.mark.parametrize("name", MADE)
def test_a_cut_off_file_is_named_as_that(tmp_path, name):
    path = MADE[name](tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    for source in (path, tmp_path):
        with pytest.raises(Refused, match=f"{name} is .*damaged or cut off"):
            analyse(source)


@pytest.mark.parametrize(
    ("name", "found"), [("ProfilerStep#{}, op_id = 1", 4), ("Iteration [{}]", 4), ("batch", 4), ("forward", 0)]
)
def test_ranges_are_steps_but_the_optimizers_range_is_none(tmp_path, name, found):
    result = analyse(nsight(tmp_path / "a.sqlite", step_name=name))
    assert result.ranks[0].steps == found
    (product,) = result.tables["operators"]
    assert (product["operator"], float(product["device_us"]), product["flops"]) == ("aten::mm", 2400, "1024")


def test_processes_are_ranks_though_their_ids_and_devices_are_alike(tmp_path):
    nsight(tmp_path / "node0.sqlite", processes=(7, 8))
    nsight(tmp_path / "node1.sqlite", processes=(7, 8))
    found = [(rank.rank, rank.steps, rank.compute_us) for rank in analyse(tmp_path).ranks]
    assert found == [(rank, 4, 2400) for rank in range(4)]


def test_a_whole_graph_is_work_and_a_row_without_a_time_is_counted(tmp_path):
    graphs = [(1800 * US, 1900 * US, 7 << 24, 0, 7, 77), (None, 5, 7 << 24, 0, 7, 78)]
    result = analyse(nsight(tmp_path / "a.sqlite", CUPTI_ACTIVITY_KIND_GRAPH_TRACE=graphs))
    assert (result.ranks[0].compute_us, result.events_lost) == (2500, 1) and "CUDA graph" in " ".join(result.notes)


def test_a_file_without_kernels_or_with_other_columns_says_so(tmp_path):
    strings = {"StringIds(id, value)": []}
    with pytest.raises(Refused, match="has no kernel; record it with nsys profile --trace=cuda"):
        analyse(write_database(tmp_path / "a.sqlite", strings))
    with pytest.raises(Refused, match="version of its profiler that is not read: no such column"):
        analyse(write_database(tmp_path / "b.sqlite", {**strings, "CUPTI_ACTIVITY_KIND_KERNEL(start)": []}))


def test_one_run_in_two_formats_counts_once(tmp_path):
    rocprof_database(tmp_path / "7_results.db")
    rocprof_json(tmp_path / "7_results.json")
    (tmp_path / "config.json").write_text("{}")
    result = analyse(tmp_path)
    assert len(result.ranks) == 1 and "7_results.json is in another format" in " ".join(result.notes)


def test_a_report_is_exported_by_nsys_or_its_command_is_given(tmp_path, monkeypatch):
    report = nsight(tmp_path / "export")
    (tmp_path / "my run.nsys-rep").write_text("NVIDIA Tegra Profiler Report")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refused, match=r"run: nsys export --type sqlite --output '.*my run.sqlite' '.*my run.nsys-rep'"):
        analyse(tmp_path / "my run.nsys-rep")
    stand_in = tmp_path / "nsys"
    stand_in.write_text(f'#!/bin/sh\n/bin/cp "{report}" "$5"\n')
    stand_in.chmod(0o755)
    assert analyse(tmp_path / "my run.nsys-rep").ranks[0].steps == 4
    stand_in.write_text("#!/bin/sh\necho 'from a newer version' >&2; exit 1\n")
    with pytest.raises(Refused, match=r"nsys could not export .*from a newer version"):
        analyse(tmp_path / "my run.nsys-rep")


def test_a_baseline_may_be_in_another_format(shell):
    nsight(shell.folder / "now.sqlite")
    rocprof_json(shell.folder / "before.json")
    done = shell.run("job=analyze_traces", "profile.traces=now.sqlite", "profile.baseline=before.json")
    assert done.result["regression_pct"] == pytest.approx(0)


@pytest.mark.parametrize("name", ["a.sqlite", "7_results.db"])
def test_a_database_that_is_too_large(tmp_path, monkeypatch, name):
    def exhaust(*_):
        raise MemoryError

    path = MADE[name](tmp_path / name)
    monkeypatch.setattr("runner.traces.read.rows.Database.select", exhaust)
    with pytest.raises(Refused, match=f"^the memory ran out while reading .*{name}"):
        analyse(path)
    os.truncate(path, 4 * 2**30 + 4096)
    for source in (path, tmp_path):
        with pytest.raises(Refused, match=f"{name} is larger than 4 GiB, which is the limit"):
            analyse(source)
