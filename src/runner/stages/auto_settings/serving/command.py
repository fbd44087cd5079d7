"""What a checkpoint asks of an engine, and the command that starts a deployment: for vLLM 0.36 and SGLang 1.0."""

import json
import math
import re
import shlex
from typing import Any

from runner.errors import Refused
from runner.stages.auto_settings.result import Deployment
from runner.stages.auto_settings.serving.cost import engine_defaults
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Architecture, Details
from runner.workload.model.reading import positions_of

# Each quantiser has its own words in `quantization_config`. The first pattern that is found gives the format.
_FORMATS = {
    "mxfp4": r'mxfp4|"dtype": "fp4"',
    "nvfp4": r"nvfp4",
    "int4": r'bits?": 4|load_in_4bit": true',
    "fp8": r'fp8|"weights": \{[^}]*"type": "float"',
    "int8": r'bits?": 8|load_in_8bit": true',
}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_FLAGS = {
    "tp": ("--tensor-parallel-size", "--tp-size"),
    "pp": ("--pipeline-parallel-size", "--pp-size"),
    "dp": ("--data-parallel-size", "--dp-size"),
    "nodes": ("--nnodes", "--nnodes"),
    "running": ("--max-num-seqs", "--max-running-requests"),
    "chunk": ("--max-num-batched-tokens", "--chunked-prefill-size"),
    "context": ("--max-model-len", "--context-length"),
    "fraction": ("--gpu-memory-utilization", "--mem-fraction-static"),
}


class Checkpoint:
    def __init__(self, config: dict[str, Any]) -> None:
        quantization = dict(Details(config).quantization)
        text = json.dumps(quantization).lower()
        self.positions = positions_of(config)
        # Empty if the quantiser is not known.
        self.weights = "fp16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "bf16"
        if quantization:
            self.weights = next((name for name, words in _FORMATS.items() if re.search(words, text)), "")
        self.has_fp8_cache = bool(quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo"))
        # How many weights of a row share a scale.
        block = re.search(r'(?:group_size": |block_size": \[|block_structure": \[)(\d+)', text)
        self.block = int(block[1]) if block else 1

    def with_precisions(self, job: AutoSettingsJob) -> AutoSettingsJob:
        """The job with this checkpoint's precisions where it gives none."""
        settings = job.serving
        if self.positions and settings.input_tokens + settings.output_tokens > self.positions:
            raise Refused(f"the model has {self.positions:,} positions, fewer than a request's tokens in and out")
        weights = settings.weights or self.weights
        if not weights:
            raise Refused("the checkpoint's quantization_config is of an unknown kind; give serving.weights")
        usual_cache = "fp8" if self.has_fp8_cache else weights if weights in _DTYPES else "bf16"
        return job.changed("serving", weights=weights, kv_cache=settings.kv_cache or usual_cache)


def command_for(
    job: AutoSettingsJob, model: Architecture, checkpoint: Checkpoint, best: Deployment
) -> tuple[str, list[str]]:
    """Also returns what the user must do besides running it."""
    settings = job.serving
    is_vllm = settings.engine == "vllm"
    notes = []
    config_file = job.model.config_file()
    name = str(config_file.parent) if config_file else job.model.id
    options = []
    if settings.weights in _DTYPES and checkpoint.weights in _DTYPES:
        options += ["--dtype", _DTYPES[settings.weights]]
    elif settings.weights == "fp8" and checkpoint.weights in _DTYPES:
        options += ["--quantization", "fp8_per_tensor" if is_vllm else "fp8"]
    elif settings.weights != checkpoint.weights:
        name = None
    if not name:
        stored_as = checkpoint.weights if options else settings.weights
        notes.append(f"Replace MODEL with the name or the folder of a checkpoint of this model in {stored_as}.")
    if settings.kv_cache == "fp8":
        options += ["--kv-cache-dtype", "fp8_e4m3"]
    elif checkpoint.has_fp8_cache:
        options += ["--kv-cache-dtype", "bfloat16"]
    if best.ep > 1:
        options += ["--enable-expert-parallel"] if is_vllm else ["--ep-size", str(best.ep)]

    # vLLM would spread the experts over its data-parallel ranks, so these would be no replicas.
    per_node = job.auto_settings.devices_per_node
    is_one_server = best.devices <= per_node and not (is_vllm and model.experts)
    if best.replicas > 1 and not is_one_server:
        notes.append(f"Start it {best.replicas} times, each on its own GPUs and port, behind a load balancer.")
    nodes = math.ceil(best.tp * best.pp / per_node)
    if nodes > 1:
        address = "--master-addr, and on all but the first --headless" if is_vllm else "--dist-init-addr"
        notes.append(f"One server has {nodes} nodes. Run it on each, with --node-rank and {address}.")
    sizes = {"tp": best.tp, "pp": best.pp, "dp": best.replicas if is_one_server else 1, "nodes": nodes}
    values: dict[str, Any] = {key: size for key, size in sizes.items() if size > 1 or key == "tp"}
    values["running"] = math.ceil(best.users / best.replicas)
    values["chunk"], _, values["fraction"] = engine_defaults(job)
    # An engine does not start unless its cache holds the longest request.
    request = settings.input_tokens + settings.output_tokens
    values["context"] = min(checkpoint.positions or 2 * request, max(best.kv_tokens // best.replicas // 2, request))
    words = ["vllm", "serve"] if is_vllm else ["sglang", "serve", "--model-path"]
    words.append(name or "MODEL")
    for key, value in values.items():
        words += [_FLAGS[key][0 if is_vllm else 1], str(value)]
    return shlex.join([*words, *options]), notes
