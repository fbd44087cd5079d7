"""The packages of release 125c0da follow today's rule: proved at each use, or allowed."""

import json
import sys

import pytest
from released import Release

PROGRAM = """
    import sys, torch
    from torch import nn

    class Flagging(nn.Embedding):
        def forward(self, ids):
            self.is_long = ids.shape[1] > 100
            return super().forward(ids)

    class Pooling(nn.Linear):
        def forward(self, rows):
            hidden = super().forward(rows)
            return hidden, hidden[0]

    torch.manual_seed(0)
    flagging, pooling = Flagging(9, 2).requires_grad_(False), Pooling(64, 64)
    for _ in range(4):
        flagging(torch.ones(2, 12, dtype=torch.int64))
        hidden, first = pooling(torch.randn(3, 64))
    if sys.argv[1:]:
        flagging(torch.ones(2, 200, dtype=torch.int64))
        print(flagging.is_long, hidden.detach().zero_().sum().item(), first.sum().item())
"""


@pytest.mark.slow
def test_they_need_consent_and_pass_todays_checks(shell):
    script = shell.write("old.py", PROGRAM)
    forced = ["warm.engines=[onnxruntime]", "warm.min_speedup=0", "warm.precision=int8", "warm.cache_dir=cache"]
    stored = Release("125c0da", shell).run_released("job=warm_program", f"warm.script={script}", *forced)
    assert len(stored.result["packages"]) == 2 and stored.result["networks"]["Pooling"]["precision"] == "int8"
    assert "Pooling" in shell.run("show", stored.directory).out

    for consent, served_calls in (("int8", 0), ("no_grad", 0), ("int8,no_grad", 3)):
        options = ["--cache-dir", "cache", "--allow", consent, "--report", "report.json"]
        assert shell.run("exec", *options, "--", sys.executable, script, "later").out == "True 0.0 0.0\n"
        modules = json.loads((shell.folder / "report.json").read_text())["modules"]
        assert modules["Pooling"]["package_calls"] == served_calls
    assert "must be warmed again: it sets is_long" in str(modules["Flagging"]["reasons"])
