"""A step's time by part: computing, recomputing, each kind of communication, and the pipeline's bubble."""

import numpy as np

from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.footprint import Footprint
from runner.stages.auto_settings.search.layouts import Array
from runner.workload.device_settings import DeviceSettings

# Bytes that AdamW reads and writes for each parameter, with clipping and the copy to 16 bits.
_OPTIMIZER_TRAFFIC = 38
# The same for each micro-batch: the weight read twice, and its float32 gradient added to.
_WEIGHT_TRAFFIC = 12


class _Links:
    """Ranks are ordered tp, cp, dp, pp from the inside out, so a group is given by its size and its stride."""

    def __init__(self, device: DeviceSettings, per_node: int, c: Coefficients) -> None:
        self._per_node, self._latency_s = per_node, c["collective_latency_s"]
        self._node = (device.node_link_gb_s or 0) * 1e9 * c["node_link_efficiency"]
        self._network = (device.network_gb_s or 0) * 1e9 * c["network_efficiency"]

    def _local(self, size: Array, stride: Array | float) -> Array:
        """How many of a group's members share a node."""
        return np.asarray(np.minimum(np.maximum(np.floor(self._per_node / stride), 1), size))

    def gather(self, size_bytes: Array, size: Array, stride: Array | float, calls: Array | float = 1) -> Array:
        """One ring all-gather or reduce-scatter, which is half an all-reduce. Each member adds a network port."""
        local = self._local(size, stride)
        crossing = size > local
        moving = size_bytes * (1 - 1 / size) * np.maximum((local > 1) / self._node, crossing / local / self._network)
        return np.asarray(moving + crossing * calls * (size - 1) * self._latency_s)

    def all_to_all(self, size_bytes: Array, size: Array, stride: Array | float) -> Array:
        local = self._local(size, stride)
        moving = size_bytes * np.maximum((local - 1) / size / self._node, (1 - local / size) / self._network)
        return np.asarray(moving + np.where(size > local, self._latency_s * np.log2(size), 0))

    def leaves_node(self, reach: Array) -> Array:
        return np.asarray(reach > self._per_node)

    def send(self, size_bytes: Array, reach: Array) -> Array:
        """To a neighbour, in a group that spans `reach` ranks."""
        return np.asarray(size_bytes / np.where(self.leaves_node(reach), self._network, self._node))


def step_time(
    held: Footprint, counts: Array, device: DeviceSettings, per_node: int, c: Coefficients
) -> dict[str, Array]:
    """Seconds for each layout. The parts add up to the step, and follow its slowest stage."""
    stages = held.stages
    links = _Links(device, per_node, c)
    parts = _micro_batch(held, counts, device, links, c)
    each = sum(parts.values(), np.zeros_like(stages.layers))
    slowest = stages.worst(each)
    is_slowest = each == slowest[stages.layout]
    share = is_slowest / stages.total(is_slowest * 1.0)[stages.layout] * stages.microbatches
    step = {name: stages.total(seconds * share) for name, seconds in parts.items()}
    step["bubble_s"] = (stages.total(each) - slowest) / stages.vpp[stages.first]

    memory = held.memory
    # Experts are reduced over the replicas that expert parallelism leaves.
    one_byte = [
        (held.shared, held.replicas, stages.tp),
        (held.experts, held.replicas / stages.ep, stages.tp * stages.ep),
    ][: 2 if held.model.experts else 1]
    gradients, weights = (
        sum(
            np.where(count > 0, links.gather(width * count, size, stride, calls), 0) for count, size, stride in one_byte
        )
        for width, calls in ((memory.gradient_bytes, 1), (memory.weight_bytes, stages.layers))
    )
    gathered_weights = np.where(stages.zero > 0, weights, 0)
    once = gradients * np.where(stages.zero == 0, 2, 1) * c["gradient_sync_scale"] + gathered_weights
    # From ZeRO-2 on this happens for each micro-batch, and prefetching hides it behind that micro-batch's work.
    repeated = gradients + weights * (stages.zero - 1)
    exposed = stages.microbatches * np.maximum(repeated - each, repeated / np.maximum(stages.layers, 1))
    step["dp_s"] = stages.worst(np.where(stages.zero >= 2, exposed, once))
    step["optimizer_s"] = (
        stages.worst(held.updated) * _OPTIMIZER_TRAFFIC * c["optimizer_scale"] / ((device.memory_gb_s or 0) * 1e9)
    )
    return {name: c["step_scale"] * seconds for name, seconds in step.items()}


