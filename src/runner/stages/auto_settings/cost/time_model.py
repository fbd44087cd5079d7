"""A step's time by part: computing, recomputing, each kind of communication, and the pipeline's bubble."""

import dataclasses
from typing import Any

import numpy as np

from runner.stages.auto_settings.cost import memory_model
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.eager_memory import stored_weight_bytes
from runner.stages.auto_settings.cost.memory_model import BYTES, OPERAND_BYTES, Footprint
from runner.stages.auto_settings.layouts import Array
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Architecture

# Bytes that AdamW reads and writes for each parameter, with clipping and the copy to 16 bits.
_OPTIMIZER_TRAFFIC = 38
# Assumed for offloading, which no measured run has: PCIe 4.0 in practice, and a node's AdamW on its processors.
_HOST_LINK_BYTES_PER_S = 20e9
_HOST_UPDATES_PER_S = 1e9
# Bytes for each parameter and micro-batch: the weight read twice, and its float32 gradient added to.
_TRAINED_TRAFFIC = 12
# Read twice; or read as 4 bits, written as 16 and read again, in both passes.
_FROZEN_TRAFFIC = {"lora": 4, "qlora": 9}


class Links:
    """Ranks are ordered tp, cp, dp, pp from the inside out, so a group is given by its size and its stride."""

    def __init__(self, job: AutoSettingsJob, c: Coefficients) -> None:
        self._per_node, self._latency_s = job.linked_devices, c["collective_latency_s"]
        # Calibration files of version 1 were fitted as if every node had a switch.
        self._direct_links = None if c.get("assumes_switch") else job.device.direct_links
        self._all_links = (job.device.node_link_gb_s or 0) * 1e9 * c["node_link_efficiency"]
        self._network = (job.device.network_gb_s or 0) * 1e9 * c["network_efficiency"]

    def _local(self, size: Array, stride: Array | float) -> Array:
        """How many of a group's members share a node."""
        return np.asarray(np.minimum(np.maximum(np.floor(self._per_node / stride), 1), size))

    def _node(self, local: Array | int) -> Array:
        """Bytes a second inside a node. Without a switch, a group has only the links between its own members."""
        if not self._direct_links:
            return np.asarray(self._all_links)
        return np.asarray(self._all_links * np.clip(local - 1, 1, self._direct_links) / self._direct_links)

    def gather(self, size_bytes: Array, size: Array, stride: Array | float, calls: Array | float = 1) -> Array:
        """One ring all-gather or reduce-scatter, which is half an all-reduce. Each member adds a network port."""
        local = self._local(size, stride)
        crossing = size > local
        inside = np.where(local > 1, 1 / self._node(local), 0)
        across = np.where(crossing, 1 / (local * self._network), 0)
        latency = np.where(crossing, calls * (size - 1) * self._latency_s, 0)
        return np.asarray(size_bytes * (1 - 1 / size) * np.maximum(inside, across) + latency)

    def all_to_all(
        self, size_bytes: Array, size: Array, stride: Array | float, routed_by: Architecture | None = None
    ) -> Array:
        """Each byte goes to one member, or to each of its experts in the model that it is `routed_by`.

        As in DeepEP, it crosses the network once for each node that it needs.
        """
        local = self._local(size, stride)
        nodes = size / local
        copies, chance = 1, 1 / nodes
        if routed_by:
            counts, places = np.unique(nodes, return_inverse=True)
            copies = routed_by.topk
            chance = np.array([routed_by.chance_to_need_node(one) for one in counts])[places]
        inside = copies * (local - 1) / size / self._node(local)
        other_nodes = (nodes - 1) * chance
        moving = size_bytes * np.maximum(inside, other_nodes / self._network)
        return np.asarray(moving + np.where(size > local, self._latency_s * np.log2(size), 0))

    def leaves_node(self, reach: Array) -> Array:
        return np.asarray(reach > self._per_node)

    def send(self, size_bytes: Array, reach: Array) -> Array:
        """To a neighbour, in a group that spans `reach` ranks."""
        return np.asarray(size_bytes / np.where(self.leaves_node(reach), self._network, self._node(2)))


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
    step = {name: c["step_scale"] * seconds for name, seconds in step.items()}
    # A table's runs did happen. A search, though, finds the layouts that the formulas flatter most.
    if not job.auto_settings.reads_table and not job.is_on_cpu:
        step["compute_s"] = step["compute_s"] + _throttled_s(held, counts, np.asarray(sum(step.values())))
    return step


