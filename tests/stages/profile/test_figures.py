"""Steps, ranks and tables, on real traces and on small ones with one fault each."""

import io
import itertools
import re
import sqlite3
import tarfile
import zipfile

import pytest
from made_traces import analyse, event, launched, mark, steps, text
from support import read_table

from runner.errors import Refused
from runner.traces.analyses.operators import cost_of
from runner.traces.trace import Inputs


@pytest.fixture
def of(tmp_path):
    def analysed(events, **header):
        (tmp_path / "trace.json").write_bytes(text(events, **header))
        return analyse(tmp_path / "trace.json")

    return analysed


def test_the_reference_operators(reference_data):
    expected = read_table(reference_data / "traces/expected_operators.csv")
    found = {
        file: analyse(reference_data / "traces" / file).tables["operators"]
        for file in {row["file"] for row in expected}
    }
    for row in expected:
        (ours,) = (
            own
            for own in found[row["file"]]
            if all(own[key] == row[key] for key in ("operator", "input_shapes", "dtype"))
        )
        names = ("calls", "flops", "bytes", "device_us")
        assert [float(ours[name]) for name in names] == pytest.approx([float(row[name]) for name in names], rel=1e-3), (
            row
        )


def test_the_reference_collectives_and_a_host_that_is_a_step_ahead(reference_data):
    result = analyse(reference_data / "traces/mi300_resnet.json.gz")
    expected = read_table(reference_data / "traces/expected_collectives.csv")
    for ours, row in zip(result.tables["collectives"], expected, strict=True):
        assert ours["collective"] == row.pop("collective")
        assert [float(ours[name] or 0) for name in row] == pytest.approx(
            [float(cell or 0) for cell in row.values()], rel=1e-3
        )
    assert result.ranks[0].step_us == pytest.approx(18_877, rel=0.03)
    assert "allreduce reaches 1.5 to 3.6 GB/s" in result.findings[0].evidence
    model = next(row for row in result.tables["modules"] if row["class"] == "ResNet")
    assert 1.2 < float(model["backward_us"]) / float(model["forward_us"]) < 3


def test_the_timeline_shows_the_host_of_a_step_that_it_ran_ahead(shell, reference_data):
    done = shell.run("job=analyze_traces", f"profile.traces={reference_data}/traces/mi300_resnet.json.gz")
    assert done.json("timeline.json")["ranks"][0]["tracks"]["host, 35.3 ms earlier"]
    assert "Sequential" not in done.out


def test_the_reference_gaps(reference_data):
    video = analyse(reference_data / "traces/h100_timesformer.json.gz")
    gap = video.tables["gaps"][0]
    assert round(float(gap["length_us"]) / 1000) == 218 and gap["function"].endswith(
        "video_classification.py(129): preprocess"
    )
    products = [float(row["device_us"]) for row in video.tables["operators"] if row["operator"] == "aten::bmm"]
    assert sum(products) == pytest.approx(44_998, rel=1e-3)
    assert [finding.kind for finding in video.findings] == ["slow_function", "unfused_attention"]
    assert "68.8 ms of the 155 ms" in video.findings[1].evidence
    decode = analyse(reference_data / "traces/sglang_decode.json.gz")
    assert not decode.findings and "A gap of 463 ms at the start is set apart" in decode.notes[0]


def test_ascends_operators_and_collectives(reference_data):
    tables = analyse(reference_data / "traces/ascend_two_ranks").tables
    assert any(row["flops"] for row in tables["operators"])
    first = tables["collectives"][0]
    assert (first["collective"], first["message_bytes"]) == ("allreduce", str(4_097_000 * 4))


@pytest.mark.parametrize("count", [2, 3, 10])
@pytest.mark.parametrize("earlier_is_recorded", [True, False])
def test_a_step_is_the_devices_period_however_far_ahead_the_host_is(of, count, earlier_is_recorded):
    events = [event("kernel", "gemm", 0, 80_000)] if earlier_is_recorded else []
    for number in range(count):
        events += [
            mark(number, 1000 * number, 1000),
            *launched("gemm", 1000 * number, 80_000 + 100_000 * number, 100_000, number),
        ]
    result = of(events)
    assert [float(row["step_us"]) for row in result.tables["steps"]] == [100_000] * count and not result.findings
    assert float(result.tables["kernels"][0]["step_us"]) == 100_000


@pytest.mark.parametrize(
    ("name", "is_collective"),
    [
        ("void dpsk::ep::internode::dispatch<8>(int4*)", True),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(x)", True),
        ("void sglang::two_shot_all_reduce_kernel<half>(x)", True),
        ("triton_poi_fused_all_reduce_add_0", False),
        ("void blockAllReduce<float>(x)", False),
        ("void at::native::reduce_kernel<512>(ncclComm)", False),
    ],
)
def test_collectives_by_their_names(of, name, is_collective):
    (rank,) = of([*launched("gemm", 0, 20, 500, 1), *launched(name, 10, 520, 500, 2)]).ranks
    assert rank.exposed_comm_us == (500 if is_collective else 0)


