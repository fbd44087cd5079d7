"""A step's time by part: computing, recomputing, each kind of communication, and the pipeline's bubble."""

import dataclasses

import numpy as np

from runner.backends.registry import BACKENDS
from runner.stages.auto_settings.cost import common_memory
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.device_time import device_time
from runner.stages.auto_settings.cost.eager_memory import stored_weight_bytes
from runner.stages.auto_settings.cost.footprint import BYTES, OPERAND_BYTES, Footprint
from runner.stages.auto_settings.cost.links import Links
from runner.stages.auto_settings.search.layouts import Array

# Bytes that AdamW reads and writes for each parameter, with clipping and the copy to 16 bits.
_OPTIMIZER_TRAFFIC = 38
# Assumed for offloading, which no measured run has: PCIe 4.0 in practice, and a node's AdamW on its processors.
_HOST_LINK_BYTES_PER_S = 20e9
_HOST_UPDATES_PER_S = 1e9


def step_time(held: Footprint, counts: Array, c: Coefficients) -> dict[str, Array]:
    """Seconds for each layout. The parts add up to the step, and follow its slowest stage."""
    job, stages = held.job, held.stages
    links = Links(job, c)
    parts = _micro_batch(held, counts, links, c)
    each = sum(parts.values(), np.zeros_like(stages.layers))
    slowest = stages.worst(each)
    is_slowest = each == slowest[..., stages.layout]
    share = is_slowest / stages.total(is_slowest.astype(float))[..., stages.layout] * stages.microbatches
    step = {name: stages.total(seconds * share) for name, seconds in parts.items()}
    step["bubble_s"] = (stages.total(each) - slowest) / stages.vpp[stages.first]
    step["dp_s"] = stages.worst(_data_parallel_s(held, each, links, c))
    traffic = _OPTIMIZER_TRAFFIC * c["optimizer_scale"] / (1 if job.memory.master_weights else 2)
    step["optimizer_s"] = stages.worst(held.updated) * traffic / ((job.device.memory_gb_s or 0) * 1e9)
    if stages.offload.any():
        step["offload_s"] = stages.worst(_offload_s(held))
    return {name: c["step_scale"] * seconds for name, seconds in step.items()}


def _data_parallel_s(held: Footprint, each: Array, links: Links, c: Coefficients) -> Array:
    """The traffic of gradients and weights that is not hidden behind `each`, the time of one micro-batch."""
    job, stages = held.job, held.stages

    def gathering(shared_bytes: Array, expert_bytes: Array, calls: Array | float) -> Array:
        seconds = links.gather(shared_bytes, held.replicas, stages.tp, calls)
        if not held.model.experts or job.is_frozen:
            return seconds
        # Experts are reduced over the replicas that expert parallelism leaves.
        of_experts = links.gather(expert_bytes, held.expert_replicas, stages.expert_tp * stages.ep, calls)
        return np.asarray(seconds + np.where(held.experts > 0, of_experts, 0))

    gradient_bytes, weight_bytes = common_memory.gradient_bytes(job), job.memory.weight_bytes
    if job.is_frozen:
        gradients = gathering(gradient_bytes * held.trained, held.experts, 1)
        weights = gathering(stored_weight_bytes(held), held.experts, stages.layers)
        updated_weights = gathering(weight_bytes * held.trained, held.experts, stages.layers)
    else:
        gradients = gathering(gradient_bytes * held.shared, gradient_bytes * held.experts, 1)
        weights = updated_weights = gathering(weight_bytes * held.shared, weight_bytes * held.experts, stages.layers)

    reduced = gradients * np.where(stages.zero == 0, 2, 1) * c["gradient_sync_scale"]
    gathered = np.where(stages.zero > 0, updated_weights, 0)
    # The last backward pass hides the gradients, and the first forward pass hides the weights.
    if "gradients" in job.overlap:
        reduced = np.maximum(reduced - each * 2 / 3, reduced * c["gradient_exposed_share"])
    if "weights" in job.overlap:
        gathered = np.maximum(gathered - each / 3, gathered * c["gradient_exposed_share"])
    # From ZeRO-2 on this happens for each micro-batch, and prefetching hides it behind that micro-batch's work.
    repeated = gradients + weights * (stages.zero - 1)
    least = repeated * np.maximum(1 / np.maximum(stages.layers, 1), c["sharded_exposed_share"])
    exposed = stages.microbatches * np.maximum(repeated - each, least)
    return np.asarray(np.where(stages.zero >= 2, exposed, reduced + gathered))


