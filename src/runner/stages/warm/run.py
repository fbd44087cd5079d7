"""The warm stage: record a program's shapes, or warm networks."""

import shutil
from pathlib import Path

from runner.stages.warm.program.record_shapes import record
from runner.stages.warm.result import WarmResult
from runner.stages.warm.settings import WarmJob


def run(job: WarmJob, run_dir: Path) -> WarmResult:
    if job.warm.fresh and (earlier := job.chosen_cache_dir(run_dir)) and earlier.exists():
        # Left by the attempt that this one resumes.
        shutil.rmtree(earlier)
    if job.warm.mode == "program":
        from runner.stages.warm.program.warm_program import warm_program

        return warm_program(job, run_dir)
    if job.warm.script:
        return record(job, run_dir)
    # Recording needs no torch of ours, and the program may bring its own.
    from runner.stages.warm.networks.warm_networks import warm

    return warm(job, run_dir)
