"""One rank's profiler, advanced by optimizer steps, and the status file through which the runner sees it."""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import json
import os
import platform
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class WindowOver(SystemExit):
    """Ends the training from inside its optimizer step."""


def _is_present(torch: Any, device: dict[str, Any]) -> bool:
    """Whether an accelerator is here. `device` is a back end's `TorchDevice`."""
    if device["type"] == "cpu":
        return False
    if device["plugin"]:
        if not importlib.util.find_spec(device["plugin"]):
            return False
        importlib.import_module(device["plugin"])
    if any(bool(getattr(torch.version, name)) != is_set for name, is_set in device["version_fields"].items()):
        return False
    return hasattr(torch, device["type"]) and bool(getattr(torch, device["type"]).is_available())


class Recorder:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan, self.job = plan, plan["job"]
        self.rank = int(os.environ.get("RANK", "0"))
        self.folder = Path(plan["traces"], f"rank{self.rank}")
        self.status: dict[str, Any] = {"updates": 0, "world_size": 1, "peak_bytes": 0, "notes": []}
        self.status.update(own_profiler=False, recorded=False)
        self._profiler: Any = None
        # What watches a profiler of the script's own.
        self.theirs: Any = None
        self.in_our_call = self.over = False
        self._saved_at = 0.0

    def save(self) -> None:
        scratch = Path(self.plan["status_dir"], f"{self.rank}.tmp")
        scratch.write_text(json.dumps(self.status))
        scratch.replace(scratch.with_suffix(".json"))
        self._saved_at = time.monotonic()

    def open_device(self) -> str | None:
        """Returns why the job's device cannot be used, if so."""
        wanted, devices = self.job["device"]["backend"], self.plan["devices"]
        on_cpu = wanted != "auto" and devices[wanted]["type"] == "cpu"
        if on_cpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch = self.torch = importlib.import_module("torch")
        found = [] if on_cpu else [name for name, device in devices.items() if _is_present(torch, device)]
        backend = next(iter(found), "cpu") if wanted == "auto" else wanted
        self.kind = devices[backend]["type"]
        if self.kind != "cpu" and backend not in found:
            return f"device={backend} is not here: torch {torch.__version__} finds {', '.join(found) or 'only the CPU'}"
        self.api = importlib.import_module(devices[backend]["profiler"])
        self.status["versions"] = {"python": platform.python_version(), "torch": str(torch.__version__)}
        self.status["device"] = {"backend": backend}
        if self.kind == "cpu":
            # Without this, accelerate's processes each take themselves for rank 0 of 1.
            os.environ["ACCELERATE_USE_CPU"] = "true"
        elif (number := getattr(torch, self.kind).device_count()) < self.job["profile"]["nproc"]:
            return f"profile.nproc={self.job['profile']['nproc']}, but torch finds {number} {backend} device(s)"
        else:
            local_rank = int(os.environ.get("LOCAL_RANK", "0"))
            self.status["device"]["name"] = getattr(torch, self.kind).get_device_name(local_rank)
        return None

    def tick(self) -> None:
        """Call after each optimizer step. The first one starts the schedule, so that set-up is never in it."""
        status, needed = self.status, self.plan["updates_needed"]
        if self.over:
            # The script caught our exit, as one that skips bad batches does.
            self.finish()
            self.leave(0)
        status["updates"] += 1
        if status["updates"] == 1:
            self._note_world()
        if self.rank in self.plan["chosen"] and not status["own_profiler"] and status["updates"] <= needed:
            self._ours(self._advance)
        if status["updates"] >= needed and not self.job["profile"]["keep_going"]:
            self.over = self._all_agree(not status["own_profiler"] or self.theirs.is_done())
            if self.over:
                raise WindowOver(0)
        if time.monotonic() - self._saved_at > 1 and not self._is_recording():
            self.save()

    def discard(self) -> None:
        """Stop our profiler, and drop what it has written."""
        if self._profiler is not None:
            self._ours(self._profiler.stop)
            self._profiler = None
            shutil.rmtree(self.folder)

    def _is_recording(self) -> bool:
        return self._profiler is not None and "RECORD" in str(getattr(self._profiler, "current_action", ""))

    def _note_world(self) -> None:
        distributed = self.torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            self.status["world_size"] = distributed.get_world_size()
        asked, accelerate = self.job["profile"]["mixed_precision"], sys.modules.get("accelerate.state")
        used = accelerate.AcceleratorState._shared_state.get("_mixed_precision") if accelerate else None
        if asked not in ("no", used):
            self.status["notes"].append(f"profile.mixed_precision={asked} had no effect: the script sets its own.")

    def _advance(self) -> None:
        if self._profiler is None:
            self._profiler = self._new_profiler()
            self._profiler.start()
        else:
            self._profiler.step()
        if self.status["updates"] == self.plan["updates_needed"]:
            self._profiler.stop()
            self._profiler = None

    def _new_profiler(self) -> Any:
        api, settings = self.api, self.job["profiler"]
        self.folder.mkdir(exist_ok=True)
        options = {name: settings[name] for name in ("record_shapes", "profile_memory", "with_stack")}
        if hasattr(api, "ProfilerLevel"):
            # Ascend's level 0 leaves out the launches and most of the communication.
            options["experimental_config"] = api._ExperimentalConfig(profiler_level=api.ProfilerLevel.Level1)
        return api.profile(
            activities=[getattr(api.ProfilerActivity, name) for name in dict.fromkeys(["CPU", self.kind.upper()])],
            schedule=api.schedule(**{name: settings[name] for name in ("wait", "warmup", "active", "repeat")}),
            on_trace_ready=api.tensorboard_trace_handler(str(self.folder), worker_name=f"rank{self.rank}"),
            **options,
        )

    def _ours(self, call: Callable[[], None]) -> None:
        self.in_our_call = True
        try:
            call()
        finally:
            self.in_our_call = False

    def _all_agree(self, done: bool) -> bool:
        """Also a barrier: a rank that left early would break the others' collectives."""
        if self.status["world_size"] == 1:
            return done
        distributed = self.torch.distributed
        vote = self.torch.tensor(float(done), device="cpu" if distributed.get_backend() == "gloo" else self.kind)
        distributed.all_reduce(vote, distributed.ReduceOp.MIN)
        return bool(vote.item())

    def finish(self) -> None:
        if self._profiler is not None:
            self._ours(self._profiler.stop)
        if self.status["own_profiler"]:
            self.theirs.collect()
        if self.kind != "cpu":
            self.status["peak_bytes"] = getattr(self.torch, self.kind).max_memory_allocated()

    def leave(self, code: int) -> None:
        """For a script that was cut short, and would wait for ever on threads that it never told to end."""
        self.save()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(code)
