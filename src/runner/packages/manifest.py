"""Built packages in a cache folder: `packages/<network>-<key>/` holds the code, and a manifest once it is validated."""

import dataclasses
import itertools
import os
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from ..backends import cache_folder, fingerprint
from ..errors import CacheMismatch, Refused
from ..formats.files import read_versioned_json, write_json
from . import old_formats, weights
from .accuracy import KEEP
from .call import Parameters
from .engines.registry import ENGINE_NAMES, engine_named
from .forwards import unwrapped
from .guards.reads import Read, digest
from .inputs import Domain, Inputs, TensorSpec
from .outputs import View
from .remembered import Remembered

FORMAT = 4
MANIFEST = cache_folder.PACKAGE_MANIFEST
# The values of a manifest's `strategy`: whether its code runs as it is, or inside CUDA graphs.
PLAIN = "exported"
CAPTURED = "cuda_graph"


@dataclass
class Manifest:
    network: str
    class_name: str
    # The type and shape of each parameter and buffer.
    signature: dict[str, str]
    fingerprint: dict[str, str]
    inputs: Inputs
    domain: Domain
    # Of the call's arguments that are not tensors.
    call_digest: str
    # All that the forward pass read. The fields below name tensors by their positions in this list.
    reads: list[Read]
    # "job", or "program" for a package of `warm_program`, whose calls may have arguments that only `exec` sees.
    origin: str = "job"
    # The method that the package stands for. It is `__call__` for a job's module that has hooks of its own.
    entry: str = "forward"
    strategy: str = PLAIN
    # Whether CUDA graphs capture the module's own call. Such a package has no code.
    captures_module: bool = False
    # None if no engine was clearly faster than eager. The folder then holds only this verdict.
    engine: str | None = None
    # The precision that the engine computes in, and the `warm.precision` of the run that built it.
    precision: str = KEEP
    allowed_precision: str = KEEP
    # For a lower precision: the `weights.digest` of the bound tensors, since `agreement` holds only for those.
    weights_digest: str | None = None
    # For each candidate of lower precision: how near its results were to eager's, by the name of each measure.
    agreement: dict[str, dict[str, float]] = field(default_factory=dict)
    # Whether the engine must run on the module's own memory, because another package for it has a copy.
    shares_weights: bool = False
    # The type that the calls' autocast computes in, and whether they may have gradients on.
    autocast: str | None = None
    gradients: bool = False
    # A decoder's call may come with or without its cache and its mask. These ways were validated.
    variants: list[str] = field(default_factory=lambda: [""])
    # Each engine's speed-up, or why it has none.
    speedups: dict[str, float | str] = field(default_factory=dict)
    # For speculative decoding: the times of a pass over 1, 2, 3... tokens, in decode steps. Empty if it is not used.
    pass_costs: list[float] = field(default_factory=list)
    # How many times as fast it made the decode steps of the recorded texts.
    speculation_speedup: float = 1.0
    # Eager is faster where `work_of` the sizes is this or more.
    large_from: int | None = None
    # The code's constants. Most are tensors that the forward pass read.
    bindings: dict[str, int] = field(default_factory=dict)
    # Others it makes from Python values. They are found by these digests in an eager call.
    literals: dict[str, str] = field(default_factory=dict)
    # Those that the module keeps on the host and copies to the GPU in each call. The code takes them on the GPU.
    moved: list[str] = field(default_factory=list)
    # The constants in which the code expects infinities, such as masks.
    infinite: list[str] = field(default_factory=list)
    # The tensors that a call changes, each with whether it does so in place. They are the code's last inputs.
    state: list[tuple[int, bool]] = field(default_factory=list)
    writes_input: bool = False
    # Their sizes and tensors are among the code's outputs, before the new state.
    remembered: list[Remembered] = field(default_factory=list)
    # The code's outputs are the module's, the new state, the written input, and one with a flag for each check.
    # A check is the reason for which the call falls back to eager, or None if this engine does not need it.
    checks: list[str | None] = field(default_factory=list)
    # The outputs that are inputs, which the code leaves out: the position of each, and that of its input.
    passed_through: list[tuple[int, int]] = field(default_factory=list)
    # The positions of the cache's storages that the code reads in their own order, whatever padding the mask has.
    used_directly: list[int] = field(default_factory=list)
    # The outputs that share memory with another tensor.
    views: list[View] = field(default_factory=list)
    # For each of the module's outputs, the order of its dimensions in memory if that is not the usual one.
    output_orders: list[list[int] | None] = field(default_factory=list)
    # The small input on which `runner.load` compares the package with eager.
    probe: dict[str, int] = field(default_factory=dict)
    checksums: dict[str, str | None] = field(default_factory=dict)
    # The versions of the libraries whose code ran. They only explain a difference in the reads.
    libraries: dict[str, str] = field(default_factory=dict)
    # What building with this engine alone takes, including the work that it shared with another engine.
    build_s: float = 0.0
    # Under `exec`, its class makes this many calls eagerly first, so that a short command does not pay for loading.
    calls_before_loading: int = 0
    # Of several packages that fit a module, the one warmed last is tried first.
    warmed_at: float = 0.0
    # The `signature_hash` of the program's other modules of this class, and whether it called this one in other ways.
    # `exec` warns of neither.
    other_modules: list[str] = field(default_factory=list)
    has_other_calls: bool = False
    # The `program_digest` of the program that warmed it last.
    program: str | None = None
    # The format that it was stored in. An earlier one needs the checks of `packages/old_formats.py`.
    stored_format: int = FORMAT

    @property
    def is_old(self) -> bool:
        """Formats 1 and 2 name only some of the reads, and their code checks no values."""
        return self.stored_format < 3

    @property
    def is_captured(self) -> bool:
        return self.strategy == CAPTURED

    @property
    def engine_and_strategy(self) -> str | None:
        if self.engine and self.is_captured and engine_named(self.engine).captured != "always":
            return f"{self.engine} + {CAPTURED}"
        return self.engine

    @property
    def candidate(self) -> str:
        return candidate_name(str(self.engine_and_strategy), self.precision)

    def parameters_of(self, module: torch.nn.Module) -> Parameters:
        return Parameters(unwrapped(type(module).forward), has_self=True, ignored=self.inputs.ignored)

    def paths(self, parameters: Parameters) -> list[str]:
        positions = itertools.count()
        return [spec.name or parameters.name_at(next(positions)) for spec in self.inputs.tensors]

    def write(self, folder: Path) -> None:
        fields = dataclasses.asdict(self)
        write_json(folder / MANIFEST, {"format": fields.pop("stored_format"), **fields})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            data = read_versioned_json(folder / MANIFEST, FORMAT)
            data["stored_format"] = data["format"]
            if data["format"] < 3:
                data = old_formats.migrated(data)
            if data["engine"] not in (None, *ENGINE_NAMES):
                raise CacheMismatch(f"{folder} is for the engine {data['engine']}, which needs a newer accel-runner")
            fields = {known.name: data[known.name] for known in dataclasses.fields(cls) if known.name in data}
            tensors = [TensorSpec(**spec) for spec in data["inputs"]["tensors"]]
            fields["inputs"] = Inputs(**{**data["inputs"], "tensors": tensors})
            fields["reads"] = [Read(*read) for read in data["reads"]]
            fields["views"] = [View(*view) for view in data.get("views", ())]
            fields["remembered"] = [Remembered(*entry) for entry in data.get("remembered", ())]
            return cls(**{**fields, "domain": Domain(**data["domain"])})
        except Refused as error:
            raise CacheMismatch(str(error)) from error
        except (KeyError, TypeError, AttributeError) as error:
            raise CacheMismatch(f"{folder / MANIFEST} is damaged: {error}") from error

    def verify_files(self, folder: Path) -> None:
        if problem := cache_folder.why_files_are_damaged(folder, self.checksums):
            raise CacheMismatch(problem)

    def model_differences(self, module: torch.nn.Module) -> list[str]:
        if class_name(module) != self.class_name:
            return [f"it was built for class {self.class_name}, not {class_name(module)}"]
        tensors = weights.signature(module)
        return [
            f"{name} was {self.signature.get(name, 'absent')} and is {tensors.get(name, 'absent')} here"
            for name in {**self.signature, **tensors}
            if self.signature.get(name) != tensors.get(name)
        ]

    def machine_differences(self, device: torch.device) -> list[str]:
        return fingerprint.package_differences(self.fingerprint, machine_fingerprint(device))

    def code_of_entry(self) -> str | None:
        """The digest of the method that the package stands for, if the manifest has it."""
        for read in self.reads:
            if read.key == self.entry and self.reads[read.owner][:3] == (0, "base", "0"):
                return read.digest
        return None

    def other_library(self) -> str | None:
        """The likely cause when a module's code is different."""
        for name, built_with in self.libraries.items():
            if (here := library_version(name)) != built_with:
                return f"it was built with {name} {built_with}, and this is {here or 'absent'}"
        return None

    def device_of(self, module: torch.nn.Module) -> torch.device:
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            return tensor.device
        return torch.empty(0, device=self.fingerprint["device"]).device


