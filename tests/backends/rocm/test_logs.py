import gzip

import pytest

from runner.backends.rocm.logs import read_problems
from runner.errors import Refused

PREFIX = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver "
SHORT = "conv -n 3 -c 8 -H 11 -W 5 -k 4 -y 3 -x 1 -p 1 -q 0 -u 2 -v 1 -l 1 -j 1 -m conv -g 2 -F 1 -t 1"
LONG = (
    "conv --batchsize 3 --spatial_dim 2 --pad_h 1 --pad_w 0 --pad_d 0 --conv_stride_h 2 --conv_stride_w 1 "
    "--conv_stride_d 0 --dilation_h 1 --dilation_w 1 --dilation_d 0 --group_count 2 --mode conv --pad_mode default "
    "--in_layout NCHW --fil_layout NCHW --out_layout NCHW --in_d 1 --in_h 11 --in_w 5 --fil_d 1 --fil_h 3 --fil_w 1 "
    "--in_channels 8 --out_channels 4 --forw 1"
)
BATCH_NORM = f"{PREFIX}bnormfp16 -n 3 -c 4 -H 6 -W 5 -m 1 --forw 2 -b 0 -s 1\n"
KEY = "8-11-5-3x1-4-6-5-3-1x0-2x1-1x1-0-NCHW-FP32-F_g2"
LOG = f"{PREFIX}{SHORT}\n{BATCH_NORM}"


def calls(path):
    found = read_problems(path)
    assert found.unreadable_lines == 0
    return {problem.key(): times for problem, times in found.calls.items()}


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace("Driver", "Driver.exe").replace("\n", "\r\n").encode("utf-16"),
        LOG.encode("utf-8-sig"),
        gzip.compress(LOG.encode()),
        gzip.compress(LOG.encode("utf-16")),
        f'"./bin/MIOpenDriver {LONG}"\n'.encode(),
        f"{SHORT} --iter 10".encode(),
        f"{KEY}=Solver:0.1\n".encode("utf-16"),
    ],
    ids=["windows", "marked", "gzip", "gzip-utf16", "long-options", "bare", "find-db"],
)
def test_each_form_of_a_log_gives_the_same_problem(shell, content):
    assert calls(shell.write("log", content)) == {KEY: 1}


def test_two_commands_on_one_line_are_both_read(shell):
    path = shell.write("log", f"{PREFIX}{SHORT}{PREFIX}{SHORT.replace('conv -n 3', 'convfp16 -n 1')}\n")
    assert calls(path) == {KEY: 1, "8-11-5-3x1-4-6-5-1-1x0-2x1-1x1-0-NCHW-FP16-F_g2": 1}


def test_the_counts_of_a_miss_log_are_added_up(shell):
    assert calls(shell.write("log", f"# a header\n{KEY} calls=5\n{KEY} calls=2\n")) == {KEY: 7}


def test_a_log_with_no_convolution_or_a_cut_archive_is_refused_by_name(shell):
    with pytest.raises(Refused, match="names no convolution"):
        read_problems(shell.write("norm.log", BATCH_NORM))
    with pytest.raises(Refused, match=r"cannot read .*cut\.gz: Compressed file ended"):
        read_problems(shell.write("cut.gz", gzip.compress(LOG.encode())[:-12]))
    assert read_problems(shell.write("shapes.csv", "network,height\nconv,8\n")) is None
