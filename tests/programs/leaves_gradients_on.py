"""Never calls `no_grad`. `leaves_gradients_on.py [CODE]` runs the code after its own calls."""

import sys

import torch
from torch import nn

OFFSET = 0.5


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.second, self.gain = nn.Linear(16, 32), nn.Dropout(0.5), nn.Linear(32, 16), 2.0

    def forward(self, rows):
        hidden = self.first(rows + OFFSET).tanh()
        scores = self.second(self.drop(hidden)) * self.gain
        return {
            "scores": scores,
            "hidden": hidden,
            "best": scores.argmax(-1),
            "constant": scores.detach() + 1,
            "rows": rows,
        }


class Mixed(nn.Module):
    """Called with and without autocast."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, rows):
        return self.layer(self.norm(rows)).relu()


class Trained(nn.Linear):
    pass


class Watching(nn.Linear):
    def forward(self, rows):
        result = super().forward(rows)
        return result * 2 if result.requires_grad else result


def show(*tensors):
    print(*(f"{tensor.detach().double().square().sum():.4g}" for tensor in tensors))


torch.manual_seed(0)
scorer, mixed, trained, watching = Scorer().eval(), Mixed().eval(), Trained(16, 4), Watching(16, 4)
for size in (2, 5, 3):
    rows = torch.randn(size, 16)
    show(scorer(rows)["scores"], watching(rows))
    trained(rows).sum().backward()
    with torch.no_grad():
        show(mixed(rows))
        with torch.autocast("cpu", torch.bfloat16):
            print(mixed(rows).dtype)
exec(sys.argv[1] if sys.argv[1:] else "")