def _throttled_s(held: Footprint, counts: Array, step_s: Array) -> Array:
    """What a step loses where it would need more arithmetic a second than the device can sustain."""
    job, stages = held.job, held.stages
    forward_share = 1 / 2 if job.is_frozen else 1 / 3
    layers = stages.total(stages.layers + forward_share * counts * stages.vpp) / held.model.layers
    flops = held.model.flops_per_token(stages.seq_len, job.is_frozen) * held.inside_tokens * stages.microbatches
    least_s = layers * stages.worst(flops / stages.pp) / (job.peak_tflops * 1e12 * job.device.sustained_pct / 100)
    # A soft maximum, so that layouts at the limit keep their order.
    return np.asarray(step_s * (1 + (least_s / step_s) ** 24) ** (1 / 24) - step_s)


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

    gradient_bytes = memory_model.gradient_bytes(job)
    weight_bytes = job.memory.weight_bytes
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
    computing = _DeviceTime(held, c)
    tp = _tp_s(held, links, c)
    cp = _cp_s(held, computing.attention, links, c)
    ep = _ep_s(held, links, c)
    hand_over = links.send(held.layer_input, stages.tp * held.replicas * stages.pp) + c["hand_over_s"]

    collectives = np.where(stages.tp > 1, c["tp_launch_s"], 0)
    launching = (layers + stages.expert_layers * c["expert_launch_scale"]) * c["layer_launch_s"] + layers * collectives
    if OPERAND_BYTES[held.job.auto_settings.precision] < BYTES:
        launching = launching * (1 + c["cast_launch_share"])
    if held.job.is_on_cpu:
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
        "recompute_s": again + computing.selective + np.where(held.recomputes("moe"), ep / 2, 0),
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


class _DeviceTime:
    """The time that a device computes for one micro-batch on each stage: matrix products, attention, memory traffic."""

    def __init__(self, held: Footprint, c: Coefficients) -> None:
        job, model, stages = held.job, held.model, held.stages
        flops = (job.device.peak_tflops or 0) * 1e12
        bandwidth = (job.device.memory_gb_s or 0) * 1e9
        tokens, layers = held.inside_tokens, stages.layers
        # Forward, the input's gradient, and the weight's unless it is frozen.
        products = 2 if job.is_frozen else 3
        precision = job.auto_settings.precision
        efficiency = 1 if OPERAND_BYTES[precision] == BYTES else c[f"{precision}_efficiency"]
        at_full_speed = 2 * tokens / (job.peak_tflops * 1e12 * efficiency * c["matmul_efficiency"])
        # Beside routed experts, attention has most of the weights that tensor parallelism splits.
        split_width = (model.heads * model.v_dim if model.experts else model.ffn) / stages.tp
        weight_s = at_full_speed * _narrow_slowdown(held, c, model.hidden, split_width)
        shared = stages.dense_layers * sum(model.weights(False)) + stages.expert_layers * sum(model.weights(True)[:2])
        experts_s = _experts_s(held, at_full_speed * _narrow_slowdown(held, c, model.hidden), c)
        matrices = weight_s * shared + experts_s

        attention = 3 * tokens * layers * model.attention_flops(stages.seq_len) / (flops * c["attention_efficiency"])
        if not job.memory.flash_attention:
            # A kernel that keeps the scores also computes the masked half.
            attention = 2 * attention + layers * held.scores * c["activation_passes"] / bandwidth
        traffic = _traffic_bytes(held, c) / bandwidth
        # Forward and backward.
        self.attention = attention
        self.layers = products * matrices + attention + traffic

        head = 2 * products * held.logits * model.hidden / (flops * c["matmul_efficiency"])
        head = head * _narrow_slowdown(held, c, model.hidden)
        is_own_loss = job.loss == job.framework.losses[0]
        logit_bytes = job.memory.logit_bytes if is_own_loss else 12 if job.loss == "plain" else 4
        self.head = head + held.logits * logit_bytes * c["activation_passes"] / bandwidth

        # The forward pass of all layers, and of the parts that selective recomputing repeats.
        self.forward = matrices + (attention + traffic) / 3
        if job.framework.is_eager:
            # torch's checkpoint stops once it has all that the backward pass needs, which is before the last product.
            self.forward = self.forward - weight_s * stages.dense_layers * model.hidden * model.ffn
            # Checkpointing by operator repeats all but attention and every other product.
            self.selective = np.where(stages.selective, matrices / 2 + traffic / 3, 0)
        else:
            modules = _modules_s(held, weight_s, experts_s, bandwidth)
            self.selective = np.where(stages.selective, attention / 3, 0) + modules


