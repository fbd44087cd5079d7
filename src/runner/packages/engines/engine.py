"""What an engine provides: it builds a package's code from an exported program, and loads that code."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch


class LoadedCode(Protocol):
    """Code whose file holds no weights. It takes and returns flat lists of tensors, and checks nothing."""

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None: ...

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]: ...


class Options(NamedTuple):
    precision: str
    shares_weights: bool
    # As a key-value cache does, whose tensors have a new size in each call.
    has_growing_inputs: bool
    # Whether it runs inside CUDA graphs.
    is_captured: bool = False


class Profile(NamedTuple):
    """Each input's shape in the smallest call, in a typical one and in the largest."""

    smallest: list[list[int]]
    typical: list[list[int]]
    largest: list[list[int]]


class BuildOptions(NamedTuple):
    precision: str
    device: torch.device
    # For an engine that does not take any size.
    profile: Profile | None = None
    # The positions of the inputs that the code writes into.
    written: tuple[int, ...] = ()


@dataclass(frozen=True)
class Engine:
    name: str
    code_file: str
    # The form of the graph that it builds from. `building/graphs/` has the checks and rewrites of each.
    graph: Literal["onnx", "compiled", "unchanged"]
    # A package is built again when these change.
    settings: Mapping[str, Any]
    # A build's time on two cores: a fixed part, and a part for each of the module's tensors.
    build_s: float
    build_per_tensor_s: float
    # Why this machine cannot build for a device, or None if it can.
    why_unavailable: Callable[[torch.device], str | None]
    # Writes the code's file, and returns the names of the constants that `bind` needs.
    build: Callable[["torch.export.ExportedProgram", Path, BuildOptions], list[str]]
    load: Callable[[Path, torch.device, Options], LoadedCode]
    # If true, `bind` copies the weights and starts threads. It must be called again when either should change.
    copies_weights: bool = False
    # Whether it can do without that copy, which may be slower.
    can_share_weights: bool = True
    # Whether its code file holds machine code, which runs only on the kind of machine that built it.
    is_native: bool = False
    # Whole numbers from this size on come out wrong.
    integer_limit: int | None = None
    # Whether its code takes any size, only a range that is given in advance, or only one size.
    sizes: Literal["any", "range", "one"] = "any"
    needs_gpu: bool = False
    # The package on PyPI that a machine needs to run its code, if that is not torch itself.
    library: str | None = None
    # Whether its code runs inside CUDA graphs: always, or as one more candidate if the user has asked for such graphs.
    captured: Literal["always", "optionally", "never"] = "never"
    # Whether calls from several threads must wait for each other.
    queues_threads: bool = False
    # Whether it holds all of an attention's scores in memory at once. Eager does not.
    holds_all_scores: bool = True
    # Those that it has on a device, besides the module's own.
    lower_precisions: Callable[[torch.device], tuple[str, ...]] = lambda device: ()
    # The time that another engine has spent on this program, and that `build` will not spend again.
    reused_s: Callable[["torch.export.ExportedProgram"], float] = lambda program: 0.0


def why_torch_is_too_old() -> str | None:
    """Before 2.8, Inductor's loader copies the weights, and the ONNX exporter merges them into new constants."""
    return f"packages need torch 2.8 or later, and this is {torch.__version__}" if torch.__version__ < "2.8" else None


def allows_tf32() -> bool:
    """For matrix products on a GPU. The older flag raises in a program that has used the newer setting."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32)


@contextmanager
def with_variable(name: str, value: str | None) -> Iterator[None]:
    """The environment has this value during the block. None unsets the variable."""
    before = os.environ.pop(name, None)
    try:
        os.environ.update({name: value} if value else {})
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})
