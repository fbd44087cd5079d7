"""A plain training script that knows nothing of the runner, with faults to plant."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--fault", default="")
arguments, others = parser.parse_known_args()
rank = int(os.environ.get("RANK", 0))


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return arguments.steps * 2

    def __getitem__(self, index):
        time.sleep(0.15 if arguments.fault == "loader" else 0)
        return torch.ones(64, 128)


model = torch.nn.Linear(128, 128)
if "RANK" in os.environ and not arguments.fault.startswith("apart"):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
seen = {"arguments": others, "static_graph": getattr(model, "static_graph", None), "environment": dict(os.environ)}
seen["find_unused_parameters"] = getattr(model, "find_unused_parameters", None)
Path(f"seen{rank}.json").write_text(json.dumps(seen))
optimizer, second = (torch.optim.SGD(model.parameters(), lr=0) for _ in range(2))
own = None
if arguments.fault == "apart and late" and rank == 1:
    time.sleep(600)
if arguments.fault == "habits":
    dist.init_process_group("gloo")
    smoke_test = torch.optim.SGD(model.parameters(), lr=0)
    smoke_test.step()
    with torch.profiler.profile(with_flops=True):
        model(torch.ones(128))
for step, batch in enumerate(torch.utils.data.DataLoader(Data(), batch_size=2), start=1):
    with torch.profiler.record_function('the "forward" pass'):
        loss = model(batch).sum()
    if rank == 1 and step > 1:
        time.sleep({"slow": 0.3, "hang": 600}.get(arguments.fault, 0))
        if arguments.fault == "crash":
            raise ValueError("bad batch")
        if arguments.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    try:
        optimizer.step()
    except BaseException:
        if arguments.fault != "habits":
            raise
    second.step()
    Path(f"step{rank}").write_text(str(step))
    if own:
        own.step()
    elif arguments.fault.startswith("own profiler") and step == 3:
        schedule = {
            name: int(os.environ[f"PROFILER_{name.upper()}"]) for name in ("wait", "warmup", "active", "repeat")
        }
        save = torch.profiler.tensorboard_trace_handler("my traces") if arguments.fault == "own profiler" else print
        own = torch.profiler.profile(schedule=torch.profiler.schedule(**schedule), on_trace_ready=save)
        own.start()
