"""A decoder's exported graph, which writes its new keys and values into the cache's storage."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from ...packages.inputs import KEPT, Inputs
from ...packages.kv_cache import CONTEXT, IDS, MASK, PLACES, POSITIONS, SEQUENCE
from ..target import Target
from .graph_nodes import arguments_of, name_of, values_of, writes
from .safe_graph import ATTENTION, SafeGraph

_PUT = torch.ops.aten.index_put.default
# These take only a tensor's type, or count the rows of each expert.
_NOT_MIXING = frozenset({"new_empty", "new_full", "new_ones", "new_zeros", "histc"})


def appends_in(program: torch.export.ExportedProgram, stored: Sequence[int]) -> dict[int, fx.Node]:
    """The node that writes into each storage, by the input's position. As exported, it returns a copy."""
    nodes = {node.name: node for node in program.graph.nodes}
    names = program.graph_signature.user_inputs
    return {at: user for at in stored for user in nodes[str(names[at])].users if user.target is _PUT}


def read_in_storage_order(
    graph: SafeGraph, program: torch.export.ExportedProgram, inputs: Inputs, appends: dict[int, fx.Node]
) -> list[int]:
    """For CUDA graphs, where the mask has its padding first and the storages have theirs last.

    Attention gives the same for keys in any order, if its mask is in that order too. So the mask is rotated, provided
    that nothing else reads these storages. Returns their positions.
    """
    program.graph.eliminate_dead_code()
    puts = {position: node for position, node in appends.items() if inputs.of_code[position].shape[0] == CONTEXT}
    views = {view for put in puts.values() for view in put.users}
    readers = [node for node in program.graph.nodes if views & set(node.all_input_nodes) and values_of(node)]
    if not puts or any(name_of(view) not in ("movedim", "permute") for view in views):
        return []
    for node in readers:
        if node.target is not ATTENTION:
            return []
        given = arguments_of(node)
        reads_only_those = views >= {given["key"], given["value"]} and given["query"] not in views
        if not reads_only_those or given["is_causal"] or given["attn_mask"] is None:
            return []
    (padding,) = program.graph.find_nodes(
        op="placeholder", target=program.graph_signature.user_inputs[len(inputs.of_code) - 1]
    )
    moved: dict[Any, fx.Node] = {}
    for put in puts.values():
        (rows,) = arguments_of(put)["indices"]
        moved[rows] = moved.get(rows) or graph.inline(put, torch.sub, rows, padding)
        put.update_arg(1, [moved[rows]])
    for node in readers:
        mask = arguments_of(node)["attn_mask"]
        if mask not in moved or any(map(writes, mask.users)):
            moved[mask] = graph.inline(node, _rotated, mask, padding)
        node.replace_input_with(mask, moved[mask])
    return list(puts)


def _rotated(mask: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
    columns = mask.shape[-1]
    return mask.index_select(-1, (torch.arange(columns, device=mask.device) + padding) % columns)


def treats_tokens_alike(program: torch.export.ExportedProgram, target: Target) -> bool:
    """Whether a pass over several tokens can stand for as many steps, as far as the graph's shapes show that.

    No operator may sum over the tokens or pick one of them, and each output must have an entry for each token.
    """
    inputs = target.inputs
    others = {spec.name for position, spec in enumerate(inputs.tensors) if position not in inputs.stored}
    if not inputs.appends_in_place or not {IDS} <= others <= {IDS, MASK, POSITIONS, PLACES}:
        return False
    nodes = {node.name: node for node in program.graph.nodes}
    symbols: dict[Any, set[Any]] = defaultdict(set)
    for spec, name in zip(inputs.of_code, program.graph_signature.user_inputs, strict=False):
        for length, size in zip(spec.shape, nodes[str(name)].meta["val"].shape, strict=True):
            symbols[length].update(free_symbols(size))
    of_tokens = set().union(*(found for length, found in symbols.items() if length != "batch"))

    def has_tokens(node: fx.Node) -> bool:
        return any(of_tokens & set(free_symbols(value.shape)) for value in values_of(node))

    for node in program.graph.nodes:
        is_computed = name_of(node) and values_of(node) and name_of(node) not in _NOT_MIXING
        if is_computed and any(map(has_tokens, node.all_input_nodes)) and not has_tokens(node):
            return False
    *results, _flags = (node.meta["val"].shape for node in program.graph.output_node().args[0])
    wanted = [symbols[SEQUENCE], symbols[KEPT]]
    return all(
        len(shape) > 1 and set(free_symbols(shape[1])) in filter(None, wanted) and not free_symbols(shape[2:])
        for shape in results
    )
