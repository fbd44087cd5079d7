"""tuning.json: the changes that a `tune_training` run kept, and what they were measured on."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import Refused
from .files import read_versioned_json, write_json

TUNING_FILE, FORMAT = "tuning.json", 1
# Users have stored these names, so none may go.
CHANGE_NAMES = {
    *("workers", "prefetch", "persistent_workers", "pin_memory", "fused_optimizer", "foreach_optimizer"),
    *("channels_last", "compile", "cudnn_benchmark", "bf16", "tf32", "threads", "freeze_gc", "ddp_buckets"),
}


@dataclass(frozen=True)
class Tuning:
    # Each one's value, by its name.
    changes: dict[str, Any]
    speedup: float
    # As it was typed, and its SHA-256 if it is a file.
    script: str
    script_sha256: str | None
    machine: dict[str, str]
    torch: str

    def write(self, folder: Path) -> None:
        write_json(folder / TUNING_FILE, {"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> "Tuning":
        data = read_versioned_json(path, FORMAT)
        kinds = {"changes": dict, "speedup": int | float, "script": str, "script_sha256": str | None, "machine": dict}
        for name, kind in {**kinds, "torch": str}.items():
            if name not in data or not isinstance(data[name], kind):
                raise Refused(f"{path} is no tuning of tune_training, or its field '{name}' is damaged")
        if unknown := sorted(data["changes"].keys() - CHANGE_NAMES):
            raise Refused(f"{path} has the change '{unknown[0]}', which needs a newer accel-runner")
        return cls(**{name: data[name] for name in (*kinds, "torch")})
