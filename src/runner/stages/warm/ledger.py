"""The shapes that were run into a cache whose own contents cannot be read, so that a later run goes on from there."""

import dataclasses
import hashlib
import json
from pathlib import Path

from runner.caches import weights
from runner.stages.warm.context import Context
from runner.stages.warm.plan import Shape
from runner.workload.networks import Network


class Ledger:
    """It lies among the vendor's files, so that it goes when they are deleted, and travels with them."""

    def __init__(self, context: Context, network: Network, folder: Path) -> None:
        facts = [network.class_name, weights.signature(network.module), dataclasses.asdict(network.inputs)]
        key = hashlib.sha256(json.dumps([*facts, context.device.fingerprint()]).encode()).hexdigest()[:16]
        self._path = folder / f"{network.name}-{key}.warmed.txt"

    def read(self) -> set[Shape]:
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        return {tuple(map(int, line.split())) for line in lines if line.endswith("\n")}

    def add(self, shape: Shape) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{' '.join(map(str, shape))}\n".encode())
