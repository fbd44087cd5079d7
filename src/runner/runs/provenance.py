"""What a run was made with, and what differs now: for a replay to say, and for `resume` to decide by."""

import functools
import json
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from runner.errors import Refused
from runner.formats.files import hash_path
from runner.formats.redaction import is_secret, redact_command
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE, Record, read_record, read_result
from runner.process.interpreter import python_command, start_dir

_PACKAGES = ("accel-runner", "torch", "torch-npu", "triton", "transformers", "accelerate", "mineru", "hydra-core")
# Variables that change which kernels run or how fast.
_MATTERS = re.compile(
    r"(MIOPEN|PYTORCH|TORCH|TORCHINDUCTOR|TORCHDYNAMO|TRITON|CUDA|CUDNN|CUBLAS|NCCL|RCCL|HCCL|HIP|HSA|ROCR|ROCM|ASCEND"
    r"|ACL|ACLNN|NEO|SYCL|ZE|ONEAPI|OMP|MKL|ONEDNN|DNNL|ATEN|ACCELERATE)_.*|CC|CXX|XDG_CACHE_HOME|SLURM_JOB_ID"
)


def collect(environment: Mapping[str, str], named: Mapping[str, object], files: list[Path]) -> dict[str, Any]:
    """`named` holds the variables that the job sets itself, which matter whatever they are called."""
    return {
        "command": ["python", "-m", "runner", *redact_command(sys.argv[1:])],
        "working_dir": str(start_dir()),
        "host": platform.node(),
        "versions": versions(),
        "git": _git_state(),
        "environment": {
            name: value
            for name, value in sorted(environment.items())
            if (name in named or _MATTERS.fullmatch(name)) and not is_secret(name, value)
        },
        "config_files": hashes(files),
    }


def hashes(paths: list[Path]) -> dict[str, str | None]:
    return {str(path): hash_path(path) for path in paths}


def versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version(), **{name: found.version for name, found in installed.items() if found}}


def _git_state() -> dict[str, Any] | None:
    """None outside a repository. Untracked files do not make it dirty: outputs/ is often one of them."""
    if not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    status = subprocess.run(command, cwd=start_dir(), capture_output=True, text=True, errors="replace")
    commit = re.search(r"^# branch\.oid ([0-9a-f]+)$", status.stdout, re.MULTILINE)
    if not commit:
        return None
    return {"commit": commit[1], "dirty": any(not line.startswith("#") for line in status.stdout.splitlines())}


def differences(label: str, then: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> list[str]:
    then, now = then or {}, now or {}
    return [
        f"{label}{key} was {then.get(key, 'absent')} and is {now.get(key, 'absent')} now"
        for key in {**then, **now}
        if then.get(key) != now.get(key)
    ]


def changed_inputs(recorded: Mapping[str, str | None], named: Mapping[str, str | None]) -> list[str]:
    """`named` holds the hashes of what the job names today. The record also has the modules that it imported."""
    now = {**hashes([Path(path) for path in recorded if path not in named]), **named}
    changed = [
        f"{path} {'has changed' if now[path] else 'is gone'}" for path in recorded if now[path] != recorded[path]
    ]
    return changed + [f"{path} is new" for path in named if path not in recorded]


@dataclass(frozen=True)
class Replay:
    directory: Path
    then: dict[str, Any]

    @classmethod
    def of(cls, directory: Path) -> "Replay | None":
        return cls(directory, read_record(directory).provenance) if (directory / RECORD_FILE).is_file() else None

    @classmethod
    def of_config(cls, config: Path, running_in: Path | None) -> "Replay | None":
        is_stored = config.name == CONFIG_FILE and config.parent != running_in
        return cls.of(config.parent) if is_stored else None

    def changes_at_start(self, now: Mapping[str, Any]) -> list[str]:
        found = changed_inputs(self.then.get("inputs", {}), now["inputs"])
        for section, label in (("versions", ""), ("environment", "$"), ("git", "git ")):
            found += differences(label, self.then.get(section), now.get(section))
        found += differences(
            "", *({key: facts.get(key) for key in ("host", "working_dir")} for facts in (self.then, now))
        )
        return [f"not as in the run replayed: {change}" for change in found]

    def changes_in(self, section: str, facts: Mapping[str, Any]) -> list[str]:
        """For what only the child can see. Inputs were compared at the start."""
        then = {key: value for key, value in self.then.get(section, {}).items() if key in facts}
        found = differences(f"{section} ", then, facts) if then and section != "inputs" else []
        return [f"not as in the run replayed: {change}" for change in found]


def why_not_reusable(
    directory: Path, record: Record, now: Mapping[str, Any], device_here: Callable[[], Any] | None
) -> str | None:
    """None if the finished job in `directory` is still valid. `now` is the provenance that it would get today."""
    then = record.provenance
    if record.status != "ok":
        return f"it {'was interrupted' if record.status == 'interrupted' else record.status}"
    if (read_result(directory) or {}).get("budget_used_up"):
        return "its budget ended before its work did"
    if then.get("config_sha256") != now["config_sha256"]:
        return "its config has changed"
    found = changed_inputs(then.get("inputs", {}), now["inputs"]) + differences(
        "", then.get("versions"), now["versions"]
    )
    found += [f"its output {path} is gone" for path in record.outputs if not (directory / path).exists()]
    if not found and device_here and "device" in then:
        here = device_here() or {}
        found = differences("device ", then["device"], {key: here.get(key) for key in then["device"]})
    return found[0] if found else None


@functools.cache
def probe_device(backend: str, index: int, environment: tuple[tuple[str, str], ...]) -> Any:
    """Asks a child, since this process never imports torch."""
    command = python_command("runner.workload.hardware", json.dumps({"backend": backend, "index": index}))
    answer = subprocess.run(command, env=dict(environment), capture_output=True, text=True, errors="replace")
    if answer.returncode:
        raise Refused(f"cannot tell which device is here: {(answer.stderr.strip().splitlines() or ['no answer'])[-1]}")
    return json.loads(answer.stdout.splitlines()[-1])
