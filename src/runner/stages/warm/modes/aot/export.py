"""Exporting a network for its whole range and compiling that into a package without weights."""

import dataclasses
import hashlib
import json
import time
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from torch.export.graph_signature import InputKind

from runner.backends import fingerprint
from runner.formats.files import hash_path
from runner.serving import outputs, packages, weights
from runner.serving.engines.registry import DEFAULT_ENGINE
from runner.serving.packages import Manifest
from runner.stages.warm.convolutions.symbolic import Symbols
from runner.stages.warm.modes.aot.rewrites import speed_up_for_cpu
from runner.stages.warm.shapes.plan import Plan
from runner.workload.networks import Network


class _Flat(torch.nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.module
        self._call = network.inputs.call

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return outputs.flatten(self._call(self.network, tensors))


class Export:
    """A network's graph. Its `key` changes with anything that changes the package, and not with the weights' values."""

    def __init__(self, network: Network, plan: Plan) -> None:
        started = time.perf_counter()
        self._network, self._plan = network, plan
        # Tracing would fix a size of 1, so an axis that has no other size in the plan is traced at its highest.
        typical = plan.named(plan.typical()).items()
        sizes = {axis: size if size > plan.ranges[axis][2] else plan.ranges[axis][1] for axis, size in typical}
        dims = {axis: _dim(axis, *limits) for axis, limits in plan.ranges.items()}
        dynamic = [[dims.get(str(size), Dim.STATIC) for size in spec.shape] for spec in network.inputs.tensors]
        examples = tuple(network.inputs.random(sizes, network.device, seed=0))
        with torch.no_grad():
            self._program = torch.export.export(
                _Flat(network), examples, dynamic_shapes=(tuple(dynamic),), strict=False
            )
        _keep_literals_named(self._program)
        if network.device.type == "cpu":
            speed_up_for_cpu(self._program)
        self._facts: dict[str, Any] = {
            "network": network.name,
            "class_name": packages.class_name(network.module),
            "signature": weights.signature(network.module),
            "tied": weights.tied_names(network.module),
            "fingerprint": fingerprint.fingerprint(torch, network.device),
        }
        self.key = self._key()
        self._export_s = time.perf_counter() - started

    def compile(self, folder: Path) -> Manifest:
        """Write the code into `folder`. The manifest is for the caller to write, once the code has been checked."""
        started = time.perf_counter()
        DEFAULT_ENGINE.build(self._program, folder / packages.CODE)
        bindings = self._store_constants(folder)
        nodes = {node.name: node for node in self._program.graph.nodes}
        fakes = [nodes[str(name)].meta["val"] for name in self._program.graph_signature.user_inputs]
        return Manifest(
            **self._facts,
            inputs=self._network.inputs,
            domain=Symbols(self._network.inputs, fakes).domain(self._plan.ranges),
            bindings=bindings,
            probe={},
            checksums={path.name: hash_path(path) for path in sorted(folder.iterdir())},
            build_s=self._export_s + time.perf_counter() - started,
        )

    def _store_constants(self, folder: Path) -> dict[str, list[str]]:
        """Save the constants that no module holds, and return the bindings of the others."""
        code = DEFAULT_ENGINE.load(folder / packages.CODE, None)
        slots, bindings, own = weights.tensor_slots(self._network.module), {}, {}
        literals = self._literals()
        for constant in code.constant_names():
            name = constant.removeprefix("network.")
            if name in slots:
                holder, key = slots[name]
                bindings[constant] = [name, weights.describe(holder[key])]
            elif constant in literals:
                own[constant] = (literals[constant].detach().cpu(), literals[constant].device.type != "cpu")
            else:
                raise ValueError(f"the compiled code reads a tensor '{constant}' that the module does not hold")
        if own:
            torch.save(own, folder / packages.CONSTANTS)
        return bindings

    def _literals(self) -> dict[str, torch.Tensor]:
        slots = weights.tensor_slots(self._network.module)
        return {
            name: value
            for name, value in self._program.constants.items()
            if isinstance(value, torch.Tensor) and name.removeprefix("network.") not in slots
        }

    def _key(self) -> str:
        digest = hashlib.sha256()
        facts = [packages.FORMAT, self._facts, dataclasses.asdict(self._network.inputs), self._plan.ranges]
        digest.update(json.dumps([*facts, DEFAULT_ENGINE.settings], sort_keys=True).encode())
        for graph in self._program.graph_module.modules():
            digest.update(getattr(graph, "code", "").encode())
        for name, literal in sorted(self._literals().items()):
            digest.update(
                name.encode() + literal.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
            )
        return digest.hexdigest()[:16]


def _keep_literals_named(program: torch.export.ExportedProgram) -> None:
    """Inductor numbers the tensors that are neither parameters nor buffers, and then they could not be bound."""
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False
    for node in program.graph.nodes:
        if node.target is torch.ops.aten.lift_fresh_copy.default:
            node.target = torch.ops.aten.clone.default
    program.graph_module.recompile()


def _dim(axis: str, lowest: int, highest: int, multiple: int) -> Any:
    if lowest == highest:
        return Dim.STATIC
    # An explicit range makes export fail on any guard that it cannot prove. With AUTO the guards go into the domain.
    return Dim.AUTO if multiple == 1 else multiple * Dim(axis, min=lowest // multiple, max=highest // multiple)
