"""Modules as users write them, and some that misbehave."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn


class Small(nn.Module):
    def __init__(self, width=4, factor=1.0):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)
        self.down = nn.Conv2d(width, 2, 3, stride=2, padding=1)
        self.register_buffer("offset", torch.rand(2, 1, 1), persistent=False)
        self.factor, self.plain = factor, torch.rand(2, 1, 1)

    def forward(self, image):
        features = self.norm(self.conv(image)).relu()
        maps = self.down(features) * torch.tensor([2.0, 3.0]).view(2, 1, 1) * self.factor + self.offset + self.plain
        return {"maps": maps, "extra": (features.mean((2, 3)), True)}


class Picky(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 1)

    def forward(self, image):
        if image.shape[2:] == (8, 16):
            raise ValueError("=too wide [bold]<b>")
        if image.shape[2:] == (16, 8) and not image.is_meta:
            torch.empty(2**50)
        return super().forward(image)


class Branching(nn.Module):
    """Poses other problems above a size, so one symbolic trace does not hold for the whole grid."""

    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Conv2d(3, 2, 1), nn.ConvTranspose2d(3, 2, 2, stride=2)

    def forward(self, image):
        return self.large(image) if image.shape[2] > 24 else self.small(image)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.table = nn.Conv2d(3, 2, 1), nn.Embedding(5, 2)

    def forward(self, image, *, ids):
        assert image.dtype == torch.bfloat16 and image.is_contiguous(memory_format=torch.channels_last)
        assert (self.conv.weight == 0.5).all() if not image.is_meta else True
        return self.conv(image).mean((2, 3)) + self.table(ids).mean(1)


class ManyLayers(nn.Module):
    """Has 60 problems for each size, of which the last is the same for all sizes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(3, channels, 1) for channels in range(1, 61))

    def forward(self, image):
        *large, last = self.layers
        return [layer(image) for layer in large], last(image.mean((2, 3), keepdim=True))


class MixedLayouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(3, 3, size) for size in (1, 2, 3))

    def forward(self, image):
        tokens = self.first(image).permute(0, 2, 3, 1).contiguous()
        return self.third(self.second(tokens.permute(0, 3, 1, 2)))


def misbehave(how="not at all", unless=None):
    if not (unless and Path(unless).exists()):
        if how == "hang":
            # A process that leaves our session, as a server does.
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
            Path("hanging").write_text(str(os.getpid()))
            time.sleep(600)
        elif how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "exit":
            os._exit(0)
        elif how == "leak":
            print("logging in with", os.environ["HF_TOKEN"], os.environ["DB_PASSWORD"])
    return nn.Conv2d(3, 2, 1)


class Tolerant(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, rows, **unread):
        return super().forward(rows)


class TellsItsMode(nn.Module):
    def forward(self, image):
        @torch.compiler.disable
        def tell():
            with Path("modes.txt").open("a") as file:
                print("inference_mode" if torch.is_inference_mode_enabled() else "no_grad", file=file)

        tell()
        return image + 1
