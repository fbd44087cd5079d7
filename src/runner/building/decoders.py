"""What building needs only for a decoder: a module whose calls are prefills and decode steps with a KV cache."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..packages.cache_storage import CacheStep
from ..packages.call import Arguments, Call, Parameters
from ..packages.inputs import KEPT, Inputs
from ..packages.kv_cache import CONTEXT, IDS, MASK, PAST, PLACES, POSITIONS, SEQUENCE, SOURCE, is_formula, size_of
from .graphs.graph_nodes import arguments_of, inputs_of, name_of, values_of, writes
from .graphs.safe_graph import ATTENTION, SafeGraph
from .target import Shape, Target

# For each head of an attention. The scores of a few new tokens are smaller than the cache, whatever its length.
_MAX_SCORES = 2048**2
_FEW_TOKENS = 16
_LONG_CONTEXT = 300
# These take only a tensor's type, or count the rows of each expert.
_NOT_MIXING = frozenset({"new_empty", "new_full", "new_ones", "new_zeros", "histc"})


def tie_sizes(target: Target, inputs: list[torch.Tensor]) -> None:
    """Otherwise each tensor of a cache has sizes of its own, and the trace is slow to find out that they are equal."""
    if PAST not in target.ranges:
        return
    sizes: dict[str, Any] = {}
    for spec, tensor in zip(target.inputs.of_code, inputs, strict=True):
        for axis, size in zip(spec.shape, tensor.shape, strict=True):
            if isinstance(axis, str):
                torch._check(size == sizes.setdefault(axis, size))
    if sizes.keys() >= {CONTEXT, PAST, SEQUENCE}:
        torch._check(sizes[CONTEXT] == sizes[PAST] + sizes[SEQUENCE])


def example_for_code(target: Target) -> list[torch.Tensor]:
    shape = target.traced_shape()
    tensors = target.example(shape)
    if not target.inputs.appends_in_place:
        return tensors
    step = CacheStep(target.inputs, Call((), {}, tensors, sizes=target.named(shape)))
    # A trace would fix a size of 1.
    return [tensor.clone() for tensor in step.for_code(tensors, kept=min(step.tokens, 2))]


def limit_on_scores(target: Target) -> list[str]:
    """An engine holds all of an attention's scores at once, and eager does not. So a long prefill runs eagerly."""
    names = {axis: f"a{position}" for position, axis in enumerate(target.ranges)}
    attended = [axis for axis in (PAST, SEQUENCE, SOURCE) if axis in names]
    if SEQUENCE not in attended or attended == [SEQUENCE]:
        return []
    largest = max(target.work(shape) * sum(map(target.named(shape).__getitem__, attended)) for shape in target.shapes)
    scores = f"{names.get('batch', 1)} * {names[SEQUENCE]} * ({' + '.join(map(names.__getitem__, attended))})"
    return [f"{names[SEQUENCE]} <= {_FEW_TOKENS} or {scores} <= {max(_MAX_SCORES, largest)}"]


def windows_of(target: Target) -> list[int]:
    lengths = {str(size) for spec in target.inputs.tensors for size in spec.shape if is_formula(size)} - {CONTEXT}
    return sorted(size_of(length, {PAST: target.ranges[PAST][1]}) for length in lengths)


def shapes_to_validate(target: Target) -> list[Shape]:
    """That of the variants, and a long context, since a model may treat distant tokens in a way of their own."""
    if PAST not in target.ranges:
        return []
    shapes = [{**target.named(target.traced_shape()), PAST: 0}]
    shapes.append({**target.named(min(target.shapes, key=target.work)), PAST: _LONG_CONTEXT})
    # A sliding layer is traced as if it dropped no token, so both sides of the end of each window are compared.
    for window in windows_of(target):
        for batch, past, tokens in itertools.product((1, 2), (window - 1, window, window + 5), (1, 3)):
            sizes = {**shapes[0], "batch": batch, PAST: past, SEQUENCE: tokens}
            shapes.append({axis: sizes[axis] for axis in target.ranges})
    return [tuple(sizes.values()) for sizes in shapes]


def with_padding_tokens(target: Target, arguments: Arguments) -> Arguments:
    """A module that gets no mask may make one from its token ids. The package would use a mask of ones."""
    parameters = Parameters(type(target.module).forward, has_self=True)
    tensors = parameters.flatten(*arguments).tensors
    padding = getattr(getattr(target.module, "config", None), "pad_token_id", None)
    padded = {path: tensor.clone() for path, tensor in tensors.items() if path.endswith("input_ids")}
    for ids in padded.values():
        ids[..., -1] = padding if type(padding) is int and padding > 0 else 0
    return parameters.replace_tensors(*arguments, padded)


def with_other_variants(calls: list[Arguments], parameters: Parameters) -> list[Arguments]:
    """One call of each variant. `generate` leaves out a mask that hides nothing, so later runs may have none."""
    unmasked = [(args, {name: value for name, value in kwargs.items() if name != MASK}) for args, kwargs in calls]
    variants: dict[tuple[str, bool], Arguments] = {}
    for call in (*calls, *unmasked):
        flat = parameters.flatten(*call)
        variants.setdefault((flat.cache_variant, MASK in flat.tensors), call)
    return [variants[key] for key in sorted(variants)]


# The exported graph, which writes its new keys and values into the cache's storage.


def appends_in(program: torch.export.ExportedProgram, stored: Sequence[int]) -> dict[int, fx.Node]:
    """The node that writes into each storage, by the input's position. As exported, it returns a copy."""
    nodes = inputs_of(program)
    return {at: user for at in stored for user in nodes[at].users if user.target is torch.ops.aten.index_put.default}


def read_in_storage_order(graph: SafeGraph, inputs: Inputs, appends: dict[int, fx.Node]) -> list[int]:
    """For CUDA graphs, where the mask has its padding first and the storages have theirs last.

    Attention gives the same for keys in any order, if its mask is in that order too. So the mask is rotated, provided
    that nothing else reads these storages. Returns their positions.
    """
    graph.program.graph.eliminate_dead_code()
    puts = {position: node for position, node in appends.items() if inputs.of_code[position].shape[0] == CONTEXT}
    views = {view for put in puts.values() for view in put.users}
    readers = [node for node in graph.program.graph.nodes if views & set(node.all_input_nodes) and values_of(node)]
    if not puts or any(name_of(view) not in ("movedim", "permute") for view in views):
        return []
    for node in readers:
        if node.target is not ATTENTION:
            return []
        given = arguments_of(node)
        reads_only_those = views >= {given["key"], given["value"]} and given["query"] not in views
        if not reads_only_those or given["is_causal"] or given["attn_mask"] is None:
            return []
    padding = inputs_of(graph.program)[len(inputs.of_code) - 1]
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
    symbols: dict[Any, set[Any]] = defaultdict(set)
    for spec, node in zip(inputs.of_code, inputs_of(program), strict=False):
        for length, size in zip(spec.shape, node.meta["val"].shape, strict=True):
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
