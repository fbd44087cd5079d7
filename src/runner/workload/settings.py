"""The config groups that several stages share: `device`, `shape_grid`, `model` and `profiler`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from runner.backends.registry import BACKENDS
from runner.errors import suggest
from runner.formats.files import absolute
from runner.formats.typed import Amount, Count, FromZero, Range

BackendName: Any = Literal[("auto", *BACKENDS)]

LARGEST_SIZE = 2**31 - 1
_RANGE_SAMPLES = 16
FloatType = Literal["float32", "float16", "bfloat16", "float64"]
InputType = Literal["float32", "float16", "bfloat16", "float64", "int64", "int32", "uint8", "bool"]

# Names that shapes.csv and shape files use for columns of their own.
_RESERVED_AXES = {
    "network",
    "count",
    "problem",
    "outcome",
    "error",
    "first_call_s",
    "repeat_call_s",
    "eager_call_s",
    "difference",
}


@dataclass(frozen=True)
class DeviceSettings:
    backend: BackendName = "auto"
    index: FromZero = 0
    # Set before torch is imported; null takes a variable away.
    env: dict[str, str | None] = field(default_factory=dict)
    # An AMD architecture such as gfx1100: whose find-db `warm.mode=coverage` reads.
    arch: str | None = None
    # What calibrations know the hardware by.
    name: str | None = None
    # For auto-settings: memory as the driver reports it, the dense bf16 peak, and the memory's bandwidth.
    memory_gib: Amount | None = None
    peak_tflops: Amount | None = None
    memory_gb_s: Amount | None = None
    # The most of the peak that a whole training step can use, recomputing included. A power limit lowers it.
    sustained_pct: Annotated[float, Range(1)] = 80.0
    # The dense peak for each of fp8, mxfp8 and nvfp4 that the device has.
    low_precision_tflops: dict[str, float] = field(default_factory=dict)
    # What one device can send in one direction, inside its node and to other nodes.
    node_link_gb_s: Amount | None = None
    network_gb_s: Amount | None = None
    # How many devices `node_link_gb_s` joins, where that is a rack and not a node.
    linked_devices: Count | None = None
    # Without a switch: how many links, one to each other device, share `node_link_gb_s`.
    direct_links: Count | None = None

    def __post_init__(self) -> None:
        for precision, peak in self.low_precision_tflops.items():
            if precision not in ("fp8", "mxfp8", "nvfp4") or peak <= 0:
                raise ValueError(f"low_precision_tflops takes peaks above 0 for fp8, mxfp8 and nvfp4, not {precision}")
        for name, value in self.env.items():
            if not name or "=" in name or "\0" in name + (value or ""):
                raise ValueError(f"env cannot set a variable named {name!r}")


@dataclass(frozen=True)
class Span:
    min: Count
    max: int
    step: Count = 1
    # The size that matters most. With it, a long range is sampled instead of walked.
    opt: int | None = None

    def __post_init__(self) -> None:
        if self.max < self.min:
            raise ValueError(f"max ({self.max}) is below min ({self.min}), so the grid is empty")
        if self.opt is not None and not self.min <= self.opt <= self.max:
            raise ValueError(f"opt ({self.opt}) must lie between min ({self.min}) and max ({self.max})")


Axis = int | list[int] | Span


def sizes(axis: Axis, multiple: int = 1) -> Sequence[int]:
    """A range with an `opt` is sampled at sizes that are a `multiple`."""
    if isinstance(axis, Span) and axis.opt:
        whole = range(axis.min + -axis.min % multiple, axis.max + 1, math.lcm(axis.step, multiple))
        stride = max(math.ceil(len(whole) / _RANGE_SAMPLES), 1)
        return sorted({axis.min, axis.opt, axis.max, *whole[::stride]})
    if isinstance(axis, Span):
        return range(axis.min, axis.max + 1, axis.step)
    return [axis] if isinstance(axis, int) else sorted(set(axis))


def bounds(axis: Axis) -> tuple[int, int]:
    """The axis's ends as the user gave them, which do not move with the step."""
    if isinstance(axis, Span):
        return axis.min, axis.max
    return sizes(axis)[0], sizes(axis)[-1]


def _check_axis(name: str, axis: Axis) -> None:
    if axis == []:
        raise ValueError(f"{name} lists no sizes, so the grid is empty")
    lowest, highest = bounds(axis)
    if lowest < 1 or highest > LARGEST_SIZE:
        raise ValueError(f"{name} must hold sizes from 1 to {LARGEST_SIZE}, not {lowest if lowest < 1 else highest}")