def _narrow_slowdown(held: Footprint, c: Coefficients, *widths: Array | float) -> Any:
    """A product also pays for each value that it reads or writes, and a narrow matrix does little work with each.

    So small models, and matrices that tensor parallelism has split, stay further below the peak.
    """
    device = held.job.device
    flops_per_byte = 1e3 * (device.peak_tflops or 0) / (device.memory_gb_s or 1)
    return 1 + sum(c["operand_passes"] * flops_per_byte / width for width in widths)


def _experts_s(held: Footprint, weight_s: Array, c: Coefficients) -> Array | float:
    """The routed experts' forward pass. A grouped product is slow where each expert gets few rows."""
    model, stages = held.model, held.stages
    if not model.experts:
        return 0.0
    rows = held.outside_tokens * model.topk * stages.ep * stages.expert_tp / model.experts
    efficiency = c["expert_efficiency"] * rows / (rows + c["expert_half_rows"])
    active = model.weights(True).experts * model.topk / model.experts
    return np.asarray(weight_s * stages.expert_layers * active / efficiency)


def _traffic_bytes(held: Footprint, c: Coefficients) -> Array:
    """What the kernels between the products read and write, forward and backward."""
    job, model, stages = held.job, held.model, held.stages
    saved = stages.dense_layers * held.saved(False)
    if model.experts:
        saved = saved + stages.expert_layers * held.saved(True)
    weight_traffic = _FROZEN_TRAFFIC.get(job.auto_settings.method, _TRAINED_TRAFFIC)
    moved = saved * c["activation_passes"] + weight_traffic * (held.shared + held.experts)
    if model.experts:
        moved = moved + stages.expert_layers * held.routed * c["routing_passes"]
    if OPERAND_BYTES[job.auto_settings.precision] < BYTES:
        moved = moved + saved * c["cast_passes"]
    if not job.fused_kernels and model.gated:
        # RMSNorm and rotary embeddings are chains of small operators. GPT's LayerNorm is one kernel anyway.
        moved = moved + stages.layers * (4 * held.layer_input + held.qkv) * c["unfused_passes"]
    if job.is_frozen:
        widths = held.adapters.inputs + held.adapters.outputs
        moved = moved + stages.layers * BYTES * held.inside_tokens * widths * c["adapter_passes"]
    return np.asarray(moved)


def _modules_s(held: Footprint, weight_s: Array, experts_s: Array | float, bandwidth: float) -> Array:
    """Repeating the forward pass of Megatron's named modules."""
    model, stages = held.model, held.stages
    width = stages.dense_layers * held.mlp_width(False) + stages.expert_layers * held.mlp_width(True)
    per_unit = model.mlp_matrices * model.hidden
    expanding = model.heads * (model.q_lora_rank * model.qk_dim + model.kv_lora_rank * (model.head_dim + model.v_dim))
    seconds = {
        "layernorm": 4 * held.layer_input * stages.layers / bandwidth,
        "moe_act": BYTES * held.inside_tokens * model.mlp_matrices * width / bandwidth,
        "mla_up_proj": weight_s * stages.layers * expanding,
        "mlp": weight_s * stages.dense_layers * per_unit * model.ffn,
        "moe": weight_s * stages.expert_layers * per_unit * model.shared_expert_ffn + experts_s,
    }
    return np.asarray(sum(np.where(held.recomputes(name), module_s, 0) for name, module_s in seconds.items()))
