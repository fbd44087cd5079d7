"""One replica of a server: where its memory goes, what a step takes, and what the scheduler makes of the steps."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.memory_model import BYTES, GIB
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Architecture

# For each parameter, with the scales and padding that the engines' logs show.
_STORED_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1, "int4": 0.53, "mxfp4": 0.565, "nvfp4": 0.5625}
# The peak that each format can use, where the device has it. Otherwise its weights are widened to 16 bits.
_PEAK_OF = {"fp8": "fp8", "mxfp4": "mxfp8", "nvfp4": "nvfp4"}
# The stages' batches are never quite equal.
_PIPELINE_SLOWDOWN = 1.25
_DRIVER_GIB = 0.4
# Since 0.21, vLLM takes the memory of its CUDA graphs from the cache.
GRAPHS_GIB = 1.5
# As in Mamba 2 and gated DeltaNet: 256 numbers in float32.
_STATE_BYTES_PER_CHANNEL = 1024
# vLLM's dummy step peaks in the sampler.
_SAMPLER_BYTES_PER_LOGIT = 15.4 * 1024


class Replica(NamedTuple):
    """Numbers, or arrays with an entry for each of many replicas."""

    tp: Any
    pp: Any
    ep: Any
    # Not a number where only the memory is asked for.
    users: Any
    input_tokens: Any
    output_tokens: Any
    attention_dp: Any = 1
    # Whether all requests come at one moment. Otherwise each user sends again when answered.
    at_once: Any = False
    graphs_gib: Any = GRAPHS_GIB


def engine_defaults(job: AutoSettingsJob) -> tuple[int, int, float]:
    """The most tokens and the most requests in one step, and the share of the memory, much as the engine has them."""
    memory_gib = job.device.memory_gib or 0
    chunk = 2048
    if memory_gib >= 70 and not (job.serving.engine == "vllm" and "a100" in job.hardware):
        chunk = 16384 if memory_gib >= 160 else 8192
    if job.serving.engine == "vllm":
        return chunk, 256 if chunk == 2048 else 1024, job.serving.memory_fraction or 0.92
    # This share is for the weights and the cache alone, so it must leave room for activations and graphs.
    return chunk, 2048, job.serving.memory_fraction or round(1 - (2.5 + 1.5 * chunk / 1024) / memory_gib, 2)


class ServingPrices:
    def __init__(self, job: AutoSettingsJob, model: Architecture, replica: Replica, fitted: Coefficients) -> None:
        self._job = job
        self._model = model
        self._replica = replica
        self._fitted = fitted
        self._full_layers = model.layers - model.window_layers - model.recurrent_layers
        self._bandwidth = (job.device.memory_gb_s or 0) * 1e9
        self._stage_devices = replica.tp * replica.attention_dp
        self._expert_layers = model.layers - model.layers_without_experts
        self._experts = self._expert_layers * model.weights(True).experts
        self._head = model.vocab * model.hidden
        self._tables = self._head * (1 if model.tied else 2)
        self._shared = model.parameters - self._experts - self._tables
        self._format = job.serving.weights or "bf16"
        # A 4-bit checkpoint with experts keeps its other matrices wide.
        self._shared_format = "bf16" if model.experts and _STORED_BYTES[self._format] < 1 else self._format

    def _kv_bytes(self, tokens: Any, window: Any) -> Any:
        """Of one sequence on one GPU of each stage, added up. With more GPUs than heads, the heads are copied."""
        model = self._model
        width = np.maximum(model.kv_heads / self._replica.tp, 1) * (model.qk_dim + model.v_dim)
        if model.kv_lora_rank:
            width = model.kv_lora_rank + model.rope_head_dim
        held = self._full_layers * tokens + model.window_layers * np.minimum(window, tokens)
        return np.maximum(held, 1) * width * _STORED_BYTES[self._job.serving.kv_cache or "bf16"]

    @functools.cached_property
    def memory(self) -> dict[str, Any]:
        """Bytes on the fullest GPU. The cache gets what the others leave, which may be less than nothing."""
        model = self._model
        replica = self._replica
        shared_bytes = _STORED_BYTES[self._shared_format]
        layers = self._shared * shared_bytes / replica.tp
        layers = layers + self._experts * _STORED_BYTES[self._format] / self._stage_devices
        tables = np.where(replica.pp > 1, self._head, self._tables) + model.tower_parameters
        parts = {"weights": layers * self._stage_share + tables * max(BYTES, shared_bytes) / replica.tp}
        # The driver's context, and the buffers of the all-reduce.
        runtime = np.where(self._stage_devices > 1, 2.1, 0.25) * GIB
        *_, fraction = engine_defaults(self._job)
        if self._job.serving.engine == "vllm":
            parts["activations"] = _SAMPLER_BYTES_PER_LOGIT * model.vocab
            parts["runtime"] = runtime + replica.graphs_gib * GIB
        else:
            parts["runtime"] = runtime * fraction
        total = ((self._job.device.memory_gib or 0) - _DRIVER_GIB) * GIB
        return {**parts, "kv_cache": total * fraction - sum(parts.values()), "headroom": total * (1 - fraction)}

    @property
    def _stage_share(self) -> Any:
        return np.ceil(self._model.layers / self._replica.pp) / self._model.layers

    @functools.cached_property
    def _room(self) -> Any:
        room = np.maximum(self.memory["kv_cache"], 0) / self._stage_share * self._replica.attention_dp
        kinds = (self._full_layers, self._model.window_layers)
        if self._job.serving.engine == "vllm" and all(kinds):
            # It pads the layers to groups of one size.
            room = room * sum(kinds) / (math.ceil(sum(kinds) / min(kinds)) * min(kinds))
        return room

    def sequences_held(self, tokens: Any) -> Any:
        # In layers with a window, SGLang keeps nearly all tokens. vLLM keeps the window, and the chunks in flight.
        window = math.inf if self._job.serving.engine == "sglang" else self._model.window
        each = self._kv_bytes(tokens, window)
        in_flight = self._kv_bytes(tokens, window + (self._replica.pp + 1) * engine_defaults(self._job)[0]) - each
        states = self._model.recurrent_layers * self._model.hidden * _STATE_BYTES_PER_CHANNEL / self._replica.tp
        return (self._room - in_flight) / (each + states)

    def _products_s(self, stored_as: str, read: Any, multiplied: Any, kind: str) -> Any:
        """A roofline with a round corner. `read` and `multiplied` count one GPU's parameters."""
        reading_s = read * _STORED_BYTES[stored_as] / (self._bandwidth * self._fitted[f"{kind}_read_efficiency"])
        tflops = self._job.device.peak_tflops or 0
        if native := self._job.device.low_precision_tflops.get(_PEAK_OF.get(stored_as, "")):
            tflops = native * self._fitted["low_precision_efficiency"]
        elif _STORED_BYTES[stored_as] < BYTES:
            # Each weight is widened first, and a faster memory does not help with that.
            reading_s = np.hypot(reading_s, read * self._fitted["unpack_s"])
        return np.hypot(reading_s, 2 * multiplied / (tflops * 1e12 * self._fitted[f"{kind}_matmul_efficiency"]))

    def _weights_s(self, decoding: Any, tokens: Any) -> Any:
        model = self._model
        shared = self._shared / self._replica.tp
        head = self._head / self._replica.tp
        seconds = self._products_s(self._shared_format, shared, tokens * shared, "dense")
        seconds = seconds + self._products_s("bf16", head, decoding * head, "dense")
        if not model.experts:
            return seconds
        routed = tokens * self._replica.attention_dp * model.topk / model.experts
        # Some experts are more popular, so fewer are read than with even routing. Popularity has a gamma distribution.
        touched = 1 - (1 + routed * self._fitted["routing_skew"]) ** (-1 / self._fitted["routing_skew"])
        # The step waits for the GPU whose experts are busiest.
        imbalance = 1 + self._fitted["expert_imbalance"] * np.sqrt((self._replica.ep - 1) / (touched * model.experts))
        held = imbalance * self._experts / self._stage_devices
        return seconds + self._products_s(self._format, touched * held, routed * held, "expert")

    def _attention_s(self, decoding: Any, prefilling: Any) -> Any:
        model = self._model
        context = self._replica.input_tokens + self._replica.output_tokens / 2
        read = decoding * self._kv_bytes(context, model.window) / self._fitted["cache_read_efficiency"]
        flops = prefilling * model.attention_flops(self._replica.input_tokens)
        # Latent attention multiplies each head with the whole latent vector, for the scores and for the values.
        flops = flops + decoding * context * 4 * model.kv_lora_rank * model.heads
        rate = (self._job.device.peak_tflops or 0) * 1e12 * self._fitted["attention_efficiency"]
        return read / self._bandwidth + model.layers * flops / (self._replica.tp * rate)

    def _activations_s(self, tokens: Any) -> Any:
        """Each GPU runs the norms on all tokens, and each layer has two all-reduces."""
        device = self._job.device
        devices = self._stage_devices
        link_gb_s = np.where(devices > self._job.linked_devices, device.network_gb_s or 0, device.node_link_gb_s or 0)
        if device.direct_links:
            link_gb_s = link_gb_s * np.clip(devices - 1, 1, device.direct_links) / device.direct_links
        hidden_bytes = tokens * self._model.hidden * BYTES
        sent = 2 * hidden_bytes * self._replica.attention_dp * (1 - 1 / devices)
        reduce_s = sent / (link_gb_s * 1e9 * self._fitted["link_efficiency"])
        reduce_s = reduce_s + (devices > 1) * self._fitted["all_reduce_s"]
        return self._model.layers * (2 * reduce_s + hidden_bytes * self._fitted["activation_passes"] / self._bandwidth)

    @property
    def _kernels(self) -> int:
        """About how many one pass launches. A product in 8 or 4 bits needs its input quantised first."""
        each_layer = 18 if self._model.kv_lora_rank else 10
        if self._shared_format in _PEAK_OF:
            each_layer += 4
        return self._model.layers * each_layer + self._expert_layers * (10 if self._model.shared_expert_ffn else 6)

    def _step_s(self, decoding: Any, prefilling: Any) -> Any:
        """One pass through all stages, with so many tokens of each phase on each rank of attention."""
        tokens = decoding + prefilling
        seconds = self._weights_s(decoding, tokens) + self._attention_s(decoding, prefilling)
        seconds = seconds + self._activations_s(tokens)
        seconds = seconds + self._kernels * self._fitted["kernel_s"] * self._of_engine("kernel_scale")
        seconds = seconds + decoding * self._model.vocab * self._fitted["sampling_bytes"] / self._bandwidth
        return seconds * np.where(self._replica.pp > 1, _PIPELINE_SLOWDOWN, 1)

    def _of_engine(self, name: str) -> Any:
        return self._fitted[f"{self._job.serving.engine}_{name}"]

    @functools.cached_property
    def figures(self) -> dict[str, Any]:
        """The steady state. In a cycle, each running request is replaced once."""
        replica = self._replica
        prompt = replica.input_tokens
        answer = replica.output_tokens
        chunk, most_running, _ = engine_defaults(self._job)
        # A pipeline has a batch in each stage.
        batches = replica.attention_dp * replica.pp
        running = np.minimum(replica.users, most_running * replica.attention_dp)
        running = np.clip(self.sequences_held(prompt + answer / 2), 1, running)
        # SGLang stops decoding for a prefill. The others decode in each step, which limits how fast requests enter.
        is_mixing = self._job.serving.engine != "sglang"
        if is_mixing:
            running = np.minimum(running, batches * (1 + answer * chunk / prompt))
        batch = np.maximum(running / batches, 1)
        decode_s = self._step_s(batch, 0)

        # Requests that end in one step start together again, so prompts come in groups.
        group = 1 + self._of_engine("bunching") * np.log(batch) + self._of_engine("wave_share") * (batch - 1)
        group = np.where(replica.at_once, batch, np.minimum(group, batch))
        group_steps = np.maximum(group * prompt / chunk, 1)
        decoding = (batch - 1) * is_mixing
        prefill_s = self._step_s(decoding, group * prompt / group_steps)
        # Such a step is no CUDA graph, so it may wait for the host.
        prefill_s = np.hypot(prefill_s, self._kernels * self._of_engine("launch_s"))
        cycle_s = answer * decode_s + group_steps / group * (batch * prefill_s - decoding * decode_s)

        # The prefills of the others come before a request's first token, or else they delay its further tokens.
        first_s = np.maximum((group + 1) / 2 * prompt / chunk, 1) * prefill_s
        each_s = np.maximum((cycle_s - first_s) / answer, decode_s)
        first_s = first_s + self._of_engine("front_end_s") + decode_s
        # Those that cannot run yet wait for a whole request to end.
        queued_s = (replica.users / running - 1) * cycle_s
        return {
            "fits": self.sequences_held(prompt + answer) >= 1,
            "kv_tokens": self._room // self._kv_bytes(1, window=1),
            "ttft_ms": 1e3 * (first_s + np.where(replica.at_once, queued_s / 2, queued_s)),
            "tpot_ms": 1e3 * each_s,
            "output_tok_s": replica.users * answer / (queued_s + first_s + answer * each_s),
        }
