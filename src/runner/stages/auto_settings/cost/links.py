"""How long the devices' links take to move bytes."""

import numpy as np

from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.search.layouts import Array
from runner.stages.auto_settings.settings import AutoSettingsJob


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
            copies, chance = routed_by.topk, np.array([routed_by.chance_to_need_node(one) for one in counts])[places]
        inside = copies * (local - 1) / size / self._node(local)
        other_nodes = (nodes - 1) * chance
        moving = size_bytes * np.maximum(inside, other_nodes / self._network)
        return np.asarray(moving + np.where(size > local, self._latency_s * np.log2(size), 0))

    def leaves_node(self, reach: Array) -> Array:
        return np.asarray(reach > self._per_node)

    def send(self, size_bytes: Array, reach: Array) -> Array:
        """To a neighbour, in a group that spans `reach` ranks."""
        return np.asarray(size_bytes / np.where(self.leaves_node(reach), self._network, self._node(2)))
