"""The coefficients that `calibrate` fits, and what is assumed of them without measurements."""

import math
from typing import Any, NamedTuple, get_args

from runner.stages.auto_settings.settings import AutoSettingsJob, Engine

# Numbers, or in a fit columns of numbers that are tried at once.
Coefficients = dict[str, Any]


class Prior(NamedTuple):
    """What is assumed without measurements, and its uncertainty as a factor."""

    value: float
    spread: float
    most: float = math.inf


_SERVING = {
    # The share of the memory's bandwidth that reading reaches, and the time to widen one weight.
    **dict.fromkeys(("dense_read_efficiency", "expert_read_efficiency", "cache_read_efficiency"), Prior(0.8, 1.2, 1.0)),
    "unpack_s": Prior(1.5e-13, 1.5),
    # The share of the peak that is reached, and the same for 8 or 4 bits against 16.
    "dense_matmul_efficiency": Prior(0.7, 1.2, 1.0),
    "expert_matmul_efficiency": Prior(0.5, 1.4, 1.0),
    "attention_efficiency": Prior(0.5, 1.3, 1.0),
    "low_precision_efficiency": Prior(0.8, 1.2, 1.0),
    "link_efficiency": Prior(0.7, 1.3, 1.0),
    "activation_passes": Prior(15.0, 1.5),
    "routing_skew": Prior(0.6, 1.4),
    "expert_imbalance": Prior(0.5, 2.0),
    # What the kernels take however few the tokens are.
    "kernel_s": Prior(3e-6, 1.3),
    "all_reduce_s": Prior(1.2e-5, 1.5),
    # The memory traffic for each logit.
    "sampling_bytes": Prior(200.0, 2.0),
}
_OF_EACH_ENGINE = {
    "kernel_scale": Prior(1.0, 1.3),
    # On the host: for each kernel outside a CUDA graph, and for each request.
    "launch_s": Prior(4e-5, 1.6),
    "front_end_s": Prior(0.02, 2.0),
    # Requests that end together start together again, and a benchmark's users all start at one moment.
    "bunching": Prior(0.7, 1.5),
    "wave_share": Prior(0.04, 3.0),
}


def priors(job: AutoSettingsJob) -> dict[str, dict[str, Prior]]:
    if job.is_serving:
        of_engines = {
            f"{engine}_{name}": prior for engine in get_args(Engine) for name, prior in _OF_EACH_ENGINE.items()
        }
        return {"time": {**_SERVING, **of_engines}}
    # An eager layer's tensors are counted one by one. For transformers' layers the counts match real peaks on the CPU.
    counted = None
    if job.framework.is_eager:
        counted = 1.003 if job.framework.has_adapters else 1.03
    return {
        "memory": {
            "activation_scale": Prior(1.0, counted or 1.3),
            "expert_activation_scale": Prior(1.0, 1.3),
            # For the framework's own loss, and then for the other kinds.
            "logit_bytes": Prior(job.memory.logit_bytes, counted or 1.3),
            "plain_logit_bytes": Prior(10.0, 1.3),
            "fused_logit_bytes": Prior(4.0, 1.3),
            "working_scale": Prior(1.0, counted or 2.0),
            "weight_buffer_scale": Prior(1.0, 2.0),
            "activation_slack": Prior(0.1, 2.0),
            "collective_slack": Prior(0.03, 3.0),
            "state_slack": Prior(0.02, 2.0),
            "fixed_slack_gib": Prior(0.5, 2.0),
            # The share of a layer's activations that swapping leaves on the device.
            "unswapped_share": Prior(0.15, 2.0, 1.0),
            # With PEFT under FSDP: further copies of its input that a layer keeps.
            "sharded_adapter_copies": Prior(0.5, 2.0),
            # Of a table's sharded runs without master weights: the share that accelerate upcast to float32 anyway.
            "upcast_share": Prior(0.6, 3.0, 1.0),
            # Of a table's allocated peaks: the share that are the first step's, before the optimizer had its moments.
            "first_step_share": Prior(0.6, 3.0, 1.0) if job.framework.logs_first_step else Prior(1e-6, 1.001),
        },
        "time": {
            # For what slows everything alike, such as a power limit.
            "step_scale": Prior(1.0, 1.5),
            # The share of the peak that very wide matrices reach.
            "matmul_efficiency": Prior(0.88, 1.2, 1.0),
            # How often a product waits for memory, for each byte of its input and output.
            "operand_passes": Prior(4.0, 2.0),
            # The share of each format's peak that is reached, against the share in 16 bits. It cannot be much higher.
            "fp8_efficiency": Prior(0.85, 1.2, 1.1),
            "mxfp8_efficiency": Prior(0.8, 1.2, 1.1),
            "nvfp4_efficiency": Prior(0.55, 1.3),
            # Grouped products: their efficiency against dense ones, and the rows of an expert that reach half of it.
            "expert_efficiency": Prior(0.8, 1.3),
            "expert_half_rows": Prior(150.0, 2.0),
            "attention_efficiency": Prior(0.5, 1.3, 1.0),
            # How often memory is read or written, for each byte of these tensors.
            "activation_passes": Prior(4.0, 1.5),
            "unfused_passes": Prior(12.0, 1.5),
            "cast_passes": Prior(2.0, 2.0),
            "adapter_passes": Prior(12.0, 2.0),
            "routing_passes": Prior(8.0, 2.0),
            "layer_launch_s": Prior(2e-3, 1.4),
            # The further launches that quantise each product's operands.
            "cast_launch_share": Prior(0.3, 1.5),
            "tp_launch_s": Prior(1e-3, 2.0),
            "contended_latency_s": Prior(2e-6, 10.0),
            "expert_launch_scale": Prior(1.5, 1.4),
            "node_link_efficiency": Prior(0.7, 1.3, 1.0),
            "network_efficiency": Prior(0.7, 1.5, 1.0),
            "collective_latency_s": Prior(1e-5, 3.0),
            "all_to_all_scale": Prior(1.0, 1.5),
            # The share of overlapped traffic that still costs time.
            "tp_exposed_share": Prior(0.5, 2.0, 1.0),
            "gradient_exposed_share": Prior(0.2, 2.0, 1.0),
            "sharded_exposed_share": Prior(0.15, 2.0, 1.0),
            "hand_over_s": Prior(2e-4, 3.0),
            "gradient_sync_scale": Prior(1.0, 1.5),
            "optimizer_scale": Prior(1.5, 1.5),
            "ring_overhead": Prior(0.2, 1.5),
        },
    }


def assumed(job: AutoSettingsJob) -> Coefficients:
    return {name: prior.value for group in priors(job).values() for name, prior in group.items()}
