"""Each planted fault gets its own finding and no other."""

import pytest
from made_traces import analyse, event, launched, mark, steps, text

STEP = 100_000
FLOAT32 = {"Input Dims": [[64, 64], [64, 64]], "Input type": ["float", "float"]}


def busy(until):
    return launched("gemm", 0, 10, until - 10, 0)


def after_a_gap(*during):
    return [*busy(60_000), *during, *launched("gemm", 99_000, 99_010, 990, 1)]


def small_collectives():
    message = {
        "Collective name": "allreduce",
        "In msg nelems": 8,
        "Out msg nelems": 8,
        "Group size": 8,
        "dtype": "Float",
    }
    return busy(70_000) + [
        own
        for n in range(30)
        for own in launched("ncclDevKernel", 20 + 20 * n, 70_000 + 1000 * n, 1000, n + 1, **message)
    ]


def many_losses():
    events = [*busy(13_000), *launched("gemm", 31_990, 32_000, 13_000, 1), *launched("gemm", 33_000, 64_000, 13_000, 2)]
    return (
        events
        + launched("ncclAllReduce", 34_000, 77_000, 14_000, 3)
        + launched("Memcpy", 35_000, 91_000, 9000, 4, category="gpu_memcpy")
    )


FAULTS = {
    "": busy(STEP),
    "garbage_collection": after_a_gap(event("python_function", "Python GC", 55_000, 43_000)),
    "recompiling": after_a_gap(event("user_annotation", "_compile.compile_inner (dynamo_timed)", 55_000, 43_000)),
    "slow_function": after_a_gap(event("python_function", "train.py(7): get_batch", 55_000, 43_000)),
    "synchronising": after_a_gap(
        event("cpu_op", "aten::item", 100, 60_000), event("cuda_runtime", "cudaStreamSynchronize", 200, 59_850)
    ),
    "host": after_a_gap(),
    "float32": launched("sgemm", 0, 10, STEP - 10, 0, "aten::mm", **FLOAT32),
    "unfused_attention": [
        *busy(60_000),
        *launched("a", 20, 60_000, 20_000, 1, "aten::bmm"),
        *launched("b", 40, 80_000, 20_000, 2, "aten::_softmax"),
    ],
    "small_collectives": small_collectives(),
    "pipeline_bubble": [*busy(60_000), *launched("ncclDevKernel_SendRecv", 20, 60_000, 40_000, 1)],
    "communication": [
        *busy(60_000),
        event("user_annotation", "nccl:all_to_all", 15, 30),
        *launched("ncclDevKernel_SendRecv", 20, 60_000, 40_000, 1),
    ],
    "many_small_losses": many_losses(),
}


def repeated(*step_events):
    events = []
    for number, own in enumerate(step_events):
        start = number * STEP
        for one in (mark(number, 0, STEP), *own):
            link = {"correlation": one["args"]["correlation"] + 100 * number} if "correlation" in one["args"] else {}
            events.append({**one, "ts": one["ts"] + start, "args": {**one["args"], **link}})
    return events


def findings_of(tmp_path, events):
    (tmp_path / "trace.json").write_bytes(text(events, device="NVIDIA H100"))
    return analyse(tmp_path / "trace.json").findings


@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault(tmp_path, kind):
    found = findings_of(tmp_path, repeated(*[FAULTS[kind]] * 3))
    assert [finding.kind for finding in found] == ([kind] if kind else [])
    evidence = {
        "slow_function": "train.py(7): get_batch",
        "synchronising": "aten::item",
        "many_small_losses": "Only 39%",
    }
    assert all(evidence.get(kind, "%") in finding.evidence for finding in found)


def test_findings_are_ranked_by_what_they_can_save(tmp_path):
    step = [*launched("sgemm", 0, 10, 59_990, 0, "aten::mm", **FLOAT32), *launched("gemm", 99_000, 99_010, 990, 1)]
    host, float32 = findings_of(tmp_path, repeated(step, step))
    assert (host.kind, float32.kind) == ("host", "float32") and host.share_pct < float32.share_pct


