"""What a run was made with, and what differs now: for a replay to say, and for `resume` to decide by."""

import functools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from runner.backends.fingerprint import processor_name
from runner.errors import Refused
from runner.formats.files import hash_path
from runner.formats.redaction import is_secret, redact_command
from runner.formats.run_record import read_record, read_result
from runner.process.descendants import python_command, start_dir
from runner.stages.job import Job

_PACKAGES = ("accel-runner", "torch", "torch-npu", "triton", "transformers", "accelerate", "mineru", "hydra-core")
# Variables that change which kernels run or how fast.
_MATTERS = re.compile(
    r"(MIOPEN|PYTORCH|TORCH|TORCHINDUCTOR|TORCHDYNAMO|TRITON|CUDA|CUDNN|CUBLAS|NCCL|RCCL|HCCL|HIP|HSA|ROCR|ROCM|ASCEND"
    r"|ACL|ACLNN|NEO|SYCL|ZE|ONEAPI|OMP|MKL|ONEDNN|DNNL|ATEN|ACCELERATE)_.*|CC|CXX|XDG_CACHE_HOME|SLURM_JOB_ID"
)


def job_environment(job: Job) -> dict[str, str]:
    wanted = {**os.environ, "PYTHONUNBUFFERED": "1", **job.environment()}
    return {name: value for name, value in wanted.items() if value is not None}


def collect(environment: Mapping[str, str], named: Mapping[str, object], files: list[Path]) -> dict[str, Any]:
    """`named` holds the variables that the job sets itself, which matter whatever they are called."""
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    versions = {name: found.version for name, found in installed.items() if found}
    matter = sorted(name for name in environment if name in named or _MATTERS.fullmatch(name))
    return {
        "command": ["python", "-m", "runner", *redact_command(sys.argv[1:])],
        "working_dir": str(start_dir()),
        "host": platform.node(),
        "processor": processor_name(),
        "versions": {"python": platform.python_version(), **versions},
        "git": _git_state(),
        "environment": {name: environment[name] for name in matter if not is_secret(name, environment[name])},
        "config_files": hashes(files),
    }


def hashes(paths: list[Path]) -> dict[str, str | None]:
    return {str(path): hash_path(path) for path in dict.fromkeys(paths)}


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
    changed = [key for key in {**then, **now} if then.get(key) != now.get(key)]
    return [f"{label}{key} was {then.get(key, 'absent')} and is {now.get(key, 'absent')} now" for key in changed]


def changed_inputs(recorded: Mapping[str, str | None], named: Mapping[str, str | None]) -> list[str]:
    """`named` holds the hashes of what the job names today. The record also has the modules that it imported."""
    now = {**hashes([Path(path) for path in recorded if path not in named]), **named}
    changed = [
        f"{path} {'has changed' if now[path] else 'is gone'}" for path in recorded if now[path] != recorded[path]
    ]
    return changed + [f"{path} is new" for path in named if path not in recorded]


def changes_at_start(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """`then` is the provenance of the run that is replayed."""
    found = changed_inputs(then.get("inputs", {}), now["inputs"])
    for section, label in (("versions", ""), ("environment", "$"), ("git", "git ")):
        found += differences(label, then.get(section), now.get(section))
    for key in ("host", "working_dir"):
        found += differences("", {key: then.get(key)}, {key: now.get(key)})
    return [f"not as in the run replayed: {change}" for change in found]


def changes_in(section: str, then: Mapping[str, Any], facts: Mapping[str, Any]) -> list[str]:
    """For what only the child can see. Inputs were compared at the start."""
    before = {key: value for key, value in then.get(section, {}).items() if key in facts}
    found = differences(f"{section} ", before, facts) if before and section != "inputs" else []
    return [f"not as in the run replayed: {change}" for change in found]


def why_not_reusable(directory: Path, now: Mapping[str, Any], job: Job) -> str | None:
    """None if the finished job in `directory` is still valid. `now` is the provenance that it would get today."""
    record = read_record(directory)
    then = record.provenance
    if record.status != "ok":
        return f"it {'was interrupted' if record.status == 'interrupted' else record.status}"
    if (read_result(directory) or {}).get("budget_used_up"):
        return "its budget ended before its work did"
    if then.get("config_sha256") != now["config_sha256"]:
        return "its config has changed"
    found = changed_inputs(then.get("inputs", {}), now["inputs"])
    found += differences("", then.get("versions"), now["versions"])
    found += [f"its output {path} is gone" for path in record.outputs if not (directory / path).exists()]
    device = getattr(job, "device", None)
    if not found and device and "device" in then:
        here = _probe_device(device.backend, device.index, tuple(sorted(job_environment(job).items()))) or {}
        found = differences("device ", then["device"], {key: here.get(key) for key in then["device"]})
    return found[0] if found else None


@functools.cache
def _probe_device(backend: str, index: int, environment: tuple[tuple[str, str], ...]) -> Any:
    """Asks a child, since this process never imports torch."""
    command = python_command("runner.workload.hardware", json.dumps({"backend": backend, "index": index}))
    answer = subprocess.run(command, env=dict(environment), capture_output=True, text=True, errors="replace")
    if answer.returncode:
        raise Refused(f"cannot tell which device is here: {(answer.stderr.strip().splitlines() or ['no answer'])[-1]}")
    return json.loads(answer.stdout.splitlines()[-1])
