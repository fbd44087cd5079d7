"""What an exported graph needs on a GPU: its constants there, a range of sizes, and nothing that ends a capture."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...packages.engines.cuda_graphs import MAX_GRAPHS, captured_sizes
from ...packages.engines.engine import Profile
from ...packages.inputs import KEPT, Domain
from ...packages.kv_cache import PAST
from ..target import Target
from .graph_nodes import name_of, values_of

_SAME_VALUES = ("alias", "clone", "detach", "lift_fresh_copy")
_COPIES = ("to", "_to_copy")
# A profile reaches this many times beyond the sizes seen. TensorRT sets memory aside for its largest call.
_PROFILE_REACH = 4
_PROFILE_MIN_CONTEXT = 1024


def move_constants(program: torch.export.ExportedProgram, device: torch.device) -> dict[str, torch.Tensor]:
    """Puts the host's constants on the device if the graph only copies them there, and returns the originals.

    Inductor would make a constant of its own from each, which no server could bind. A capture allows no such copy.
    """
    nodes = {node.name: node for node in program.graph.nodes}
    originals = {}
    for spec in program.graph_signature.input_specs:
        node: Any = nodes[spec.arg.name]
        if not spec.target or not node.users or not values_of(node) or node.meta["val"].device == device:
            continue
        on_host = _before_the_copy(node, device)
        if not on_host:
            continue
        for step in on_host:
            with step.meta["val"].fake_mode:
                step.meta["val"] = step.meta["val"].to(device)
            for user in [user for user in step.users if name_of(user) == "_assert_tensor_metadata"]:
                program.graph.erase_node(user)
        # `to` no longer makes a copy, and the module may write into what it gets.
        for user in list(node.users):
            with program.graph.inserting_before(user):
                copy = program.graph.call_function(torch.ops.aten.clone.default, (node,))
            with node.meta["val"].fake_mode:
                copy.meta["val"] = node.meta["val"].clone()
            user.replace_input_with(node, copy)
        holder: Any = program.state_dict if spec.target in program.state_dict else program.constants
        originals[spec.target] = holder[spec.target]
        holder[spec.target] = holder[spec.target].to(device)
    program.graph_module.recompile()
    return originals


def _before_the_copy(node: fx.Node, device: torch.device) -> list[Any]:
    """This node and those that only pass its values on. Empty if anything but a copy to the device uses them."""
    found = [node]
    for user in node.users:
        if name_of(user) in (*_SAME_VALUES, *_COPIES) and user.args[0] is node:
            is_copy = values_of(user)[0].device == device
            later = [] if is_copy or name_of(user) in _COPIES else _before_the_copy(user, device)
            if not is_copy and not later:
                return []
            found += later
        elif name_of(user) != "_assert_tensor_metadata":
            return []
    return found


def why_not_capturable(program: torch.export.ExportedProgram, target: Target) -> str | None:
    """A capture records the GPU's work. What the host computes from anything but sizes would be frozen in it."""
    for node in program.graph.nodes:
        if name_of(node) in ("item", "_local_scalar_dense") or any(map(free_unbacked_symbols, values_of(node))):
            return f"it waits for values from the GPU, in {name_of(node)}"
        devices = {value.device for value in values_of(node)}
        if node.op == "placeholder" and node.users and devices - {target.device}:
            return "it computes with a tensor that is not on the GPU"
        given = [value for source in node.all_input_nodes for value in values_of(source)]
        # A number from the host is passed to a kernel by value.
        sources = {value.device for value in given if value.dim() or name_of(node) in (*_COPIES, "copy")}
        if name_of(node) and devices and len(devices | sources) > 1:
            return f"it moves values between the host and the GPU, in {name_of(node)}"
    return why_sizes_cannot_be_captured(target)


def why_sizes_cannot_be_captured(target: Target) -> str | None:
    if PAST in target.ranges and not target.inputs.takes_padding:
        return "its cache cannot be padded, because its calls have no position_ids or no attention_mask"
    graphs = {tuple(sizes.values()) for shape in target.shapes if (sizes := captured_sizes(target.named(shape)))}
    if target.origin.can_stay_eager and len(graphs) > MAX_GRAPHS:
        return f"its calls have {len(graphs):,} sizes, and a package keeps {MAX_GRAPHS} graphs"
    return None


def profile_of(target: Target, domain: Domain, *, has_range: bool) -> tuple[Profile, list[str]]:
    """With its limits, as conditions for the package's domain. Each of its calls is one that the graph can take."""
    typical = target.named(target.typical_shape)
    smallest = dict(typical)
    largest = dict(typical)
    for axis, (lowest, highest, step) in target.ranges.items() if has_range else ():
        seen = [target.named(shape)[axis] for shape in target.shapes]
        reach = min(max(_PROFILE_REACH * max(seen), _PROFILE_MIN_CONTEXT * (axis == PAST)), highest)
        powers = [size for size in (2**power for power in range(reach.bit_length())) if size > max(seen)]
        larger = [reach // step * step, *reversed(powers), max(seen)]
        for end, sizes in ((smallest, [lowest, min(seen)]), (largest, larger)):
            end[axis] = next((size for size in sizes if domain.broken({**end, axis: size}) is not None), end[axis])
    ends = (smallest, typical, largest)
    profile = Profile(*([spec.shape_for({**sizes, KEPT: 1}) for spec in target.inputs.of_code] for sizes in ends))
    return profile, [f"{smallest[axis]} <= a{at} <= {largest[axis]}" for at, axis in enumerate(target.ranges)]
