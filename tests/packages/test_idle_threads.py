import subprocess
import sys

PROGRAM = """
import os, signal, torch
from runner.runtime.threads import end_idle_threads

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
torch.set_num_threads(2)
torch.ones(10**6).sum()
if not os.fork():
    signal.alarm(20)
    end_idle_threads()
    os._exit(0)
before = len(os.listdir("/proc/self/task"))
end_idle_threads()
status = os.wait()[1]
print(status, before - len(os.listdir("/proc/self/task")), torch.ones(10**6).sum().item(), torch.get_num_threads())
"""


def test_the_threads_end_and_come_back_and_a_fork_does_not_wait_for_them():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert done.stdout == "0 1 1000000.0 2\n"
