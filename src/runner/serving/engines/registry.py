"""Every engine that can build a package."""

from .inductor import INDUCTOR
from .onnx_runtime import ONNX_RUNTIME
from .open_vino import OPENVINO

# They are built in this order, the quickest first.
ENGINES = {engine.name: engine for engine in (ONNX_RUNTIME, OPENVINO, INDUCTOR)}
# It runs on the module's own weights. A job that names no engines gets this one.
DEFAULT_ENGINE = INDUCTOR
