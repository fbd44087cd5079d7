"""Tracing a decoder so that it writes its new keys and values into the cache's storage, in place of a `cat`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.overrides import TorchFunctionMode

from ...packages import kv_cache, outputs
from ...packages.inputs import KEPT, Inputs
from ...packages.kv_cache import CONTEXT, COUNTER, IDS, MASK, PLACES, POSITIONS, SEQUENCE
from ..target import CannotPackage, Target
from .graph_nodes import arguments_of, name_of, values_of, writes
from .safe_graph import ATTENTION, SafeGraph

_PUT = torch.ops.aten.index_put.default
# These take only a tensor's type, or count the rows of each expert.
_NOT_MIXING = frozenset({"new_empty", "new_full", "new_ones", "new_zeros", "histc"})


class Appending(TorchFunctionMode):
    """Takes the code's inputs. The module gets each storage without its last rows, which are for the new tokens."""

    def __init__(self, target: Target, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._target = target
        self._inputs = inputs
        specs = target.inputs.tensors
        given = next(at for at, spec in enumerate(specs) if SEQUENCE in spec.shape)
        self._tokens = inputs[given].shape[specs[given].shape.index(SEQUENCE)]
        self._tensors = list(inputs[: len(specs)])
        for position in target.inputs.stored:
            past = inputs[position].narrow(0, 0, inputs[position].shape[0] - self._tokens)
            self._tensors[position] = past.movedim(0, kv_cache.token_dimension(specs[position].name) or 0)
        self._position_by_id = {id(self._tensors[position]): position for position in target.inputs.stored}
        # By the formula of a storage's length.
        self._new_rows: dict[Any, torch.Tensor] = {}
        self._grown: dict[int, torch.Tensor] = {}

    def call(self) -> tuple[list[torch.Tensor], dict[int, int]]:
        """The flat outputs. And for those that are the cache's tensors, the position of each one's input."""
        target = self._target
        args, kwargs = target.arguments(self._tensors)
        if target.inputs.takes_kept:
            kwargs[KEPT] = self._inputs[len(self._tensors)]
        cache = kv_cache.among(args, kwargs)
        try:
            kv_cache.keep_whole_windows(cache)
        except kv_cache.Unsupported as cause:
            raise CannotPackage(f"its calls carry {cause}") from None
        with target.autocasting(), self:
            result = outputs.result_of(target.eager, args, kwargs)
        results = outputs.without_cache(result)
        positions = {spec.name: position for position, spec in enumerate(target.inputs.tensors)}
        grown = {}
        for name, tensor in kv_cache.contents(cache).tensors.items():
            if kv_cache.grows(name):
                if name != COUNTER and tensor is not self._grown.get(positions[name]):
                    raise CannotPackage(f"it does more to {kv_cache.NAME} than append its tokens")
                grown[len(results)] = positions[name]
            results.append(tensor)
        return results, grown

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        position = self._position_by_id.get(id(args[0][0])) if function is torch.cat and args else None
        if position is None or position in self._grown or len(args[0]) != 2:
            return function(*args, **kwargs)
        storage = self._inputs[position]
        new = args[0][1]
        spec = self._target.inputs.of_code[position]
        dimension = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % storage.dim()
        if dimension != kv_cache.token_dimension(spec.name):
            return function(*args, **kwargs)
        if new.shape[dimension] != self._tokens or torch.promote_types(new.dtype, storage.dtype) != storage.dtype:
            raise CannotPackage(f"it adds other tokens to {kv_cache.NAME} than it is given, or changes its type")
        if spec.shape[0] not in self._new_rows:
            rows = storage.shape[0]
            self._new_rows[spec.shape[0]] = torch.arange(rows - self._tokens, rows, device=storage.device)
        written = storage.index_put((self._new_rows[spec.shape[0]],), new.to(storage.dtype).movedim(dimension, 0))
        self._grown[position] = written.movedim(0, dimension)
        return self._grown[position]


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
