"""Built packages in a cache folder: `packages/<network>-<key>/` holds the code, and a manifest once it is checked."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.backends import cache_folder, fingerprint
from runner.errors import CacheMismatch, Refused
from runner.formats.files import hash_path, read_versioned_json, write_json
from runner.serving import weights
from runner.serving.domain import Domain
from runner.serving.inputs import Inputs, TensorSpec

FORMAT = 1
FOLDER = cache_folder.PACKAGES
MANIFEST = cache_folder.PACKAGE_MANIFEST
CODE = "model.pt2"
# Tensors that the forward pass makes for itself, which no module holds.
CONSTANTS = "constants.pt"


@dataclass
class Manifest:
    network: str
    class_name: str
    signature: dict[str, str]
    tied: list[list[str]]
    fingerprint: dict[str, str]
    inputs: Inputs
    domain: Domain
    # For each of the package's constants that the module holds: its name there, and its description.
    bindings: dict[str, list[str]]
    # The small input on which `runner.load` compares the package with eager.
    probe: dict[str, int]
    checksums: dict[str, str | None]
    build_s: float
    # Of several packages that fit a module, the one warmed last is tried first.
    warmed_at: float = 0.0

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": FORMAT, **dataclasses.asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            data = read_versioned_json(folder / MANIFEST, FORMAT)
            inputs = Inputs(**{**data["inputs"], "tensors": [TensorSpec(**spec) for spec in data["inputs"]["tensors"]]})
            fields = {field.name: data[field.name] for field in dataclasses.fields(cls)}
            return cls(**{**fields, "inputs": inputs, "domain": Domain(**data["domain"])})
        except Refused as error:
            raise CacheMismatch(str(error)) from error
        except (KeyError, TypeError) as error:
            raise CacheMismatch(f"{folder / MANIFEST} is damaged: {error}") from error

    def verify_files(self, folder: Path) -> None:
        for name, expected in self.checksums.items():
            if hash_path(folder / name) != expected:
                raise CacheMismatch(f"{folder / name} is missing or damaged")

    def model_differences(self, module: torch.nn.Module) -> list[str]:
        if class_name(module) != self.class_name:
            return [f"it was built for class {self.class_name}, not {class_name(module)}"]
        tensors = weights.signature(module)
        found = [
            f"{name} was {self.signature.get(name, 'absent')} and is {tensors.get(name, 'absent')} here"
            for name in {**self.signature, **tensors}
            if self.signature.get(name) != tensors.get(name)
        ]
        ties = [set(group) for group in weights.tied_names(module)]
        untied = [group for group in self.tied if not any(set(group) <= tie for tie in ties)]
        return found + [f"{' and '.join(group)} were one tensor and are not here" for group in untied]

    def machine_differences(self, device: torch.device) -> list[str]:
        return fingerprint.differences(self.fingerprint, fingerprint.fingerprint(torch, device))


def class_name(module: torch.nn.Module) -> str:
    # Without the Python module's name, which is `__main__` when the file that defines the class is run as a script.
    return type(module).__name__