def _micro_batch(
    held: Footprint, counts: Array, device: DeviceSettings, links: _Links, c: Coefficients
) -> dict[str, Array]:
    """Forward and backward on each stage."""
    model, stages = held.model, held.stages
    flops, bandwidth = (device.peak_tflops or 0) * 1e12, (device.memory_gb_s or 0) * 1e9
    tokens, layers = stages.tokens / stages.tp, stages.layers
    active = stages.dense_layers * model.active_weights(False) + stages.expert_layers * model.active_weights(True)
    matrices = 6 * tokens * active / (flops * c["matmul_efficiency"])
    # A kernel that keeps the scores also computes the masked half.
    attention = 3 * tokens * layers * model.attention_flops(1) * stages.seq_len / (flops * c["attention_efficiency"])
    attention = (
        attention * (1 if held.memory.flash_attention else 2)
        + layers * held.scores * c["activation_passes"] / bandwidth
    )
    saved = (
        stages.dense_layers * held.saved(False)
        + stages.expert_layers * held.saved(True)
        - layers * held.scores * ~stages.selective
    )
    traffic = (saved * c["activation_passes"] + _WEIGHT_TRAFFIC * (held.shared + held.experts)) / bandwidth
    on_device = matrices + attention + traffic
    head = 6 * held.logits * model.hidden / (flops * c["matmul_efficiency"])
    head += held.logits * held.memory.logit_bytes * c["activation_passes"] / bandwidth

    hidden_bytes = 2 * stages.tokens * model.hidden
    # Two all-reduces forward and two backward. Sequence parallelism gathers each block's input once more.
    # Each step of their ring can be delayed while the pipeline's transfers wait on the network.
    contended = (stages.pp > 1) & links.leaves_node(stages.tp * held.replicas * stages.pp)
    held_up = contended * (stages.tp - 1) * c["contended_latency_s"]
    tp = layers * (8 + 2 * stages.sp) * (links.gather(hidden_bytes, stages.tp, 1) + held_up)
    keys_values = held.qkv - 2 * tokens * model.heads * model.qk_dim
    ring = np.maximum(layers * 3 * (stages.cp - 1) * links.send(keys_values, stages.tp * stages.cp) - attention, 0)
    exchanged = layers * 2 * links.all_to_all(held.qkv + held.attended, stages.cp, stages.tp)
    cp = np.where(held.all_to_all, exchanged, ring + np.where(stages.cp > 1, attention * c["ring_overhead"], 0))
    ep = stages.expert_layers * 4 * links.all_to_all(held.layer_input * model.topk, stages.ep, stages.tp)
    hand_over = links.send(held.layer_input, stages.tp * held.replicas * stages.pp) + c["hand_over_s"]

    # The host launches while the device works, so it costs only where it is the slower of the two.
    collectives = np.where(stages.tp > 1, c["tp_launch_s"], 0)
    launching = (layers + stages.expert_layers * c["expert_launch_scale"]) * (c["layer_launch_s"] + collectives)
    busy = on_device + tp + cp + ep
    waiting = np.sqrt(np.hypot(busy * busy, launching * launching)) - busy
    # A forward pass is a third of the computing and half of the communication.
    again = counts * stages.vpp / np.maximum(layers, 1) * ((on_device + waiting) / 3 + (tp + cp + ep) / 2)
    return {
        "compute_s": on_device + head,
        "recompute_s": again + stages.selective * attention / 3,
        "host_s": waiting,
        "tp_s": tp,
        "cp_s": cp,
        "ep_s": ep,
        "pp_s": np.where(stages.pp > 1, 2 * stages.vpp * hand_over, 0),
    }