def _offload_s(held: Footprint) -> Array:
    """Gradients go to the host, its processors update the weights, and those come back."""
    stages = held.stages
    on_node = np.minimum(stages.dp, held.job.auto_settings.devices_per_node)
    moved = BYTES * held.updated * (stages.microbatches + 1)
    moved = moved + np.where(stages.offload == 2, 2 * stages.microbatches * stored_weight_bytes(held) / stages.dp, 0)
    seconds = moved / _HOST_LINK_BYTES_PER_S + held.updated * on_node / _HOST_UPDATES_PER_S
    return np.asarray(np.where(stages.offload > 0, seconds, 0))


def _micro_batch(held: Footprint, counts: Array, links: Links, c: Coefficients) -> dict[str, Array]:
    """Forward and backward on each stage."""
    stages, layers = held.stages, held.stages.layers
    computing = device_time(held, c)
    tp, cp, ep = _tp_s(held, links, c), _cp_s(held, computing.attention, links, c), _ep_s(held, links, c)
    hand_over = links.send(held.layer_input, stages.tp * held.replicas * stages.pp) + c["hand_over_s"]

    collectives = np.where(stages.tp > 1, c["tp_launch_s"], 0)
    launching = (layers + stages.expert_layers * c["expert_launch_scale"]) * c["layer_launch_s"] + layers * collectives
    if OPERAND_BYTES[held.job.auto_settings.precision] < BYTES:
        launching = launching * (1 + c["cast_launch_share"])
    backend = BACKENDS.get(held.job.device.backend)
    if backend and not backend.is_accelerator:
        waiting = launching
    else:
        # The host launches while the device works, so it costs only where it is the slower of the two.
        # It waits for the experts' exchange, to learn how many tokens came. Files of version 1 assume otherwise.
        busy = computing.layers + tp + cp + (ep if c.get("host_ignores_exchange") else 0)
        waiting = np.sqrt(np.hypot(busy * busy, launching * launching)) - busy
    # A forward pass is a third of the launches and half of the communication.
    again = counts * stages.vpp / np.maximum(layers, 1) * (computing.forward + waiting / 3 + (tp + cp + ep) / 2)
    return {
        "compute_s": computing.layers + computing.head,
        "recompute_s": again + computing.selective + np.where(stages.recomputes("moe"), ep / 2, 0),
        "host_s": waiting,
        "tp_s": tp,
        "cp_s": cp,
        "ep_s": ep,
        "pp_s": np.where(stages.pp > 1, 2 * stages.vpp * hand_over, 0),
    }


def _tp_s(held: Footprint, links: Links, c: Coefficients) -> Array:
    """Two all-reduces forward and two backward. Sequence parallelism gathers each block's input once more."""
    stages = held.stages
    # Each step of their ring can be delayed while the pipeline's transfers wait on the network.
    contended = (stages.pp > 1) & links.leaves_node(stages.tp * held.replicas * stages.pp)
    held_up = np.where(contended, (stages.tp - 1) * c["contended_latency_s"], 0)
    moving = links.gather(BYTES * stages.tokens * held.model.hidden, stages.tp, 1)
    if "tp" in held.job.overlap:
        moving = moving * np.where(stages.sp, c["tp_exposed_share"], 1)
    # Routed experts have a group of their own.
    blocks = 2 * stages.layers - (0 if held.model.shared_expert_ffn else stages.expert_layers)
    return np.asarray(blocks * np.where(stages.sp, 5, 4) * (moving + held_up))


def _cp_s(held: Footprint, attention: Array, links: Links, c: Coefficients) -> Array:
    model, stages = held.model, held.stages
    keys_values = held.qkv - BYTES * held.inside_tokens * model.heads * model.qk_dim
    passed_round = stages.layers * 3 * (stages.cp - 1) * links.send(keys_values, stages.tp * stages.cp)
    ring = np.maximum(passed_round - attention, 0) + np.where(stages.cp > 1, attention * c["ring_overhead"], 0)
    if held.job.framework.is_eager:
        return np.asarray(ring)
    exchanged = stages.layers * 2 * links.all_to_all(held.qkv + held.attended, stages.cp, stages.tp)
    return np.asarray(np.where(held.all_to_all, exchanged, ring))


def _ep_s(held: Footprint, links: Links, c: Coefficients) -> Array:
    """Tokens go to their experts and back, in both passes."""
    stages = held.stages
    if not held.model.experts:
        return np.zeros_like(stages.layers)
    model = held.model
    # Calibration files before version 3 were fitted without the groups.
    if c.get("ignores_expert_groups"):
        model = dataclasses.replace(model, expert_groups=1, topk_groups=1)
    exchanged = links.all_to_all(held.layer_input, stages.ep, stages.expert_tp, model)
    gathered = links.gather(held.routed, stages.expert_tp, 1)
    return np.asarray(stages.expert_layers * 4 * (exchanged * c["all_to_all_scale"] + gathered))