def candidate_name(engine: str, precision: str) -> str:
    return engine if precision == KEEP else f"{engine} {precision}"


def machine_fingerprint(device: torch.device, engine: str | None = None) -> dict[str, str]:
    """All that a package can depend on, or what a package of this engine does. Code is compared as bytecode."""
    facts = {**fingerprint.fingerprint(torch, device), "python": "{}.{}".format(*sys.version_info)}
    if engine and not engine_named(engine).is_native:
        return fingerprint.portable(facts)
    return facts


def library_version(name: str) -> str | None:
    version = getattr(sys.modules.get(name), "__version__", None)
    try:
        return str(version or metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def read_all(cache_dir: Path) -> tuple[list[tuple[Path, Manifest]], list[str]]:
    """Each package's folder and manifest, the newest first, and why others cannot be read."""
    found = []
    unreadable = []
    for folder in sorted((cache_dir / cache_folder.PACKAGES).glob("[!.]*")):
        try:
            if (folder / MANIFEST).exists():
                found.append((folder, Manifest.read(folder)))
        except (CacheMismatch, OSError) as error:
            unreadable.append(str(error))
    return sorted(found, key=lambda entry: -entry[1].warmed_at), unreadable


def class_name(module: torch.nn.Module) -> str:
    # Without the Python module's name, which is `__main__` when the file that defines the class is run as a script.
    return type(module).__name__


def program_digest() -> str:
    """Programs share a cache. This tells whose verdict it holds, and whom a misfit concerns. It proves nothing."""
    return digest(os.path.realpath(sys.argv[0] if sys.argv else ""))
