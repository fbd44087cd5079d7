"""The child process: a job in, one stage, its result out."""

import atexit
import dataclasses
import faulthandler
import importlib
import json
import os
import select
import signal
import sys
import threading
import traceback
from pathlib import Path

from runner.errors import EXIT_FAILED, EXIT_OK, EXIT_REFUSED, Failed, Refused, about_os_error, one_line
from runner.file_protection.put_back import wait_for_put_back
from runner.formats import typed
from runner.formats.files import folder_listeners, hash_path, scratch_folder, write_json
from runner.formats.redaction import redact_data
from runner.formats.run_record import RESULT_FILE, RESULT_FORMAT
from runner.inject.users_modules import append_users_modules
from runner.inject.variables import USERS_MODULES_VARIABLE
from runner.process import events
from runner.process.descendants import end_processes
from runner.stages import JOB_TYPES


def main() -> int:
    directory, mark = Path(sys.argv[1]), sys.argv[3]
    faulthandler.enable()
    events.connect(int(sys.argv[2]))
    folder_listeners.append(lambda folder: events.send("scratch", folder=str(folder.absolute())))
    with os.fdopen(os.dup(0), "rb") as job_pipe:
        settings = job_pipe.readline()
    _end_with_parent(directory, mark, users_input=int(sys.argv[4]))
    if not settings.endswith(b"\n"):
        return EXIT_FAILED
    try:
        with scratch_folder() as scratch:
            imported = scratch / "imported"
            os.environ[USERS_MODULES_VARIABLE] = str(imported)
            exit_code, error, result = _run_stage(json.loads(settings), directory)
            events.record(inputs=_users_modules(imported))
        if dataclasses.is_dataclass(result) and not isinstance(result, type):
            write_json(directory / RESULT_FILE, redact_data({"format": RESULT_FORMAT, **dataclasses.asdict(result)}))
    except OSError as cause:
        exit_code, error = EXIT_FAILED, about_os_error(cause, directory)
    events.send("outcome", exit_code=exit_code, error=error)
    return exit_code


def _run_stage(settings: dict[str, object], directory: Path) -> tuple[int, str | None, object]:
    stage = str(settings["stage"])
    try:
        job = typed.build(JOB_TYPES[stage], settings)
        return EXIT_OK, None, importlib.import_module(f"runner.stages.{stage}.run").run(job, directory)
    except Refused as refusal:
        return EXIT_REFUSED, str(refusal), None
    except Failed as failure:
        return EXIT_FAILED, str(failure), failure.result
    except Exception as error:  # noqa: BLE001 - the traceback goes to the log, and the cause to the user
        traceback.print_exc()
        return EXIT_FAILED, about_os_error(error) if isinstance(error, OSError) else one_line(error), None


def _end_with_parent(directory: Path, mark: str, users_input: int) -> None:
    """The parent keeps our input open, so its end means that the parent died, even by SIGKILL."""
    lifeline = os.dup(0)
    os.dup2(users_input, 0)
    os.close(users_input)

    def watch() -> None:
        os.read(lifeline, 1)
        end_processes(mark, os.getsid(0), grace_s=0)
        try:
            wait_for_put_back(directory)
        finally:
            os.killpg(0, signal.SIGKILL)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    # A write to the dead parent raises, which must not end us before the watcher has ended our descendants.
    atexit.register(lambda: watcher.join() if select.select([lifeline], [], [], 0)[0] else None)


def _users_modules(imported: Path) -> dict[str, str | None]:
    """The hashes of what this process and the user's programs imported. `imported` lists the programs' files."""
    append_users_modules(str(imported))
    files = {Path(os.fsdecode(name)) for name in imported.read_bytes().split(b"\0") if name}
    return {str(file): hash_path(file) for file in sorted(files) if file.is_file()}
