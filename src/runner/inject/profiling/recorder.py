"""One process's profiler, advanced by steps, and the status file through which the runner sees it.

Any process of the program may turn out to be a rank. It claims its rank at its first step.
"""

import atexit
import importlib
import json
import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..messages import describe
from ..users_modules import append_users_modules
from ..variables import USERS_MODULES_VARIABLE
from . import step_times
from .host_watch import HostWatch, ScriptFacts
from .module_calls import ModuleCalls

# Ranks vote on stopping only this often, because a vote makes the host wait for its device.
_STEPS_BETWEEN_VOTES = 4
_QUIET_S = 1.0
_MAX_SAVING_S = 30.0


class WindowOver(SystemExit):
    """Ends the training from inside its step."""


class StepRecorder:
    def __init__(self, plan: dict[str, Any], backend: str, *, is_first: bool) -> None:
        """The first process is the one that accelerate started."""
        self.plan = plan
        self.job = plan["job"]
        self.torch = importlib.import_module("torch")
        self._backend = backend
        device = plan["devices"][backend]
        self.kind = device["type"]
        if device["plugin"]:
            importlib.import_module(device["plugin"])
        self.api = importlib.import_module(device["profiler"])
        self.facts = ScriptFacts(self.torch)
        self.modules = ModuleCalls(self)
        # What watches a profiler of the script's own.
        self.theirs: Any = None
        # In a trial of `tune_training`, steps are only timed and observed.
        self.observer: Any = None
        self.status: dict[str, Any] = {}
        self._reset(is_first)
        os.register_at_fork(after_in_child=self._forget_the_parent)

    def _reset(self, is_first: bool) -> None:
        self.status.clear()
        self.status.update(is_first=is_first, rank=int(os.environ.get("RANK", "0")), is_rank=False, world_size=1)
        self.status.update(updates=0, peak_bytes=0, notes=[], own_profiler=False, recorded=False, done=False)
        # `step` counts the script's steps, and `updates` starts again whenever the schedule does.
        self.status.update(device={"backend": self._backend}, step=0, has_window=False, recorded_steps=0)
        self._active = self.job["profiler"]["active"]
        self._restarts = 0
        # After the profiler's windows and the timed steps, the script goes on unwatched until all ranks are done.
        self._is_measured = False
        # A script may put its tensors on a device without making that the current one.
        self._device_index: int | None = None
        self.profiler: Any = None
        self._watch: HostWatch | None = None
        # A passive process ignores its steps: it is a rank's fork, another has its rank, or the run has ended.
        self._is_passive = False
        self._saved_at = 0.0
        self._name = f"{os.getpid()}-{os.urandom(4).hex()}"

    def _forget_the_parent(self) -> None:
        """A data loader's worker is forked from a rank, and must never act as that rank."""
        was_rank = self.status["is_rank"]
        # Stopping or freeing the parent's profiler here would write its trace.
        self._parents = (self.profiler, self._watch)
        self._reset(is_first=False)
        self._is_passive = was_rank

    @property
    def folder(self) -> Path:
        self._note_world()
        return Path(self.plan["traces"], f"rank{self.status['rank']}")

    @property
    def window_end(self) -> int:
        """The step after which the last window is whole."""
        settings = self.job["profiler"]
        return int(1 + (settings["wait"] + settings["warmup"] + self._active) * settings["repeat"])

    def note_optimizer(self, optimizer: Any) -> None:
        self.facts.note_optimizer(optimizer)
        devices = (weight.device for group in optimizer.param_groups for weight in group["params"])
        self._device_index = next((device.index for device in devices if device.type == self.kind), None)

    def save(self) -> None:
        if self._is_passive and not self.status.get("same_rank"):
            return
        scratch = Path(self.plan["status_dir"], f"{self._name}.tmp")
        self.status["modules_seen"] = dict(self.modules.seen.most_common(8))
        self.status["host_steps"] = self._watch.steps if self._watch else []
        self.status["facts"] = self.facts.for_status()
        try:
            scratch.write_text(json.dumps(self.status))
            scratch.replace(scratch.with_suffix(".json"))
        except FileNotFoundError:
            # The run has ended, and this process outlived it.
            self._is_passive = True
        self._saved_at = time.monotonic()

    def save_now_and_then(self) -> None:
        if time.monotonic() - self._saved_at > 1 and not self._is_recording():
            self.save()

    def are_all_done(self) -> bool:
        """The runner says so. If the steps are guessed, it first waits long enough for an optimizer."""
        return bool(self.status["done"]) and Path(self.plan["status_dir"], "all done").exists()

    def note_error(self, error: BaseException) -> None:
        self.status.update(error=describe(error), failed_at=time.time())

    def tick(self, *, may_stop: bool = True) -> None:
        """Call after each step. The first one starts the schedule, so that set-up is never in it."""
        status = self.status
        if self._is_passive or not (status["is_rank"] or self._claim_rank()):
            return
        if status.get("was_stopped"):
            # The script caught our exit, as one that skips bad batches does.
            self.finish()
            self.leave(0)
        status["updates"] += 1
        status["step"] += 1
        if not self._is_measured and not status["own_profiler"]:
            self._advance()
        if status["updates"] >= self.window_end and not self.job["profile"]["keep_going"]:
            is_done = self.theirs.is_done() if status["own_profiler"] else self._is_measured
            self._stop_if_all_are_done(is_done, may_stop)
        self.save_now_and_then()

    def discard(self) -> None:
        self._stop_watching()
        self._stop_profiler()
        if self.status["is_rank"] and not self.status["own_profiler"] and self.folder.exists():
            shutil.rmtree(self.folder)
        self.status.update(done=False, has_window=False, recorded_steps=0)
        self._watch = None
        self._active = self.job["profiler"]["active"]
        self._restarts += 1
        self._is_measured = False

    def _is_recording(self) -> bool:
        return "RECORD" in str(getattr(self.profiler, "current_action", ""))

    def _note_world(self) -> None:
        distributed = self.torch.distributed
        if not self.status["is_rank"] and distributed.is_available() and distributed.is_initialized():
            self.status.update(world_size=distributed.get_world_size(), rank=distributed.get_rank())

    def _claim_rank(self) -> bool:
        self._note_world()
        try:
            Path(self.plan["status_dir"], f"rank{self.status['rank']}.claim").touch(exist_ok=False)
        except FileExistsError:
            self._is_passive = self.status["same_rank"] = True
        else:
            self.status["is_rank"] = True
            if self.kind != "cpu":
                self.status["device"]["name"] = getattr(self.torch, self.kind).get_device_name(self._own_device_index())
            asked = self.job["profile"]["mixed_precision"]
            accelerate = sys.modules.get("accelerate.state")
            used = accelerate.AcceleratorState._shared_state.get("_mixed_precision") if accelerate else None
            if asked not in ("no", used):
                self.status["notes"].append(f"profile.mixed_precision={asked} had no effect: the script sets its own.")
        self.save()
        return not self._is_passive

    def _own_device_index(self) -> int:
        if self._device_index is None:
            return int(getattr(self.torch, self.kind).current_device())
        return self._device_index

    def _advance(self) -> None:
        """Moves the profiler on. After its last window, steps are timed until the script's own step time is known."""
        status = self.status
        settings = self.job["profiler"]
        is_chosen = settings["ranks"] is None or status["rank"] in settings["ranks"]
        if self.observer:
            self.observer.end_step(self.kind, self._device_index)
        if self._watch is None:
            self.facts.start_training()
            status["first_step_at"] = time.time()
            self._watch = HostWatch(self.facts)
            self.profiler = self._new_profiler() if is_chosen and not self.observer else None
        else:
            self._watch.end_step()
        steps = self._watch.steps
        if status["updates"] == 1 + settings["wait"] + settings["warmup"]:
            self._cover_the_rhythm(steps)
        if self.profiler is not None:
            self._step_profiler()
        extra_steps = status["updates"] - self.window_end
        if extra_steps == 0:
            self._stop_profiler()
            self.facts.count_padding()
            self._note_peak()
            status["has_window"] = True
            self.save()
        if extra_steps >= 0 and (not is_chosen or step_times.is_enough(steps, extra_steps, self.facts.loader)):
            self._is_measured = True
            self._stop_watching()
            return
        # torch's own tracer names the modules when it records stacks.
        self.modules.mark_calls(self._is_recording() and not settings["with_stack"])
        self._watch.start_step(str(getattr(self.profiler, "current_action", "NONE")).rpartition(".")[2])

    def _step_profiler(self) -> None:
        assert self._watch
        if not self._watch.steps:
            self.profiler.start()
            return
        self.status["recorded_steps"] += self._is_recording()
        if self._is_recording() and "SAVE" in str(self.profiler.current_action):
            self._add_host_spans()
        self.profiler.step()

    def _add_host_spans(self) -> None:
        assert self._watch
        spans = self._watch.take_spans(with_functions=not self.job["profiler"]["with_stack"])
        self.profiler.add_metadata_json("accelRunnerHostSpans", json.dumps(spans))

    def _stop_profiler(self) -> None:
        if self.profiler is not None:
            self.profiler.stop()
            self.profiler = None

    def _cover_the_rhythm(self, steps: list[step_times.HostStep]) -> None:
        """Makes the window whole periods long. The first rank to get here decides for all."""
        # Machines share no folder, and a server's requests have no rhythm.
        if self.job["profile"]["machines"] > 1 or not (self.facts.optimizer or self.facts.loader.workers):
            return
        period = step_times.find_period(steps, self.facts.loader)
        wanted = step_times.steps_to_record(self._active, period, on_device=self.kind != "cpu")
        decision = Path(self.plan["status_dir"], f"window {self._restarts}")
        with suppress(FileExistsError):
            decision.symlink_to(str(wanted))
        self._active = int(decision.readlink().name)
        if self.profiler is not None:
            self.profiler.schedule = self._schedule()

    def _schedule(self) -> Any:
        steps = {name: self.job["profiler"][name] for name in ("wait", "warmup", "repeat")}
        return self.api.schedule(**steps, active=self._active)

    def _note_peak(self) -> None:
        if self.kind != "cpu" and self.status["is_rank"]:
            self.status["peak_bytes"] = getattr(self.torch, self.kind).max_memory_allocated(self._own_device_index())

    def _stop_watching(self) -> None:
        self.modules.mark_calls(False)
        if self._watch:
            self._watch.stop()

    def _new_profiler(self) -> Any:
        api = self.api
        settings = self.job["profiler"]
        self.folder.mkdir(exist_ok=True)
        options = {name: settings[name] for name in ("record_shapes", "profile_memory", "with_stack")}
        if hasattr(api, "ProfilerLevel"):
            # Ascend's level 0 leaves out the launches and most of the communication.
            options["experimental_config"] = api._ExperimentalConfig(profiler_level=api.ProfilerLevel.Level1)
        return api.profile(
            activities=[getattr(api.ProfilerActivity, name) for name in dict.fromkeys(["CPU", self.kind.upper()])],
            schedule=self._schedule(),
            on_trace_ready=api.tensorboard_trace_handler(str(self.folder), worker_name=self.folder.name),
            **options,
        )

    def _stop_if_all_are_done(self, is_done: bool, may_stop: bool) -> None:
        status = self.status
        if may_stop and status["is_first"] and status["world_size"] == self.plan["world_size"]:
            steps_after_window = status["updates"] - self.window_end
            is_vote_due = status["world_size"] == 1 or steps_after_window % _STEPS_BETWEEN_VOTES == 0
            if is_vote_due and self._all_agree(is_done):
                status["was_stopped"] = True
                raise WindowOver(0)
            return
        # The program started its ranks itself, so what follows an exit is unknown. The runner ends it instead.
        if is_done and not status["done"]:
            self.finish()
        if may_stop and self.are_all_done():
            # Between two steps, so that no checkpoint is half written.
            append_users_modules(os.environ[USERS_MODULES_VARIABLE])
            sys.stdout.flush()
            status["is_waiting"] = True
            self.save()
            while True:
                time.sleep(1)

    def _all_agree(self, done: bool) -> bool:
        """Also a barrier: a rank that left early would break the others' collectives."""
        if self.status["world_size"] == 1:
            return done
        distributed = self.torch.distributed
        is_on_host = self.kind == "cpu" or distributed.get_backend() == "gloo"
        vote = self.torch.tensor(float(done), device="cpu" if is_on_host else f"{self.kind}:{self._own_device_index()}")
        distributed.all_reduce(vote, distributed.ReduceOp.MIN)
        return bool(vote.item())

    def finish(self) -> None:
        if not self._is_passive and not self.status["done"]:
            self._stop_watching()
            if self._is_recording():
                # The script has ended inside a window that we had made longer.
                self._add_host_spans()
                self.profiler.add_metadata_json("accelRunnerUnfinishedStep", str(self.profiler.step_num))
            self._stop_profiler()
            if self.status["own_profiler"] and (self.status["is_rank"] or self._claim_rank()):
                self.theirs.collect()
            self._note_peak()
            if self.observer and self.status["is_rank"]:
                self.status["observed"] = self.observer.notes()
            self.status["done"] = self.status["updates"] >= self.plan["updates_needed"]
        self.save()

    def leave(self, code: int) -> None:
        """For a script that was cut short, and would wait for ever on threads that it never told to end."""
        self.save()
        _wait_for_saving_threads()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(code)


def _wait_for_saving_threads() -> None:
    """Until no file that this process has open grows any more, so that a checkpoint is whole."""
    deadline = time.monotonic() + _MAX_SAVING_S
    before = None
    while time.monotonic() < deadline:
        threads = [thread for thread in threading.enumerate() if not thread.daemon]
        threads.remove(threading.main_thread())
        sizes = {}
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                sizes[descriptor.readlink()] = descriptor.stat().st_size
        if not threads or sizes == before:
            return
        before = sizes
        threads[0].join(_QUIET_S)
