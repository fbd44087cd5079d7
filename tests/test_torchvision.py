"""torchvision does not import beside the torch of the other tests, so `make test-newest` runs this."""

import json
import sys

import pytest

pytestmark = pytest.mark.newest
PROGRAM = """
    import torch, torchvision
    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval()
    with torch.no_grad():
        print([model(torch.randn(1, 3, 64, 64))[0, :3].tolist() for _ in range(5)])
        model.layer2[0].downsample = torch.nn.Conv2d(64, 128, 1, stride=2).eval()
        print([model(torch.randn(1, 3, 64, 64))[0, :3].tolist()])
"""


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_a_resnet_is_served_until_its_own_code_reads_something_else(shell, engine):
    import torch

    script = shell.write("classify.py", PROGRAM)
    unchanged = shell.write("unchanged.py", "\n".join(PROGRAM.splitlines()[:-2]))
    forced = [f"warm.engines=[{engine}]", "warm.min_speedup=0", "warm.cache_dir=cache"]
    warmed = shell.run("job=warm_program", f"warm.script={unchanged}", *forced)
    assert warmed.result["networks"]["ResNet"]["engine"] == engine
    served = shell.run("exec", "--cache-dir", "cache", "--report", "report.json", "--", sys.executable, script)
    scores = [list(map(json.loads, out.splitlines())) for out in (served.out, shell.python(PROGRAM))]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-4)
    assert json.loads((shell.folder / "report.json").read_text())["package_calls"] == 4
    assert "a module that has changed (layer2.0.downsample" in served.err
