"""Convolution problems, as MIOpen writes them in the keys of its databases."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

DEFAULT_LAYOUTS = {2: "NCHW", 3: "NCDHW"}
CHANNELS_LAST_LAYOUTS = {2: "NHWC-NHWC-NHWC", 3: "NDHWC-NDHWC-NDHWC"}
TORCH_TYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


def _pattern(dimensions: int) -> re.Pattern[str]:
    number = r"[0-9]{1,10}"
    dashed, crossed = (f"({separator.join([number] * dimensions)})" for separator in "-x")
    return re.compile(
        rf"({number})-{dashed}-{crossed}-({number})-{dashed}-({number})-{crossed}-{crossed}-{crossed}-({number})"
        rf"-([A-Za-z]+|[A-Za-z]+-[A-Za-z]+-[A-Za-z]+)-([A-Z0-9x]+)-([FBW])(?:_g({number}))?((?:_[a-z]+[A-Z0-9]+)*)"
    )


_PATTERNS = (_pattern(2), _pattern(3))


class ConvProblem(NamedTuple):
    """For directions B and W, the "input" is the gradient of the convolution's output."""

    in_channels: int
    in_size: tuple[int, ...]
    kernel: tuple[int, ...]
    out_channels: int
    out_size: tuple[int, ...]
    batch: int
    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    bias: int
    # One name, or those of input, weights and output unless all are the default.
    layout: str
    dtype: str
    direction: str
    groups: int = 1
    # What newer releases append, such as cast types.
    suffix: str = ""

    @classmethod
    def parse(cls, key: str) -> "ConvProblem":
        match = _PATTERNS[0].fullmatch(key) or _PATTERNS[1].fullmatch(key)
        if not match:
            raise ValueError(f"not a MIOpen convolution key: {key[:120]!r}")
        sizes = [tuple(map(int, re.split("[-x]", field))) for field in match.groups()[:10]]
        (channels,), size, kernel, (out_channels,), out_size, (batch,), padding, stride, dilation, (bias,) = sizes
        layout, dtype, direction, groups, suffix = match.groups()[10:]
        geometry = (channels, size, kernel, out_channels, out_size, batch, padding, stride, dilation, bias)
        return cls(*geometry, layout, dtype, direction, int(groups or 1), suffix)

    def input_and_output(self) -> list[tuple[int, tuple[int, ...]]]:
        """The channels and size of the forward convolution's own input and output, whatever the direction."""
        ends = [(self.in_channels, self.in_size), (self.out_channels, self.out_size)]
        return ends if self.direction == "F" else ends[::-1]

    def in_direction(self, direction: str) -> "ConvProblem":
        """The same convolution's problem in another direction."""
        ends = self.input_and_output()
        (channels, size), (out_channels, out_size) = ends if direction == "F" else ends[::-1]
        return self._replace(
            in_channels=channels, in_size=size, out_channels=out_channels, out_size=out_size, direction=direction
        )

    def with_out_size(self, output_padding: Sequence[int]) -> "ConvProblem":
        """Computes `out_size` from the other fields. Direction B is read as a transposed convolution."""
        out_size = []
        for axis, length in enumerate(self.in_size):
            span = self.dilation[axis] * (self.kernel[axis] - 1) + 1 - 2 * self.padding[axis]
            if self.direction == "F":
                out_size.append((length - span) // self.stride[axis] + 1)
            else:
                out_size.append((length - 1) * self.stride[axis] + span + output_padding[axis])
        return self._replace(out_size=tuple(out_size))

    def key(self) -> str:
        fields = [self.in_channels, *self.in_size, _crossed(self.kernel), self.out_channels, *self.out_size, self.batch]
        fields += [_crossed(self.padding), _crossed(self.stride), _crossed(self.dilation), self.bias]
        fields += [self.layout, self.dtype, self.direction]
        return "-".join(map(str, fields)) + (f"_g{self.groups}" if self.groups != 1 else "") + self.suffix


def spatial(sizes: Sequence[Any], dimensions: int, height: int = 1) -> tuple[Any, ...]:
    """torch's sizes as MIOpen gets them: one number stands for all axes, and 1-D runs as 2-D with this height."""
    full = tuple(sizes)
    if len(full) == 1:
        full *= dimensions
    if dimensions == 1:
        return (height, *full)
    return full


def _crossed(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))
