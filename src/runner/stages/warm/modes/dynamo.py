"""`torch.compile` with the program's options, and Dynamo's own count of graphs."""

import importlib
import importlib.util
from typing import Any

import torch

from runner.errors import Refused, one_line
from runner.stages.warm.settings import CompileSettings


def compile_anew(module: torch.nn.Module, settings: CompileSettings) -> Any:
    """Dynamo forgets what it has seen, as in a new process. The caches on disk stay."""
    if settings.backend.endswith("tensorrt") and importlib.util.find_spec("torch_tensorrt"):
        # Importing it registers the back end.
        importlib.import_module("torch_tensorrt")
    torch.compiler.reset()
    config = importlib.import_module("torch._dynamo.config")
    # Past its limit Dynamo would run eagerly without a word.
    changes = {"cache_size_limit": settings.recompile_limit, "fail_on_cache_limit_hit": True}
    for name, value in {**changes, "specialize_float": settings.specialize_float}.items():
        setattr(config, name, value)
    try:
        return torch.compile(module, **settings.arguments())
    except RuntimeError as error:
        raise Refused(f"warm.compile: {one_line(error)}") from error


def grad_mode(settings: CompileSettings) -> Any:
    return torch.inference_mode() if settings.grad_mode == "inference_mode" else torch.no_grad()


def graphs_so_far() -> int:
    """Of the function that has most, since the limit is for each function."""
    counts = importlib.import_module("torch._dynamo.convert_frame").FRAME_COMPILE_COUNTER
    return int(max(counts.values(), default=0))


def traced_twice_over_floats() -> bool:
    """Dynamo first takes floats for variables, and starts again once it finds that they are constants."""
    compiled = importlib.import_module("torch._dynamo.utils").get_compilation_metrics()
    return any(getattr(metrics, "tensorify_float_failure", None) is not None for metrics in compiled)