@pytest.mark.parametrize("states_ranks", [True, False])
def test_ranks_in_one_file(of, states_ranks):
    events = []
    for rank, (kernel, comm) in enumerate([(9000, 1000), (4000, 6000)]):
        for own in steps(3, kernel=kernel, comm=comm):
            events.append(
                {**own, "args": {**own["args"], "rank": rank}}
                if states_ranks
                else {**own, "pid": own["pid"] + 100 * rank}
            )
    result = of(events)
    assert [(rank.rank, rank.steps, rank.step_us, rank.overlap_pct) for rank in result.ranks] == [
        (0, 3, 10_100, 0),
        (1, 3, 10_100, 0),
    ]
    waits = [(row["rank"], row["transfer_us"], row["wait_us"]) for row in result.tables["collectives"]]
    assert result.straggler == 0 and waits == [("0", "1000.0", "0.0")] * 3 + [("1", "1000.0", "5000.0")] * 3


def test_two_devices_that_take_turns(of):
    second = launched("gemm", 20, 5010, 5000, 2)
    second[2]["pid"] = 1
    result = of([mark(0, 0, 10_010), *launched("gemm", 0, 10, 5000, 1), *second])
    assert [(rank.device, rank.idle_us / rank.span_us) for rank in result.ranks] == [("0", 0.5), ("1", 0.5)]
    assert [finding.kind for finding in result.findings] == ["devices_take_turns"]


@pytest.mark.parametrize("origin", [10**6, 17 * 10**14])
def test_an_event_at_time_zero_is_lost(of, origin):
    result = of([*({**own, "ts": own["ts"] + origin} for own in steps(3)), event("kernel", "gemm", 0, 0)])
    assert (result.ranks[0].span_us, result.events_lost) == (27_200, 1)


def test_a_kernel_that_outlasts_its_stream_is_cut(of):
    result = of([event("kernel", "small", 0, 25_000), event("kernel", "gemm", 1000, 9000)])
    assert {row["name"]: row["step_us"] for row in result.tables["kernels"]}["small"] == "1000.0"
    assert "outlast the next" in result.notes[0]


def test_an_operators_time_is_the_union_of_its_kernels(of):
    events = [event("cpu_op", "aten::both", 0, 100), *launched("a", 10, 100, 500, 1), *launched("b", 30, 300, 500, 2)]
    events[-1]["tid"] = 8
    rows = {row["operator"]: row["device_us"] for row in of(events).tables["operators"]}
    assert rows == {"aten::both": "700.0", "aten::op": "1000.0"}


def test_mfu_takes_the_peak_of_the_traces_device(of):
    inputs = {"Input Dims": [[8192, 8192], [8192, 8192]], "Input type": ["c10::BFloat16"] * 2}
    events = [mark(0, 0, 2000), *launched("gemm", 0, 10, 1990, 1, "aten::mm", **inputs)]
    result = of(events, device="NVIDIA H100 80GB HBM3")
    assert result.mfu_pct == pytest.approx(100 * 2 * 8192**3 / 2e-3 / 989e12)
    assert result.tables["operators"][0]["bound"] == "compute"
    assert of(events, device="NVIDIA H100 PCIe").mfu_pct is None


@pytest.mark.parametrize(
    ("shapes", "values", "flops"),
    [
        ([[2, 4, 9], [6, 2, 3], [6]], ["[2]", "[0]", "[2]", "False", "[0]", "2"], 2 * 36 * 6 + 36),
        ([[1, 4, 5, 5], [4, 3, 2, 2], []], ["[2, 2]", "[0, 0]", "[1, 1]", "True", "[0, 0]", "1"], 2 * 100 * 12),
        ([[1, 4, 5, 5], [4, 3, 2, 2], []], [""] * 6, None),
    ],
    ids=["grouped", "transposed", "no values"],
)
def test_convolutions(shapes, values, flops):
    inputs = Inputs(shapes + [[]] * 6, ["float"] * 9, [""] * 3 + values)
    assert cost_of("aten::convolution", inputs)[0] == flops


def test_what_is_alive_at_the_peak(of):
    def record(at, address, size, total):
        arguments = {"Addr": address, "Bytes": size, "Total Allocated": total, "Device Type": 1}
        return {**event("cpu_instant_event", "[memory]", at, 0, **arguments), "ph": "i"}

    events = [*launched("gemm", 0, 10, 99, 1, "aten::mm"), event("python_function", "nn.Module: Linear_0", 0, 15)]
    events += [
        record(2, 1, 30, 1030),
        record(3, 2, 500, 1530),
        record(4, 1, -30, 1500),
        record(20, 1, 70, 1570),
        record(30, 2, -500, 1070),
    ]
    rows = [tuple(row.values())[1:4] for row in of(events).tables["live_at_peak"]]
    assert rows == [("", "(before the recording)", "1000"), ("Linear", "aten::mm", "500"), ("", "", "70")]


