"""Warms a large plan in pieces, each in its own process with a small find-db, and merges them.

MIOpen reads its whole find-db whenever it stores a result, so filling one large file takes quadratic time. It also
reads its paths only once in a process.
"""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from runner.backends.rocm.find_db import USER_DB_VARIABLE
from runner.formats import typed
from runner.formats.files import replacing
from runner.formats.merging import copy_consistently, merge_into
from runner.process.interpreter import python_command
from runner.stages.warm.convolutions.listing import Listing
from runner.stages.warm.modes.shape_runs import Outcome, PendingShape, ShapeCaller
from runner.stages.warm.networks import network_for
from runner.stages.warm.settings import WarmJob
from runner.workload.hardware import open_device
from runner.workload.networks import Network

# At this many lines MIOpen needs about 7 ms to store a result, which is little beside the search itself.
PIECE_PROBLEMS = 4000
# It lies inside the results folder, so that the next run finds what a killed run left. Bundles skip `.tmp` folders.
_PIECE_FOLDER = ".piece.tmp"
_FIND_DBS = "*.ufdb.txt"
_TUNED_PARAMETERS = ("*.udb", "*.udb.txt")


def merge_piece(results_folder: Path) -> None:
    """Moves the results of the last piece, if there is one, into the results folder."""
    piece = results_folder / _PIECE_FOLDER
    for source in (path for pattern in (_FIND_DBS, *_TUNED_PARAMETERS) for path in piece.glob(pattern)):
        target = results_folder / source.name
        if not target.exists() or merge_into(target, source, new_wins=True) is None:
            with replacing(target) as scratch:
                copy_consistently(source, scratch)
    if piece.exists():
        shutil.rmtree(piece)


class PieceCaller:
    """Calls networks in a worker process. It must be given the queue's shapes in order, and then be closed."""

    def __init__(
        self, job: WarmJob, queue: list[PendingShape], listings: Mapping[str, Listing], results_folder: Path
    ) -> None:
        self._job = job
        self._listings = listings
        self._results_folder = results_folder
        self._waiting = deque(queue)
        self._left_in_piece = 0
        self._worker: subprocess.Popen[str] | None = None

    def __call__(self, pending: PendingShape) -> Outcome:
        if self._worker is None or self._left_in_piece == 0:
            self.close()
            self._worker = self._start_piece()
        self._waiting.popleft()
        self._left_in_piece -= 1
        worker = self._worker
        assert worker.stdin and worker.stdout
        # If the worker has died, the missing answer below reports it.
        with suppress(BrokenPipeError):
            print(json.dumps([pending.plan.network, pending.plan.named(pending.shape)]), file=worker.stdin, flush=True)
        if answer := worker.stdout.readline():
            return Outcome(**json.loads(answer))
        self.close()
        return Outcome("failed", f"the warming process ended with exit code {worker.returncode}")

    def close(self) -> None:
        if self._worker is not None:
            # This closes the worker's input, which ends it.
            self._worker.communicate()
            self._worker = None
        merge_piece(self._results_folder)

    def _start_piece(self) -> subprocess.Popen[str]:
        problems: set[str] = set()
        self._left_in_piece = 0
        for entry in self._waiting:
            problems.update(self._listings[entry.plan.network].problems.get(entry.shape, ()))
            self._left_in_piece += 1
            if len(problems) >= PIECE_PROBLEMS:
                break
        piece = self._results_folder / _PIECE_FOLDER
        piece.mkdir()
        self._copy_known_results(problems, piece)
        worker = subprocess.Popen(
            python_command(__name__),
            env={**os.environ, USER_DB_VARIABLE: str(piece)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(json.dumps(dataclasses.asdict(self._job)), file=worker.stdin)
        return worker

    def _copy_known_results(self, problems: set[str], piece: Path) -> None:
        """Shapes share problems, and none should be searched twice."""
        wanted = {key.encode() for key in problems}
        for find_db in self._results_folder.glob(_FIND_DBS):
            lines = [line for line in find_db.read_bytes().splitlines() if line.partition(b"=")[0] in wanted]
            with replacing(piece / find_db.name) as scratch:
                scratch.write_bytes(b"".join(line + b"\n" for line in lines))
        for source in (path for pattern in _TUNED_PARAMETERS for path in self._results_folder.glob(pattern)):
            with replacing(piece / source.name) as scratch:
                copy_consistently(source, scratch)


def main() -> None:
    """The worker reads the job, and then answers each line that names a shape with that shape's outcome."""
    # The networks may print, so the answers get the real standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    job = typed.build(WarmJob, json.loads(sys.stdin.readline()))
    device = open_device(job.device)
    caller = ShapeCaller(device, job.seed)
    networks: dict[str, Network] = {}
    for line in sys.stdin:
        name, sizes = json.loads(line)
        if name not in networks:
            networks[name] = network_for(job, name, device)
        print(json.dumps(dataclasses.asdict(caller.call(networks[name], sizes))), file=answers, flush=True)
