"""Runs a command as a profile runs its script, but without torch: protected.py RUN_DIR COMMAND..."""

import json
import os
import subprocess
import sys
from pathlib import Path

from runner.errors import Failed
from runner.stages.profile.capture import protect_files

run_dir = Path(sys.argv[1])
run_dir.mkdir(parents=True, exist_ok=True)
protection = protect_files.Protection(run_dir, Path.cwd(), [], os.environ)
with protection.active():
    code = protection.start(lambda: subprocess.Popen(sys.argv[2:])).wait()
refusal = None
try:
    protection.raise_if_refused(has_crashed=bool(code))
except Failed as failure:
    refusal = str(failure)
print(json.dumps({**vars(protection.restored), "doubts": protect_files.doubts, "code": code, "refusal": refusal}))
