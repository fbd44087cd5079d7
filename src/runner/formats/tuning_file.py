"""tuning.json: the changes that a `tune_training` run found faster, and what they were measured on."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import GenericAlias
from typing import Any

from ..errors import Refused
from .consent import missing_consent
from .files import read_versioned_json, write_json

TUNING_FILE = "tuning.json"
FORMAT = 2
# Users have stored these names, so none may go.
CHANGE_NAMES = {
    *("workers", "prefetch", "persistent_workers", "pin_memory", "fused_optimizer", "foreach_optimizer"),
    *("channels_last", "compile", "cudnn_benchmark", "bf16", "tf32", "threads", "freeze_gc", "ddp_buckets"),
    *("padding", "no_checkpointing", "sdpa", "labelled_logits"),
}
# Version 1 stored no consent. It has one of these changes only if `profile.allow` named it.
ALLOWED_IN_VERSION_1 = ("bf16", "tf32")


@dataclass(frozen=True)
class Tuning:
    # The kept changes: each one's value, by its name.
    changes: dict[str, Any]
    speedup: int | float
    # As it was typed, and its SHA-256 if it is a file.
    script: str
    script_sha256: str | None
    machine: dict[str, str]
    torch: str
    # Those that need consent, and those that were faster only together with them.
    offered: dict[str, Any] = field(default_factory=dict)
    # The job's `profile.allow`.
    allowed: list[str] = field(default_factory=list)
    # The changes that draw other dropout masks in this script.
    other_masks: list[str] = field(default_factory=list)

    def left_out(self, allow: Collection[str]) -> dict[str, list[str]]:
        """For each change, the consent that it has neither from `exec --allow` nor from the job, if there is any."""
        given = [*allow, *self.allowed]
        missing = {name: missing_consent(name, self.other_masks, given) for name in {**self.changes, **self.offered}}
        return {name: names for name, names in missing.items() if names}

    def applied(self, allow: Collection[str]) -> dict[str, Any]:
        takes_offer = any(name in self.left_out([]) and name not in self.left_out(allow) for name in self.offered)
        changes = {**self.changes, **self.offered} if takes_offer else self.changes
        return {name: value for name, value in changes.items() if name not in self.left_out(allow)}

    def write(self, folder: Path) -> None:
        write_json(folder / TUNING_FILE, {"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> "Tuning":
        data = read_versioned_json(path, FORMAT)
        data.setdefault("other_masks", [])
        if data["format"] == 1:
            data.update(offered={}, allowed=list(ALLOWED_IN_VERSION_1))
        for name, hint in cls.__annotations__.items():
            # Of `list[str]`, only `list` is checked.
            kind: Any = hint.__origin__ if isinstance(hint, GenericAlias) else hint
            if name not in data or not isinstance(data[name], kind):
                raise Refused(f"{path} is no tuning of tune_training, or its field '{name}' is damaged")
        if unknown := sorted({*data["changes"], *data["offered"]} - CHANGE_NAMES):
            raise Refused(f"{path} has the change '{unknown[0]}', which needs a newer accel-runner")
        return cls(**{name: data[name] for name in cls.__annotations__})
