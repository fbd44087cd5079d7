"""Memory snapshots."""

import os
import pickle

import pytest

from runner.errors import Refused
from runner.stages.profile.run import analyse_snapshots

MIB = 2**20


def frames(line):
    inner = [{"filename": "??", "line": 0, "name": "malloc"}]
    inner.append({"filename": "/env/site-packages/torch/nn/modules/linear.py", "line": 1, "name": "forward"})
    return [*inner, {"filename": "/home/train.py", "line": line, "name": "main"}]


def action(name, at_mib, mib, line=0):
    return {"action": name, "addr": at_mib * MIB, "size": mib * MIB, "frames": frames(line)}


def freed(at_mib, mib):
    return [action("free_requested", at_mib, mib), action("free_completed", at_mib, mib)]


def segment(at_mib, *blocks, **more):
    """A negative size is a free block."""
    states = [
        {"size": abs(mib) * MIB, "state": "active_allocated" if mib > 0 else "inactive", "frames": []} for mib in blocks
    ]
    return {"address": at_mib * MIB, "total_size": sum(map(abs, blocks)) * MIB, "blocks": states, **more}


def leaking():
    """Weights of 10 MiB from before the history. Each step uses 20 MiB for a while, and keeps 1 MiB."""
    history = [action("segment_alloc", 100, 40), action("alloc", 135, 5, line=2)]
    for step in range(5):
        history += [action("alloc", 100, 20, line=5), action("alloc", 120 + step, 1, line=9), *freed(100, 20)]
    return {"segments": [segment(0, 10), segment(100, -20, 1, 1, 1, 1, 1, -10, 5)], "device_traces": [history]}


def explained(path, data=None):
    if data is not None:
        path.write_bytes(pickle.dumps(data))
    return analyse_snapshots(path, [path]).snapshots[0]


@pytest.mark.parametrize(
    ("name", "allocated", "reserved"),
    [("from_start", 471498368, 551550976), ("with_empty_cache", 597327488, 662700032)],
)
def test_the_reference_snapshots(reference_data, name, allocated, reserved):
    memory = explained(reference_data / f"profiles/snapshots/{name}.pkl")
    assert (memory.peak.allocated_bytes, memory.peak_reserved_bytes, memory.mismatches) == (allocated, reserved, 0)
    assert sum(line.size_bytes for line in memory.peak.lines) == allocated


def test_the_peak_by_line_what_is_unused_and_what_grows(tmp_path):
    memory = explained(tmp_path / "a.pickle", leaking())
    assert {line.line: line.size_bytes // MIB for line in memory.peak.lines} == {
        "/home/train.py:5 in main": 20,
        "(before the history)": 10,
        "/home/train.py:2 in main": 5,
        "/home/train.py:9 in main": 5,
    }
    assert (memory.peak.unused.between_tensors, memory.peak.unused.empty_segments) == (10 * MIB, 0)
    assert memory.steps == 5 and [(own.line, own.step_bytes) for own in memory.growth] == [
        ("/home/train.py:9 in main", MIB)
    ]


def test_an_expandable_segment_gives_back_a_part(tmp_path):
    history = [action("segment_map", 0, 20), action("segment_map", 20, 20), action("alloc", 0, 30), *freed(0, 30)]
    history.append(action("segment_unmap", 10, 30))
    data = {"segments": [segment(0, -10, is_expandable=True)], "device_traces": [history]}
    peak = explained(tmp_path / "a.pickle", data).peak
    assert (peak.allocated_bytes, peak.reserved_bytes, peak.unused.between_tensors) == (30 * MIB, 40 * MIB, 10 * MIB)


@pytest.mark.parametrize(("mib", "advice"), [(25, "expandable_segments:True"), (50, "18.0 MiB too little")])
def test_what_would_have_avoided_running_out(shell, mib, advice):
    data = leaking()
    data["device_traces"][0].append({"action": "oom", "size": mib * MIB, "device_free": 2 * MIB})
    (shell.folder / "dump").write_bytes(pickle.dumps(data))
    done = shell.run("job=analyze_traces", "profile.traces=dump")
    said = " ".join(done.out.split())
    assert advice in said and "grows by 1.0 MiB a step" in said and "pieces of at most 20.0 MiB" in said
    assert (done.result["peak_memory_gib"] * 1024, done.result["peak_reserved_gib"] * 1024) == (40, 50)
    assert "Memory over time" in (shell.folder / "outputs/latest/report.html").read_text()


def test_a_folder_of_ranks_and_a_snapshot_without_a_history(shell):
    (shell.folder / "dumps").mkdir()
    for rank, mib in enumerate((3, 7)):
        (shell.folder / f"dumps/rank{rank}.pickle").write_bytes(pickle.dumps([segment(0, mib, -1)]))
    done = shell.run("job=analyze_traces", "profile.traces=dumps")
    assert [own["file"] for own in done.result["snapshots"]] == ["rank1.pickle", "rank0.pickle"]
    assert "the true peak is not known" in " ".join(done.out.split())


def test_a_snapshot_never_runs_code(tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(Refused, match=r"it would run posix\.mkdir"):
        explained(tmp_path / "a.pickle", {"segments": [Harmful()]})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps(leaking())[:300], "damaged: .*(truncated|Ran out)"),
        (b"", "damaged"),
        (pickle.dumps({"weights": 1}), "no memory snapshot: .*segments"),
        (pickle.dumps({"segments": []}), "is empty"),
    ],
)
def test_a_file_that_is_no_snapshot(tmp_path, content, cause):
    (tmp_path / "a.pkl").write_bytes(content)
    with pytest.raises(Refused, match=cause):
        explained(tmp_path / "a.pkl")


def test_the_blocks_of_torch_2_0_have_their_stacks_in_a_history(tmp_path):
    old = segment(0, 4, -2)
    for block, line in zip(old["blocks"], (7, 8), strict=True):
        del block["frames"]
        block["history"] = [{"addr": 0, "real_size": MIB, "frames": frames(line)}]
    (line,) = explained(tmp_path / "a.pickle", [old]).peak.lines
    assert (line.line, line.size_bytes) == ("/home/train.py:7 in main", MIB)


def test_a_snapshot_that_is_too_large(tmp_path, monkeypatch):
    def exhaust(_):
        raise MemoryError

    monkeypatch.setattr("runner.traces.snapshots._PlainData.load", exhaust)
    with pytest.raises(Refused, match=r"^the memory ran out while reading .*a\.pickle"):
        explained(tmp_path / "a.pickle", leaking())
    os.truncate(tmp_path / "a.pickle", 2**30 + 1)
    with pytest.raises(Refused, match=r"a\.pickle is larger than 1 GiB, which is the limit"):
        explained(tmp_path / "a.pickle")
