import gzip
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_traces import event, steps, text

from runner.errors import Refused
from runner.traces.analyses import window
from runner.traces.analyses.collectives import measure_collectives
from runner.traces.analyses.steps import find_steps
from runner.traces.events import Events, Intervals
from runner.traces.read import chrome
from runner.traces.read.registry import reader_for

SOUND = text(steps(40, loading=500, comm=300))


def measure(trace):
    events = Events(trace)
    found = find_steps(events)
    (only,) = window.measure(events, found, measure_collectives(events, found))
    only.time_us = window.time_by_name(events, found)[0]
    return only


@pytest.fixture(params=[700, 2**20], ids=["small pieces", "one piece"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(chrome, "_PIECE_BYTES", request.param)

    def read(content):
        (tmp_path / "trace.json").write_bytes(content)
        return reader_for(tmp_path / "trace.json").read(tmp_path / "trace.json")

    return read


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(SOUND),
        b"\xef\xbb\xbf" + SOUND.replace(b"\n", b"\r\n"),
        json.dumps(json.loads(SOUND)["traceEvents"]).encode()[:-1],
        json.dumps({**json.loads(SOUND), "deviceProperties": [{"id": 0}, {"id": 1}]}, sort_keys=True).encode(),
        json.dumps({**json.loads(SOUND), "deviceProperties": [{"id": 0}, {"id": 1}]}).encode(),
        SOUND.replace(b'"args": {}', b'"args": {"list": [{"name": "},{"}, {"name": "]}"}]}'),
        re.sub(rb'("correlation": )(\d+)', rb"\1\2.0", SOUND),
        re.sub(rb'("correlation": )(\d+)', rb'\1"\2"', SOUND),
    ],
    ids=["gzip", "bom", "open array", "sorted", "trailer", "nested", "ids with a point", "ids as text"],
)
def test_forms_of_a_sound_trace(read, content):
    trace = read(content)
    assert (trace.source.repaired, trace.source.lost, trace.source.cut_off) == (0, 0, False)
    assert measure(trace).totals == measure(read(SOUND)).totals


def test_sizes_are_whole_numbers_however_they_are_written(read):
    shapes = {"Input Dims": [[2.0, "3"], [[4, 5.0]], [2.5]]}
    (inputs,) = read(text([event("cpu_op", "aten::mm", 0, 10, **shapes)])).details
    assert json.dumps(inputs.shapes) == "[[2, 3], [[4, 5]], []]"


@pytest.mark.parametrize("name", [b'a "quoted" name', b"back\\slash\\", b"byte\xff", b"line\nbreak"])
def test_a_damaged_name_is_mended(read, name, tmp_path):
    trace = read(SOUND.replace(b"gemm", name))
    assert (trace.source.repaired, trace.source.lost) == (40, 0)
    assert measure(trace).totals["compute_us"] == 40 * 9000
    chrome.write_repaired(trace.source.path, tmp_path / "mended.gz")
    assert len(json.loads(gzip.decompress((tmp_path / "mended.gz").read_bytes()))["traceEvents"]) == 280


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_off_file_gives_what_it_has(read, pack):
    whole = pack(SOUND)
    trace = read(whole[: len(whole) * 2 // 3])
    assert trace.source.cut_off and trace.source.lost <= 1 and 100 < len(trace.start) < 280


@pytest.mark.parametrize("time", [b"null", b'"soon"', b"[1]"])
def test_an_event_without_a_time_is_counted_as_lost(read, time):
    trace = read(SOUND.replace(b'"ts": 600,', b'"ts": %b,' % time))
    assert (trace.source.lost, len(trace.start)) == (1, 279)


@pytest.mark.parametrize("content", [b"", b"hello", b'{"a": 1}', b"[1, 2]", b'[{"a": 1}]', b'{"traceEvents": []}'])
def test_what_is_no_trace_is_refused(read, content):
    with pytest.raises(Refused, match="not a profiler trace"):
        read(content)


def test_epoch_times_keep_their_fractions(read):
    content = text([event("kernel", "a", 1, 0.25), event("kernel", "b", 2, 0.002)])
    content = content.replace(b'"ts": 1', b'"ts": 1736412474714258.001').replace(
        b'"ts": 2', b'"ts": 1736412474714258.3'
    )
    totals = measure(read(content)).totals
    assert (totals["span_us"], totals["idle_us"]) == (0.301, 0.049)


def test_the_split_the_causes_and_self_times(read):
    events = [
        *steps(1, loading=500),
        event("kernel", "ncclKernel_AllReduce(x)", 9000, 1000),
        event("kernel", "__amd_rocclr_copyBuffer", 9900, 300),
        event("cuda_runtime", "cudaMemsetAsync", 700, 1, correlation=9),
        event("gpu_memset", "Memset", 10250, 50, correlation=9),
        event("gpu_user_annotation", "not work", 0, 99999),
    ]
    measured = measure(read(text(events)))
    expected = {"compute_us": 9050, "exposed_comm_us": 400, "exposed_copy_us": 200, "idle_us": 650, "step_us": 10300}
    expected.update(data_loading_us=500, host_wait_us=100, kernel_wait_us=50, comm_us=1000)
    assert expected.items() <= measured.steps[0].items()
    assert (measured.time_us["operator", "aten::linear"], measured.time_us["operator", "aten::addmm"]) == (20, 50)


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=8)


@given(SPANS, SPANS)
def test_intervals_behave_as_sets(one, other):
    def both(spans):
        starts, lengths = np.array(spans, np.int64).reshape(-1, 2).T
        return Intervals.union_of(starts, starts + lengths), {start + at for start, size in spans for at in range(size)}

    (a, a_set), (b, b_set) = both(one), both(other)
    for intervals, points in ((a | b, a_set | b_set), (a - b, a_set - b_set), (a & b, a_set & b_set)):
        assert list(intervals.totals_between(np.arange(51))) == [at in points for at in range(50)]


def test_only_sound_numbers_are_taken_from_the_header(read, tmp_path):
    trace = read(text(steps(), rank=3).replace(b'"world_size": 4', b'"world_size": "\\ud800"'))
    chrome.write_repaired(trace.source.path, tmp_path / "mended.gz")
    assert reader_for(tmp_path / "mended.gz").read(tmp_path / "mended.gz").source.distributed == {"rank": 3}


def test_the_step_in_which_the_script_ended_is_no_step(tmp_path):
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"accelRunnerUnfinishedStep": 2, "traceEvents": steps(3)}))
    assert sum(name.startswith("ProfilerStep") for _, name in reader_for(path).read(path).labels) == 2
