"""The shapes that were run into a cache whose own contents may not show it, so that a later run goes on from there."""

import dataclasses
import hashlib
import json
from pathlib import Path

from runner.backends.fingerprint import HOST_FIELDS
from runner.serving import weights
from runner.stages.warm.context import Context
from runner.stages.warm.shapes.plan import Shape
from runner.workload.networks import Network


def network_key(context: Context, network: Network, *more: object) -> str:
    """Changes with the network's structure and inputs and with the device, and not with the weights or the host."""
    device = {name: fact for name, fact in context.device.fingerprint().items() if name not in HOST_FIELDS}
    facts = [network.class_name, weights.signature(network.module), dataclasses.asdict(network.inputs), device, *more]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


class WarmedShapes:
    """It lies among the vendor's files, so that it goes when they are deleted, and travels with them."""

    def __init__(self, context: Context, network: Network, folder: Path) -> None:
        self._path = folder / f"{network.name}-{network_key(context, network)}.warmed.txt"

    def read(self) -> set[Shape]:
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        return {tuple(map(int, line.split())) for line in lines if line.endswith("\n")}

    def add(self, shape: Shape) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{' '.join(map(str, shape))}\n".encode())
