import pytest

from runner.building.recording.recorded_target import infer_axes
from runner.building.recording.recording import Times, stratum_of
from runner.building.recording.replay import choose_replays
from runner.building.speedup import Speedup
from runner.building.target import Target
from runner.building.timing import overall
from runner.building.validate import _other_shapes
from runner.packages.inputs import Inputs, TensorSpec

IDS_AND_MASK, IMAGE = ["torch.int64"] * 2, ["torch.float32"]


def test_sizes_that_vary_together_are_one_axis_and_the_range_reaches_beyond_them():
    axes = infer_axes(IDS_AND_MASK, [((1, 7), (1, 7)), ((40, 300), (40, 300))], guess=True)
    assert axes.template == [["batch", "sequence"]] * 2
    assert axes.ranges == {"batch": [1, 256, 1], "sequence": [1, 2048, 1]}


def test_one_call_gives_a_guess_for_the_batch_and_the_length_only():
    seen = [((1, 7), (1, 7))]
    assert infer_axes(IDS_AND_MASK, seen, guess=True).template == [["batch", "sequence"]] * 2
    assert infer_axes(IDS_AND_MASK, seen, guess=False).template == [[1, 7]] * 2
    assert infer_axes(IMAGE, [((1, 3, 224, 224),)], guess=True).template == [["batch", 3, 224, 224]]


def test_a_short_mask_does_not_let_a_large_batch_into_the_validation():
    inputs = Inputs([TensorSpec(["batch", "sequence"], "int32"), TensorSpec(["batch", 80, 3000], "float32")])
    ranges, known = {"batch": [1, 64, 1], "sequence": [1, 16384, 1]}, (1, 3000)
    target = Target("speech", None, inputs, None, ranges, known, [known], [], [], inputs.arguments, [], [], 1)
    assert {batch for batch, _ in _other_shapes(target)} == {1, 2, 3}


def test_similar_runs_get_the_same_range():
    first, second = (
        infer_axes(IMAGE, [((1, 3, 48, low),), ((1, 3, 48, high),)], guess=True)
        for low, high in ((300, 900), (330, 1000))
    )
    assert first.ranges == second.ranges == {"batch": [1, 64, 1], "width": [64, 4096, 1]}


def test_the_timed_calls_follow_the_recorded_time():
    times = {((1, 5),): Times(1000, 1.0), ((1, 20),): Times(1, 0.001), ((32, 9),): Times(100, 2.0)}
    replays = choose_replays({stratum_of(shapes): [shapes] for shapes in times}, times)
    assert {replay.sample: replay.seconds for replay in replays} == pytest.approx(
        {((1, 5),): 1, ((32, 9),): 2}, abs=0.01
    )


def test_a_faster_part_counts_by_its_share_of_the_time():
    assert overall([0.5], [2.0], [1.0]) == pytest.approx(4 / 3)
    assert overall([0.5, 0.5], [2.0, 2.0], [1.0, 3.0]) == pytest.approx(1)


def test_the_interval_is_the_sign_tests_and_one_disturbed_round_claims_nothing():
    assert Speedup.of([1.2, 1.3, 1.4, 1.5, 1.6]) == Speedup(1.4, 1.2, 1.6)
    # Of 21 rounds, at most 6 lie below the true median in 3.9% of all cases, and at most 7 in 9.5%.
    assert Speedup.of(range(21)) == Speedup(10, 6, 14)
    noise = Speedup.of([0.98, 1.01, 0.99, 1.02, 9.0])
    assert not noise.reaches(1) and noise.reaches(0)