@dataclass(frozen=True)
class GridSettings:
    # Height and width run from here to `max_side`, by `step`.
    min_side: Count = 64
    max_side: int = 960
    step: Count = 32
    batch: Axis = field(default_factory=lambda: [1])
    # More axes by name. `height`, `width` or `batch` here replaces the built-in one.
    axes: dict[str, Axis] = field(default_factory=dict)
    # Shapes to warm instead of the grid: a shape file, a MIOpen command log, a find-db or a miss log.
    file: str | None = None

    def __post_init__(self) -> None:
        if self.max_side < self.min_side:
            raise ValueError(f"max_side ({self.max_side}) is below min_side ({self.min_side}), so the grid is empty")
        _check_axis("max_side", self.max_side)
        _check_axis("batch", self.batch)
        for name, axis in self.axes.items():
            _check_axis(f"axes.{name}", axis)

    def all_axes(self) -> dict[str, Axis]:
        side = Span(self.min_side, self.max_side, self.step)
        return {"batch": self.batch, "height": side, "width": side, **self.axes}


@dataclass(frozen=True)
class InputSettings:
    # Numbers, or names of the grid's axes.
    shape: list[int | str]
    # The network's own type if not given.
    dtype: InputType | None = None
    # Passed by this keyword if given, else by position. `batch.state` is an entry of the dictionary `batch`.
    name: str | None = None

    def __post_init__(self) -> None:
        for size in self.shape:
            if isinstance(size, int) and size < 1:
                raise ValueError(f"shape must hold sizes of at least 1 or names of axes, not {size}")
            if isinstance(size, str) and (not size.isidentifier() or size in _RESERVED_AXES):
                raise ValueError(f"shape cannot use '{size}' as a size or as the name of an axis")


@dataclass(frozen=True)
class NetworkSettings:
    # `_target_`, the class or function that gives the module, and its arguments.
    build: dict[str, Any]
    inputs: list[InputSettings]
    # A state dict saved by safetensors or torch.save.
    weights: str | None = None
    # The module stays as it was built if not given.
    dtype: FloatType | None = None
    memory_format: Literal["contiguous", "channels_last"] = "contiguous"
    # The network takes only multiples of this along an axis; other sizes are left out of its plan.
    multiple_of: dict[str, int] = field(default_factory=dict)
    # Every size that the application can send along each axis. Coverage is the share of these; else of the plan.
    receives: dict[str, Axis] = field(default_factory=dict)
    # Keywords that callers pass and the module never reads, so that a package serves such calls too.
    ignores: list[str] = field(default_factory=list)
    # The names of its class in a recorded program, where `_target_` is not that class.
    classes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.build.get("_target_"), str):
            raise ValueError("build needs a _target_, such as my_nets.Denoiser")
        if not self.inputs:
            raise ValueError("inputs is empty")
        for setting, named in (("multiple_of", self.multiple_of), ("receives", self.receives)):
            for name, axis in named.items():
                if name not in self.axes:
                    raise ValueError(f"{setting} names '{name}', which no input has{suggest(name, self.axes)}")
                _check_axis(f"{setting}.{name}", axis)

    @property
    def class_names(self) -> set[str]:
        return {*self.classes, self.build["_target_"].rpartition(".")[2]}

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(size for spec in self.inputs for size in spec.shape if isinstance(size, str)))


@dataclass(frozen=True)
class ModelSettings:
    networks: dict[str, NetworkSettings] = field(default_factory=dict)
    # A Hugging Face model: a hub id, a folder or a config.json.
    id: str | None = None
    # The hub's branch, tag or commit.
    revision: str | None = None
    # The transformers class to warm, such as AutoModel; else the one that the config names.
    auto_class: str | None = None
    # A transformer in the words of a config.json. With `id`, these replace the file's values.
    config: dict[str, Any] = field(default_factory=dict)
    # The program that builds these networks for itself, and so cannot be handed a package.
    application: str | None = None
    # The shape_grid option that holds all that the networks receive.
    full_grid: str | None = None

    def __post_init__(self) -> None:
        for name in self.networks:
            if not re.fullmatch(r"\w[\w-]{0,59}", name):
                raise ValueError(f"networks cannot have the name '{name}': use up to 60 letters, digits, _ and -")

    @property
    def is_transformer(self) -> bool:
        return bool(self.id or self.config)

    def config_file(self) -> Path | None:
        """None if `id` is absent or is the hub's."""
        if not self.id:
            return None
        path = absolute(self.id)
        is_local = path.exists() or self.id.startswith(("/", ".", "~")) or self.id.endswith(".json")
        return None if not is_local else path / "config.json" if path.is_dir() else path

    def input_files(self) -> dict[str, Path]:
        weights = {name: network.weights for name, network in self.networks.items()}
        files = {f"model.networks.{name}.weights": absolute(path) for name, path in weights.items() if path}
        return {**files, "model.id": config} if (config := self.config_file()) else files


@dataclass(frozen=True)
class ProfilerSettings:
    # Steps to skip, to record and discard, and to keep; all three `repeat` times.
    wait: FromZero = 12
    warmup: FromZero = 5
    active: Count = 3
    repeat: Count = 1
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    # The ranks to record; all if not given.
    ranks: list[int] | None = None

    def __post_init__(self) -> None:
        if self.ranks is not None and (not self.ranks or min(self.ranks) < 0):
            raise ValueError("ranks must list at least one rank, counted from 0")

    @property
    def updates_needed(self) -> int:
        """The schedule starts after the first optimizer step."""
        return 1 + (self.wait + self.warmup + self.active) * self.repeat
