"""Its weights are mapped from a file, and the last output still holds autograd's views of them when it ends."""

import torch
from safetensors.torch import load_file, save_file
from torch import nn

model = nn.Sequential(nn.Linear(16, 4400), nn.Linear(4400, 4400), nn.Linear(4400, 2)).eval()
save_file(model.state_dict(), "weights")
model.load_state_dict(load_file("weights"), assign=True)
for rows in (1, 3, 2):
    output = model(torch.randn(rows, 16))
