"""`exec --tuning`: reading what a `tune_training` run found, and saying what is left out or has changed since."""

from pathlib import Path

from runner.backends import fingerprint
from runner.errors import Refused
from runner.formats.consent import ASSUMPTIONS
from runner.formats.files import absolute, hash_path
from runner.formats.run_record import find_run
from runner.formats.tuning_file import TUNING_FILE, Tuning

_AGAIN = "The tuning is applied, but nothing shows that it is still faster and trains the same; run tune_training again"


def read_tuning(word: str, command: list[str], allow: list[str], warnings: list[str]) -> Tuning:
    path = absolute(word)
    if not path.is_file():
        path = (path if path.is_dir() else find_run(word)) / TUNING_FILE
    if not path.is_file():
        raise Refused(f"--tuning: {path.parent} has no {TUNING_FILE}; it must be a finished run of job=tune_training")
    tuning = Tuning.read(path)
    left_out = tuning.left_out(allow)
    for change, names in left_out.items():
        assumed = ", and that ".join(ASSUMPTIONS[name] for name in names)
        remedy = f"--allow {','.join(names)} applies it, and assumes that {assumed}"
        warnings.append(f"the tuning's {change} is left out. {remedy}")
    if not tuning.applied(allow):
        if not left_out:
            warnings.append(f"{path} has kept no change, so the program runs as it is")
        return tuning
    script = Path(tuning.script).name
    given = next((word for word in command if Path(word).name == script), None)
    if given is None:
        warnings.append(f"the tuning is for the script {script}, which this command does not name. {_AGAIN}")
    elif tuning.script_sha256 and Path(given).is_file() and hash_path(Path(given)) != tuning.script_sha256:
        warnings.append(f"the script {given} has changed since the tuning. {_AGAIN}")
    if differences := fingerprint.differences(tuning.machine, fingerprint.host_facts()):
        warnings.append(f"the machine has changed since the tuning: {'; '.join(differences)}. {_AGAIN}")
    return tuning