def test_a_closure_is_not_the_optimizer(tmp_path):
    backward = {**event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 0, 50), "tid": 8}
    step = [
        event("user_annotation", "Optimizer.step#Adam.step", 0, 200),
        backward,
        *busy(99_000),
        *launched("adam", 100, 99_000, 1000, 1),
    ]
    assert not findings_of(tmp_path, repeated(step, step))


def test_one_long_step_among_many(tmp_path):
    late = [{**own, "ts": own["ts"] + 300_000} for own in steps(2, first=10)]
    pause = event("python_function", "train.py(3): save_checkpoint", 91_000, 300_000)
    found = {finding.kind: finding.evidence for finding in findings_of(tmp_path, [*steps(10), pause, *late])}
    assert "1 of 12 steps took 300 ms longer" in found["rare_stall"] and "save_checkpoint" in found["rare_stall"]


def test_nothing_is_concluded_where_kernels_are_missing(shell):
    shell.write("trace.json", text([own for own in steps(3, loading=9000) if own["cat"] != "kernel"]))
    done = shell.run("job=analyze_traces", "profile.traces=trace.json")
    assert not done.result["findings"] and "kernels are missing" in done.out and "No finding" not in done.out


@pytest.mark.parametrize(
    ("kind", "already", "not_advised"),
    [
        ("unfused_attention", "aten::_scaled_dot_product_attention_math", "scaled_dot_product_attention"),
        ("host", "Torch-Compiled Region: 0/0", "torch.compile"),
    ],
)
def test_what_the_trace_shows_is_done_is_not_advised(tmp_path, kind, already, not_advised):
    plain, done = (
        findings_of(tmp_path, repeated(*[[*FAULTS[kind], *more]] * 3))[0]
        for more in ([], [event("cpu_op", already, 15, 2)])
    )
    assert not_advised in plain.advice and not_advised not in done.advice and done.kind == kind


@pytest.mark.parametrize(
    ("operator", "shapes", "dtype", "flops"),
    [
        ("aten::_grouped_mm", [[512, 64], [8, 64, 32]], "c10::BFloat16", 2 * 512 * 64 * 32),
        ("aten::_grouped_mm", [[64, 512], [512, 32]], "c10::BFloat16", 2 * 512 * 64 * 32),
        ("aten::_scaled_mm", [[512, 32], [32, 32]], "c10::Float4_e2m1fn_x2", 2 * 512 * 64 * 32),
        ("aten::_cudnn_rnn", [[512, 64]], "float", None),
        ("vendor::fused_mlp", [[512, 64]], "float", None),
    ],
)
def test_mfu_is_given_only_where_the_flops_are_known(tmp_path, operator, shapes, dtype, flops):
    inputs = {"Input Dims": shapes, "Input type": [dtype] * len(shapes)}
    step = [
        *launched("k", 0, 10, 90_000, 0, operator, **inputs),
        *launched("gemm", 50, 90_010, 7000, 1, "aten::mm", **FLOAT32),
    ]
    (tmp_path / "trace.json").write_bytes(text(repeated(step, step, step), device="NVIDIA H100 80GB HBM3"))
    expected = flops and pytest.approx(100 * (flops + 2 * 64**3) / 0.1 / 989e12)
    assert analyse(tmp_path / "trace.json").mfu_pct == expected


@pytest.mark.parametrize(
    ("last_stage_us", "kinds"), [(60_000, ["pipeline_bubble"]), (85_000, ["straggler", "pipeline_bubble"])]
)
def test_a_send_that_compute_hides_makes_no_straggler(tmp_path, last_stage_us, kinds):
    first = [*busy(60_000), *launched("ncclDevKernel_SendRecv", 20, 20_000, 80_000, 1)]
    last = [*busy(last_stage_us), *launched("ncclDevKernel_SendRecv", 20, last_stage_us, STEP - last_stage_us, 1)]
    events = [
        {**one, "args": {**one["args"], "rank": rank}}
        for rank, stage in enumerate((first, last))
        for one in repeated(stage, stage, stage)
    ]
    assert [finding.kind for finding in findings_of(tmp_path, events)] == kinds