@pytest.mark.parametrize("name", ["traces.tar.gz", "traces.zip", "download"])
def test_an_archive_of_two_ranks(tmp_path, name):
    members = {f"../run/rank{rank}.json": text(steps(kernel=1000 + rank)) for rank in (0, 1)} | {
        "run/._rank0.json": b"x"
    }
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for member, content in members.items():
                archive.writestr(member, content)
    else:
        with tarfile.open(tmp_path / name, "w:gz") as archive:
            for member, content in members.items():
                entry = tarfile.TarInfo(member)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    result = analyse(tmp_path / name)
    assert [(rank.rank, rank.step_us) for rank in result.ranks] == [(0, 1100), (1, 1101)] and not result.notes
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-150])
    with pytest.raises(Refused, match=r"not a whole archive|not a profiler trace"):
        analyse(tmp_path / name)


@pytest.mark.parametrize("as_folder", [True, False])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("analysis.db", None, "Ascend's summary database.*ascend_pytorch_profiler.db"),
        ("mlflow.db", None, "a database of another tool.*job=profile_script"),
        ("12_kernel_trace.csv", '"Kind","Agent_Id"\n', "rocprofv3.*--output-format"),
        ("report1.ncu-rep", "NVR", "Nsight Compute"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, content, message, as_folder):
    if content is None:
        sqlite3.connect(tmp_path / name).execute("CREATE TABLE TASK (a)").connection.close()
    else:
        (tmp_path / name).write_text(content)
    with pytest.raises(Refused, match=message):
        analyse(tmp_path if as_folder else tmp_path / name)


@pytest.mark.parametrize(("recorded", "is_missing"), [(0, True), (3, False)])
def test_graph_replays_without_kernels_among_many_launches_that_have_one(of, recorded, is_missing):
    events = []
    for step, start in enumerate(range(0, 30_000, 10_000)):
        events += [mark(step, start, 10_000), event("cuda_runtime", "hipGraphLaunch", start, 50, correlation=step)]
        events += [event("kernel", "gemm", start + 100, 9000, correlation=step)] if step < recorded else []
        for index in range(10):
            events += launched("sample", start + 100 + 20 * index, start + 9100 + 5 * index, 5, start + 100 + index)
    # This one was launched as the recording stopped.
    result = of([*events, event("cuda_runtime", "hipGraphLaunch", 29_900, 50, correlation=3)])
    assert result.kernels_missing == is_missing and not result.findings
    assert ("100% of its graph replays have none" in " ".join(result.notes)) == is_missing


def module(name, start, length, **more):
    return {**event("python_function", f"nn.Module: {name}", start, length), **more}


@pytest.mark.parametrize("inner", ["Stage_1", "Stage_0"], ids=["another module", "itself"])
def test_a_module_inside_one_of_its_class_counts_once(shell, inner):
    events = [module("Stage_0", 0, 500), module("Between_0", 10, 100), module(inner, 20, 50)]
    events += [*launched("a", 30, 100, 2000, 1), *launched("b", 200, 2100, 1000, 2)]
    done = shell.run("job=analyze_traces", f"profile.traces={shell.write('trace.json', text(events))}")
    assert {row["module"]: float(row["forward_us"]) for row in done.table("modules.csv")}["Stage_0"] == 3000
    assert re.search(r"Stage +3(\.0+)? ms", done.out)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_recomputing_is_backward_time_of_the_modules_that_are_recomputed(of, is_reentrant):
    links = itertools.count()

    def work(name, at, length, number, thread):
        operator, launch, kernel = launched("gemm", at, 1000 * at, length, next(links), name)
        operator["args"]["Sequence number"] = number
        return [{**operator, "tid": thread}, {**launch, "tid": thread}, kernel]

    def block(at, numbers, thread):
        events = [module("Block_0", at, 90, tid=thread)]
        for name, start, length, number in zip(("Up_0", "Down_0"), (at + 10, at + 50), (100, 10), numbers, strict=True):
            events += [module(name, start, 30, tid=thread), *work("aten::mm", start + 5, length, number, thread)]
        return events

    def function(at, length, number):
        name = "autograd::engine::evaluate_function: MmBackward0"
        return {**event("cpu_op", name, at, length, **{"Sequence number": number}), "tid": 8}

    # The backward thread numbers its operators by itself, so the two threads' numbers collide.
    events = [module("Net_0", 0, 200), *block(1010, (0, 1), 8), *work("aten::mm", 1150, 20, None, 8)]
    events += work("aten::mm", 1250, 200, None, 8)
    if is_reentrant:
        events += [event("cpu_op", "CheckpointFunction", 5, 150, **{"Sequence number": 1}), *block(10, (None, None), 7)]
        events += [function(1000, 400, 1), function(1140, 50, 1), function(1240, 50, 0)]
    else:
        events += [*block(10, (1, 2), 7), function(1000, 190, 2), function(1240, 50, 1)]
    rows = {row["class"]: [float(cell) for cell in list(row.values())[3:6]] for row in of(events).tables["modules"]}
    assert rows == {"Net": [1, 110, 330], "Block": [1, 110, 330], "Up": [1, 100, 300], "Down": [1, 10, 30]}
