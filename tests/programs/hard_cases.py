"""Modules whose later use differs from their first calls. `hard_cases.py [CODE]` runs the code after its own calls."""

import sys

import torch
from torch import nn


class Flagging(nn.Embedding):
    """Short texts never change the flags."""

    def __init__(self):
        super().__init__(50, 8)
        self.is_long = False

    def forward(self, ids):
        self.is_long = ids.shape[1] > 100
        return super().forward(ids).mean(1)


class Counting(Flagging):
    def __init__(self):
        super().__init__()
        self.seen = {"hundreds": 0}

    def forward(self, ids):
        self.seen["hundreds"] = ids.shape[1] // 100
        return nn.Embedding.forward(self, ids).mean(1)


class Attending(nn.Linear):
    def forward(self, query, key):
        return super().forward(query) * (2 if key is query else 3) + key


class Pooling(nn.Linear):
    def forward(self, rows):
        hidden = super().forward(rows)
        return hidden, hidden[:, -1], hidden, rows[:, 1:], self.bias[1:]


class Looped(nn.Module):
    """Its part refers back to it."""

    def __init__(self):
        super().__init__()
        self.layer, self.finish = nn.Linear(8, 8), self.squash

    def squash(self, rows):
        return rows.tanh()

    def forward(self, rows):
        return self.finish(self.layer(rows))


class Large(nn.Linear):
    pass


def show(*tensors):
    print(*(f"{tensor.double().sum():.3f}" for tensor in tensors))


torch.manual_seed(0)
torch.set_grad_enabled(False)
flagging, counting, attending, pooling = Flagging(), Counting(), Attending(8, 8), Pooling(8, 8)
looped, large = Looped(), Large(1200, 1200)
for batch in (2, 3, 4):
    ids, rows = torch.ones(batch, 12, dtype=torch.int64), torch.randn(batch, 2 + batch, 8)
    show(flagging(ids), counting(ids), attending(rows, rows + 1), *pooling(rows), looped(rows))
    show(large(torch.ones(batch, 1200)).round(decimals=1))
exec(sys.argv[1] if sys.argv[1:] else "")
