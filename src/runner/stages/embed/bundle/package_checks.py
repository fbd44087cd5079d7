"""Whether the packages of a cache are whole, and whether they can work on this machine. It needs no torch."""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.backends import cache_folder, fingerprint
from runner.errors import Refused

# The engines that are a Python package of their own, which has the same name on PyPI.
_INSTALLED_ENGINES = ("onnxruntime", "openvino")


def why_damaged(package: Path) -> str | None:
    try:
        return cache_folder.why_files_are_damaged(package, _manifest(package)["checksums"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{package / cache_folder.PACKAGE_MANIFEST} is missing or damaged"


def refuse_unusable(cache: Path, bundle: Path, here: Mapping[str, str] | None) -> None:
    """`here` is this machine's fingerprint, or None if it is not to be compared."""
    for package in sorted((cache / cache_folder.PACKAGES).glob("*")):
        if problem := why_damaged(package):
            raise Refused(
                f"{bundle} holds a damaged package ({problem.removeprefix(f'{cache}/')}); warm and bundle again"
            )
        manifest = _manifest(package)
        engine = manifest.get("engine")
        if engine not in _INSTALLED_ENGINES:
            continue
        if not find_spec(engine):
            raise Refused(
                f"the package {package.name} in {bundle} needs {engine}. Install it with: pip install {engine}"
            )
        if here is None:
            continue
        # A package for the CPU also works beside a GPU.
        needs = {name: value for name, value in fingerprint.portable(manifest["fingerprint"]).items() if value != "cpu"}
        if differences := fingerprint.package_differences(needs, here):
            raise Refused(f"the package {package.name} in {bundle} is for another machine: {'; '.join(differences)}")


def _manifest(package: Path) -> Any:
    return json.loads((package / cache_folder.PACKAGE_MANIFEST).read_bytes())
