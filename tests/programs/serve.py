"""Calls its networks in the main process, in a spawned one that is then killed, and in a forked one."""

import multiprocessing
import os
import signal
import sys

import torch
from nets import Small


def work(side, killed):
    Small().eval()(torch.zeros(1, 3, side, 8))
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    for _ in range(int(sys.argv[1])):
        work(8, killed=False)
    for method, side in (("spawn", 24), ("fork", 8)):
        child = multiprocessing.get_context(method).Process(target=work, args=(side, True))
        child.start()
        child.join()
    torch.nn.Linear(5, 1)(torch.zeros(2, 5))
    torch.nn.MSELoss()(torch.zeros(1), torch.zeros(1))
    sys.exit(len(sys.argv) - 2)
