import pytest
import torch

from runner.backends.rocm.logs import read_problems
from runner.backends.rocm.problems import NHWC_VARIABLE
from runner.stages.warm.miopen.listing import trace_problems
from runner.stages.warm.networks.context import replay_network
from runner.stages.warm.networks.shapes import replay_plan, replayable, why_not_replayable

COMMAND = "MIOpen(HIP): Command [Log] ./bin/MIOpenDriver conv{} -n 2 -c 4 -H 9 -W 8 -k 6 -y 3 -x 2 -p 1 -q 0 {}\n"
PLAIN = "-u 2 -v 1 -l 1 -j 1 -m conv -g 2 -F 1 -t 1"
LOG = (
    "loading the model\n"
    + COMMAND.format("", PLAIN) * 3
    + COMMAND.format("bfp16", PLAIN.replace("-F 1", "-F 6"))
    + COMMAND.format("", "-u 2 -v 2 -l 1 -j 1 -m trans -g 1 -F 1 -t 1")
    + COMMAND.format("int8", PLAIN)
    + "./bin/MIOpenDriver conv -n 2 -c 4 -H 9 -W 8 -k 6 -y 3 -x\n"
)
KEYS = [
    "4-9-8-3x2-6-5-7-2-1x0-2x1-1x1-0-NCHW-FP32-F_g2",
    "6-5-7-3x2-4-9-8-2-1x0-2x1-1x1-0-NCHW-BF16-B_g2",
    "6-5-7-3x2-4-9-8-2-1x0-2x1-1x1-0-NCHW-BF16-W_g2",
    "4-9-8-3x2-6-17-16-2-1x0-2x2-1x1-0-NCHW-FP32-B",
]


@pytest.mark.parametrize("name", ["gfx1030_36", "gfx90a68"])
def test_every_shipped_key_replays_as_itself_or_is_counted(reference_data, monkeypatch, name):
    monkeypatch.setenv(NHWC_VARIABLE, "0")
    path = reference_data / "miopen" / f"{name}.HIP.fdb.txt"
    found = read_problems(path)
    problems = replayable(found)
    network = replay_network(problems, torch.device("meta"))
    for number, problem in enumerate(problems, start=1):
        assert trace_problems(network, {"problem": number}) == (problem.key(),)
    rest = [problem for problem in found.calls if why_not_replayable(problem)]
    assert len(problems) + len(rest) == len(path.read_text().splitlines())
    for problem in (problem for problem in rest if problem.dtype != "INT8"):
        (channels, size), (out_channels, _) = problem.input_and_output()
        convolution = torch.nn.Conv2d(channels, out_channels, problem.kernel, problem.stride, problem.padding)
        with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
            convolution(torch.zeros(1, channels, *size))
    assert sum(int(note.split()[0]) for note in replay_plan(found).left_out) == len(rest)


def test_a_log_is_replayed_with_no_model(shell):
    done = shell.run("stage=warm", "device=cpu", f"shape_grid.file={shell.write('miopen.log', LOG)}")
    assert sorted((done.directory / "conv_problems.txt").read_text().split()) == sorted(KEYS)
    assert (done.result["shapes_warmed"], done.result["calls_recorded"]) == (4, 6)
    assert "1 problem left out: PyTorch sends MIOpen no INT8" in done.out and "1 line left out" in done.out
