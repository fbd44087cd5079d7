"""What accelerate starts for each rank: the user's script, unchanged, with the profiler following its optimizer.

This runs in the training environment, so it imports only the standard library and torch.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import importlib.util
import json
import os
import platform
import runpy
import shutil
import socket
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

# How often the schedule starts over after a short use of the script's own profiler, before that counts as its way.
_MOST_RESTARTS = 3
# Another optimizer is followed once it has made this many steps while the first made none.
_STEPS_TO_TAKE_OVER = 20


class WindowOver(SystemExit):
    """Ends the training from inside its optimizer step."""


class Recorder:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan, self.job = plan, plan["job"]
        self.rank = int(os.environ.get("RANK", "0"))
        self.folder = Path(plan["traces"], f"rank{self.rank}")
        self.status: dict[str, Any] = {"updates": 0, "world_size": 1, "peak_bytes": 0, "notes": []}
        self.status.update(own_profiler=False, recorded=False)
        self._profiler: Any = None
        self._theirs: Any = None
        self._last_exported: Any = None
        self._exported: list[Path] = []
        self._in_our_call = self._theirs_ended = self.over = False
        self._restarts = self._updates_before_theirs = 0
        self._saved_at = 0.0

    def save(self) -> None:
        scratch = Path(self.plan["status_dir"], f"{self.rank}.tmp")
        scratch.write_text(json.dumps(self.status))
        scratch.replace(scratch.with_suffix(".json"))
        self._saved_at = time.monotonic()

    def open_device(self) -> str | None:
        """Returns why the job's device cannot be used, if so."""
        wanted = self.job["device"]["backend"]
        if wanted == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif importlib.util.find_spec("torch_npu"):
            importlib.import_module("torch_npu")
        torch = self.torch = importlib.import_module("torch")
        kinds = {"rocm" if torch.version.hip else "cuda": "cuda", "npu": "npu", "xpu": "xpu"}
        found = {
            name: kind for name, kind in kinds.items() if hasattr(torch, kind) and getattr(torch, kind).is_available()
        }
        backend = next(iter(found), "cpu") if wanted == "auto" else wanted
        if backend != "cpu" and backend not in found:
            return f"device={backend} is not here: torch {torch.__version__} finds {', '.join(found) or 'only the CPU'}"
        self.kind = found.get(backend, "cpu")
        self.api = importlib.import_module("torch_npu.profiler") if backend == "npu" else torch.profiler
        self.status["versions"] = {"python": platform.python_version(), "torch": str(torch.__version__)}
        self.status["device"] = {"backend": backend}
        if backend == "cpu":
            # Without this, accelerate's processes each take themselves for rank 0 of 1.
            os.environ["ACCELERATE_USE_CPU"] = "true"
        elif (devices := getattr(torch, self.kind).device_count()) < self.job["profile"]["nproc"]:
            return f"profile.nproc={self.job['profile']['nproc']}, but torch finds {devices} {backend} device(s)"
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
            self.over = self._all_agree(not status["own_profiler"] or self._theirs_is_done())
            if self.over:
                raise WindowOver(0)
        if time.monotonic() - self._saved_at > 1 and not self._is_recording():
            self.save()

    def _stop_ours(self) -> None:
        """And drop what it has written."""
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
        if self.kind == "npu":
            # Level 0 leaves out the launches and most of the communication.
            options["experimental_config"] = api._ExperimentalConfig(profiler_level=api.ProfilerLevel.Level1)
        return api.profile(
            activities=[getattr(api.ProfilerActivity, name) for name in dict.fromkeys(["CPU", self.kind.upper()])],
            schedule=api.schedule(**{name: settings[name] for name in ("wait", "warmup", "active", "repeat")}),
            on_trace_ready=api.tensorboard_trace_handler(str(self.folder), worker_name=f"rank{self.rank}"),
            **options,
        )

    def _ours(self, call: Callable[[], None]) -> None:
        self._in_our_call = True
        try:
            call()
        finally:
            self._in_our_call = False

    def _all_agree(self, done: bool) -> bool:
        """Also a barrier: a rank that left early would break the others' collectives."""
        if self.status["world_size"] == 1:
            return done
        distributed = self.torch.distributed
        vote = self.torch.tensor(float(done), device="cpu" if distributed.get_backend() == "gloo" else self.kind)
        distributed.all_reduce(vote, distributed.ReduceOp.MIN)
        return bool(vote.item())

    def follow_optimizer(self) -> None:
        """The public post hook fires inside torch's own range of the step, and twice under ZeRO."""
        optimizers = self.torch.optim.Optimizer
        add_range = optimizers.profile_hook_step
        state: dict[str, Any] = {"depth": 0, "first": lambda: None, "passed_over": 0}

        def add_tick(step: Callable[..., Any]) -> Callable[..., Any]:
            ranged = add_range(step)

            @functools.wraps(ranged)
            def ticking(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
                state["depth"] += 1
                try:
                    value = ranged(optimizer, *args, **kwargs)
                finally:
                    state["depth"] -= 1
                if state["depth"] == 0:
                    state["passed_over"] += 1
                    if state["passed_over"] > _STEPS_TO_TAKE_OVER and not self.status["own_profiler"]:
                        self._stop_ours()
                        state["first"], self.status["updates"] = lambda: None, 0
                    if state["first"]() in (None, optimizer):
                        state.update(first=weakref.ref(optimizer), passed_over=0)
                        self.tick()
                return value

            return ticking

        optimizers.profile_hook_step = staticmethod(add_tick)

    def force_ddp_options(self) -> None:
        forced = {name: value for name, value in self.job["profile"]["ddp"].items() if value is not None}
        if forced:
            _watch(self.torch.nn.parallel.DistributedDataParallel, "__init__", lambda _, given: given.update(forced))

    def stand_in_for_torchrun(self) -> None:
        """A single process gets no rendezvous variables. Set sooner, they would change what accelerate does."""

        def alone(*_: Any) -> None:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = str(probe.getsockname()[1])
            defaults = {
                "RANK": "0",
                "LOCAL_RANK": "0",
                "WORLD_SIZE": "1",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
            }
            os.environ.update({**defaults, **os.environ})

        if "RANK" not in os.environ and self.torch.distributed.is_available():
            _watch(self.torch.distributed, "init_process_group", before=alone)

    def give_way_to_other_profilers(self) -> None:
        """One profiler started inside another crashes Python."""
        for kind in {self.api.profile, self.torch.profiler.profile}:
            _watch(kind, "start", before=self._starting)
            _watch(kind, "stop", after=self._stopped)
            _watch(kind, "export_chrome_trace", before=self._exporting)
        _watch(self.torch.profiler.profile, "_trace_ready", after=self._cycle_ended)
        _watch(self.torch.autograd.profiler.profile, "__enter__", before=self._starting)
        _watch(self.torch.autograd.profiler.profile, "__exit__", after=self._stopped)

    def _starting(self, args: Any, _: Any) -> None:
        unfinished = self.status["updates"] < self.plan["updates_needed"]
        if not self._in_our_call and getattr(args[0], "enabled", True) and (unfinished or self.status["own_profiler"]):
            self._stop_ours()
            self.status["own_profiler"], self._theirs, self._theirs_ended = True, args[0], False
            self._updates_before_theirs = self.status["updates"]

    def _stopped(self, args: Any, _: Any) -> None:
        if args[0] is not self._theirs:
            return
        self._theirs_ended = True
        # It saw no training, as when it counts a model's FLOPs at the start.
        if self.status["updates"] == self._updates_before_theirs and self._restarts < _MOST_RESTARTS:
            self._restarts += 1
            self.status.update(own_profiler=False, updates=0)
            self._theirs, self._exported = None, []

    def _exporting(self, args: Any, kwargs: Any) -> None:
        if args[0] is self._theirs:
            self._exported.append(Path(args[1] if len(args) > 1 else kwargs["path"]).absolute())
            self._last_exported = getattr(args[0], "profiler", None)

    def _cycle_ended(self, args: Any, _: Any) -> None:
        """A handler that only prints a table saves nothing, and the next cycle would overwrite this one."""
        theirs = args[0]
        trained = self.status["updates"] > self._updates_before_theirs
        if theirs is self._theirs and trained and theirs.on_trace_ready and theirs.profiler is not self._last_exported:
            self.folder.mkdir(exist_ok=True)
            theirs.export_chrome_trace(str(self.folder / f"cycle{len(self._exported)}.trace.json"))

    def _theirs_is_done(self) -> bool:
        in_folder = [path for path in self.folder.rglob("*.json*") if "trace" in path.name]
        return self._theirs_ended or max(len(self._exported), len(in_folder)) >= int(self.job["profiler"]["repeat"])

    def finish(self) -> None:
        if self._profiler is not None:
            self._ours(self._profiler.stop)
        if self.status["own_profiler"]:
            self._collect_theirs()
        if self.kind != "cpu":
            self.status["peak_bytes"] = getattr(self.torch, self.kind).max_memory_allocated()

    def _collect_theirs(self) -> None:
        self.folder.mkdir(exist_ok=True)
        for index, path in enumerate(dict.fromkeys(self._exported)):
            if path.is_file() and Path(self.plan["traces"]) not in path.parents:
                shutil.copyfile(path, self.folder / f"{index}.trace.json{'.gz' if path.suffix == '.gz' else ''}")
        results = getattr(getattr(self._theirs, "profiler", self._theirs), "kineto_results", None)
        if not self._exported and results is not None:
            # The script only printed a table.
            self._theirs.export_chrome_trace(str(self.folder / "trace.json"))
        self.status["recorded"] = bool(self._exported) or any(self.folder.iterdir())

    def leave(self, code: int) -> None:
        """For a script that was cut short, and would wait for ever on threads that it never told to end."""
        self.save()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(code)


def _watch(owner: Any, name: str, before: Any = None, after: Any = None) -> None:
    """Each of the two is given a call's positional and keyword arguments."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(args, kwargs)
        value = function(*args, **kwargs)
        if after:
            after(args, kwargs)
        return value

    setattr(owner, name, watched)


def _train(recorder: Recorder, script: str | None) -> None:
    recorder.force_ddp_options()
    if script is None:
        importlib.import_module("runner.stages.profile.builtin_loop").train(recorder)
        return
    recorder.follow_optimizer()
    recorder.stand_in_for_torchrun()
    recorder.give_way_to_other_profilers()
    if Path(script).is_absolute():
        runpy.run_path(script, run_name="__main__")
    else:
        runpy.run_module(script, run_name="__main__", alter_sys=True)


def main() -> int:
    recorder = Recorder(json.loads(os.environ.pop("ACCEL_RUNNER_CAPTURE")))
    del sys.argv[0], sys.path[0]
    script = sys.argv[0] if sys.argv else None
    if script is None:
        sys.argv.append("profile_model")
        sys.path += [recorder.plan["runner_path"], str(Path.cwd())]
    else:
        # As Python itself would start it.
        sys.path.insert(0, str(Path(script).resolve().parent if Path(script).is_absolute() else Path.cwd()))
    status = recorder.status
    try:
        status["refused"] = recorder.open_device()
        recorder.save()
        if not status["refused"]:
            try:
                _train(recorder, script)
            except SystemExit as stop:
                if stop.code not in (0, None):
                    raise
            recorder.finish()
    except BaseException as error:  # noqa: BLE001 - reported through the status file, and by the exit code
        traceback.print_exc()
        cause = str(error).strip().partition("\n")[0][:400]
        status.update(error=f"{type(error).__name__}: {cause}", failed_at=time.time())
    recorder.save()
    code = 1 if status.get("error") or status["refused"] else 0
    if code or recorder.over:
        recorder.leave(code)
    return code


if __name__ == "__main__":
    sys.exit(main())
