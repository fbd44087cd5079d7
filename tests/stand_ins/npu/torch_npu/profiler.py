import enum
import json
import os
from pathlib import Path

import torch

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level0 Level1 Level2")


def _ExperimentalConfig(profiler_level):
    return profiler_level


def schedule(wait, active, warmup=0, repeat=0, skip_first=0):
    return torch.profiler.schedule(wait=wait, active=active, warmup=warmup, repeat=repeat, skip_first=skip_first)


def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True):
    return Path(dir_name, f"{worker_name}_ascend_pt", "ASCEND_PROFILER_OUTPUT")


class profile:
    def __init__(
        self, *, activities, schedule, on_trace_ready, record_shapes, profile_memory, with_stack, experimental_config
    ):
        assert ProfilerActivity.NPU in activities
        self.schedule, self.step_num, self.current_action = schedule, 0, schedule(0)
        self._steps, self._folder = [], on_trace_ready

    def start(self):
        pass

    export_chrome_trace = start

    def add_metadata_json(self, key, value):
        json.loads(value)

    def step(self):
        if "RECORD" in self.current_action.name:
            self._steps.append(self.step_num)
        self.step_num += 1
        self.current_action = self.schedule(self.step_num)

    def stop(self):
        # The real one swallows its errors, and then leaves nothing.
        if os.environ.get("STAND_IN_FORGETS"):
            return
        events = [{"ph": "M", "name": "process_name", "pid": 2, "args": {"name": "Ascend Hardware"}}]
        for step in self._steps:
            events.append(
                {"ph": "X", "cat": "cpu_op", "name": f"ProfilerStep#{step}", "pid": 1, "ts": f"{step}00.5", "dur": 100}
            )
            events.append({"ph": "X", "name": "aclnnMatmul", "pid": 2, "ts": f"{step}05.5", "dur": 90})
        self._folder.mkdir(parents=True)
        (self._folder / "trace_view.json").write_text(json.dumps(events)[:-1])
