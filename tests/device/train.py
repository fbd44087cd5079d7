"""`train.py DEVICE` trains a convolutional network in float32, so on a GPU with TF32."""

import sys

import torch
from torch import nn

DEVICE = sys.argv[1]
WIDTH, DEPTH, SIDE = (8, 2, 8) if DEVICE == "cpu" else (128, 16, 56)

layers = [nn.Conv2d(3, WIDTH, 3, padding=1)]
for _ in range(DEPTH):
    layers += [nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1)]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10)).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
# Nothing in the loop waits for the device.
for _ in range(1000):
    images = torch.randn(32, 3, SIDE, SIDE, device=DEVICE)
    labels = torch.randint(10, (32,), device=DEVICE)
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
