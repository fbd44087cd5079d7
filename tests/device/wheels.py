"""The few packages that the device test needs besides torch and transformers. Run this file to fetch them."""

import re
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "wheels"
# By the name that each is imported under.
PACKAGES = {
    "accelerate": "accelerate",
    "antlr4": "antlr4-python3-runtime",
    "hydra": "hydra-core",
    "markdown_it": "markdown-it-py",
    "mdurl": "mdurl",
    "msgspec": "msgspec",
    "omegaconf": "omegaconf",
    "psutil": "psutil",
    "pygments": "Pygments",
    "rich": "rich",
}
PYTHONS = ("3.10", "3.11", "3.12", "3.13")
COMPILED = ("msgspec", "psutil")
PLATFORMS = ("manylinux2010_x86_64", "manylinux2014_x86_64", "manylinux_2_28_x86_64")


def fetch(folder=WHEELS):
    """For every Python that the project runs on, since the other machine's may differ."""
    shutil.rmtree(folder, ignore_errors=True)
    pip, pinned = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "-c", ROOT / "constraints.txt"]
    pure = [name for name in PACKAGES.values() if name not in COMPILED]
    subprocess.run([*pip, "wheel", *pinned, "-w", folder, *pure], check=True)
    platforms = [f"--platform={platform}" for platform in PLATFORMS]
    for python in PYTHONS:
        options = ["--only-binary=:all:", f"--python-version={python}", *platforms]
        subprocess.run([*pip, "download", *pinned, *options, "-d", folder, *COMPILED], check=True)


def unpack_missing(target, folder=WHEELS):
    """An environment without pip will do."""
    missing = [name for module, name in PACKAGES.items() if not find_spec(module)]
    if missing and not folder.exists():
        fetch(folder)
    for name in missing:
        fitting = re.compile(rf"(?i){name.replace('-', '_')}-.*-(none|abi3|cp3{sys.version_info.minor})-[^-]+\.whl")
        wheel = next((path for path in folder.iterdir() if fitting.fullmatch(path.name)), None)
        if not wheel:
            sys.exit(f"{folder} has no wheel of {name} for this Python; run `make wheels`")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)


if __name__ == "__main__":
    fetch()
    print(f"{WHEELS} holds {sum(path.stat().st_size for path in WHEELS.iterdir()) / 1e6:.1f} MB")
