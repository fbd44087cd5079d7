"""Every engine that can build a package."""

from .cuda_graph import CUDA_GRAPH
from .inductor import INDUCTOR
from .onnxruntime import ONNX_RUNTIME
from .openvino import OPENVINO
from .tensorrt import TENSOR_RT

# They are built in this order, the quickest first.
ENGINES = {engine.name: engine for engine in (CUDA_GRAPH, ONNX_RUNTIME, OPENVINO, INDUCTOR, TENSOR_RT)}
# It runs on the module's own weights. A job that names no engines gets this one.
DEFAULT_ENGINE = INDUCTOR
