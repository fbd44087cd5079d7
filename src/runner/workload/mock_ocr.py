"""The nine-layer stand-in that older cache-warming scripts run, kept as a quick smoke test."""

from torch import nn


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups)


class MockOcr(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            _conv(3, 16, 3, stride=2),
            nn.ReLU(),
            _conv(16, 16, 3, groups=16),
            _conv(16, 64, 1),
            _conv(64, 64, 5, stride=2, groups=64),
            nn.ReLU(),
            _conv(64, 128, 1),
            _conv(128, 128, 3, stride=2, groups=128),
            _conv(128, 256, 1),
            _conv(256, 64, 1),
            nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
            _conv(64, 1, 3),
        )
