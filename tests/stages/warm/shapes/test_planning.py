import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import job, network

from runner.errors import Refused
from runner.stages.warm.networks.shapes import best_buckets, take_shard

RECORDED = """\
network,batch,height,width,lines,line_width,count
detector,1,64,96,,,2
recognizer,,,,6,320,50
detector,2,960,544,,,7
recognizer,,,,1,777,1
detector,1,64,96,,,9
"""


def plans(shell, text, *words):
    return job("job=warm_mineru", f"shape_grid.file={shell.write('shapes.csv', text)}", *words).plans()


@pytest.mark.parametrize(
    "text",
    [
        RECORDED,
        ("\ufeffFrom production\n\n" + RECORDED.title().replace(",", ";").replace("Line_Width", "Line width")).encode(),
    ],
    ids=["recorded", "spreadsheet"],
)
def test_a_shape_file_is_warmed_most_frequent_first(shell, text):
    detector, recognizer = plans(shell, text)
    assert list(detector.calls.items()) == [((1, 64, 96), 11), ((2, 960, 544), 7)]
    assert (list(recognizer), recognizer.ranges["line_width"]) == ([(6, 320), (1, 777)], [320, 777, 1])


def test_calls_of_another_network_are_counted_and_named(shell):
    detector, _ = plans(shell, RECORDED + "layout,1,800,800,,,40\n")
    assert detector.unplaced_calls == 40 and "40 calls of layout" in detector.left_out[0]


def test_a_typed_table_takes_the_missing_axes_from_the_grid(shell):
    (detector,) = plans(shell, "height  width\n64      96\n100     100\n", "shape_grid.batch=[1,2]")
    assert (
        list(detector) == [(1, 64, 96), (2, 64, 96)]
        and "2 other shapes left out" in detector.left_out[1]
        and "no batch" in detector.left_out[0]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "no header line"),
        ("height,width\n64,wide\n", "line 2: width is 'wide'"),
        ("height,width\n64,96\n64,\n", "leaves an axis"),
        ("hieght,width\n64,64\n", "did you mean 'height'"),
        (RECORDED.replace("recognizer", "recogniser"), "did you mean 'recognizer'"),
        ("height,width\n", "lists no shape"),
        ("network,height,width\nlayout,64,64\n", "no shape for detector or recognizer"),
    ],
)
def test_bad_shape_files(shell, text, message):
    with pytest.raises(Refused, match=message):
        plans(shell, text)


@given(st.dictionaries(st.integers(1, 40), st.integers(0, 9), min_size=1, max_size=8))
def test_buckets_equal_a_brute_force_search(calls):
    def waste(sizes):
        return sum(count * (min(bucket for bucket in sizes if bucket >= size) - size) for size, count in calls.items())

    *smaller, largest = sorted(calls)
    choices = list(best_buckets(calls))
    assert [len(set(choice.sizes)) for choice in choices] == list(range(1, len(calls) + 1))
    for choice in choices:
        least = min(waste((*others, largest)) for others in itertools.combinations(smaller, len(choice.sizes) - 1))
        assert choice.waste == waste(choice.sizes) == least


def test_buckets_replace_an_axis_and_keep_to_its_multiple(shell):
    text = "height,width,count\n64,90,10\n64,100,1\n64,120,1\n64,300,1\n"
    (detector,) = plans(shell, text, "warm.buckets.width=2")
    assert detector.calls == {(1, 64, 128): 12, (1, 64, 320): 1}
    assert detector.buckets["width"].waste_pct == pytest.approx(100 * (380 + 28 + 8 + 20) / 1420)


def test_shards_are_even_and_make_up_the_plan():
    whole = job("job=warm_mineru").plans()
    shards = [take_shard(whole, shard, 5, whole_networks=False) for shard in range(5)]
    shapes = [[(plan.network, shape) for plan in plans for shape in plan] for plans in shards]
    assert sorted(itertools.chain(*shapes)) == sorted((plan.network, shape) for plan in whole for shape in plan)
    assert max(map(len, shapes)) - min(map(len, shapes)) <= 3
    pixels = [sum(math.prod(shape) for name, shape in own if name == "detector") for own in shapes]
    assert max(pixels) < 1.2 * min(pixels) and len(shards[0][0].possible_shapes()) == 14400
    assert [len(take_shard(whole, shard, 3, whole_networks=True)) for shard in range(3)] == [1, 1, 0]


def test_a_range_with_an_optimum():
    (short,) = job(*network("Small"), "shape_grid.batch={min: 1, opt: 1, max: 3}").plans()
    assert short.axes["batch"] == [1, 2, 3]
    (long,) = job(*network("Small"), "shape_grid.axes.width={min: 8, opt: 333, max: 4000}").plans()
    assert {8, 333, 4000} <= set(long.axes["width"]) and len(long.axes["width"]) <= 18
    assert (long.ranges["width"], long.typical()[2]) == ([8, 4000, 1], 333)
