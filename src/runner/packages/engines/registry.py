"""Every engine that can build a package. Its file has its name, and is imported only when the engine is used."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .engine import Engine

# They are built in this order, the quickest first.
ENGINE_NAMES = ("cuda_graph", "onnxruntime", "openvino", "inductor", "tensorrt")
# It runs on the module's own weights. A job that names no engines gets this one.
DEFAULT_ENGINE = "inductor"


def engine_named(name: str) -> "Engine":
    engine: Engine = importlib.import_module(f".{name}", __package__).ENGINE
    return engine
